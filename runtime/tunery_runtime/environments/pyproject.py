"""Environments from the dependencies in a `pyproject.toml`. The project itself is not installed."""

import tomllib
from typing import Any

from tunery_runtime.environments import interpreters, requirements, wheels
from tunery_runtime.environments.build import Activation, Build, say
from tunery_runtime.task import InputError


def _table(table: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        table = table.get(key, {})
        if not isinstance(table, dict):
            raise InputError(f"`{'.'.join(keys)}` in the pyproject.toml must be a table.")
    return table


def check(text: str) -> str:
    """Refuse what needs more than the file itself, and give its `requires-python`."""
    try:
        file = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"The pyproject.toml is not valid TOML: {error}.") from None
    project = _table(file, "project")
    if "dependencies" not in project and _table(file, "tool", "poetry", "dependencies"):
        raise InputError(
            "The pyproject.toml has its dependencies in Poetry's own table, which is not read. Give the "
            "output of `poetry export` as `requirements`, which also keeps the locked versions, or move "
            "them to [project], as Poetry 2 allows."
        )
    if "name" not in project:
        raise InputError("The pyproject.toml needs a [project] table with a `name` and `dependencies`.")
    dependencies, dynamic = project.get("dependencies", []), project.get("dynamic", [])
    for key, items in ("dependencies", dependencies), ("dynamic", dynamic):
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise InputError(f"`project.{key}` in the pyproject.toml must be a list of strings.")
    if computed := {"dependencies", "optional-dependencies"}.intersection(dynamic):
        raise InputError(
            f"The pyproject.toml's `{min(computed)}` are dynamic, but an environment is built from its text "
            "alone. List them in [project], or give the file that holds them as `requirements`."
        )
    for dependency in dependencies:
        requirements.refuse_local(dependency, "A dependency")
    for name, sources in _table(file, "tool", "uv", "sources").items():
        for source in sources if isinstance(sources, list) else [sources]:
            if isinstance(source, dict) and source.keys() & {"path", "workspace"}:
                raise InputError(
                    f"[tool.uv.sources] takes `{name}` from a local path, but an environment is built from "
                    "its text alone. Remove it and send that code with the job, or give a URL."
                )
    if left := [*_table(project, "optional-dependencies"), *_table(file, "dependency-groups")]:
        say(f"Leaving out the extras and groups: {', '.join(left)}.")
    return str(project.get("requires-python", ""))


def build(build: Build, text: str) -> Activation:
    text = text.removeprefix("\ufeff")
    interpreters.make_venv(build, interpreters.choose(build, check(text)))
    # uv reads the file itself, so that its own sources, indexes and overrides in it hold.
    (build.scratch / "pyproject.toml").write_text(text, encoding="utf-8")
    wheels.install(build, ["-r", "pyproject.toml"])
    return wheels.finish_venv(build)
