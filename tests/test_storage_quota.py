"""A project's storage quota, and the bounds on what a job writes into the database."""

import itertools
import os

import pytest

from harness import accounting, tuneryd, web, wire
from harness.client import Client
from harness.servers import sql

KIB = 1024
QUOTA, KEPT = 100 * KIB, 64 * KIB


@pytest.fixture(scope="module")
def tight(tmp_path_factory, postgres):
    settings = {f"TUNERY_JOB_{kind}_BYTES": str(KEPT) for kind in ("LOG", "EVENT", "METRIC", "TELEMETRY")}
    settings |= {"DATABASE_URL": postgres.new_database(), "TUNERY_OUTBOUND_ALLOW": "127.0.0.1/32"}
    with tuneryd.standalone(tmp_path_factory.mktemp("tight"), **settings) as up:
        up.database_url = settings["DATABASE_URL"]
        yield up


@pytest.fixture
def limited(tight):
    client = tight.client.in_new_project()
    tight.client.post(f"/v1/projects/{accounting.project_id(client)}", max_stored_bytes=QUOTA)
    return client


def refused(client, path, **options):
    response = client.http.post(path, **options)
    assert (response.status_code, response.headers.get("x-should-retry")) == (429, "false"), response.text
    assert response.json()["error"]["code"] == "storage_quota_exceeded"


def store(client, size):
    return client.upload(os.urandom(size), purpose="user_data").id


def test_an_upload_is_refused_as_its_bytes_come_and_deleting_makes_room(limited):
    file = store(limited, QUOTA)
    endless = wire.begin_upload(limited, 1 << 30)
    endless.sendall(bytes(KIB))
    assert wire.answer(endless)[0] == 429
    limited.openai.files.delete(file)
    store(limited, QUOTA)


def test_uploads_that_each_fit_cannot_pass_the_quota_together(limited):
    size = QUOTA // 2
    uploads = [wire.begin_upload(limited, size) for _ in range(5)]
    for connection in uploads:
        connection.sendall(os.urandom(size))
    for connection in uploads:
        connection.sendall(wire.FORM_END)
    assert sorted(wire.answer(connection)[0] for connection in uploads) == [200, 200, 429, 429, 429]
    assert accounting.stored(limited) == QUOTA


def test_an_upload_in_parts_has_its_room_set_aside(limited):
    new = {"filename": "a", "purpose": "user_data"}
    refused(limited, "/v1/uploads", json={"bytes": QUOTA + 1, **new})
    upload = limited.post("/v1/uploads", bytes=QUOTA, **new)["id"]
    refused(limited, "/v1/files", data={"purpose": "user_data"}, files={"file": b"x"})
    part = limited.openai.uploads.parts.create(upload, data=bytes(QUOTA))
    refused(limited, f"/v1/uploads/{upload}/parts", files={"data": b"x"})
    file = limited.post(f"/v1/uploads/{upload}/complete", part_ids=[part.id])["file"]
    assert (limited.settled(file["id"]).status, accounting.stored(limited)) == ("processed", QUOTA)


def test_imports_and_workspaces_are_held_to_it(limited):
    with web.Site() as site:
        site.pages["/large"] = web.Page(bytes(QUOTA + 1))
        file = limited.settled(
            limited.post("/v1/files/imports", url=f"{site.url}/large", purpose="user_data")["id"]
        )
    assert file.status == "error" and f"may store {QUOTA} bytes" in file.status_details
    contents = "/v1/workspaces/code/contents"
    limited.http.post(contents, content=accounting.pack(os.urandom(60 * KIB))).raise_for_status()
    refused(limited, contents, content=accounting.pack(os.urandom(60 * KIB)))


def test_a_jobs_results_are_kept_whatever_the_quota_but_no_new_job_starts(tight):
    project = tight.client.post("/v1/projects", name="makers")["id"]
    key = tuneryd.run(
        "admin", "create-key", "a", "--project", project, "--instance-admin", DATABASE_URL=tight.database_url
    )
    client = Client(tight.client.url, key.stdout.strip())
    client.post(f"/v1/projects/{project}", max_stored_bytes=QUOTA)
    job = client.wait(accounting.command(client, f"head -c {2 * QUOTA} /dev/zero > outputs/large"))["id"]
    assert client.artifacts(job)["outputs/large"]["bytes"] == 2 * QUOTA
    refused(client, "/v1/jobs", json={"command": "true"})
    client.http.delete(f"/v1/jobs/{job}").raise_for_status()
    accounting.command(client, "true")


NOISE = """
import json, os, time
run = os.environ["TUNERY_RUN_FOLDER"]
os.makedirs(f"{run}/telemetry", exist_ok=True)
events, telemetry = (open(f"{run}/{name}.jsonl", "a", 1) for name in ("events", "telemetry/node-0"))
def write(file, **fields):
    file.write(json.dumps({"time": time.time(), **fields}) + "\\n")
for step in range(1, 6001):
    print("line", step, "." * 100)
    write(events, type="metrics", step=step, values={"loss": 1 / step, "trained_tokens": 1e30})
    write(events, type="message", level="info", message=f"said {step}")
    if step % 500 == 0:
        write(events, type="metrics", step=step, values={"accuracy": step})
    write(telemetry, **{f"never twice {step}": 1})
"""


def test_a_noisy_job_runs_on_and_its_record_stays_within_bounds(tight):
    client = tight.client
    job = client.wait(accounting.python(client, NOISE))["id"]

    sizes = f"""SELECT kind, sum(128 + length(concat(text, data))) FROM job_events
                WHERE job_id = '{job}' AND attempt IS NOT NULL GROUP BY kind"""
    held = {
        kind: int(size) for kind, size in (row.split("|") for row in sql(tight.database_url, sizes).split())
    }
    assert max(held["message"], held["metrics"], held["telemetry"]) <= KEPT
    assert held["log"] < 260 * KIB, "one stretch is kept whole"

    messages = client.messages(job)
    notes = [message.split(" have outgrown")[0] for message in messages if "outgrown" in message]
    assert sorted(notes) == [
        f"The job's {what}" for what in ("logs", "messages", "metrics", "system readings")
    ]
    assert "said 6000" in messages and "said 1" not in messages
    assert "line 6000 " in client.log(job)
    whole = client.http.get(f"/v1/jobs/{job}/artifacts/logs/attempt-2/node-0.log").text
    assert "line 1 " in whole

    points = client.metrics(job)
    assert [point["step"] for point in points if "accuracy" in point["data"]] == list(range(500, 6001, 500))
    steps = [point["step"] for point in points if "loss" in point["data"]]
    assert (steps[0], steps[-1]) == (1, 6000)
    assert max(later - earlier for earlier, later in itertools.pairwise(steps)) <= 200
    assert accounting.total(client, project="default")["trained_tokens"] == 0
