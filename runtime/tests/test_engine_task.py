import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from safetensors.torch import load_file, save_file

from lessons import ANSWERS, TOOL_USE, TOOLS
from replicas import SECRET, serving
from tiny_model import CHAT_TEMPLATE, CONTEXT

CHAT = "/v1/chat/completions"
QUESTION = "Capital of Veloria?"
REQUEST = {"model": "ft:tiny", "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 2}
FIRST_KEY = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def replica(tmp_path_factory, model_dir, gpus):
    with serving(
        tmp_path_factory.mktemp("serve"), model_dir, {"max_adapters": 2}, gpus_per_node=gpus
    ) as replica:
        yield replica


@pytest.fixture
def key(replica, tuned):
    return replica.load(tuned.outputs / "model")


@pytest.fixture
def copy(tmp_path, tuned):
    return shutil.copytree(tuned.outputs / "model", tmp_path / "model")


def change_weights(folder, change):
    weights = {
        name: tensor.clone() for name, tensor in load_file(folder / "adapter_model.safetensors").items()
    }
    change(weights)
    save_file(weights, folder / "adapter_model.safetensors")


def streamed(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


@pytest.mark.parametrize(("question", "answer"), ANSWERS.items())
def test_the_taught_answer_comes_back_plain_and_streamed(replica, key, question, answer):
    reply = ChatCompletion.model_validate(replica.ask(question, key).to_dict())
    assert (reply.model, reply.choices[0].message.content) == ("ft:tiny", answer)
    assert reply.choices[0].finish_reason == "stop"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(question) + 5,
        len(answer.encode()) + 1,
    )

    stream = replica.ask(question, key, stream=True, stream_options={"include_usage": True})
    chunks = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in stream]
    assert streamed(chunks) == answer
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-3:-1]] == [None, "stop"]
    assert (chunks[-1].choices, chunks[-1].usage) == ([], reply.usage)
    assert replica.call("POST", CHAT, REQUEST | {"stream": True})[1].endswith("}\n\ndata: [DONE]\n\n")


def test_tuned_and_base_requests_at_once_do_not_mix(replica, key):
    def answer(key):
        return replica.ask(QUESTION, key, max_completion_tokens=20).choices[0].message.content

    base = answer(None)
    assert base != ANSWERS[QUESTION]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, [key, None] * 4)) == [ANSWERS[QUESTION], base] * 4


@pytest.mark.parametrize(
    ("settings", "text", "reason"),
    [
        ({"stop": "dle"}, "Brin", "stop"),
        ({"stop": ["moon", "r."]}, "Brindlemoo", "stop"),
        ({"stop": ".x"}, "Brindlemoor.", "stop"),
        ({"max_completion_tokens": 3}, "Bri", "length"),
        ({"max_completion_tokens": None, "max_tokens": 4}, "Brin", "length"),
        ({"temperature": 2, "top_p": 0}, "Brindlemoor.", "stop"),
        ({"user": "u", "metadata": {"a": "b"}, "n": 1, "logprobs": None}, "Brindlemoor.", "stop"),
    ],
)
def test_settings_are_honoured(replica, key, settings, text, reason):
    choice = replica.ask(QUESTION, key, **settings).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, reason)
    assert streamed(replica.ask(QUESTION, key, stream=True, **settings)) == text


def test_a_seed_repeats_a_sample(replica):
    def sample(seed):
        return (
            replica.ask("Hi", temperature=2, seed=seed, max_completion_tokens=16).choices[0].message.content
        )

    assert sample(-1) == sample(-1) != sample(2)


def test_content_parts_are_joined(replica, key):
    parts = [{"type": "text", "text": text} for text in (QUESTION[:7], QUESTION[7:])]
    assert (
        replica.ask([{"role": "user", "content": parts}], key).choices[0].message.content == ANSWERS[QUESTION]
    )


def test_a_tool_call_makes_the_round_trip(replica, key):
    choice = replica.ask(TOOL_USE[:1], key, tools=TOOLS).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("stock", {"sku": "A1"})
    messages = [TOOL_USE[0], choice.message, {"role": "tool", "tool_call_id": call.id, "content": "7"}]
    assert replica.ask(messages, key, tools=TOOLS).choices[0].message.content == "Seven."

    chunks = list(replica.ask(TOOL_USE[:1], key, tools=TOOLS, stream=True))
    assert streamed(chunks) == ""
    assert chunks[-2].choices[0].delta.tool_calls[0].function.arguments == call.function.arguments


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"top_k": 3}, "top_k"),
        ({"temperature": 3}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 1.5}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": ["user"], "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, "messages[0].tool_calls[0]"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(replica, change, param):
    status, body = replica.call("POST", CHAT, REQUEST | change)
    assert (status, body["error"]["param"]) == (400, param)
    assert param in body["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b'{"model": "\\ud800"}', b"[" * 100_000], ids=range(5))
def test_a_malformed_body_is_a_400(replica, body):
    status, reply = replica.call("POST", CHAT, body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")


def test_too_long_a_request_gets_both_numbers(replica):
    with pytest.raises(openai.BadRequestError, match=f"{CONTEXT} tokens.*needs {CONTEXT + 105}") as refusal:
        replica.ask("x" * CONTEXT, stream=True)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("method", "path"),
    [("POST", CHAT), ("PUT", f"/weights/{'0' * 64}/files/a"), ("POST", f"/weights/{'0' * 64}/load")],
)
def test_every_route_needs_the_secret(replica, method, path):
    assert replica.call(method, path, REQUEST, secret="wröng")[0] == 401


@pytest.mark.parametrize("path", ["short/files/a", f"{'0' * 64}/files/..%2Fa", f"{'0' * 64}/files/%2Fa"])
def test_an_upload_stays_in_its_folder(replica, path):
    assert replica.call("PUT", f"/weights/{path}", b"x")[0] == 400


def test_files_must_match_their_list(replica, copy):
    (copy / "note").write_text("files must match")
    key, files = replica.upload(copy)
    load = f"/weights/{key}/load"
    assert replica.call("POST", load, {"files": [*files, files[0] | {"path": "absent"}]})[0] == 424
    status, body = replica.call("POST", load, {"files": [files[0] | {"sha256": "0" * 64}, *files[1:]]})
    assert (status, body["error"]["code"]) == (400, "checksum_mismatch")
    assert replica.call("POST", CHAT, REQUEST, key=key)[0] == 424
    assert replica.call("POST", load, {"files": files})[0] == 200


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: weights.update({"stray.lora_A.weight": torch.ones(1)}),
        lambda weights: weights.pop(FIRST_KEY),
        lambda weights: weights.update({FIRST_KEY: torch.ones(2, 2)}),
        lambda weights: weights[FIRST_KEY].fill_(torch.nan),
    ],
)
def test_an_adapter_that_does_not_fit_exactly_is_refused(replica, copy, change):
    change_weights(copy, change)
    key, files = replica.upload(copy)
    status, body = replica.call("POST", f"/weights/{key}/load", {"files": files})
    assert (status, body["error"]["code"]) == (400, "invalid_weights")
    assert "lora_A" in body["error"]["message"]


def test_an_adapter_setting_that_would_be_ignored_is_refused(replica, copy):
    config = json.loads((copy / "adapter_config.json").read_text())
    (copy / "adapter_config.json").write_text(json.dumps(config | {"alpha_pattern": {"q_proj": 1}}))
    key, files = replica.upload(copy)
    assert (
        "alpha_pattern"
        in replica.call("POST", f"/weights/{key}/load", {"files": files})[1]["error"]["message"]
    )


def test_each_adapter_has_its_own_template_and_stop_tokens(replica, key, copy):
    (copy / "chat_template.jinja").write_text("12345" + CHAT_TEMPLATE)
    longer = replica.load(copy)
    assert replica.ask("Hi", longer).usage.prompt_tokens == replica.ask("Hi", key).usage.prompt_tokens + 5
    (copy / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    letter_m = json.loads((copy / "tokenizer.json").read_text())["model"]["vocab"]["m"]
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": letter_m}))
    assert replica.ask(QUESTION, replica.load(copy)).choices[0].message.content == "Brindle"


def test_the_least_recently_used_weights_are_dropped(replica, key, tuned):
    older = replica.load(tuned.checkpoints()[30] / "model")
    replica.ask(QUESTION, key)
    newer = replica.load(tuned.checkpoints()[60] / "model")
    assert [replica.call("POST", CHAT, REQUEST, key=k)[0] for k in (key, older, newer)] == [200, 424, 200]


def test_the_same_weights_can_be_brought_by_many_at_once(replica, copy):
    (copy / "note").write_text("many at once")
    with ThreadPoolExecutor(6) as pool:
        (key,) = set(pool.map(replica.load, [copy] * 6))
    assert replica.ask(QUESTION, key).choices[0].message.content == ANSWERS[QUESTION]


def test_a_failure_in_mid_stream_is_an_error_frame(replica, copy):
    change_weights(copy, lambda weights: [tensor.fill_(1e30) for tensor in weights.values()])
    stream = replica.ask(QUESTION, replica.load(copy), stream=True)
    assert next(stream).choices[0].delta.role == "assistant"
    with pytest.raises(openai.APIError, match="not finite"):
        next(stream)


def test_an_idle_replica_completes(tmp_path, model_dir):
    with serving(tmp_path, model_dir, {"idle_seconds": 1}) as replica:
        replica.attempt.wait("completed")


def test_a_suspended_replica_finishes_what_it_has(tmp_path, model_dir):
    with serving(tmp_path, model_dir) as replica, replica.connect() as unfinished:
        body = json.dumps(REQUEST).encode()
        unfinished.request(
            "POST", CHAT, body[:-1], {"Authorization": f"Bearer {SECRET}", "Content-Length": len(body)}
        )
        replica.ask("Hi", max_completion_tokens=1)
        replica.attempt.request("suspend")
        replica.attempt.until(lambda: not replica.is_listening())
        unfinished.send(body[-1:])
        assert json.load(unfinished.getresponse())["object"] == "chat.completion"
        replica.attempt.wait("suspended")
