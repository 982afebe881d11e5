"""Each thing that happens is announced, once, under `up` with a second API process beside it."""

import shlex

import pytest

from harness import lessons, profiles, servers, tuneryd
from harness.client import Client
from harness.receiver import HOST, Endpoint, Receiver
from harness.waiting import until

# Its first life suspends itself, its second waits to be paused, and its third ends.
THREE_LIVES = """
import time
from tunery import job
life = job.life_state() + 1
while life == 2 and not job.should_suspend():
    time.sleep(0.05)
if life < 3:
    with job.checkpoint(life, life_state=life) as folder:
        (folder / "state").write_text("saved")
    job.suspend()
"""


@pytest.fixture(scope="module")
def pair(tmp_path_factory, postgres, hub):
    folder, other = tmp_path_factory.mktemp("pair"), tmp_path_factory.mktemp("second")
    (folder / "local.toml").write_text(profiles.toml({"pretend_gpus": True, "default_gpus_per_node": 0}))
    settings = {
        "HF_ENDPOINT": hub.url,
        "DATABASE_URL": postgres.new_database(),
        "TUNERY_OUTBOUND_ALLOW": f"{HOST}/32",
        "TUNERY_WORKER_SILENCE_SECONDS": "1",
    }
    with tuneryd.standalone(folder, TUNERY_LOCAL_PROFILE=str(folder / "local.toml"), **settings) as setup:
        settings["TUNERY_SECRET_KEY"] = (setup.data_dir / "secret.key").read_text().strip()
        settings["TUNERY_STORAGE_URL"] = (setup.data_dir / "objects").as_uri()
        with tuneryd.api_process(other, ["serve"], **settings)[0]:
            setup.database_url = settings["DATABASE_URL"]
            yield setup


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as running:
        yield running


@pytest.fixture
def client(pair):
    return pair.client


@pytest.fixture(scope="module")
def webhook(pair, receiver):
    return Endpoint(pair.client, receiver)


def types(story):
    return [event_type for event_type, _ in story]


def test_a_command_tells_of_its_starts_checkpoints_interruption_pause_and_end(client, webhook):
    command = shlex.join(["python", "-c", THREE_LIVES])
    job_id = client.post("/v1/jobs", command=command, name="lives", experiment="cats")["id"]
    until(lambda: types(webhook.story(job_id)).count("command.job.started") == 2)
    client.post(f"/v1/jobs/{job_id}/pause")
    client.post(f"/v1/jobs/{job_id}/pause")
    client.post(f"/v1/jobs/{job_id}/resume")
    client.wait(job_id)

    story = webhook.story(job_id)
    lives = "started checkpoint_saved interrupted  started paused checkpoint_saved  started succeeded"
    assert types(story) == [f"command.job.{news}" for news in lives.split()]
    facts = [data for _, data in story]
    assert facts[0]["nodes"] == client.runs(job_id)[0]["nodes"]
    assert (facts[1]["step"], facts[2]["outcome"], facts[4]["cause"]) == (1, "suspended", "pause")
    assert facts[5]["checkpoint_id"] == client.get(f"/v1/jobs/{job_id}/checkpoints")["data"][0]["id"]
    assert all(data["experiment"] == "cats" and data["message"].startswith("lives (") for data in facts)


def test_commands_that_fail_or_are_cancelled_say_so(client, webhook):
    failed, cancelled = (client.post("/v1/jobs", command=text)["id"] for text in ["exit 3", "sleep 600"])
    for _ in range(2):
        client.post(f"/v1/jobs/{cancelled}/cancel")
    client.wait(failed, "failed")
    assert types(webhook.story(failed)) == ["command.job.started", "command.job.failed"]
    assert webhook.story(failed)[-1][1]["error_code"] == "command_failed"
    assert types(webhook.story(cancelled)) in (
        ["command.job.cancelled"],
        ["command.job.started", "command.job.cancelled"],
    )


def test_files_and_fine_tunes_that_get_nowhere_say_so(client, webhook):
    good, bad = client.upload(lessons.LESSONS).id, client.upload(b"\0\1\2").id
    assert (types(webhook.story(good)), types(webhook.story(bad))) == (["file.processed"], ["file.failed"])
    assert client.settled(bad).status_details in webhook.story(bad)[0][1]["message"]

    job_id = client.post("/v1/fine_tuning/jobs", **lessons.request(good))["id"]
    client.openai.fine_tuning.jobs.pause(job_id)
    client.openai.fine_tuning.jobs.cancel(job_id)
    assert types(webhook.story(job_id)) == ["fine_tuning.job.paused", "fine_tuning.job.cancelled"]

    with Receiver() as source:
        source.answer = source.hang
        awaited = client.post("/v1/files/imports", url=f"{source.url}/data.jsonl")["id"]
        job_id = client.post("/v1/fine_tuning/jobs", **lessons.request(awaited))["id"]
    code = client.wait(job_id, "failed")["error"]["code"]
    [(event_type, data)] = webhook.story(job_id)
    assert (event_type, data["error_code"]) == ("fine_tuning.job.failed", code)


def test_a_budget_that_is_nearly_spent_is_announced_once_a_month_for_each_size(pair, client, webhook):
    job_id = client.post("/v1/jobs", command="sleep 1", compute={"gpus_per_node": 1})["id"]
    project = client.wait(job_id)["organization_id"]
    spent = client.get(f"/v1/projects/{project}")["gpu_hours_this_month"]
    first, second = spent / 0.81, spent / 0.9

    client.post(f"/v1/projects/{project}", gpu_hours_per_month=spent / 0.79)
    await_another_look(client, webhook)
    client.post(f"/v1/projects/{project}", gpu_hours_per_month=first)
    webhook.wait("project.budget_nearly_spent")
    await_another_look(client, webhook)
    client.post(f"/v1/projects/{project}", gpu_hours_per_month=second)
    webhook.wait("project.budget_nearly_spent", 2)
    servers.sql(pair.database_url, "UPDATE announced_budgets SET month = month - interval '1 month'")
    webhook.wait("project.budget_nearly_spent", 3)
    told = [data for _, data in webhook.story(project)]
    assert [data["gpu_hours_per_month"] for data in told] == pytest.approx([first, second, second])
    assert told[0]["gpu_hours_this_month"] == pytest.approx(spent)


def fall_silent(client, webhook, cluster):
    """A worker calls once. Returns when that silence has been announced."""
    before = len(webhook.story(cluster["id"]))
    worker = Client(client.url, cluster["token"])
    worker.http.post("/worker/v1/sync", json={}, headers={"tunery-worker": "one.1"}).raise_for_status()
    until(lambda: len(webhook.story(cluster["id"])) > before)


def new_cluster(client):
    cluster = client.post("/v1/clusters", name=f"site-{len(client.every('/v1/clusters'))}")
    client.post(f"/v1/clusters/{cluster['id']}", grant=["default"])
    return cluster


def await_another_look(client, webhook):
    fall_silent(client, webhook, new_cluster(client))


def test_each_silence_is_announced_once_to_the_projects_that_use_the_cluster(client, webhook, receiver):
    outsider = Endpoint(client.in_new_project(), receiver)
    cluster, never_seen = new_cluster(client), new_cluster(client)
    fall_silent(client, webhook, cluster)
    await_another_look(client, webhook)
    fall_silent(client, webhook, cluster)
    story = webhook.story(cluster["id"])
    assert types(story) == ["cluster.worker_silent"] * 2
    assert story[1][1]["last_seen_at"] == client.get(f"/v1/clusters/{cluster['id']}")["last_seen_at"]
    assert outsider.story(cluster["id"]) == webhook.story(never_seen["id"]) == []
