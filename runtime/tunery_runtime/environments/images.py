"""Environments that are container images: pulled once, so that compute nodes need no registry."""

import os
import re
import shutil
from pathlib import Path

from tunery_runtime.environments import interpreters
from tunery_runtime.environments.build import Activation, Build, say
from tunery_runtime.task import InputError

_PROGRAMS = {"apptainer": "apptainer", "pyxis": "enroot"}
_PROBE = 'echo "Looking for python3 in the image."; python3 --version'
_REMEDY = "Use an image that has Python 3.8 or later as `python3` on its PATH."


def address_for(runtime: str, address: str) -> str:
    """A `docker://` address as that runtime writes it: enroot has `#` after the registry."""
    name = address.removeprefix("docker://").replace("#", "/", 1)
    registry, _, rest = name.partition("/")
    if runtime == "pyxis" and rest:
        if registry in ("docker.io", "index.docker.io"):
            name = rest
        elif re.search(r"[.:]|^localhost$", registry):
            name = f"{registry}#{rest}"
    return f"docker://{name}"


def build(build: Build, source: str) -> Activation:
    runtime, image = build.container_runtime, build.folder / "image"
    if runtime is None:
        raise InputError(
            "This cluster runs no containers. Its admin can add [slurm.container] to its profile."
        )
    program = shutil.which(_PROGRAMS[runtime])
    if source.startswith("/"):
        _link(runtime, Path(source), image)
    elif program:
        _pull(build, runtime, program, address_for(runtime, source), image)
    else:
        raise InputError(
            f"The image cannot be pulled, since `{_PROGRAMS[runtime]}` is not on the worker's PATH. Ask the "
            "cluster's admin to put it there, or give the path of an image that is on the cluster already."
        )
    _check_python(build, runtime, program, image)
    return Activation([], {})


def _link(runtime: str, source: Path, image: Path) -> None:
    if not os.access(source, os.R_OK):
        raise InputError(
            f"The image {source} does not exist on the cluster, or cannot be read. Check its path."
        )
    if runtime == "pyxis" and not _is_squashfs(source):
        raise InputError(
            f"This cluster's pyxis runs squashfs images, and {source} is none. See `enroot import`."
        )
    say(f"Using the image {source} where it is.")
    image.symlink_to(source)


def _is_squashfs(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"hsqs"


def _pull(build: Build, runtime: str, program: str, address: str, image: Path) -> None:
    say(f"Pulling {address} with {_PROGRAMS[runtime]}.")
    # The layers would otherwise stay in the home folder, which is often small.
    if runtime == "apptainer":
        ran = build.run(program, "pull", image, address, env={"APPTAINER_CACHEDIR": str(build.scratch)})
    else:
        layers = {"ENROOT_CACHE_PATH": str(build.scratch)}
        ran = build.run(program, "import", "--output", image, "--", address, env=layers)
    if ran.status:
        raise ran.failure(
            f"The image {address} could not be pulled",
            "Check its name and tag. A private registry needs the worker's account to be logged in to it.",
        )
    say(f"The image takes {image.stat().st_size / 1e6:.0f} MB.")


def _check_python(build: Build, runtime: str, program: str | None, image: Path) -> None:
    # `void` keeps enroot's hook from looking for a driver, which a login node may lack.
    start = (
        ["exec", "--no-home"] if runtime == "apptainer" else ["start", "--env", "NVIDIA_VISIBLE_DEVICES=void"]
    )
    output = build.run(program, *start, image, "sh", "-c", _PROBE).output if program else ""
    _, started, answer = output.partition("Looking for python3 in the image.\n")
    if not started:
        say("Warning: the image cannot be started on the worker's machine, so its python3 is not checked.")
    elif version := re.search(r"^Python (\d+\.\d+\.\d+)", answer, re.MULTILINE):
        interpreters.require_supported(version[1], _REMEDY)
    else:
        raise InputError(f"The image has no `python3` that runs, and jobs are supervised by it. {_REMEDY}")
