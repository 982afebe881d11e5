"""Naming, deleting and sharing models."""

import openai
import pytest

from harness import sites
from harness.client import Client
from harness.lessons import TINY
from harness.scripted import adapter_files, parrot, said
from harness.serving import CHAT, await_usage, deployment, question, stays_true, traffic, upload_files, usage
from harness.waiting import until

NAME = "support:prod"
ALIAS = f"/v1/model_aliases/{NAME}"


def test_an_alias_is_moved_and_rolled_back_under_traffic_with_no_failed_request(scripted_hpc):
    with scripted_hpc({"serving": {"max_adapters": 1}}) as service:
        client = service.client
        one, two, three = (parrot(client, word) for word in ("one", "two", "three"))
        client.post("/v1/model_aliases", name=NAME, model=one)
        with traffic(lambda: said(client, NAME)) as fresh:
            assert fresh() == {"one"}
            client.post(ALIAS, model=two)
            assert fresh() == {"two"}
            assert client.post("/v1/model_aliases", name=NAME, model=three)["previous"] == [two, one]
            assert fresh() == {"three"}

            assert client.post(f"{ALIAS}/rollback", **{"from": three})["model"] == two
            assert (
                client.refusal(409, "POST", f"{ALIAS}/rollback", json={"from": three})["code"]
                == "alias_moved"
            )
            client.openai.models.delete(three)
            assert fresh() == {"two"}
            client.post(f"{ALIAS}/rollback")
            assert client.refusal(409, "POST", f"{ALIAS}/rollback")["code"] == "no_previous_version"
            assert fresh() == {"one"}

        assert client.ask(NAME, "Hi", max_tokens=1).model == NAME
        assert client.openai.models.retrieve(NAME).alias_of == one
        assert client.http.delete(ALIAS).json()["deleted"]
        assert client.refusal(404, "POST", CHAT, json=question(NAME))["code"] == "model_not_found"


def test_an_alias_needs_a_plain_name_and_a_tuned_model(client):
    model = parrot(client, "one")
    for body, status, param in [
        ({"name": "support", "model": model}, 400, "name"),
        ({"name": "ft:prod", "model": model}, 400, "name"),
        ({"name": "a/b:prod", "model": model}, 400, "name"),
        ({"name": NAME, "model": TINY}, 400, "model"),
        ({"name": NAME, "model": f"{model}0"}, 404, "model"),
    ]:
        assert client.refusal(status, "POST", "/v1/model_aliases", json=body)["param"] == param
    assert client.refusal(404, "POST", ALIAS, json={"model": model})["code"] == "alias_not_found"


def test_a_model_outlives_its_uploads_and_is_deleted_with_its_objects_unless_aliased(scripted_hpc, s3):
    with scripted_hpc(TUNERY_BLOB_GRACE_SECONDS="3") as service:
        client, files = service.client, adapter_files("doomed", size=12_345)
        size = len(files["adapter_model.safetensors"])
        uploads = upload_files(client, files)
        doomed, kept = client.post("/v1/models", files=uploads)["id"], parrot(client, "kept")
        for upload in client.openai.files.list():
            client.openai.files.delete(upload.id)
        assert stays_true(lambda: size in s3.sizes(service.bucket))
        assert said(client, doomed) == "doomed"

        client.post("/v1/model_aliases", name=NAME, model=doomed)
        with pytest.raises(openai.ConflictError, match=NAME):
            client.openai.models.delete(doomed)
        client.post(ALIAS, model=kept)
        assert client.openai.models.delete(doomed).deleted
        assert client.refusal(404, "POST", CHAT, json=question(doomed))["code"] == "model_not_found"
        assert client.get(ALIAS)["previous"] == []
        until(lambda: size not in s3.sizes(service.bucket))
        assert said(client, NAME) == "kept", "the settings that the two shared are still there"
        await_usage(client, {doomed: (1, 2, 1), kept: (1, 2, 1)})


def test_a_project_can_neither_call_nor_see_what_is_anothers(scripted_hpc):
    with scripted_hpc() as service:
        ours, theirs = sites.new_project(service, "ours"), sites.new_project(service, "theirs")
        uploads = upload_files(ours, adapter_files("ours"))
        model = ours.post("/v1/models", files=uploads)["id"]
        ours.post("/v1/model_aliases", name=NAME, model=model)
        assert said(ours, NAME) == said(ours, model) == "ours"
        await_usage(ours, {model: (2, 4, 2)})
        deployed = f"/v1/deployments/{deployment(ours)['id']}"

        for listing in "models", "model_aliases", "deployments", "usage":
            assert ours.get(f"/v1/{listing}")["data"] and not theirs.get(f"/v1/{listing}")["data"]
        for method, path, body in [
            ("POST", CHAT, question(model)),
            ("POST", CHAT, question(NAME)),
            ("POST", "/v1/models", {"files": uploads}),
            ("POST", "/v1/model_aliases", {"name": "taken:prod", "model": model}),
            ("POST", "/v1/deployments", {"model": model}),
            ("POST", f"{ALIAS}/rollback", {}),
            ("POST", ALIAS, {"model": model}),
            ("POST", deployed, {"min_replicas": 1}),
            ("GET", f"{deployed}/logs", None),
            *(
                (verb, path, None)
                for verb in ("GET", "DELETE")
                for path in (f"/v1/models/{model}", ALIAS, deployed)
            ),
        ]:
            theirs.refusal(404, method, path, json=body)

        theirs.post("/v1/model_aliases", name=NAME, model=parrot(theirs, "theirs"))
        assert [said(client, NAME) for client in (ours, theirs, ours)] == ["ours", "theirs", "ours"]
        assert deployment(ours)["replicas"][0]["id"] != deployment(theirs)["replicas"][0]["id"]
        assert model not in usage(theirs)


def test_a_viewer_cannot_call_and_a_revoked_key_stops_at_once(scripted_hpc):
    with scripted_hpc() as service:
        owner = service.client
        key = owner.post("/v1/api_keys", name="caller", role="member")
        member, viewer = Client(owner.url, key["value"]), owner.with_new_key("viewer")
        model = parrot(member, "one")
        assert said(member, model) == "one"
        assert viewer.openai.models.retrieve(model).id == model and deployment(viewer)["replicas"]
        for path in (
            CHAT,
            "/v1/completions",
            "/v1/classifications",
            "/v1/images/generations",
            "/v1/deployments",
        ):
            viewer.refusal(403, "POST", path, json=question(model))
        viewer.refusal(403, "DELETE", f"/v1/models/{model}")

        assert said(member, model) == "one"
        assert owner.http.delete(f"/v1/api_keys/{key['id']}").is_success
        member.refusal(401, "POST", CHAT, json=question(model))
