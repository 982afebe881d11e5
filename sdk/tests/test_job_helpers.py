import hashlib
import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tunery import job

PATIENCE_SECONDS = 60


@pytest.fixture
def run_folder(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.setenv("TUNERY_RUN_FOLDER", str(tmp_path / "run"))
    return tmp_path / "run"


@pytest.fixture
def node_folder(tmp_path, run_folder, monkeypatch):
    (tmp_path / "node").mkdir()
    monkeypatch.setenv("TUNERY_NODE_FOLDER", str(tmp_path / "node"))
    return tmp_path / "node"


@pytest.fixture
def start_ranks(run_folder, node_folder):
    started = []

    def start(script, count):
        for rank in range(count):
            env = {
                "PYTHONPATH": str(Path(__file__).parents[1]),
                "TUNERY_RUN_FOLDER": str(run_folder),
                "TUNERY_NODE_FOLDER": str(node_folder),
                "RANK": str(rank),
                "LOCAL_RANK": str(rank % 2),
                "WORLD_SIZE": str(count),
            }
            command = [sys.executable, "-S", "-c", f"import os, time\nfrom tunery import job\n{script}"]
            started.append(subprocess.Popen(command, env=env, cwd=run_folder, stderr=subprocess.PIPE))
        return started

    yield start
    for process in started:
        process.kill()
        process.communicate()


def events(run_folder, *kinds):
    every = [json.loads(line) for line in (run_folder / "events.jsonl").read_text().splitlines()]
    return [event for event in every if not kinds or event["type"] in kinds]


def saved_steps(run_folder):
    return sorted(int(folder.name.split("-")[1]) for folder in run_folder.glob("checkpoints/*"))


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def write_weights(folder):
    (folder / "weights").write_text("w")


@pytest.fixture(params=["at once", "in the background"])
def save(request):
    def save(step, write=write_weights, **details):
        if request.param == "at once":
            with job.checkpoint(step, **details) as folder:
                write(folder)
        else:
            with job.background_checkpoints() as checkpoints:
                checkpoints.save(step, lambda: write, **details)

    return save


def test_outside_a_job_nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job.log(step=1, loss=0.5)
    job.message("hello")
    with job.checkpoint(1) as folder:
        (folder / "weights").write_text("w")
    with job.background_checkpoints() as checkpoints:
        checkpoints.save(2, lambda: write_weights)
    job.progress()
    assert not job.should_checkpoint()
    assert (job.resume_dir(), job.life_state(), job.should_suspend()) == (None, 0, False)
    assert not folder.exists()
    assert not list(tmp_path.iterdir())


def test_a_value_that_is_not_finite_becomes_a_warning(run_folder):
    job.log(step=3, loss=float("nan"), accuracy=0.5, tokens=7)
    metrics, warning = events(run_folder, "metrics", "message")
    assert (metrics["step"], metrics["values"]) == (3, {"accuracy": 0.5, "tokens": 7, "loss": "NaN"})
    assert (warning["level"], warning["message"]) == ("warn", "Step 3 has no finite value for loss.")


def test_only_rank_0_writes_events(run_folder, monkeypatch):
    job.message("from 0")
    monkeypatch.setenv("RANK", "1")
    job.message("from 1")
    assert [event["message"] for event in events(run_folder)] == ["from 0"]


def test_a_checkpoint_is_committed_by_its_manifest_and_can_be_resumed(run_folder, monkeypatch):
    with job.checkpoint(5, life_state=2, metrics={"loss": 0.25}) as folder:
        (folder / "model").mkdir()
        (folder / "model" / "weights").write_bytes(b"abc")
        assert not (folder / "manifest.json").exists()
    assert json.loads((run_folder / "checkpoints/step-5/manifest.json").read_text()) == {
        "step": 5,
        "life_state": 2,
        "metrics": {"loss": 0.25},
        "files": [{"path": "model/weights", "bytes": 3, "sha256": hashlib.sha256(b"abc").hexdigest()}],
    }
    monkeypatch.setenv("TUNERY_RESUME_DIR", str(folder))
    assert (job.resume_dir(), job.life_state()) == (folder, 2)


def test_a_failed_save_leaves_nothing_and_can_be_retried(run_folder, save):
    def write_half(folder):
        (folder / "half").write_text("x")
        raise OSError("disk")

    with pytest.raises(OSError, match="disk"):
        save(5, write_half)
    assert saved_steps(run_folder) == []
    save(5)
    assert {path.name for path in run_folder.glob("checkpoints/step-5/*")} == {"manifest.json", "weights"}
    assert [event["step"] for event in events(run_folder, "saved")] == [5]


def test_a_committed_checkpoint_is_never_replaced(run_folder, save):
    save(5)
    with pytest.raises(ValueError, match="already saved"):
        save(5, lambda folder: (folder / "weights").write_text("second"))
    assert (run_folder / "checkpoints/step-5/weights").read_text() == "w"


@pytest.mark.parametrize("step", [-1, 4, 2**32])
def test_a_step_that_could_never_be_resumed_from_is_refused(run_folder, save, step):
    save(5)
    with pytest.raises(ValueError, match="step"):
        save(step)
    assert saved_steps(run_folder) == [5]


def test_a_link_in_a_checkpoint_is_refused(run_folder):
    with pytest.raises(ValueError, match="only plain files"), job.checkpoint(5) as folder:
        (folder / "weights").symlink_to(run_folder)
    assert not (folder / "manifest.json").exists()


def test_the_first_step_is_announced_once_and_each_call_shows_progress(run_folder, node_folder):
    job.progress()
    assert {path.name for path in node_folder.iterdir()} == {"progress-0"}
    for call in job.should_suspend, job.should_checkpoint, lambda: job.log(1, loss=1):
        (node_folder / "progress-0").unlink()
        call()
        assert (node_folder / "progress-0").exists() and (node_folder / "stepping-0").exists()
    assert [event["type"] for event in events(run_folder)] == ["training", "metrics"]
    with job.checkpoint(1):
        assert (node_folder / "saving-0").exists()
        (node_folder / "progress-0").unlink()
    assert (node_folder / "progress-0").exists() and not (node_folder / "saving-0").exists()


def test_pace_and_stall_follow_the_clock(run_folder, node_folder, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    for gap in 50, 3, 7, 2:
        now[0] += gap
        job.should_suspend()
    go_on = threading.Event()

    def snapshot():
        now[0] += 1
        return lambda folder: go_on.wait(PATIENCE_SECONDS)

    with job.background_checkpoints() as checkpoints:
        checkpoints.save(1, snapshot)
        now[0] += 20
        go_on.set()
    assert json.loads((node_folder / "pace").read_text()) == {"step_seconds": 7, "save_seconds": 21}
    assert [event["seconds"] for event in events(run_folder, "saved")] == [1]


def test_each_rise_of_the_save_count_is_answered_once(node_folder):
    assert not job.should_checkpoint()
    for count in 1, 3:
        (node_folder / "save-requested").write_text(str(count))
        assert not job.should_suspend()
        assert [job.should_checkpoint(), job.should_checkpoint()] == [True, False]


def test_a_rank_prints_its_stacks_when_asked_and_lives_on(run_folder, node_folder, start_ranks):
    [rank] = start_ranks("while not job.should_suspend(): time.sleep(0.01)", 1)
    until(lambda: list(node_folder.glob("pid-*")))
    rank.send_signal(signal.SIGUSR2)
    assert b"most recent call first" in rank.stderr.readline()
    (node_folder / "suspend-requested").touch()
    assert rank.wait(PATIENCE_SECONDS) == 0


def test_the_newest_ten_and_the_best_are_kept(run_folder, save):
    for step in range(1, 15):
        save(step, metrics={"full_valid_loss": abs(step - 2)} if step % 2 == 0 else {})
    assert saved_steps(run_folder) == [2, *range(5, 15)]
    assert not list(run_folder.glob("discarded-*"))


def test_the_worker_may_take_a_checkpoint_the_moment_it_has_a_manifest(
    run_folder, tmp_path, save, monkeypatch
):
    replace = Path.replace

    def replace_and_take(draft, path):
        replace(draft, path)
        path.parent.rename(tmp_path / "taken")

    monkeypatch.setattr(Path, "replace", replace_and_take)
    save(1)
    assert (tmp_path / "taken/manifest.json").exists()
    assert saved_steps(run_folder) == []


def test_a_removed_run_folder_is_never_brought_back(run_folder, save):
    def write_as_libraries_do(folder):
        shutil.rmtree(run_folder)
        folder.mkdir(parents=True)
        write_weights(folder)

    for call in lambda: save(1, write_as_libraries_do), lambda: save(2), lambda: job.log(1), job.outputs_dir:
        with pytest.raises(FileNotFoundError):
            call()
        assert not run_folder.exists()


@pytest.mark.parametrize("what", ["another save", "suspend", "a failure", "the end"])
def test_a_save_in_flight_is_waited_for(run_folder, node_folder, what):
    went_on, seen = threading.Event(), []

    def write_once_waited_for(folder):
        assert went_on.wait(PATIENCE_SECONDS)
        until((node_folder / "saving-0").exists)
        seen.append((saved_steps(run_folder), (node_folder / "suspended").exists()))

    with suppress(SystemExit, KeyError), job.background_checkpoints() as checkpoints:
        checkpoints.save(1, lambda: write_once_waited_for)
        assert job.poll().still_saving
        went_on.set()
        if what == "another save":
            checkpoints.save(2, lambda: write_weights)
        elif what == "suspend":
            job.suspend()
        elif what == "a failure":
            raise KeyError
    assert seen == [([1], False)]
    assert (run_folder / "checkpoints/step-1/manifest.json").exists()


def test_an_error_in_the_background_stops_training_without_another_save(run_folder):
    with pytest.raises(OSError, match="No space left"), job.background_checkpoints() as checkpoints:
        checkpoints.save(1, lambda: lambda folder: Path("/dev/full").write_text("w"))
        until(job.progress)


def test_several_ranks_write_shards_in_the_background(run_folder, start_ranks):
    script = """
def write(folder):
    (folder / f"shard-{job.rank()}").write_text("x")
with job.background_checkpoints() as checkpoints:
    for step in 1, 2:
        checkpoints.save(step, lambda: write if job.rank() in (1, 3) else None)
assert os.path.exists("checkpoints/step-2/manifest.json")
"""
    assert [rank.wait(PATIENCE_SECONDS) for rank in start_ranks(script, 4)] == [0] * 4
    for step in 1, 2:
        manifest = json.loads((run_folder / f"checkpoints/step-{step}/manifest.json").read_text())
        assert [file["path"] for file in manifest["files"]] == ["shard-1", "shard-3"]


def test_a_failing_rank_stays_until_another_has_finished_the_save(run_folder, start_ranks):
    script = """
def write(folder):
    flags = os.environ["TUNERY_NODE_FOLDER"]
    while not (os.path.exists("failing") and os.path.exists(f"{flags}/saving-1")):
        time.sleep(0.01)
with job.background_checkpoints() as checkpoints:
    checkpoints.save(1, lambda: write if job.rank() == 0 else None)
    if job.rank() == 1:
        open("failing", "w")
        raise KeyError
"""
    assert start_ranks(script, 2)[1].wait(PATIENCE_SECONDS) == 1
    assert (run_folder / "checkpoints/step-1/manifest.json").exists()
