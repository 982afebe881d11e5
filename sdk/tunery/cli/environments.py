"""`tunery env`, and the environments that `tunery run` defines on its way."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Sequence

import tunery
from tunery.cli import following, service, terminal, words
from tunery.cli.errors import Problem

if TYPE_CHECKING:
    from tunery.types import Environment

_DEFINITIONS = ("requirements", "pyproject", "conda", "image", "extra_packages")
_FILE_ENDINGS = (".txt", ".in", ".toml", ".yml", ".yaml")


def is_definition(source: str) -> bool:
    """As opposed to the name of an environment."""
    return source.endswith(_FILE_ENDINGS) or source.startswith(("docker://", "image:"))


def define(
    client: tunery.Client,
    name: str,
    source: str | None,
    packages: Sequence[str] | None,
    python: str | None,
    folder: Path,
) -> Environment:
    if bool(source) == bool(packages):
        raise Problem("An environment needs one of a file, an image and `--with PACKAGE`, and only one.")
    more: dict[str, Any] = {"python": python} if python else {}
    if not source:
        return client.environments.create(name=name, extra_packages=list(packages or ()), **more)
    if source.startswith(("docker://", "image:")):
        image = source[len("image:") :] if source.startswith("image:") else source
        return client.environments.create(name=name, image=image, **more)
    return client.environments.create_from_file(name, folder / Path(source).expanduser(), python=python)


def reference(environment: Environment) -> str:
    return f"{environment.name}@{environment.version}"


def create(args: Namespace) -> None:
    environment = define(service.connect(), args.name, args.source, args.packages, args.python, Path())
    service.confirm(args, environment, reference(environment))


def list_environments(args: Namespace) -> None:
    service.show_list(
        args,
        service.connect().environments.list(),
        ("NAME", "FROM", "BUILDS", "CREATED"),
        lambda one: (reference(one), _kind(one), _builds(one), words.ago(one.created_at)),
        "No environments yet. Define one with `tunery env create NAME requirements.txt`.",
    )


def show(args: Namespace) -> None:
    environments = service.connect().environments
    environment = environments.get(args.name)
    builds = list(environments.builds(environment.id)) if args.log else environment.builds
    if args.json:
        terminal.say_json({**environment, "builds": builds})
        return
    terminal.fields(
        [
            ("Environment", reference(environment)),
            ("From", _kind(environment)),
            ("Python", environment.python),
            ("Builds", _builds(environment) or "none yet"),
            ("Created", words.date(environment.created_at)),
        ]
    )
    definition = environment[_kind(environment)]
    terminal.say()
    terminal.say_lines("\n".join(definition) if isinstance(definition, list) else definition)
    for one in builds if args.log else ():
        terminal.say()
        terminal.say(f"The build on {one.cluster}: {one.status}", "bold")
        terminal.say_lines(one["log"] or "")


def build(args: Namespace) -> int:
    from tunery.cli import logs

    compute: Any = {"cluster": args.cluster}
    job = service.connect().jobs.create(
        command="true", environment=args.name, dry_run=True, name=f"build {args.name}", compute=compute
    )
    with following.detachable([job], f"tunery logs -f {job.id}"):
        logs.follow(job, args.json)
    return following.conclude(job, args.json)


def delete(args: Namespace) -> None:
    service.confirm(args, service.connect().environments.delete(args.name), f"Deleted {args.name}.")


def _kind(environment: Environment) -> str:
    return next(kind for kind in _DEFINITIONS if environment.get(kind) is not None)


def _builds(environment: Environment) -> str:
    return ", ".join(f"{one.cluster}: {one.status}" for one in environment.builds)
