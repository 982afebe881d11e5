"""Installing Python packages into the environment, with uv."""

import csv
import os
import re
import shutil
from collections.abc import Mapping, Sequence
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
_UNREADABLE_CACHE = re.compile(r"Failed to (install|read from the distribution cache)")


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
    before = _records(build.folder)
    ran = run()
    new = _records(build.folder) - before
    if not all(map(_is_whole, new)) or (ran.status and _UNREADABLE_CACHE.search(ran.output)):
        # Scratch file systems purge old files, and uv installs whatever is left of a package.
        say("Files are missing from the cache of packages. Installing again without it.")
        for record in new:
            shutil.rmtree(record)
        ran = run(f"--cache-dir={build.scratch / 'uv'}")
    if ran.status:
        known = [*(remedies or {}).items(), *_REMEDIES.items()]
        fitting = (remedy for pattern, remedy in known if re.search(pattern, ran.output))
        raise ran.failure("The packages could not be installed", next(fitting, "The log has uv's output."))


def _records(folder: Path) -> set[Path]:
    return set(site_packages(folder).glob("*.dist-info"))


def _is_whole(record: Path) -> bool:
    rows = csv.reader((Distribution.at(record).read_text("RECORD") or "").splitlines())
    files = [row[0] for row in rows if row and not row[0].endswith(".pyc")]
    return bool(files) and all(os.path.lexists(record.parent / file) for file in files)


def installed(folder: Path) -> dict[str, str]:
    """The versions of what uv has installed."""
    packages = map(Distribution.at, _records(folder))
    by_uv = (package for package in packages if (package.read_text("INSTALLER") or "").strip() == "uv")
    return {normalized(package.name): package.version for package in by_uv}


def finish_venv(build: Build, title: str = "Installed") -> Activation:
    list_versions(title, installed(build.folder))
    return Activation([str(build.folder / "bin")], {"VIRTUAL_ENV": str(build.folder)})
