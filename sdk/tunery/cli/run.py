"""`tunery run`."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import tunery
from tunery.cli import (
    command_job,
    details,
    environments,
    following,
    logs,
    placeholders,
    service,
    sweep,
    terminal,
    words,
    workspace,
)
from tunery.cli.errors import Problem
from tunery.cli.launch import launch


def run(args: Namespace) -> int:
    described = command_job.describe(args)
    if args.local:
        from tunery.cli.rehearsal import rehearse

        return rehearse(args, described)
    for flag in ("suspend_seconds", "life_state", "grace_seconds"):
        if vars(args)[flag] is not None:
            raise Problem(f"`--{flag.replace('_', '-')}` is for a rehearsal on this machine. Add `--local`.")
    body, code = described.body, described.code
    points = sweep.grid(body)
    if isinstance(code, Path) and not args.code:
        workspace.refuse_home(code, "name a folder with `--code`, or add `--no-code`")
    client = service.connect()

    is_folder = isinstance(code, Path) and code.is_dir()
    name = body.pop("workspace", None) or tunery.workspace_name(
        code if isinstance(code, Path) and is_folder else "."
    )
    _define_environment(client, body, name, args.packages, described.environment_folder)
    if isinstance(code, Path):
        body["code"] = (
            workspace.snapshot(client, code, name).snapshot.id if is_folder else _upload(client, code)
        )
    elif code:
        body["code"] = code
    for source in body["inputs"].values():
        if isinstance(path := source.get("file"), Path):
            source.update(file=_upload(client, path), **({"unpack": True} if path.is_dir() else {}))

    def create(body: dict[str, Any], point: sweep.Point) -> tunery.Job:
        values = {f"sweep.{key}": value for key, value in point.items()}
        env = {name: placeholders.fill_text(text, values) for name, text in (body.get("env") or {}).items()}
        filled: dict[str, Any] = {
            **body,
            "command": placeholders.fill_command(body["command"], values),
            "env": env,
        }
        return client.jobs.create(**filled)

    return launch(args, client, body, points, create, lambda job: _follow(job, args.json))


def _define_environment(
    client: tunery.Client, body: dict[str, Any], name: str, packages: list[str] | None, folder: Path
) -> None:
    source, python = body.get("environment"), body.pop("python", None)
    if packages and source == "runtime":
        source = None
    if packages or (source and environments.is_definition(source)):
        body["environment"] = environments.reference(
            environments.define(client, name, source, packages, python, folder)
        )
        terminal.note(f"Environment {body['environment']}, from {source or 'the runtime and your packages'}.")
    elif python:
        raise Problem("`--python` goes with `--environment requirements.txt` or `pyproject.toml`.")


def _upload(client: tunery.Client, path: Path) -> str:
    file = client.files.upload(path, purpose="user_data")
    terminal.note(f"Uploaded {path} ({words.size(file.bytes)}) as {file.id}.")
    return file.id


def _follow(job: tunery.Job, as_json: bool) -> int:
    logs.follow(job, to_stderr=as_json)
    status = following.conclude(job, as_json)
    if job.dry_run and not as_json:
        details.show_preflight(job, sys.stdout)
    elif any(not artifact.path.startswith("logs/") for artifact in job.artifacts()):
        terminal.note(f"Fetch its outputs with `tunery download {job.id}`.", "dim")
    return status
