"""A user at a terminal, in a copy of one folder of `examples/`."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import yaml

from harness import profiles, tuneryd
from harness.client import FINAL
from harness.waiting import until

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
# What a shipped profile says of its own site, and the tests' site has in another place or not at all.
ELSEWHERE = {
    **dict.fromkeys(["url", "token_file", "work_dir", "cache_dir", "node_scratch", "network", "env"]),
    "slurm": dict.fromkeys(["prefix", "poll_seconds"]),
}


def site(path, *changes):
    """A shipped profile for `new_worker`, with pretend GPUs."""
    profile = profiles.merged(tomllib.loads(path.read_text()), ELSEWHERE | {"pretend_gpus": True})
    for change in changes:
        profile = profiles.merged(profile, change)
    return profile


class Terminal:
    def __init__(self, home, example, client=None):
        ignored = shutil.ignore_patterns("data", "outputs", "__pycache__")
        for folder in "examples", "runtime/tests":
            shutil.copytree(ROOT / folder, home / "tunery" / folder, ignore=ignored)
        self.folder = home / "tunery/examples" / example
        self._env = tuneryd.environment(
            HOME=str(home),
            XDG_CONFIG_HOME=str(home / "config"),
            XDG_CACHE_HOME=str(home / "cache"),
            PYTHONPATH=str(ROOT / "sdk"),
            PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            OMP_NUM_THREADS="1",
        )
        if client:
            self._env |= {"TUNERY_URL": client.url, "TUNERY_API_KEY": client.key}

    def attempt(self, *arguments, typed=""):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.folder, env=self._env, input=typed, capture_output=True, text=True, timeout=600
        )

    def python(self, *arguments, typed=""):
        result = self.attempt(*arguments, typed=typed)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def tunery(self, *arguments, typed=""):
        return self.python("-m", "tunery", *arguments, typed=typed)

    def json(self, command, *arguments):
        return json.loads(self.tunery(command, "--json", *arguments))

    def start(self, command, *arguments):
        """The id of a job that is left to run."""
        return self.tunery(command, "--detach", *arguments).strip()

    def settings(self, name):
        return yaml.safe_load((self.folder / name).read_text())

    def edit(self, name, pattern, replacement):
        text, count = re.subn(pattern, replacement, (self.folder / name).read_text())
        assert count, f"{name} has no {pattern}"
        (self.folder / name).write_text(text)


def reach_step(client, job_id, step):
    """The job's newest attempt, once that step is on its curves."""

    def look():
        job = client.job(job_id)
        assert job["status"] not in FINAL, job["error"] or job
        return any(point["step"] == step for point in client.metrics(job_id)), job["status_detail"]

    until(look, lambda seen: seen[0], timeout=600)
    return client.runs(job_id)[-1]


def curve(client, job_id, name):
    return {point["step"]: point["data"][name] for point in client.metrics(job_id) if name in point["data"]}
