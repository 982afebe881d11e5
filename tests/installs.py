"""Each way to install, from a clean folder outside the checkout. `tests/run-installs` runs these."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import commands, sites, tuneryd

CHECKOUT = Path(__file__).parents[1]
DOWNLOADS = "uv-cache", "conda", "models"


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def pip_install(folder, what):
    """Into a new environment, whose `bin` it gives."""
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", "--quiet", what)
    return folder / "env/bin"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What is committed, and nothing else."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "--quiet", CHECKOUT, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(clone / "deploy/build-wheel", folder)
    (built,) = folder.glob("tuneryd-*manylinux*_2_17_*.whl")
    return built


@pytest.fixture
def empty_cache():
    """But for what would be downloaded again. Beside the real one, so that files can be linked from it."""
    real = Path(os.environ["TUNERY_CACHE_DIR"])
    folder = real / "tests/empty-cache"
    run("rm", "-rf", folder)
    folder.mkdir()
    for name in DOWNLOADS:
        (real / name).mkdir(exist_ok=True)
        (folder / name).symlink_to(real / name)
    yield folder
    run("rm", "-rf", folder)


def run_the_demo(folder, **settings):
    with tuneryd.standalone(folder, "--demo", RUST_LOG="warn", **settings) as up:
        up.api.wait_for("The service stays up", timeout=1800)
        assert "TUNED" in up.api.output() and "The demo failed" not in up.api.output(), up.api.output()
        (job,) = up.client.every("/v1/jobs")
        assert job["status"] == "succeeded"
        assert up.client.http.get(f"/jobs/{job['id']}").raise_for_status().text.count(job["id"])
        assert up.client.http.get("/static/any/portal.css").is_success


def test_cargo_installs_from_git(clone, tmp_path, monkeypatch):
    run("cargo", "install", "--quiet", "--locked", "--git", clone.as_uri(), "--root", tmp_path, "tuneryd")
    monkeypatch.setenv("TUNERYD", str(tmp_path / "bin/tuneryd"))
    run_the_demo(tmp_path)


def test_the_wheel_brings_its_own_postgresql_and_runtime(wheel, tmp_path, empty_cache, monkeypatch):
    monkeypatch.setenv("TUNERYD", str(pip_install(tmp_path, wheel) / "tuneryd"))
    run_the_demo(tmp_path, TUNERY_POSTGRES="conda-forge", TUNERY_CACHE_DIR=str(empty_cache))
    assert list(empty_cache.glob("postgresql-*/bin/postgres"))


def test_the_wheels_worker_runs_on_glibc_2_17(wheel, service, tmp_path, monkeypatch):
    old, program = Path(os.environ["TEST_OLD_GLIBC"]), pip_install(tmp_path, wheel) / "tuneryd"
    loader = shlex.join(map(str, [old / "ld-linux-x86-64.so.2", "--library-path", old, program]))
    (script := tmp_path / "on-old-glibc").write_text(f'#!/bin/sh\nexec {loader} "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("TUNERYD", str(script))
    commands.allow(service.client, service.cluster)
    with service.new_worker(SimpleNamespace(account=None, env={}), profile={"backend": "local"}) as worker:
        assert "libc-2.17.so" in Path(f"/proc/{worker.pid}/maps").read_text()
        sites.cluster_when(service.client, "online")
        job_id = commands.start(service.client, "echo $((6 * 7))")
        service.client.wait(job_id)
        assert "42" in service.client.log(job_id).split()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_sdk_installs(source, clone, service, tmp_path):
    if source == "wheel":
        run(pip_install(tmp_path / "builder", "pip") / "pip", "wheel", "--quiet", "--no-deps", clone / "sdk")
        (what,) = tmp_path.glob("tunery-*-py3-none-any.whl")
    else:
        what = f"git+{clone.as_uri()}#subdirectory=sdk"
    env = tuneryd.environment(TUNERY_URL=service.client.url, TUNERY_API_KEY=service.client.key)
    listed = run(pip_install(tmp_path, what) / "tunery", "clusters", "--json", env=env)
    assert service.cluster in json.dumps(json.loads(listed))
