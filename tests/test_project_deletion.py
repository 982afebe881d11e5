"""Deleting a project."""

import secrets
import signal
from datetime import UTC, datetime, timedelta

from harness import accounting, people, process_tree, sites, tuneryd
from harness.client import Client
from harness.lessons import LESSONS
from harness.scripted import parrot, said
from harness.servers import sql
from harness.serving import pin
from harness.waiting import until

# Any other table that names a project must go with it, by ON DELETE CASCADE.
OUTLIVE_IT = {"audit_events", "storage_levels", "usage"}
REMOVED_BY_HAND = {"blobs"}
NOT_CASCADING = """
    SELECT c.relname FROM pg_class c JOIN pg_attribute a ON attrelid = c.oid
        LEFT JOIN pg_constraint k ON conrelid = c.oid AND attnum = ANY(conkey)
            AND confrelid = 'projects'::regclass
    WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace AND NOT attisdropped
        AND (attname LIKE '%project_id%' OR k.oid IS NOT NULL) AND confdeltype IS DISTINCT FROM 'c'"""


def tables_naming(service, text):
    tables = sql(service.database_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'").split()
    looks = [f"SELECT '{table}' FROM {table} t WHERE t::text LIKE '%{text}%'" for table in tables]
    return set(sql(service.database_url, " UNION ".join(looks)).split())


def objects(s3, service, project):
    place = {"Bucket": service.bucket, "Prefix": f"objects/projects/{project}/"}
    found = [item["Key"] for item in s3.client.list_objects_v2(**place).get("Contents", [])]
    return [key for key in found + s3.unfinished(service.bucket) if project in key]


def test_no_table_that_refers_to_projects_is_forgotten_and_no_project_goes_by_mistake(service):
    assert set(sql(service.database_url, NOT_CASCADING).split()) == OUTLIVE_IT | REMOVED_BY_HAND

    admin, owner = service.client, service.client.in_new_project()
    [project] = owner.every("/v1/projects")
    path, confirmed = f"/v1/projects/{project['id']}", {"confirm": project["name"]}
    owner.refusal(403, "DELETE", path, params=confirmed)
    for params in {}, {"confirm": project["id"]}:
        assert admin.refusal(400, "DELETE", path, params=params)["code"] == "confirmation_required"
    admin.refusal(409, "DELETE", "/v1/projects/default", params={"confirm": "default"})
    own = Client(
        admin.url, service.admin("create-key", "own", "--project", project["id"], "--instance-admin")
    )
    own.refusal(409, "DELETE", path, params=confirmed)
    assert admin.http.delete(path, params=confirmed).json()["deleted"]
    admin.refusal(404, "GET", path)
    assert admin.post("/v1/projects", name=project["name"])["id"] != project["id"]


def test_a_busy_project_goes_whole_across_a_crash_and_its_account_stays(
    tmp_path, postgres, s3, hub, slurm, scripted
):
    settings = {"HF_ENDPOINT": hub.url, "TUNERY_SECRET_KEY": secrets.token_hex(16)}
    with tuneryd.apart(tmp_path, postgres, s3, **settings) as service:
        admin, worker = service.client, service.new_worker(slurm, profile=scripted.profile())
        person = people.Team(admin).add("owner")
        doomed, neighbour = people.key_of(person), admin.in_new_project()
        [project] = doomed.every("/v1/projects")
        accounting.open_to_own_code(admin, doomed)
        kept = neighbour.upload(LESSONS)
        with worker:
            sites.cluster_when(admin, "online")
            doomed.upload(LESSONS)
            doomed.post("/v1/secrets", name="token", value="hush")
            doomed.post("/v1/environments", name="tools", requirements="# none")
            doomed.post("/v1/uploads", bytes=9, filename="a", purpose="user_data", direct=True)
            upload = doomed.post("/v1/uploads", bytes=9, filename="b", purpose="user_data")["id"]
            doomed.openai.uploads.parts.create(upload, data=b"half")
            code = accounting.snapshot(doomed, "code", b"1")
            compute = {"gpus_per_node": 2, "cpus_per_node": 1}
            running = accounting.command(
                doomed, "echo 1 > outputs/a; echo begun; sleep 600", code=code, compute=compute
            )
            accounting.command(doomed, "true", inputs={"a": {"job": running}})
            doomed.post("/v1/model_aliases", name="a:b", model=parrot(doomed, "word"))
            [replica] = pin(doomed, compute={"cpus_per_node": 1})
            assert said(doomed, "a:b") == "word"
            until(lambda: "begun" in doomed.log(running) and accounting.total(doomed)["requests"])
        billed = doomed.job(running)["gpu_hours"]

        # With no worker to stop its work, the deletion cannot end.
        answer = admin.http.delete(f"/v1/projects/{project['name']}", params={"confirm": project["name"]})
        assert answer.json() == {"id": project["id"], "object": "project", "deleted": False}
        assert admin.get(f"/v1/projects/{project['id']}")["deleting"]
        doomed.refusal(401, "GET", "/v1/files")
        assert not people.works(person)
        assert objects(s3, service, project["id"])
        service.api.stop(signal.SIGKILL)
        service.api.start()
        with worker:
            until(
                lambda: tables_naming(service, project["id"]) <= OUTLIVE_IT | {"deleted_projects", "garbage"}
            )
        assert objects(s3, service, project["id"]) == []
        assert tables_naming(service, running) == {"audit_events"}
        until(
            lambda: (
                not slurm.run("squeue", "-h")
                and not process_tree.is_alive(scripted.start_of(replica["id"])["pid"])
            )
        )

        since = str(datetime.now(UTC).date() - timedelta(1))
        [account] = admin.every(
            "/v1/usage", group_by="project,user", project=project["name"], start_date=since
        )
        assert account["gpu_hours"] > billed > 0 and account["user"] == person.email
        assert (account["project"], account["requests"], account["stored_bytes"]) == (project["name"], 1, 0)
        assert admin.every("/v1/audit_events", project=project["name"])[0]["action"] == "project.deleted"
        assert neighbour.records(kept.id) == LESSONS
