"""Environments from a conda `environment.yml`."""

import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rattler
import yaml

from tunery_runtime.environments import conda_packages, interpreters, requirements, wheels
from tunery_runtime.environments.build import Activation, Build, list_versions, say
from tunery_runtime.task import InputError

_KEYS = {"name", "prefix", "channels", "dependencies", "variables"}
_SHELLS_OWN = {"_", "PWD", "OLDPWD", "SHLVL", "HOME"}


@dataclass(frozen=True)
class EnvironmentFile:
    channels: list[str]
    specs: list[str]
    pip: requirements.Requirements | None
    variables: dict[str, str]


def parse(text: str) -> EnvironmentFile:
    try:
        # Every scalar stays text, so that a variable's 1.10 or `no` is not read as 1.1 or false.
        file = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"The environment.yml is not valid YAML: {error}") from None
    if not isinstance(file, dict) or not isinstance(file.get("dependencies"), list):
        raise InputError(
            "The environment.yml has no list of `dependencies`. `conda env export --from-history` writes one."
        )
    for key in sorted(file.keys() - _KEYS):
        say(f"Ignoring `{key}`, which is no part of an environment.yml.")

    channels = [_channel(name) for name in _texts(file, "channels") if name != "nodefaults"] or [
        "conda-forge"
    ]
    specs, pip = [], []
    for item in file["dependencies"]:
        if isinstance(item, dict) and item.keys() == {"pip"}:
            pip += _texts(item, "pip")
        elif isinstance(item, str):
            channel, _, spec = item.rpartition("::")
            if channel:
                channels.append(_channel(channel))
            specs.append(f"{channels[-1]}::{spec}" if channel else spec)
        else:
            raise InputError(f"The dependency {item} is neither a package, as in `numpy=2.1`, nor `pip:`.")
    names = {_name(spec) for spec in specs}
    if "defaults" in _texts(file, "channels") or "defaults::" in text:
        say("Using conda-forge in place of `defaults`, whose use may need a licence from Anaconda.")

    variables = file.get("variables") or {}
    if not isinstance(variables, dict) or not all(
        re.fullmatch(r"[A-Za-z_]\w*", name) and isinstance(value, str) and "\0" not in value
        for name, value in variables.items()
    ):
        raise InputError("The environment.yml's `variables` must be lines of `NAME: value`.")
    return EnvironmentFile(
        channels=list(dict.fromkeys(channels)),
        # conda too gives every Python a pip, and files count on that.
        specs=specs + [name for name in ("python", "pip") if name not in names],
        pip=requirements.parse("\n".join(pip), "the `pip:` section") if pip else None,
        variables=variables,
    )


def _texts(section: dict[str, Any], key: str) -> list[str]:
    items = section.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise InputError(f"The environment.yml's `{key}` must be a list, with one `- name` on each line.")
    return items


def _channel(name: str) -> str:
    if not name or name.startswith((".", "~")) or name == "local":
        raise InputError(f"The channel `{name}` is a folder on your machine. Give a channel's name or URL.")
    return "conda-forge" if name == "defaults" else name


def _name(spec: str) -> str:
    try:
        return str(rattler.MatchSpec(spec).name.normalized)
    except (
        rattler.exceptions.InvalidMatchSpecError,
        rattler.exceptions.PackageNameMatcherParseError,
    ) as error:
        raise InputError(
            f"`{spec}` is no conda package ({error}). Write it like `numpy=2.1`, or move it under `pip:`."
        ) from None


def build(build: Build, text: str) -> Activation:
    file = parse(text)
    say(f"Installing conda packages from {', '.join(file.channels)}.")
    overrides = {name: value for name, value in file.variables.items() if name.startswith("CONDA_OVERRIDE_")}
    conda_packages.install(build, build.folder, file.channels, file.specs, overrides)
    packages = conda_packages.installed(build.folder)
    interpreters.require_supported(packages["python"].split()[0], "Ask for a later one in `dependencies`.")
    activation = activate(build, file.variables)
    if file.pip:
        # Activated, so that packages built from source find the environment's compilers and libraries.
        path = os.pathsep.join([*activation.path, os.environ.get("PATH", os.defpath)])
        requirements.install(build, file.pip, {**activation.env, "PATH": path})
    interpreters.compile_library(build, build.interpreter)
    list_versions("Installed by conda", packages)
    if file.pip:
        list_versions("Installed from the `pip:` section", wheels.installed(build.folder))
    return activation


def activate(build: Build, variables: dict[str, str]) -> Activation:
    """What `conda activate` would set. The scripts run once, here, and their effect is kept."""
    settings, system = build.folder / "etc/conda", os.defpath.split(os.pathsep)
    env = {"CONDA_PREFIX": str(build.folder), "CONDA_DEFAULT_ENV": str(build.folder)}
    for file in sorted(settings.glob("env_vars.d/*.json")):
        env |= json.loads(file.read_bytes())
    env |= variables
    env["PATH"] = os.pathsep.join([str(build.folder / "bin"), *system])
    if "PATH" in variables:
        say("Ignoring the variable PATH: the environment's own programs come first, then the cluster's.")

    if scripts := sorted(settings.glob("activate.d/*.sh")):
        say(f"Running the activation scripts: {', '.join(script.name for script in scripts)}.")
        result = build.scratch / "activated"
        program = 'readonly _all=("${@:2}") _to=$1; set --; for _one in "${_all[@]}"; do . "$_one"; done; '
        start = ["env", "-i", f"HOME={Path.home()}", *(f"{name}={value}" for name, value in env.items())]
        bash = shutil.which("bash") or "bash"
        ran = build.run(*start, bash, "--norc", "-c", program + 'env -0 >"$_to"', "bash", result, *scripts)
        if not result.exists():
            raise ran.failure("A package's activation script failed", "Try another version of the package.")
        pairs = (os.fsdecode(pair).partition("=") for pair in result.read_bytes().split(b"\0") if pair)
        env = {name: value for name, _, value in pairs if name not in _SHELLS_OWN}
    path = [folder for folder in env.pop("PATH").split(os.pathsep) if folder and folder not in system]
    return Activation(list(dict.fromkeys(path)), env)
