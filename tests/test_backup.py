"""Backups of a service that holds one of everything, restored in each way."""

import json
import secrets
from types import SimpleNamespace

import httpx2
import pytest

from harness import backups, commands, tuneryd
from harness.backups import Place, fails, succeeds, table_digests
from harness.client import Client
from harness.holdings import Holdings
from harness.pretend_worker import PretendWorker
from harness.servers import sql
from harness.waiting import until
from harness.world import Caller, open_world

# What a restore is meant to change.
RENEWED = {"instance", "audit_events", "garbage", "_sqlx_migrations"}
AWKWARD = 'tab\t, line\n, back\\slash, \\N, \\., "é😀"'


def as_holder(url, caller):
    return Caller(httpx2.Client(base_url=url, trust_env=False, timeout=60), **caller.headers)


@pytest.fixture(scope="module")
def original(tmp_path_factory, postgres, s3):
    """Backed up, from a bucket to a bucket, and then gone."""
    folder = tmp_path_factory.mktemp("original")
    with open_world(folder, postgres, s3) as world:
        held, service = Holdings(world), world.service
        seen = backups.answers(held.keys["owner"], held.make_everything())
        service.api.stop()
    sql(
        service.database_url, f"UPDATE jobs SET status_detail = $${AWKWARD}$$ WHERE id = '{held.running_job}'"
    )
    place, key = f"s3://backups-{secrets.token_hex(4)}/nightly", service._settings["TUNERY_SECRET_KEY"]
    assert "is not in it" in succeeds("admin", "backup", place, **service._settings)
    return SimpleNamespace(
        held=held,
        seen=seen,
        place=place,
        key=key,
        service=service,
        digests=table_digests(service.database_url),
    )


def test_everything_comes_back_from_a_bucket_to_a_data_folder_and_back(original, tmp_path, postgres, s3):
    held, data, second = original.held, tmp_path / "data", tmp_path / "second"
    restore = ["admin", "restore", original.place, "--as", "replacement", "--data-dir", data]
    for key in {}, {"TUNERY_SECRET_KEY": "another" * 5}:
        assert "sealed under another key" in fails(*restore, **s3.env, **key)
    succeeds(*restore, TUNERY_SECRET_KEY=original.key, **s3.env)
    succeeds("admin", "backup", second, "--with-secret-key", "--data-dir", data)
    assert second.stat().st_mode & 0o077 == 0
    [key_file] = second.glob("*/secret.key")

    place = Place(tmp_path, postgres, s3, TUNERY_SECRET_KEY=key_file.read_text())
    place.admin("restore", second, "--as", "replacement")
    digests = table_digests(place.database_url)
    assert digests.keys() == original.digests.keys()
    assert {table for table in digests if digests[table] != original.digests[table]} <= RENEWED
    saved = {
        table["name"] for table in json.loads((second / "manifest.json").read_text())["backup"]["tables"]
    }
    assert saved == digests.keys() - {"_sqlx_migrations"}
    events = """SELECT md5(string_agg(e::text, '' ORDER BY id)) FROM audit_events e
        WHERE action <> 'instance.restored'"""
    rules = """SELECT md5(string_agg(rule, '' ORDER BY rule)) FROM (
        SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint
        UNION ALL SELECT tgname || tgenabled::text FROM pg_trigger WHERE NOT tgisinternal) AS rules (rule)"""
    for query in events, rules:
        assert place.sql(query) == sql(original.service.database_url, query)

    with place.serving(original.service.client.key) as admin:
        assert backups.answers(as_holder(admin.url, held.keys["owner"]), original.seen) == original.seen
        owner, worker = as_holder(admin.url, held.keys["owner"]), as_holder(admin.url, held.worker.caller)
        assert as_holder(admin.url, held.person).get("/v1/sessions")["data"]
        # An upload that was half done can be finished, which also takes a new blob's id.
        file = owner.post(f"/v1/uploads/{held.upload}/complete", json={"part_ids": [held.part]})["file"]["id"]
        until(lambda: owner.request("GET", f"/v1/files/{file}/content").content == b"notes")
        # The worker carries on with the attempt that it had.
        assert worker.get(f"/worker/v1/attempts/{held.attempt}/secrets") == {"WORD": "hush"}
        PretendWorker(worker).finish(held.attempt, {"outputs/done": b"done"})
        assert owner.get(f"/v1/jobs/{held.running_job}")["status"] == "succeeded"


def test_a_copy_touches_nothing_of_the_original_until_it_is_told_to(original, tmp_path, postgres, s3):
    held, place = original.held, Place(tmp_path, postgres, s3)
    # As on a hosted server, where nobody is a superuser.
    role, password, database = (
        f"owner_{secrets.token_hex(4)}",
        secrets.token_hex(8),
        place.database_url.split("/")[-1],
    )
    place.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{password}'; ALTER DATABASE {database} OWNER TO {role}")
    place.sql("REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC")
    place.settings["DATABASE_URL"] = f"postgres://{role}:{password}@{place.database_url.split('@')[1]}"
    place.admin("restore", original.place, "--as", "copy", "--without-secret-key")
    live = "SELECT id FROM attempts WHERE state <> 'ended'"
    assert not set(place.sql(live).split()) & set(sql(original.service.database_url, live).split())
    assert "another instance" in place.refusal("admin", "backup", original.place)

    with place.serving(original.service.client.key) as admin:
        owner, worker = as_holder(admin.url, held.keys["owner"]), as_holder(admin.url, held.worker.caller)
        assert worker.request("POST", "/worker/v1/sync", json={}).status_code == 401
        assert "restored copy" in owner.get(f"/v1/clusters/{held.cluster}")["status_detail"]
        assert owner.get(f"/v1/webhook_endpoints/{held.endpoint}")["enabled"] is False
        assert place.sql("SELECT count(*) FROM webhook_deliveries WHERE status = 'pending'") == "0"

        place.admin("maintenance", held.cluster, "--end")
        worker.headers["Authorization"] = (
            f"Bearer {place.admin('rotate-cluster-token', held.cluster).strip()}"
        )
        attempt = PretendWorker(worker).assigned(held.running_job)
        [point] = worker.get(f"/worker/v1/attempts/{attempt}")["resume_points"]
        assert (point["manifest"]["step"], point["stored"], point["kept_by"]) == (1, True, None)


def test_a_job_that_was_running_under_up_goes_on_from_its_checkpoint(tmp_path):
    old, new, place = tmp_path / "old", tmp_path / "new", tmp_path / "backup"
    for folder in old, new:
        folder.mkdir()
    script = """
import time
from tunery import job

if not job.resume_dir():
    with job.checkpoint(7) as folder:
        (folder / "state").write_text("as it was at step 7")
    time.sleep(600)
print((job.resume_dir() / "state").read_text())
"""
    with tuneryd.standalone(old) as up:
        job = commands.start(up.client, "python main.py", {"main.py": script})
        stored = "SELECT 1 FROM checkpoints WHERE stored"
        until(lambda: sql((up.data_dir / "postgres.url").read_text(), stored))
        succeeds("admin", "backup", place, "--with-secret-key", "--data-dir", up.data_dir)
        restore = ["admin", "restore", place, "--as", "replacement", "--data-dir"]
        assert "database is not empty" in fails(*restore, up.data_dir)
        up.client.post(f"/v1/jobs/{job}/cancel")
    succeeds(*restore, new / "data")
    assert (new / "data/secret.key").read_text() == (up.data_dir / "secret.key").read_text()
    with tuneryd.standalone(new) as restored:
        client = Client(restored.client.url, up.client.key)
        client.wait(job)
        assert "as it was at step 7" in client.log(job)
        ends = [(run["outcome"], run["resumed_from_step"]) for run in client.runs(job)]
        assert ends == [("lost", None), ("completed", 7)]
        assert backups.content(client, backups.keep(client, b"new")) == b"new"
