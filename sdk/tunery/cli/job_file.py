"""A job as YAML, and flags laid over it."""

from __future__ import annotations

import re
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable

from tunery.cli import flags
from tunery.cli.errors import Problem

_SHAPES: dict[str, type] = {
    **dict.fromkeys(("compute", "metadata", "sweep", "hyperparameters", "mapping"), dict),
    **dict.fromkeys(("inputs", "env", "secrets", "distribution"), dict),
    **dict.fromkeys(("outputs", "sample_prompts"), list),
    **dict.fromkeys(("name", "experiment", "command", "code", "workspace", "environment", "python"), str),
    **dict.fromkeys(("model", "training_file", "validation_file"), str),
}
_SHAPE_NAMES: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}
#: Where values are numbers or truth values. Elsewhere they are text, so that `3.10`, `007` and `no` survive.
_TYPED = re.compile(
    r"(seed|dry_run|ephemeral|merge_weights|skip_invalid_records|hold_out|stall_minutes"
    r"|mapping\.header|inputs\..*\.unpack"
    r"|(hyperparameters|method|distribution)\..*|compute\.(?!cluster|partition|gpu_type).*)"
)


@dataclass
class JobFile:
    body: dict[str, Any]
    #: What its paths are relative to.
    folder: Path


def load(args: Namespace) -> JobFile:
    """The job of `--file`, or an empty one, under the flags that all jobs share."""
    file = JobFile(_read(Path(args.file)), Path(args.file).parent) if args.file else JobFile({}, Path())
    file.body.update(given(args, ("name", "experiment", "dry_run")))
    merge(file.body, "compute", given(args, flags.COMPUTE))
    merge(file.body, "metadata", args.metadata)
    merge(file.body, "sweep", [(key, values.split(",")) for key, values in args.sweep or ()])
    return file


def given(args: Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def merge(body: dict[str, Any], key: str, more: Any) -> None:
    if more:
        body[key] = {**(body.get(key) or {}), **dict(more)}


def scalar(text: str) -> Any:
    """The number, truth value or null that the text spells, or else the text."""
    if re.fullmatch(r"[-+]?[0-9][0-9_]*(?<!_)", text):
        return int(text.replace("_", ""))
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        return float(text)
    return {"true": True, "yes": True, "false": False, "no": False, "null": None}.get(text.lower(), text)


def _read(path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        """Guesses no type but null. YAML 1.1's guesses make `2e-4` text, and `1:30` ninety."""

    Loader.yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    try:
        body = yaml.load(path.read_bytes(), Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Problem(f"{path}{line}: {error.problem}. Correct the YAML.") from None
    except yaml.YAMLError:
        raise Problem(f"{path} is not text in UTF-8. Give a job in YAML.") from None
    if not isinstance(body, dict):
        raise Problem(f"{path} is not a job. It needs fields, such as `command: …` or `model: …`.")
    for key, shape in _SHAPES.items():
        if body.get(key) is not None and not isinstance(body[key], shape):
            raise Problem(f"In {path}, `{key}` must be {_SHAPE_NAMES[shape]}.")
    return {str(key): _typed(value, str(key)) for key, value in body.items()}


def _typed(value: Any, place: str) -> Any:
    if isinstance(value, dict):
        return {str(key): _typed(inner, f"{place}.{key}") for key, inner in value.items()}
    return scalar(value) if isinstance(value, str) and _TYPED.fullmatch(place) else value
