"""Who changed what."""

import subprocess
import time

import pytest

from harness import accounting, tuneryd, web
from harness.lessons import TINY
from harness.scripted import parrot
from harness.servers import sql
from harness.waiting import until


@pytest.fixture(scope="module")
def audited(tmp_path_factory, postgres, s3, hub):
    settings = {
        "HF_ENDPOINT": hub.url,
        "TUNERY_SECRET_KEY": "k" * 32,
        "TUNERY_OUTBOUND_ALLOW": "127.0.0.1/32",
    }
    with tuneryd.apart(tmp_path_factory.mktemp("audited"), postgres, s3, **settings) as service:
        yield service


def actions(client, **filters):
    return [event["action"] for event in client.every("/v1/audit_events", limit=5, **filters)][::-1]


def delete(client, path):
    until(lambda: client.http.delete(path).is_success, timeout=60)


def test_every_kind_of_change_is_recorded_once_and_in_order(audited):
    admin, client = audited.client, audited.client.in_new_project()
    accounting.open_to_own_code(admin, client)
    [key] = client.every("/v1/api_keys")

    delete(client, f"/v1/files/{client.upload(b'x', purpose='user_data').id}")
    upload = client.post("/v1/uploads", bytes=1, filename="a", purpose="user_data")["id"]
    client.post(f"/v1/uploads/{upload}/cancel")
    client.post("/v1/secrets", name="token", value="hush-1")
    delete(client, "/v1/secrets/token")
    client.post("/v1/environments", name="tools", requirements="# hush-2")
    delete(client, "/v1/environments/tools")
    delete(client, f"/v1/workspaces/code/snapshots/{accounting.snapshot(client, 'code', b'1')}")
    delete(client, "/v1/workspaces/code")
    job = accounting.command(client, "echo hush-3", env={"TOKEN": "hush-4"})
    client.post(f"/v1/jobs/{job}", name="renamed")
    for verb in "pause", "resume", "cancel", "cancel":
        client.post(f"/v1/jobs/{job}/{verb}")
    first, second = parrot(client, "one"), parrot(client, "two")
    for model in first, second:
        client.post("/v1/model_aliases", name="a:b", model=model)
    client.post("/v1/model_aliases/a:b/rollback")
    client.refusal(409, "DELETE", f"/v1/models/{first}")
    delete(client, "/v1/model_aliases/a:b")
    delete(client, f"/v1/models/{first}")
    delete(client, f"/v1/deployments/{client.post('/v1/deployments', model=TINY)['id']}")
    with web.Site() as site:
        client.post("/v1/files/imports", url=f"{site.url}/data.jsonl?signature=hush-5")

    assert actions(client, key_id=key["id"]) == [
        *[
            "file.created",
            "file.deleted",
            "upload.created",
            "upload.cancelled",
            "secret.set",
            "secret.deleted",
        ],
        *["environment.created", "environment.deleted"],
        *["snapshot.created", "snapshot.deleted", "workspace.deleted"],
        *["job.created", "job.changed", "job.paused", "job.resumed", "job.cancelled"],
        *["file.created", "file.created", "model.imported"] * 2,
        *["model_alias.set", "model_alias.set", "model_alias.rolled_back", "model_alias.deleted"],
        *["model.deleted", "deployment.set", "deployment.deleted", "file.created"],
    ]
    assert actions(client, action="secret") == ["secret.set", "secret.deleted"]
    assert actions(client, action="job.paused", target_id=job) == ["job.paused"]
    assert actions(client, start_time=int(time.time()) + 60) == actions(client, end_time=1) == []
    assert "/data.jsonl" in accounting.whole_audit_log(client) and "hush" not in accounting.whole_audit_log(
        admin
    )


def test_an_event_says_who_and_only_owners_and_admins_read_it(audited):
    admin, owner, stranger = audited.client, audited.client.in_new_project(), audited.client.in_new_project()
    project = accounting.project_id(owner)
    response = admin.http.post(f"/v1/projects/{project}", json={"max_gpus": 4})
    audited.admin("set-limits", project, "--max-gpus", "none")

    lifted, limited = owner.every("/v1/audit_events", action="project.limits_changed")
    assert (limited["actor"], limited["key_name"], limited["address"]) == ("key", "admin", "127.0.0.1")
    assert limited["request_id"] == response.headers["x-request-id"]
    assert (lifted["actor"], lifted["key_id"], lifted["address"]) == ("operator", None, None)
    assert [lifted["details"][when]["max_gpus"] for when in ("before", "after")] == [4, None]

    assert actions(admin, project=lifted["project_name"]) == actions(owner)
    assert actions(stranger, project=project) == actions(owner, action="cluster") == []
    assert actions(admin, action="cluster")[:2] == ["cluster.created", "cluster.changed"]
    owner.with_new_key("member").refusal(403, "GET", "/v1/audit_events")


@pytest.mark.parametrize(
    "statement", ["UPDATE audit_events SET action = ''", "DELETE FROM audit_events", "TRUNCATE audit_events"]
)
def test_the_database_lets_no_event_be_altered(audited, statement, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        sql(audited.database_url, statement)
    assert "audit_events is append-only" in capfd.readouterr().err
