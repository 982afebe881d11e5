import hashlib
import json

import pytest

from tunery import job


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(job, "_saved_steps", set())


@pytest.fixture
def run_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNERY_RUN_FOLDER", str(tmp_path))
    return tmp_path


def events(run_folder):
    return [json.loads(line) for line in (run_folder / "events.jsonl").read_text().splitlines()]


def test_outside_a_job_nothing_is_left_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job.log(step=1, loss=0.5)
    job.message("hello")
    with job.checkpoint(1) as folder:
        (folder / "weights").write_text("w")
    assert (job.resume_dir(), job.life_state(), job.should_suspend()) == (None, 0, False)
    assert not folder.exists()
    assert not list(tmp_path.iterdir())


def test_a_value_that_is_not_finite_becomes_a_warning(run_folder):
    job.log(step=3, loss=float("nan"), accuracy=0.5, tokens=7)
    metrics, warning = events(run_folder)
    assert (metrics["step"], metrics["values"]) == (3, {"accuracy": 0.5, "tokens": 7})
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


def test_a_failed_save_never_counts_and_the_retry_starts_empty(run_folder):
    with pytest.raises(OSError, match="disk"), job.checkpoint(5) as folder:
        (folder / "half").write_text("x")
        raise OSError("disk")
    assert not (folder / "manifest.json").exists()
    with job.checkpoint(5) as folder:
        assert not list(folder.iterdir())


def test_a_committed_checkpoint_is_never_replaced(run_folder):
    with job.checkpoint(5) as folder:
        (folder / "weights").write_text("first")
    with pytest.raises(ValueError, match="already saved"), job.checkpoint(5):
        pass
    assert (folder / "weights").read_text() == "first"


def test_a_link_in_a_checkpoint_is_refused(run_folder):
    with pytest.raises(ValueError, match="only plain files"), job.checkpoint(5) as folder:
        (folder / "weights").symlink_to(run_folder)
    assert not (folder / "manifest.json").exists()
