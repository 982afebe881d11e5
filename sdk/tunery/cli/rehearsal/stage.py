"""A job's surroundings, made from what this machine has."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import tarfile
import tempfile
import zipfile
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tunery
from tunery.cli import placeholders, terminal
from tunery.cli.command_job import CommandJob
from tunery.cli.errors import Problem

_LAUNCHER = re.compile(r"(^|[\s;&|/(])(torchrun|accelerate[ -]launch|torch\.distributed\.(run|launch))\s")
# After job.suspend(), which exits with 0, a shell must not go on to the next step of `train && export`.
_STOP_AFTER_SUSPEND = """\
set -o functrace
trap 'if [ -e "$TUNERY_NODE_FOLDER/suspended" ]; then trap - DEBUG; exit 0; fi' DEBUG
"""
_PLAIN_DATA: dict[str, Any] = {"filter": "data"} if hasattr(tarfile, "data_filter") else {}
_OF_ANOTHER_JOB = re.compile(
    r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TUNERY_(LIFE_STATE|RESUME_DIR|SUPERVISOR_PID)"
)


@dataclass
class Stage:
    command: str
    working_dir: Path
    env: dict[str, str]
    processes: int
    #: Whether the processes get torchrun's variables.
    distributed: bool


def prepare(args: Namespace, job: CommandJob, scratch: Path) -> Stage:
    body = job.body
    if isinstance(job.code, str) or (job.code and not job.code.is_dir()):
        raise Problem("A rehearsal runs in a local folder. Give that as `--code`, or run it from there.")
    working_dir = (job.code or Path()).resolve()
    if body.get("environment") or args.packages:
        terminal.note("The environment is not built here: the command uses this shell's programs.", "yellow")

    places = {f"inputs.{name}": _input(name, source, scratch) for name, source in body["inputs"].items()}
    for name in body["outputs"]:
        if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
            raise Problem(f"`{name}` cannot name an output. Use letters, digits, _ and -.")
        places[f"outputs.{name}"] = working_dir / "outputs" / name
    env = {name: value for name, value in os.environ.items() if not _OF_ANOTHER_JOB.fullmatch(name)}
    for variable, secret in (body.get("secrets") or {}).items():
        if variable not in env and secret not in env:
            raise Problem(f"A rehearsal cannot read the project's secrets. Set {variable} in this shell.")
        env.setdefault(variable, env.get(secret, ""))
    for folder in ["", *body["outputs"]]:
        (working_dir / "outputs" / folder).mkdir(exist_ok=True)

    distribution = body.get("distribution")
    processes = (distribution or {}).get("processes_per_node") or 1
    if not isinstance(processes, int) or processes < 1:
        raise Problem("`distribution.processes_per_node` must be a whole number above 0.")
    if distribution and _LAUNCHER.search(body["command"]):
        terminal.note("The command has its own launcher, which here starts the processes.", "yellow")
        distribution, processes = None, 1
    # As on the local cluster: this machine has other work, which spinning threads would fight with.
    env.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if processes > 1:
        env.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // processes)))
        if not shutil.which("nvidia-smi"):
            # Without this, accelerate and the Trainer train alone on each rank, and say nothing.
            env.setdefault("ACCELERATE_USE_CPU", "true")

    values = {name: str(path) for name, path in places.items()}
    env.update({name: placeholders.fill_text(text, values) for name, text in (body.get("env") or {}).items()})
    (scratch / "shell-start").write_text(_STOP_AFTER_SUSPEND)
    env.update(
        BASH_ENV=str(scratch / "shell-start"),
        PYTHONPATH=os.pathsep.join(filter(None, [_only_tunery(scratch), env.get("PYTHONPATH")])),
        PYTHONUNBUFFERED="1",
        PWD=str(working_dir),
        TUNERY_OUTPUTS_DIR=str(working_dir / "outputs"),
    )
    if not shutil.which("python", path=env.get("PATH")):
        # A job always has a `python`, where many laptops have only `python3`.
        env["PATH"] = os.pathsep.join([env.get("PATH") or os.defpath, _python_alias(scratch)])
    return Stage(
        placeholders.fill_command(body["command"], values), working_dir, env, processes, bool(distribution)
    )


def _input(name: str, source: dict[str, Any], scratch: Path) -> Path:
    given = (
        source.get("file")
        if isinstance(source.get("file"), Path)
        else source.get("folder") or source.get("model")
    )
    if not given or not Path(given).exists():
        raise Problem(
            f"The input `{name}` is not on this machine. Give a local path with `--input {name}=PATH`."
        )
    path = Path(os.path.abspath(given))  # noqa: PTH100 (a link keeps its own name)
    if not source.get("unpack") or path.is_dir():
        return path
    folder = Path(tempfile.mkdtemp(prefix="input-", dir=scratch))
    try:
        if tarfile.is_tarfile(path):
            with tarfile.open(path) as tar:
                tar.extractall(folder, [one for one in tar if _stays_inside(one)], **_PLAIN_DATA)
        else:
            with zipfile.ZipFile(path) as archive:
                archive.extractall(folder)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, RuntimeError):
        raise Problem(
            f"{given} cannot be unpacked here. Unpack it, and give `--input {name}=FOLDER`."
        ) from None
    return folder


def _stays_inside(entry: tarfile.TarInfo) -> bool:
    path = Path(entry.name)
    return (entry.isfile() or entry.isdir()) and not path.is_absolute() and ".." not in path.parts


def _only_tunery(scratch: Path) -> str:
    """A folder for PYTHONPATH. The package's own would show the script's Python all that lies beside it."""
    (folder := scratch / "packages").mkdir()
    (folder / "tunery").symlink_to(Path(tunery.__file__).resolve().parent)
    return str(folder)


def _python_alias(scratch: Path) -> str:
    (folder := scratch / "bin").mkdir()
    python = shutil.which("python3") or sys.executable
    (folder / "python").write_text(f'#!/bin/sh\nexec {shlex.quote(python)} "$@"\n')
    (folder / "python").chmod(0o755)
    return str(folder)
