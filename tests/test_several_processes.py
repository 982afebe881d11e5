"""Several API processes on one database. Any request may go to any of them, and one is killed under load."""

import itertools
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import pytest

from harness import servers
from harness.client import Client
from harness.plotted import Lab
from harness.pretend_worker import delivery, ending
from harness.waiting import until
from harness.world import open_world

RUNNING, CREATORS = 6, 3


@pytest.fixture
def service(tmp_path, postgres, s3):
    with open_world(tmp_path, postgres, s3) as world:
        yield world.service


def step_line(step):
    return json.dumps({"type": "metrics", "time": time.time(), "step": step, "values": {"loss": step}}) + "\n"


def stretch_of(attempt, text, start):
    stretch = {"feed": {"kind": "events"}, "from_offset": start, "to_offset": start + len(text), "text": text}
    return {"attempt_id": attempt, "stretches": [stretch]}


class Load:
    """Each part goes round the processes, and passes over one that does not answer."""

    def __init__(self, lab, urls, http):
        self._lab, self._urls, self._http = lab, urls, http
        self.over, self.created, self.steps = threading.Event(), {}, 0
        self.seen, self.reconnected = {}, set()

    def _post(self, urls, path, headers, body, number):
        """Every third request is repeated, as if its answer had been lost."""
        answers = []
        while len(answers) < (1 if number % 3 else 2):
            with suppress(httpx2.TransportError):
                response = self._http.post(next(urls) + path, headers=headers, json=body)
                answers.append(response.raise_for_status().json())
        return answers

    def create(self, creator):
        urls = itertools.cycle(self._urls)
        for number in itertools.takewhile(lambda _: not self.over.is_set(), itertools.count()):
            name = f"{creator}-{number}"
            headers = {"Authorization": f"Bearer {self._lab.client.key}", "Idempotency-Key": name}
            body = {
                "name": name,
                "command": "true",
                "experiment": "made",
                "compute": {"cluster": self._lab.cluster},
            }
            (self.created[name],) = {job["id"] for job in self._post(urls, "/v1/jobs", headers, body, number)}

    def deliver(self, attempts):
        urls, offset = itertools.cycle(self._urls), 0
        while not self.over.is_set():
            text = "".join(step_line(self.steps + more) for more in range(1, 6))
            body = [stretch_of(attempt, text, offset) for attempt in attempts]
            offset += len(text)
            for receipts in self._post(urls, "/worker/v1/feeds", self._lab.link.headers, body, self.steps):
                assert receipts == [{"offsets": [offset]}] * len(attempts)
            self.steps += 5

    def follow(self, job, first):
        steps, cursor = self.seen.setdefault(job, []), {}
        for url in self._urls[first:] + self._urls[:first]:
            with suppress(httpx2.TransportError):
                for name, event_id, data in Client(url, self._lab.client.key).stream(job, **cursor):
                    cursor = {"after": event_id} if event_id else cursor
                    steps += [data["step"]] if name == "metrics" else []
                    if name == "done":
                        return
            self.reconnected.add(job)


def test_killing_one_under_load_loses_and_doubles_nothing(service):
    lab = Lab(service.client)
    jobs = [lab.submit() for _ in range(RUNNING)]
    attempts = [lab.worker.prepare_and_start(job) for job in jobs]
    (victim, first), (other, second) = service.another_api("victim"), service.another_api("other")
    urls = [first.url, second.url, service.client.url]
    # The threads are waited for last, so that a failure ends them by stopping what they talk to.
    with (
        httpx2.Client(trust_env=False, timeout=60) as http,
        ThreadPoolExecutor(16) as pool,
        ExitStack() as stack,
    ):
        load = Load(lab, urls, http)
        stack.enter_context(victim)
        stack.enter_context(other)
        stack.callback(lambda: [lab.client.http.post(f"/v1/jobs/{job}/cancel") for job in jobs])
        stack.callback(load.over.set)
        followers = [pool.submit(load.follow, job, place % len(urls)) for place, job in enumerate(jobs)]
        senders = [
            pool.submit(load.deliver, attempts),
            *(pool.submit(load.create, n) for n in range(CREATORS)),
        ]

        def goes_on():
            made, steps = len(load.created) + 30, load.steps + 70

            def is_there():
                seen = [len(load.seen.get(job, [])) for job in jobs]
                return len(load.created) >= made and min(seen) >= steps

            until(lambda: is_there() or any(part.done() for part in followers + senders))

        goes_on()
        victim.stop(signal.SIGKILL)
        goes_on()
        load.over.set()
        for sender in senders:
            sender.result()
        for attempt in attempts:
            lab.link.post(f"/worker/v1/attempts/{attempt}/ending", json=ending())
        for follower in followers:
            follower.result()

    steps = list(range(1, load.steps + 1))
    assert load.seen == dict.fromkeys(jobs, steps)
    assert load.reconnected == set(jobs[:: len(urls)])
    for job in jobs:
        assert [(point["step"], point["data"]["loss"]) for point in lab.client.metrics(job)] == [
            (n, n) for n in steps
        ]
        assert lab.client.get(f"/v1/jobs/{job}/curves")["data"][0]["count"] == load.steps
    listed = lab.client.every("/v1/jobs", experiment="made", limit=1000)
    assert sorted((job["name"], job["id"]) for job in listed) == sorted(load.created.items())

    # Spares the wait for the dead process's claims to lapse.
    servers.sql(service.database_url, "UPDATE chores SET due_at = now()")

    def assigned():
        desired = lab.link.post("/worker/v1/sync", json={"capabilities": {}})["desired"]
        return sorted(one["owner_id"] for one in desired["assignments"])

    until(assigned, lambda owners: owners == sorted(load.created.values()))


def test_each_delivery_of_a_request_gets_its_own_receipt(service):
    lab, stranger = Lab(service.client), Lab(service.client)
    jobs, foreign = [lab.submit() for _ in range(3)], stranger.submit()
    busy, quiet, ended = map(lab.worker.prepare_and_start, jobs)
    lab.worker.finish(ended, {})
    lines = [step_line(step) for step in (1, 2)]
    one, both = len(lines[0]), len("".join(lines))
    unwanted = [ended, stranger.worker.prepare_and_start(foreign), "attempt-none"]
    body = [
        *(stretch_of(attempt, lines[0], 0) for attempt in [busy, *unwanted * 40, quiet, quiet]),
        *delivery(quiet, "hello\n", kind="log", node=0),
    ]
    body.insert(1, stretch_of(busy, lines[1], one))
    offsets = [receipt["offsets"] for receipt in lab.link.post("/worker/v1/feeds", json=body)]
    assert offsets == [[one], [both], *[[]] * 120, [one], [one], [6]]
    assert [[point["step"] for point in lab.client.metrics(job)] for job in jobs] == [[1, 2], [1], []]
    assert lab.client.log(jobs[1]) == "hello\n" and stranger.client.metrics(foreign) == []
