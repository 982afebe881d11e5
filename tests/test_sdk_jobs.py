"""Following and steering jobs with the SDK."""

import json
import shlex
import signal
from contextlib import contextmanager
from itertools import pairwise

import pytest

import tunery
from harness import flaky, tuneryd

pytestmark = pytest.mark.usefixtures("own_home")
STREAM = "GET /v1/jobs/.*/stream"
# The first life saves at step 2, goes on to 4 and is suspended. The second does 3 and 4 again, differently.
TWO_LIVES = """
from tunery import job
life = 2 if job.resume_dir() else 1
for step in range(3, 6) if life == 2 else range(1, 5):
    job.log(step=step, loss=life / step)
    print("step", step, "é")
    if step == 2:
        with job.checkpoint(step) as folder:
            (folder / "state").write_text("two")
if life == 1:
    job.suspend()
(job.outputs_dir() / "a b#?%").mkdir()
(job.outputs_dir() / "a b#?%/é.txt").write_text("deep")
(job.outputs_dir() / "a").write_text("top")
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory, hub):
    with tuneryd.standalone(tmp_path_factory.mktemp("sdk"), HF_ENDPOINT=hub.url) as setup:
        yield setup


@pytest.fixture
def client(home):
    """On `up`, own code is for instance admins."""
    return home.client


@pytest.fixture(scope="module")
def finished(home):
    sdk = tunery.Client(home.client.url, home.client.key)
    return sdk.jobs.create(command=f"python -c {shlex.quote(TWO_LIVES)}", experiment="lives").wait(300)


@contextmanager
def held_job(sdk, folder):
    """It prints `before`, and `after` once the block has ended."""
    gate = shlex.quote(str(folder / "open"))
    try:
        yield sdk.jobs.create(
            command=f"echo before; until [ -e {gate} ]; do sleep 0.1; done; echo after | tee outputs/said"
        )
    finally:
        (folder / "open").touch()


def numbered(events):
    return [(event.type, event.id, event.data) for event in events if event.id]


def test_a_stream_that_keeps_breaking_has_no_gap_and_no_repeat(sdk, client, proxy, finished, monkeypatch):
    monkeypatch.setattr("tunery._stream.back_off", lambda *_, **__: 0)
    ending = flaky.answer(200, b'event: error\ndata: {"error": {}}\n\n')
    faults = [flaky.drop, flaky.answer(502, b"Bad gateway"), flaky.refuse(429, "too_many_streams"), ending]
    proxy.spoil(STREAM, *faults, *map(flaky.cut_after, range(1, 4000, 37)))
    events = list(sdk.jobs.get(finished.id).stream(timeout=120))
    assert len(proxy.seen(STREAM + ".*after")) > 10
    assert numbered(events) == [told for told in client.stream(finished.id) if told[1]]
    assert [event.type for event in events if not event.id] == ["status", "done"]
    assert "".join(event.data.text for event in events if event.type == "log").count("é") == 7

    later = finished.stream(after=events[3].id, logs=False)
    assert numbered(later) == numbered(event for event in events[4:] if event.type != "log")


def test_curves_follow_a_rewind(finished):
    curves = tunery.Curves()
    for event in finished.stream():
        curves.add(event)
        if event.type == "rewind":
            at_the_rewind = curves.series("loss")
    assert at_the_rewind == [(1, 1), (2, 1 / 2)]
    assert curves.series("loss") == [*at_the_rewind, (3, 2 / 3), (4, 2 / 4), (5, 2 / 5)]
    assert curves.series("loss") == tunery.Curves(finished.metrics()).series("loss")
    assert curves.latest()["loss"] == 2 / 5


def test_an_unknown_event_passes_through_and_a_lasting_refusal_is_raised(sdk, proxy, finished):
    job = sdk.jobs.get(finished.id)
    proxy.spoil(
        STREAM, flaky.answer(200, b"event: weather\ndata: [1]\n\n"), flaky.refuse(401, "invalid_api_key")
    )
    events = job.stream()
    assert next(events) == ("weather", [1], None)
    with pytest.raises(tunery.AuthenticationFailed):
        next(events)


def test_a_stream_goes_on_across_a_restart_of_the_service(home, client, tmp_path):
    sdk, events = tunery.Client(client.url, client.key), []
    with held_job(sdk, tmp_path) as job:
        stream = job.stream(timeout=300)
        while not any(event.type == "log" and "before" in event.data.text for event in events):
            events.append(next(stream))
        for wait in lambda: job.wait(0.3), lambda: list(job.stream(timeout=0.3)):
            with pytest.raises(tunery.WaitTimedOut):
                wait()
        home.api.stop(signal.SIGKILL)
        with pytest.raises(tunery.WaitTimedOut):
            job.wait(0.3)
        home.api.start()
    events += stream
    assert numbered(events) == [told for told in client.stream(job.id) if told[1]]
    assert (job.status, events[-1].data) == ("succeeded", job)
    statuses = [event.data for event in events if event.type == "status"]
    assert all(one != following for one, following in pairwise(statuses))


def test_a_job_is_steered_and_a_failure_is_raised(sdk, tmp_path):
    with held_job(sdk, tmp_path) as running:
        assert not running.wait(300, until=lambda job: job.status == "running").has_ended
        job = sdk.jobs.create(command="exit 3", inputs={"first": {"job": running.id}})
        assert job.pause().status == "paused" == sdk.jobs.list(status="paused", kind="command").first().status
        assert (job.change(name="new", priority="low").name, job.compute.priority) == ("new", "low")
        assert job.resume().status == "queued"
    with pytest.raises(tunery.JobFailed, match=job.id) as caught:
        job.wait(300)
    assert caught.value.job.error.code == "command_failed"
    assert job.wait(check=False).delete().deleted
    with pytest.raises(tunery.NotFound):
        job.wait()


def test_a_jobs_records(sdk, finished):
    assert [job.id for job in sdk.jobs.list(experiment="lives")] == [finished.id]
    _, first, second = finished.attempts()
    assert (first.outcome, second.outcome) == ("suspended", "completed")
    assert "".join(lines.text for lines in finished.logs(attempt=second.number, node=0)).count("step") == 3
    newest_first = finished.logs(search="STEP 3", order="desc", page_bytes=1)
    assert [(lines.attempt, lines.text) for lines in newest_first] == [
        (attempt.number, "step 3 é\n") for attempt in (second, first)
    ]
    assert finished.ledger().seconds.queued >= 0
    assert finished.events(limit=1).first().type == "message"
    assert json.loads(json.dumps(finished.refresh())) == sdk.request("GET", f"/v1/jobs/{finished.id}")


def test_artifacts_are_downloaded_all_by_folder_or_alone(sdk, proxy, finished, tmp_path):
    def texts(paths, folder):
        return {str(path.relative_to(folder)): path.read_text() for path in paths}

    job, deep = sdk.jobs.get(finished.id), "a b#?%/é.txt"
    assert texts(job.download(tmp_path / "1", "outputs/"), tmp_path / "1") == {"a": "top", deep: "deep"}
    assert set(texts(job.download(tmp_path / "2"), tmp_path / "2")) == {one.path for one in job.artifacts()}
    assert texts(job.download(tmp_path / "3", "outputs/a"), tmp_path) == {"3": "top"}
    assert texts(job.download(tmp_path, f"outputs/{deep}"), tmp_path) == {"é.txt": "deep"}
    assert job.read(f"outputs/{deep}") == b"deep"
    with pytest.raises(tunery.NotFound, match="logs, outputs"):
        job.download(tmp_path, "out")

    proxy.spoil("GET .*/artifacts[?]", flaky.altered(lambda page: page.replace(b'outputs/a"', b'../a"')))
    with pytest.raises(tunery.TransferFailed, match="outside"):
        job.download(tmp_path / "4")
    assert not (tmp_path / "4").exists()


def test_a_checkpoint_is_pinned_and_downloaded(sdk, tmp_path):
    gate = tmp_path / "open"
    script = f"""
import os, time
from tunery import job
with job.checkpoint(2) as folder:
    (folder / "state").write_text("two")
while not os.path.exists({str(gate)!r}):
    time.sleep(0.1)
"""
    job = sdk.jobs.create(command=f"python -c {shlex.quote(script)}")
    checkpoint = (
        job.wait(300, until=lambda job: job.checkpoints(all=True).first()).checkpoints(all=True).first()
    )
    assert job.save_checkpoint().pin(checkpoint.id).pinned
    gate.touch()
    job.wait(300).download_checkpoint(checkpoint.id, tmp_path / "saved")
    assert (tmp_path / "saved/state").read_text() == "two"


def test_environments_are_made_from_files(sdk, tmp_path):
    (tmp_path / "requirements.txt").write_text("peft\n", encoding="utf-16")
    (tmp_path / "environment.yml").write_text("dependencies: [python=3.11]\n")
    first = sdk.environments.create_from_file("lab", tmp_path / "requirements.txt", python="3.11")
    second = sdk.environments.create_from_file("lab", tmp_path / "environment.yml")
    assert (first.requirements, first.python, second.version, bool(second.conda)) == (
        "peft\n",
        "3.11",
        2,
        True,
    )
    assert list(sdk.environments.list(name="lab")) == [second, sdk.environments.get("lab@1")]
    assert list(sdk.environments.builds("lab")) == []
    assert sdk.environments.delete("lab").deleted
