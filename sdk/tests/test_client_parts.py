"""What the client does without a service: its settings, its answers and its package."""

import copy
import io
import json
import os
import pickle
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path

import pytest

import tunery
from tunery import config, types
from tunery._local import below
from tunery._retries import back_off, retry_after
from tunery._sse import Frame, frames
from tunery._transfer import progress

SDK = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def no_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("TUNERY_URL", raising=False)
    monkeypatch.delenv("TUNERY_API_KEY", raising=False)


def test_arguments_come_before_the_environment_and_that_before_the_login(monkeypatch):
    config.save_login("https://stored.test/v1/", " stored\n")
    assert config.resolve() == ("https://stored.test", "stored")
    monkeypatch.setenv("TUNERY_API_KEY", "set")
    assert config.resolve() == ("https://stored.test", "set")
    monkeypatch.setenv("TUNERY_URL", "https://set.test/tunery")
    assert config.resolve() == ("https://set.test/tunery", "set")
    assert config.resolve("http://given.test", "given") == ("http://given.test", "given")


def test_a_stored_key_is_private_and_only_for_its_own_address():
    config.save_login("https://one.test", "sk-one")
    path = config.save_login("https://two.test", "sk-two")
    assert path.stat().st_mode & 0o777 == 0o600
    assert [config.resolve(url).api_key for url in (None, "https://one.test/")] == ["sk-two", "sk-one"]
    assert "sk-" not in repr(config.resolve()) + repr(tunery.Client())
    with pytest.raises(tunery.NotConfigured, match="tunery login"):
        config.resolve("https://three.test")
    assert config.forget_login()
    assert not config.forget_login("https://two.test")
    assert config.resolve().api_key == "sk-one"


@pytest.mark.parametrize("damage", ["", "[]", '{"logins": [1]}', '{"logins": [{}]}'])
def test_a_damaged_login_is_named_and_the_next_replaces_it(damage):
    config.save_login("https://one.test", "old").write_text(damage)
    with pytest.raises(tunery.NotConfigured, match=r"login\.json"):
        tunery.Client()
    assert config.resolve("https://one.test", "given").api_key == "given"
    config.save_login("https://one.test", "new")
    assert config.resolve().api_key == "new"


@pytest.mark.parametrize(
    ("url", "key"),
    [
        (url, "sk")
        for url in ("host.test:80", "ftp://a.test", "http://", "http://a.test:x", "http://a.test/?q")
    ]
    + [("http://a.test", key) for key in ("sk-…", "two\nlines", " ")],
)
def test_an_unusable_address_or_key_is_refused_at_once(url, key):
    with pytest.raises(tunery.NotConfigured):
        tunery.Client(url, key)


def test_an_answer_keeps_what_a_newer_server_adds():
    sent = {
        "status": "hibernating",
        "compute": {"nodes": 2, "racks": [{"name": "r1"}]},
        "metadata": {"items": "3"},
        "samples": [{"prompt": "Hi"}],
    }
    job = types.Job(sent)
    assert (job.status, job.compute.racks[0].name, job.error) == ("hibernating", "r1", None)
    assert [type(job.compute), type(job.samples[0]), type(job.metadata)] == [
        types.JobCompute,
        types.Sample,
        dict,
    ]
    assert json.loads(json.dumps(job)) == sent == copy.deepcopy(job)
    with pytest.raises(AttributeError, match="stauts"):
        _ = job.stauts


def test_a_subclass_keeps_its_fields_types_on_the_oldest_python():
    code = (
        "import tunery\nclass Mine(tunery.types.Job): pass\nprint(Mine(compute={'nodes': 2}).compute.nodes)"
    )
    python = os.environ.get("TEST_SUPERVISOR_PYTHON", sys.executable)
    assert subprocess.check_output([python, "-B", "-c", code], cwd=SDK) == b"2\n"


def test_errors_and_jobs_cross_to_another_process_without_the_key():
    job = tunery.Job(
        tunery.Client("http://a.test", "sk-secret")._http, {"id": "job-1", "status": "cancelled"}
    )
    for error in tunery.JobFailed(job), tunery.NotFound("No.", 404, "gone"), tunery.WaitTimedOut("Late."):
        again = pickle.loads(pickled := pickle.dumps(error))
        assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))
        assert b"sk-secret" not in pickled


def test_frames_are_whole_wherever_the_stream_is_cut():
    text = "é\u2028\x85 and more"
    sent = f":\n\nevent: log\r\nid: 7\r\ndata: {text}\r\n\r\ndata:a\ndata:  b\n\nid: 8\ndata: half\n".encode()
    for stride in range(1, len(sent)):
        chunks = (sent[at : at + stride] for at in range(0, len(sent), stride))
        assert list(frames(chunks)) == [Frame("log", "7", text), Frame("message", None, "a\n b")]


def test_pauses_grow_to_a_bound_and_retry_after_is_read_in_both_forms():
    assert back_off(0) <= 0.25 < back_off(3) <= 2 < back_off(10**6) <= 8
    assert [retry_after(text) for text in ("2", "-1", "soon", None)] == [2, 0, None, None]
    assert 3000 < retry_after(formatdate(time.time() + 3600, usegmt=True)) <= 3600


@pytest.mark.parametrize(
    "path", ["../x", "a/../../x", "/etc/x", "a//x", "", "a/.", "a\0", "out/x", "out/a/x"]
)
def test_no_path_leads_out_of_a_target(tmp_path, path):
    (target := tmp_path / "target").mkdir()
    (target / "out").symlink_to(tmp_path)
    assert below(target, "a/..b") == target / "a/..b"
    with pytest.raises(tunery.TransferFailed):
        below(target, path)


@pytest.mark.parametrize(
    ("terminal", "shown", "drawn"), [(True, None, True), (False, None, False), (True, False, False)]
)
def test_bars_are_drawn_only_on_a_terminal(monkeypatch, terminal, shown, drawn):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    with progress.Progress("data.csv", 100, shown) as bar:
        bar.add(40)
        bar.back_to(10)
    assert ("data.csv:  40%" in screen.getvalue(), bool(screen.getvalue())) == (drawn, drawn)


def test_importing_the_package_or_its_job_helpers_brings_in_no_client():
    code = "import sys, tunery.job; from tunery import job, NotFound; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-S", "-c", code], cwd=SDK, text=True).split()
    assert {"httpx", "yaml", "tqdm", "argcomplete", "tunery._http", "tunery.types"}.isdisjoint(loaded)


def test_every_name_that_the_package_offers_is_there():
    offered = [name for name in dir(tunery) if not name.startswith("_")]
    assert {"Client", "NotFound", "types"} < set(offered)
    assert all(getattr(tunery, name) is not None for name in offered)
    assert not hasattr(tunery, "Nothing")
