"""`tunery.job` with nothing else installed, and where the platform lacks what Linux has."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# Set this to try the oldest Python that is supported.
PYTHON = os.environ.get("TEST_SUPERVISOR_PYTHON", sys.executable)
AS_ON_WINDOWS = """
import concurrent.futures, faulthandler, hashlib, os, pathlib, shutil, signal, sys, tempfile
del signal.SIGUSR2, signal.SIGSTOP, faulthandler.register, os.register_at_fork
sys.platform = "win32"
sys.modules.update(fcntl=None, resource=None, pwd=None)
"""
SCRIPT = """
from tunery import job
assert (job.resume_dir(), job.life_state(), job.should_suspend()) == (None, 2, False)
job.log(1, loss=0.5)
with job.checkpoint(1) as folder:
    (folder / "state").write_text("1")
job.suspend()
"""


@pytest.mark.parametrize("platform", ["", AS_ON_WINDOWS], ids=["here", "as on Windows"])
@pytest.mark.parametrize("rehearsing", [False, True])
def test_it_needs_only_the_standard_library(tmp_path, platform, rehearsing):
    env = {"PYTHONPATH": str(Path(__file__).parents[1]), "TUNERY_LIFE_STATE": "2"}
    if rehearsing:
        env.update(TUNERY_RUN_FOLDER=str(tmp_path), TUNERY_NODE_FOLDER=str(tmp_path))
    subprocess.run([PYTHON, "-S", "-B", "-c", platform + SCRIPT], env=env, cwd=tmp_path, check=True)
    left = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert left >= {"suspended", "checkpoints/step-1/manifest.json"} if rehearsing else not left
