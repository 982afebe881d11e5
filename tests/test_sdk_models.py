"""The SDK's calls to models."""

import base64
import json

import pytest

import tunery
from harness import flaky, process_tree
from harness.lessons import TINY
from harness.scripted import adapter_files
from harness.terminals import Shell

pytestmark = pytest.mark.usefixtures("own_home")


def test_chat_waits_for_a_cold_start_and_streams(scripted_hpc, scripted, tmp_path):
    with scripted_hpc(TUNERY_COLD_START_SECONDS="1") as service, flaky.Proxy(service.client.url) as proxy:
        sdk = tunery.Client(proxy.url, service.client.key, max_retries=0)
        one, two = (
            sdk.models.import_adapter(
                files=[
                    sdk.files.create(content, name, purpose="user_data").id
                    for name, content in adapter_files(word).items()
                ]
            ).id
            for word in ("one", "t\u2028wo")
        )
        sdk.model_aliases.create(name="bot:prod", model=one)
        proxy.spoil("POST /v1/chat", flaky.refuse(503, "model_starting", {"Retry-After": "0.01"}))
        reply = sdk.chat("bot:prod", "Hi", max_tokens=2)
        assert (reply.text, reply.choices[0].message.role, reply.usage.prompt_tokens) == (
            "oneone",
            "assistant",
            2,
        )

        assert sdk.model_aliases.move("bot:prod", model=two).previous == [one]
        chunks = sdk.chat_stream("bot:prod", [{"role": "user", "content": "Hi"}], max_tokens=2)
        assert [chunk.text for chunk in chunks] == ["t\u2028wo", "t\u2028wo", ""]
        assert sdk.model_aliases.rollback("bot:prod", from_model=two).model == one
        assert [alias.model for alias in sdk.model_aliases.list()] == [
            sdk.model_aliases.get("bot:prod").model
        ]
        assert sdk.model_aliases.delete("bot:prod").deleted and sdk.models.delete(two).deleted
        assert {model.id for model in sdk.models.list()} == {one, sdk.models.get(TINY).id}
        rows = Shell(tmp_path, service.client).run("models").stdout.splitlines()[1:]
        assert dict(row.split()[:2] for row in rows) == {one: "imported", TINY: "base"}

        with scripted.ordered("gate") as gate:
            for _ in tunery.Client(service.client.url, service.client.key).chat_stream(
                TINY, "Hi", max_tokens=2, user=gate
            ):
                break
            scripted.wait("abandoned")

            proxy.spoil("POST /v1/chat", flaky.cut_after(10))
            with pytest.raises(tunery.ConnectionFailed):
                list(sdk.chat_stream(TINY, "Hi", max_tokens=2, user=gate))

            chunks = sdk.chat_stream(TINY, "Hi", max_tokens=2, user=gate)
            process_tree.kill(scripted.start_of(next(chunks).system_fingerprint)["pid"])
            with pytest.raises(tunery.ServerError) as caught:
                list(chunks)
            assert caught.value.code == "replica_lost"

        deployment = sdk.deployments.get(sdk.deployments.list().first().id)
        assert sdk.deployments.change(deployment.id, max_replicas=2).max_replicas == 2
        assert sdk.deployments.logs(deployment.id).first().object == "deployment.log"
        assert sdk.deployments.delete(deployment.id).deleted


def test_pictures_go_in_as_data_urls_and_come_out_as_files(sdk, proxy, tmp_path):
    jpeg = b"\xff\xd8 and so on"
    encoded = base64.b64encode(jpeg).decode()
    proxy.spoil("POST /v1/images", flaky.answer(200, {"data": [{"b64_json": encoded, "seed": 3}]}))
    [picture] = sdk.generate_images("ft:any", "A cat", seed=3).data
    assert (picture.seed, picture.save(tmp_path / "cat.jpg").read_bytes()) == (3, jpeg)

    proxy.spoil("POST /v1/class", flaky.answer(200, {"data": [{"label": "cat", "scores": {"cat": 1.0}}]}))
    [result] = sdk.classify("ft:any", [tmp_path / "cat.jpg", jpeg, "cat.jpg"], top_k=1).data
    assert (result.label, result.scores) == ("cat", {"cat": 1.0})
    inputs = [f"data:image/jpeg;base64,{encoded}"] * 2 + ["cat.jpg"]
    assert json.loads(proxy.requests[-1].body) == {"model": "ft:any", "input": inputs, "top_k": 1}


def test_the_real_engine_completes_a_text_the_same_whole_and_as_a_stream(sdk):
    settings = {"max_tokens": 5, "temperature": 0}
    whole = sdk.complete(TINY, "Hello", **settings)
    assert "".join(chunk.text for chunk in sdk.complete_stream(TINY, "Hello", **settings)) == whole.text != ""
    with pytest.raises(tunery.InvalidRequest) as caught:
        next(sdk.chat_stream(TINY, "Hi", temperature=9))
    assert caught.value.param == "temperature"
    sdk.deployments.delete(sdk.deployments.list().first().id)
