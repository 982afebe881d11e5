"""An environment's Python, which compute nodes must see.

So it is never one that is merely found on this machine: it is the built-in runtime's, or it lies inside
the environment.
"""

import re
from pathlib import Path

from rattler import Version, VersionSpec
from rattler.exceptions import InvalidVersionSpecError

from tunery_runtime.environments import conda_packages
from tunery_runtime.environments.build import OLDEST_PYTHON, Build, say
from tunery_runtime.task import InputError

_CLAUSE = re.compile(r"(==|!=|<=|>=|~=|<|>)\d+(\.\d+)*(\.\*|(a|b|rc)\d+|\.dev\d+)?")
# The versions to fetch, best first: the newest have the fewest wheels.
_MINORS = (12, 13, 11, 14, 10, 9, 8, 15, 16, 17, 18)


def allows(specifier: str, version: str) -> bool:
    """Whether a `requires-python` admits the version. conda's specs mean the same for these."""
    clauses = [clause for clause in specifier.replace(" ", "").split(",") if clause]
    try:
        if all(map(_CLAUSE.fullmatch, clauses)):
            conda_style = (re.sub(r"^==(?=.*\*)", "", clause) for clause in clauses)
            return all(VersionSpec(clause).matches(Version(version)) for clause in conda_style)
    except InvalidVersionSpecError:
        pass
    raise InputError(f'`requires-python` is {specifier!r}. Write it like ">=3.10,<3.13".')


def version_of(build: Build, python: str | Path) -> str:
    return str(build.ask(python, "import sys; answer = '%d.%d.%d' % sys.version_info[:3]"))


def require_supported(version: str, remedy: str) -> None:
    if tuple(map(int, version.split(".")[:2])) < OLDEST_PYTHON:
        raise InputError(f"Jobs need Python 3.8 or later, and this environment's is {version}. {remedy}")


def make_venv(build: Build, base: str | Path) -> None:
    ran = build.run(
        build.uv, "venv", "--quiet", "--no-project", "--allow-existing", "--python", base, build.folder
    )
    if ran.status:
        raise ran.failure("uv could not make a virtual environment", "The log has its whole output.")


def choose(build: Build, requires: str = "") -> str | Path:
    """An interpreter of the definition's `python` version that also meets a `requires-python`."""
    wanted = build.python
    if wanted:
        if not re.fullmatch(r"\d+\.\d+(\.\d+)?", wanted):
            raise InputError(f'`python` is {wanted!r}. Give a version such as "3.11".')
        require_supported(wanted, "Choose a later `python`.")
    if build.runtime_python:
        version = version_of(build, build.runtime_python)
        if (not wanted or f"{version}.".startswith(f"{wanted}.")) and allows(requires, version):
            say(f"Using the cluster's Python {version}.")
            return build.runtime_python

    for candidate in [wanted] if wanted else [f"3.{minor}" for minor in _MINORS]:
        releases = [candidate] if candidate.count(".") == 2 else [f"{candidate}.{n}" for n in range(40)]
        if fitting := [release for release in releases if allows(requires, release)]:
            return _fetch(build, candidate if releases[-1] in fitting else fitting[-1])
    if wanted:
        raise InputError(f"`python` is {wanted}, but `requires-python` is {requires}. Change one of them.")
    raise InputError(f"`requires-python` is {requires}, and jobs need Python 3.8 or later. Widen it.")


def _fetch(build: Build, version: str) -> Path:
    home = build.folder / "python"
    say(f"Fetching Python {version} with uv.")
    fetched = build.run(build.uv, "python", "install", "--no-bin", "--install-dir", home, version)
    if fetched.status == 0:
        python = next(home.glob("*/bin/python3")).resolve()
    else:
        say(f"uv could not fetch Python {version}. Taking it from conda-forge.")
        python = home / "conda/bin/python"
        try:
            conda_packages.install(build, home / "conda", ["conda-forge"], [f"python {version}.*"])
        except InputError as error:
            raise InputError(
                f"Python {version} could not be fetched, by uv or from conda-forge; the log says why. Check "
                "the version, or ask for none to get the cluster's own."
            ) from error
    compile_library(build, python)
    return python


def compile_library(build: Build, python: Path) -> None:
    """Write the bytecode of a whole installation, which every rank would otherwise race to write."""
    say("Writing bytecode.")
    library = build.ask(python, "import sysconfig; answer = sysconfig.get_path('stdlib')")
    # Packages ship files that are not meant to compile, so the status means nothing.
    build.run(python, "-I", "-m", "compileall", "-qq", "-j", "4", library, quiet=True)
