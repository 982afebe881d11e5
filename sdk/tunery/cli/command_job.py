"""A command job as the flags and the YAML describe it, before anything is sent."""

from __future__ import annotations

import os
import re
import shlex
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunery.cli import job_file, paths, placeholders
from tunery.cli.errors import Problem


@dataclass
class CommandJob:
    #: The API's request, except that a `Path` stands for each file still to be uploaded.
    body: dict[str, Any]
    #: A local folder or archive, an id, or None for no code.
    code: Path | str | None
    #: What a file that defines the environment is relative to.
    environment_folder: Path


def describe(args: Namespace) -> CommandJob:
    file = job_file.load(args)
    body = file.body
    if "training_file" in body:
        raise Problem(f"{args.file} is a fine-tune. Start it with `tunery tune -f`.")
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if words:
        body["command"] = words[0] if len(words) == 1 else shlex.join(words)
    if not (body.get("command") or "").strip():
        raise Problem("Give the command after `--`, as in `tunery run -- python train.py`.")
    body.update(job_file.given(args, ("environment", "python", "workspace", "stall_minutes")))
    job_file.merge(body, "env", args.env)
    job_file.merge(body, "secrets", args.secret)
    for key, values in (("env", body.get("env") or {}), ("secrets", body.get("secrets") or {})):
        for name in (name for name, value in values.items() if not isinstance(value, str)):
            raise Problem(f"In {args.file}, `{key}.{name}` must be text. Put it in quotes.")
    body["outputs"] = list(dict.fromkeys([*map(str, body.get("outputs") or ()), *(args.output or ())]))
    body["inputs"] = _inputs(args, body.get("inputs") or {}, file.folder)
    _distribute(args, body)
    _check_placeholders(body)

    code, folder = body.pop("code", "."), file.folder
    if args.code or args.no_code:
        code, folder = None if args.no_code else args.code, Path()
    source = code and paths.id_or_path(code, folder, ("file", "snap"))
    return CommandJob(body, source or None, Path() if args.environment else file.folder)


def _inputs(args: Namespace, written: dict[str, Any], folder: Path) -> dict[str, dict[str, Any]]:
    flagged = {name: _source(text, Path()) for name, text in args.input or ()}
    for name, text in args.unpack or ():
        flagged[name] = {"file": paths.id_or_path(text, Path()), "unpack": True}
    inputs = {}
    for name, source in written.items():
        if name in flagged:
            continue
        if not isinstance(source, (str, dict)):
            raise Problem(f"In {args.file}, `inputs.{name}` must be a path, an id or a mapping.")
        inputs[name] = _source(source, folder) if isinstance(source, str) else dict(source)
        if isinstance(source, dict) and "file" in source:
            inputs[name]["file"] = paths.id_or_path(str(source["file"]), folder)
    return {**inputs, **flagged}


def _source(text: str, folder: Path) -> dict[str, Any]:
    kind, colon, rest = text.partition(":")
    if colon and kind in ("model", "folder"):
        return {kind: rest}
    if text.startswith("ft:"):
        return {"model": text}
    if (job := re.fullmatch(r"((?:ft)?job-\w+)(?:/([\w-]+))?", text)) and not os.path.lexists(folder / text):
        return {"job": job[1], **({"output": job[2]} if job[2] else {})}
    return {"file": paths.id_or_path(text, folder)}


def _distribute(args: Namespace, body: dict[str, Any]) -> None:
    compute = body.get("compute") or {}
    several = any(
        isinstance(compute.get(key), int) and compute[key] > 1 for key in ("nodes", "gpus_per_node")
    )
    if args.no_distribution and args.processes_per_node:
        raise Problem(
            "`--no-distribution` starts one process a node, so it cannot go with `--processes-per-node`."
        )
    if args.no_distribution:
        body["distribution"] = None
    elif args.processes_per_node:
        body["distribution"] = {"type": "pytorch", "processes_per_node": args.processes_per_node}
    elif several and "distribution" not in body:
        body["distribution"] = {"type": "pytorch"}


def _check_placeholders(body: dict[str, Any]) -> None:
    """Before the uploads, which may take long."""
    used = {
        name
        for text in (body["command"], *(body.get("env") or {}).values())
        for name in placeholders.names(text)
    }
    remedies = {"inputs": "--input {}=SOURCE", "outputs": "--output {}", "sweep": "--sweep {}=A,B"}
    for placeholder in sorted(used):
        scope, _, name = placeholder.partition(".")
        if scope not in remedies:
            raise Problem(
                f"${{{{{placeholder}}}}} is not known. It must begin `inputs.`, `outputs.` or `sweep.`."
            )
        if name not in (body.get(scope) or ()):
            raise Problem(f"${{{{{placeholder}}}}} is not defined. Add `{remedies[scope].format(name)}`.")
    for key in body.get("sweep") or ():
        if f"sweep.{key}" not in used:
            raise Problem(
                f"Nothing uses the sweep's `{key}`. Put '${{{{sweep.{key}}}}}' in the command or a variable."
            )
