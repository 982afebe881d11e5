"""Extra packages on top of the built-in runtime, in a virtual environment that falls back on it."""

import shlex
import shutil
from pathlib import Path
from typing import Any

from tunery_runtime.environments import interpreters, requirements, wheels
from tunery_runtime.environments.build import Activation, Build, say
from tunery_runtime.task import InputError

_SURVEY = """
import importlib.metadata, site, sysconfig
answer = {"sites": site.getsitepackages(), "scripts": sysconfig.get_path("scripts"), "packages": [
    {
        "name": package.name,
        "version": package.version,
        "metadata": package.read_text("METADATA") or package.read_text("PKG-INFO"),
        "commands": {
            point.name: [point.module, point.attr]
            for point in package.entry_points.select(group="console_scripts")
        },
    }
    for package in importlib.metadata.distributions()
    if package.read_text("METADATA") or package.read_text("PKG-INFO")
]}
"""

# Through sh, since a shebang holds neither a space nor a long path.
_LAUNCHER = """#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys

from {module} import {first}

if __name__ == "__main__":
    sys.exit({function}())
"""


def build(build: Build, extras: list[str]) -> Activation:
    wanted = requirements.parse("\n".join(extras), "`extra_packages`")
    if not build.runtime_python:
        raise InputError(
            "This cluster's runtime lies in a container image, to which packages cannot be added. Define the "
            "environment with `requirements` or as an `image`."
        )
    runtime = build.ask(build.runtime_python, _SURVEY)
    # Of two with one name, the first on the path counts.
    packages = {wheels.normalized(package["name"]): package for package in reversed(runtime["packages"])}
    say(f"Adding to the built-in runtime, which has {len(packages)} packages.")
    interpreters.make_venv(build, build.runtime_python)
    site = wheels.site_packages(build.folder)

    stand_ins = {name: _stand_in(site, name, package) for name, package in packages.items()}
    remedies = {}
    if torch := packages.get("torch"):
        (build.scratch / "runtime.txt").write_text(f"torch=={torch['version']}\n")
        wanted.arguments += ["--constraints", "runtime.txt"]
        remedies[r"(?s)No solution found.*\btorch(==|[<>~!])"] = (
            f"Extra packages must work with the runtime's torch {torch['version']}. Choose versions that do, "
            "or define the environment with `requirements`, where any torch goes."
        )
    requirements.install(build, wanted, remedies=remedies)
    conflicts = build.run(build.uv, "pip", "check", "--python", build.interpreter, quiet=True)

    added = wheels.installed(build.folder)
    for name, package in packages.items():
        if name in added:
            say(f"{name} {added[name]} takes the place of the runtime's {package['version']}.")
            for line in conflicts.output.splitlines():
                if f"requires `{name}" in line:
                    say(f"Warning: {line}.")
        else:
            shutil.rmtree(stand_ins[name])
            _adopt_commands(build, package["commands"])
    additions = "".join(f"; site.addsitedir({folder!a})" for folder in runtime["sites"])
    # Named to come last, behind whatever the packages' own .pth files add.
    (site / "zz-tunery-runtime.pth").write_text(f"import site{additions}\n")
    activation = wheels.finish_venv(build, "Installed on top of the runtime")
    return activation._replace(path=[*activation.path, runtime["scripts"]])


def _stand_in(site: Path, name: str, package: dict[str, Any]) -> Path:
    """A record without files, by which uv takes one of the runtime's packages for installed.

    So uv keeps what will do, even a build that no index has, and can only ever remove the record.
    """
    about = site / f"{name.replace('-', '_')}-{package['version']}.dist-info"
    about.mkdir()
    (about / "METADATA").write_text(package["metadata"], encoding="utf-8")
    (about / "RECORD").write_text(f"{about.name}/METADATA,,\n{about.name}/RECORD,,\n")
    return about


def _adopt_commands(build: Build, commands: dict[str, list[str]]) -> None:
    """The runtime's own scripts start its interpreter, which does not see the extra packages."""
    python = shlex.quote(str(build.interpreter))
    for name, (module, function) in commands.items():
        script = build.folder / "bin" / name
        if function and not script.exists():
            first = function.partition(".")[0]
            script.write_text(_LAUNCHER.format(python=python, module=module, first=first, function=function))
            script.chmod(0o755)
