"""A user at a terminal, in a copy of one folder of `examples/`."""

import re
import shutil
import sys
import tomllib
from pathlib import Path

import yaml

from harness import profiles
from harness.client import FINAL
from harness.terminals import Shell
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


class Example(Shell):
    def __init__(self, home, example, client=None):
        super().__init__(home, client)
        ignored = shutil.ignore_patterns("data", "outputs", "__pycache__")
        for folder in "examples", "runtime/tests":
            shutil.copytree(ROOT / folder, self.folder / folder, ignore=ignored)
        self.folder = self.folder / "examples" / example
        self.env |= {"HOME": str(home), "OMP_NUM_THREADS": "1"}

    def python(self, *arguments):
        self.run(*arguments, program=[sys.executable])

    def detach(self, command, *arguments):
        """The id of a job that is left to run."""
        return self.run(command, "--detach", *arguments).stdout.strip()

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
