"""A build in progress: where it goes, its log, and the tools that it runs."""

import errno
import json
import os
import re
import subprocess
import textwrap
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tunery_runtime.task import InputError

OLDEST_PYTHON = (3, 8)
NETWORK_REMEDY = (
    "Check the address. If it is right, ask the cluster's admin whether the worker's machine can reach it; "
    "a proxy or mirror goes in the profile's [network]."
)

# They describe the builder's own process, and would mislead a tool about the environment that it fills.
_OWN_VARIABLES = {"PYTHONPATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV", "CONDA_PREFIX"}
_ERROR_START = re.compile(r"^\s*(error:|\u00d7|FATAL:|\[ERROR\])", re.MULTILINE)
_KEPT_LINES, _QUOTED_CHARACTERS = 200, 1500


def say(line: str) -> None:
    print(f"==> {line}", flush=True)


def list_versions(title: str, versions: Mapping[str, str]) -> None:
    say(f"{title}:" if versions else f"{title}: none.")
    for name in sorted(versions):
        print(f"    {name} {versions[name]}", flush=True)


class Activation(NamedTuple):
    """What a job does to enter the environment: `environment.json`."""

    path: list[str]
    env: dict[str, str]


@dataclass(frozen=True)
class Ran:
    status: int
    #: The end of what the tool printed.
    output: str

    def failure(self, what: str, remedy: str) -> InputError:
        """An error that says what went wrong, what to do, and how the tool put it."""
        start = _ERROR_START.search(self.output)
        words = textwrap.dedent(self.output[start.start() if start else 0 :]).strip()
        if len(words) > _QUOTED_CHARACTERS:
            words = f"{words[: _QUOTED_CHARACTERS // 2]}\n…\n{words[-_QUOTED_CHARACTERS // 2 :]}"
        if self.status < 0:
            remedy = (
                f"The tool was killed by signal {-self.status}, perhaps for its use of memory or CPU on the "
                "worker's machine. Try again, or ask the cluster's admin."
            )
        return InputError(f"{what}. {remedy}\n{words}".strip())


@dataclass(frozen=True)
class Build:
    folder: Path
    #: The tools' working folder, which is removed at the end.
    scratch: Path
    lock: int
    #: The version that the definition asks for.
    python: str | None
    uv: str
    conda_cache: Path
    runtime_python: str | None
    container_runtime: str | None

    @property
    def interpreter(self) -> Path:
        return self.folder / "bin/python"

    def run(self, *command: str | Path, env: Mapping[str, str] | None = None, quiet: bool = False) -> Ran:
        """Run a tool, with its output in the log unless `quiet`."""
        inherited = {name: value for name, value in os.environ.items() if name not in _OWN_VARIABLES}
        last: deque[str] = deque(maxlen=_KEPT_LINES)
        with subprocess.Popen(
            command,
            cwd=self.scratch,
            env={**inherited, "NO_COLOR": "1", "UV_NO_WRAP": "1", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            # Should the builder be killed, no other starts while this tool still writes to the folder.
            pass_fds=[self.lock],
        ) as tool:
            for line in tool.stdout or ():
                last.append(line)
                if not quiet:
                    print(line.rstrip("\n"), flush=True)
        ran = Ran(tool.returncode, "".join(last))
        for code in (errno.ENOSPC, errno.EDQUOT):
            if ran.status and os.strerror(code).lower() in ran.output.lower():
                raise OSError(code, os.strerror(code))
        return ran

    def ask(self, python: str | Path, program: str) -> Any:
        """The value that a program leaves in `answer`, when that interpreter runs it."""
        file = self.scratch / "answer.json"
        writing = "import json, sys\nwith open(sys.argv[1], 'w') as file: json.dump(answer, file)"
        ran = self.run(python, "-E", "-s", "-B", "-c", f"{program}\n{writing}", file)
        if ran.status:
            raise ran.failure(f"{python} does not run", "A package may have broken it; see the log.")
        return json.loads(file.read_bytes())
