"""Plays the worker for the `build` task."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from attempts import PYTHONPATH, Attempt

KEYS = ("requirements", "pyproject", "conda", "image", "extra_packages", "python")
NETWORK = ("SSL_CERT_FILE", "SSL_CERT_DIR", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")


class Site:
    """A cache of its own, but for conda's packages, which are large."""

    def __init__(self, folder, index):
        kept = Path(os.environ.get("TUNERY_CACHE_DIR", folder))
        self.uv = next(kept.glob("uv/*/uv"), None) or shutil.which("uv") or pytest.skip("there is no uv")
        self.folder, self.environment = folder, folder / "the envs" / "own-1"
        self.env = {name: os.environ[name] for name in NETWORK if name in os.environ}
        self.env |= {**index.settings, "UV_CACHE_DIR": str(folder / "uv-cache")}
        self.task = {
            "kind": "build",
            "uv": str(self.uv),
            "conda_cache": str(kept / "conda"),
            "runtime_python": sys.executable,
            "container_runtime": None,
        }

    def attempt(self, **definition):
        task = self.task | {"folder": str(self.environment), "definition": dict.fromkeys(KEYS) | definition}
        command = [sys.executable, "-m", "tunery_runtime.environments"]
        return Attempt(Path(tempfile.mkdtemp(dir=self.folder)), command, env=self.env, task=task)

    def build(self, **definition):
        """The log of a build that succeeds."""
        log = self.attempt(**definition).run().log()
        assert (self.environment / ".complete").read_text() == "0"
        return log

    def refusal(self, **definition):
        """The message of a build that fails."""
        attempt = self.attempt(**definition).run("error")
        assert not self.environment.exists() and "Traceback" not in attempt.exit()["message"]
        return attempt.exit()["message"]

    def activation(self):
        return json.loads((self.environment / "environment.json").read_text())

    def run(self, *command):
        """What a command prints in the environment."""
        activation = self.activation()
        path = os.pathsep.join([*activation["path"], os.defpath])
        env = {**activation["env"], "PATH": path, "PYTHONPATH": PYTHONPATH, "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.check_output(command, env=env, text=True).strip()

    def versions(self, *modules):
        program = "import sys; print(*(__import__(name).VERSION for name in sys.argv[1:]))"
        return self.run("python", "-c", program, *modules).split()
