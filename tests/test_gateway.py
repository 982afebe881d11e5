"""The gateway under stress, and its meter."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from harness import process_tree, sites
from harness.lessons import TINY
from harness.scripted import held_stream, parrot, said
from harness.serving import CHAT, await_usage, pin, question, served, text_of, usage
from harness.waiting import until


def test_a_client_that_leaves_a_stream_stops_its_generation_and_is_metered(scripted_hpc, scripted):
    with scripted_hpc() as service, scripted.ordered("gate") as gate:
        held_stream(service.client, gate).close()
        scripted.wait("abandoned")
        await_usage(service.client, {TINY: (1, 2, 1)})


def test_a_client_that_leaves_before_a_whole_answer_stops_its_generation(scripted_hpc, scripted):
    with scripted_hpc() as service, scripted.ordered("gate") as gate:
        client = service.client
        assert said(client) == "base"
        with pytest.raises(httpx2.ReadTimeout):
            client.http.post(CHAT, json=question(user=gate), timeout=httpx2.Timeout(60, read=3))
        scripted.wait("abandoned")
        assert len(scripted.noted("held")) == 1


def test_only_when_every_replica_is_full_is_there_a_429_and_it_does_not_wait(scripted_hpc, scripted):
    with scripted_hpc({"serving": {"max_requests": 2}}) as service:
        client = service.client
        pin(client, 2)
        with scripted.ordered("gate") as gate:
            streams = [held_stream(client, gate) for _ in range(4)]
            for stream in False, True:
                response = client.http.post(CHAT, json=question(stream=stream))
                assert (response.status_code, response.json()["error"]["code"]) == (
                    429,
                    "rate_limit_exceeded",
                )
                assert int(response.headers["Retry-After"]) > 0
        assert [text_of(stream) for stream in streams] == ["basebase"] * 4
        assert said(client) == "base"
        await_usage(client, {TINY: (5, 10, 13)})


def test_a_replica_that_dies_gives_a_stream_an_error_frame_and_a_whole_request_to_its_successor(
    scripted_hpc, scripted
):
    with scripted_hpc() as service, ThreadPoolExecutor(1) as thread:
        client = service.client
        with scripted.ordered("gate") as gate:
            stream = held_stream(client, gate)
            whole = thread.submit(client.ask, TINY, "Hi", max_tokens=5, user=gate)
            scripted.wait("held", 2)
            process_tree.kill(scripted.start_of(stream.replica)["pid"])
            with pytest.raises(openai.APIError, match="in the middle of its answer") as failure:
                next(stream)
            assert failure.value.code == "replica_lost"
        assert whole.result().system_fingerprint != stream.replica
        await_usage(client, {TINY: (2, 4, 6)})


def test_many_adapters_take_turns_in_a_small_replica_and_each_answers_as_itself(scripted_hpc, scripted):
    with scripted_hpc({"serving": {"max_adapters": 2}}) as service, ThreadPoolExecutor(8) as threads:
        client = service.client
        words = {parrot(client, word): word for word in "abcdef"}
        first = next(iter(words))
        assert set(threads.map(lambda _: said(client, first), range(8))) == {"a"}
        assert len(scripted.noted("loaded")) == 1

        asked = list(words) * 8
        assert list(threads.map(lambda model: said(client, model), asked)) == [words[m] for m in asked]
        until(lambda: len(scripted.noted("loaded")) - len(scripted.noted("unloaded")) == 2)
        assert len(scripted.noted("started")) == 1


def test_usage_is_the_sum_of_the_replies_by_project_and_model_across_a_restart(scripted_hpc):
    with scripted_hpc() as service, ThreadPoolExecutor(4) as threads:
        ours, theirs = service.client, sites.new_project(service, "other")
        tuned, other = parrot(ours, "a"), parrot(theirs, "b")
        ours.post("/v1/model_aliases", name="support:prod", model=tuned)
        calls = [(ours, TINY), (ours, tuned), (ours, "support:prod"), (theirs, TINY), (theirs, other)] * 4
        expected = {ours: {}, theirs: {}}

        def call(number):
            client, model = calls[number]
            reply = client.ask(model, "?" * number, max_tokens=number + 1, stream=bool(number % 2))
            return (list(reply)[-1] if number % 2 else reply).usage

        def call_all():
            for (client, model), used in zip(calls, threads.map(call, range(len(calls))), strict=True):
                name = tuned if model == "support:prod" else model
                requests, asked, made = expected[client].get(name, (0, 0, 0))
                expected[client][name] = (
                    requests + 1,
                    asked + used.prompt_tokens,
                    made + used.completion_tokens,
                )

        call_all()
        assert service.api.stop() == 0
        service.api.start()
        assert {client: usage(client) for client in expected} == expected

        call_all()
        assert ours.refusal(404, "POST", CHAT, json=question(other))["code"] == "model_not_found"
        for client, totals in expected.items():
            await_usage(client, totals)
        assert {day["model"] for day in served(ours, model=tuned)} == {tuned}
        assert served(ours, limit=1) == served(ours)
