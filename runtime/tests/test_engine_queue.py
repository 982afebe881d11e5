"""The engine under load, in this process, where the test decides when each token is made."""

import asyncio
import json
import threading

import pytest
from transformers import AutoModelForCausalLM

from attempts import Attempt, wait_for
from replicas import SECRET, Replica
from tunery_runtime.chat import ChatFormat
from tunery_runtime.engine.adapters import AdaptedModel
from tunery_runtime.engine.generation import Generator
from tunery_runtime.engine.server import Server
from tunery_runtime.engine.weights import Weights, WeightStore

CHAT = "/v1/chat/completions"
REQUEST = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}


class HeldModel(AdaptedModel):
    """Never ends an answer, and makes no token until it is released."""

    def __init__(self, base):
        super().__init__(base)
        self.released = threading.Event()
        self.tokens = 0

    def next_logits(self, adapter, ids, cache):
        self.tokens += 1
        self.released.wait()
        logits, cache = super().next_logits(adapter, ids, cache)
        logits[self.base.config.eos_token_id] = -1e9
        return logits, cache


@pytest.fixture
def engine(tmp_path, model_dir, monkeypatch):
    monkeypatch.setenv("TUNERY_RUN_FOLDER", str(tmp_path))
    monkeypatch.setenv("TUNERY_NODE_FOLDER", str(tmp_path))
    model = HeldModel(AutoModelForCausalLM.from_pretrained(model_dir))
    base = Weights(ChatFormat.load(model_dir), {})
    server = Server(Generator(model, capacity=1), WeightStore(model, tmp_path, 1), base, SECRET)
    thread = threading.Thread(target=asyncio.run, args=[server.serve("127.0.0.1", 3600)])
    thread.start()
    attempt = Attempt(tmp_path, command=[])
    yield model, Replica(wait_for(lambda: attempt.events("listening"))[0]["address"])
    model.released.set()
    (tmp_path / "suspend-requested").touch()
    thread.join()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(engine, stream):
    model, replica = engine
    # Once admitted, this is refused for its length without making a token.
    probe = REQUEST | {"max_tokens": 10**6}
    with replica.connect() as leaver:
        leaver.request(
            "POST", CHAT, json.dumps(REQUEST | {"stream": stream}), {"Authorization": f"Bearer {SECRET}"}
        )
        wait_for(lambda: model.tokens)
        status, body = replica.call("POST", CHAT, probe)
        assert (status, body["error"]["code"]) == (429, "rate_limit_exceeded")
    # A whole exchange later, the server has seen the connection close.
    assert replica.call("POST", CHAT, {})[0] == 400
    model.released.set()
    wait_for(lambda: replica.call("POST", CHAT, probe)[0] == 400)
    assert model.tokens == 1
