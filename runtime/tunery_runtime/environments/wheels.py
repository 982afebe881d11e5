"""Installing Python packages into the environment, with uv."""

import csv
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import Distribution
from pathlib import Path

from tunery_runtime.environments.build import NETWORK_REMEDY, Activation, Build, Ran, list_versions, say

# By the first pattern that uv's output matches.
_REMEDIES = {
    r"Failed to build|build backend returned an error": (
        "A package has no wheel for this Python and could not be built from source on the worker's machine. "
        "Choose a version, or a `python`, that has a wheel; or use conda or an image."
    ),
    r"Hash mismatch": "A file is not the one that its hash names. Write the hashes again.",
    r"--require-hashes": "With hashes, every package needs one and an exact version, dependencies too.",
    r"Git executable not found": "The worker's machine has no git. Give the URL of an archive instead.",
    r"\b40[13] (Unauthorized|Forbidden)": "An index refused the request. Check its address and credentials.",
    r"Failed to (fetch|download)|error sending request|Git operation failed": NETWORK_REMEDY,
    r"No solution found": "Check the packages' names, and loosen the versions that conflict or do not exist.",
    r"Couldn't parse|Failed to parse|Unexpected '|Expected ": "Correct the line that is named below.",
}


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def site_packages(folder: Path) -> Path:
    # conda also makes a link, python3.1.
    return next(folder.glob("lib/python3*/site-packages")).resolve()


def install(
    build: Build,
    arguments: Sequence[str],
    env: Mapping[str, str] | None = None,
    remedies: Mapping[str, str] | None = None,
) -> None:
    """Run `uv pip install`. `remedies` are tried on a failure's output before the usual ones."""

    def run(*more: str) -> Ran:
        command = [build.uv, "pip", "install", "--python", str(build.interpreter), "--compile-bytecode"]
        return build.run(*command, *arguments, *more, env=env)

    say("Installing packages with uv.")
    ran = run()
    damaged = list(_damaged(build.folder))
    if damaged or (
        ran.status and re.search(r"Failed to (install|read from the distribution cache)", ran.output)
    ):
        # Scratch file systems purge old files, and uv installs whatever is left of a package.
        say("Files are missing from the cache of packages. Installing again without it.")
        ran = run(f"--cache-dir={build.scratch / 'uv'}", *(f"--reinstall-package={name}" for name in damaged))
    if ran.status:
        known = [*(remedies or {}).items(), *_REMEDIES.items()]
        fitting = (remedy for pattern, remedy in known if re.search(pattern, ran.output))
        raise ran.failure("The packages could not be installed", next(fitting, "The log has uv's output."))


def _by_uv(folder: Path) -> Iterator[Distribution]:
    for about in site_packages(folder).glob("*.dist-info"):
        package = Distribution.at(about)
        if (package.read_text("INSTALLER") or "").strip() == "uv":
            yield package


def _damaged(folder: Path) -> Iterator[str]:
    for package in _by_uv(folder):
        files = [row[0] for row in csv.reader((package.read_text("RECORD") or "").splitlines()) if row]
        if not all(
            file.endswith(".pyc") or os.path.lexists(str(package.locate_file(file))) for file in files
        ):
            yield package.name


def installed(folder: Path) -> dict[str, str]:
    return {normalized(package.name): package.version for package in _by_uv(folder)}


def finish_venv(build: Build, title: str = "Installed") -> Activation:
    list_versions(title, installed(build.folder))
    return Activation([str(build.folder / "bin")], {"VIRTUAL_ENV": str(build.folder)})
