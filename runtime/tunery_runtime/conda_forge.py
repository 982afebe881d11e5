"""Installs conda packages: `python -m tunery_runtime.conda_forge PREFIX CACHE SPEC...`.

A process of its own, because rattler crashes now and then. Callers run it again if it does.
"""

import argparse
import asyncio
import os
import platform
import sys
from pathlib import Path

import rattler
from rattler import exceptions

#: The exit statuses for a channel that cannot be read and for specs that nothing satisfies.
UNREACHABLE, UNSOLVABLE = 3, 4


def _machine() -> list[rattler.VirtualPackage]:
    """What packages may count on, as `CONDA_OVERRIDE_*` has it or else as found here."""
    # They may run on other nodes, whose processors are older.
    os.environ.setdefault("CONDA_OVERRIDE_ARCHSPEC", platform.machine())
    return rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())


async def install(prefix: Path, cache: Path, channels: list[str], specs: list[str], scripts: bool) -> None:
    machine = _machine()
    print("Solving for", ", ".join(str(package.into_generic()) for package in machine), flush=True)
    records = await rattler.solve(
        channels,
        # Plain strings would be read strictly, which refuses conda's usual `name=version=build`.
        [rattler.MatchSpec(spec) for spec in specs],
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=machine,
        # conda's own default, which its users' files are written for.
        channel_priority=rattler.ChannelPriority.Flexible,
    )
    megabytes = sum(record.size or 0 for record in records) / 1e6
    print(f"Installing {len(records)} packages, {megabytes:.0f} MB to download at most", flush=True)
    await rattler.install(
        records, prefix, cache_dir=cache / "packages", execute_link_scripts=scripts, show_progress=False
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--channel", action="append", help="in order of priority; conda-forge by default")
    parser.add_argument("--link-scripts", action="store_true", help="run the packages' post-link scripts")
    given = parser.parse_args()
    channels = given.channel or ["conda-forge"]
    try:
        asyncio.run(install(given.prefix, given.cache, channels, given.specs, given.link_scripts))
    except (exceptions.GatewayError, exceptions.SolverError, exceptions.InstallerError) as error:
        print(f"error: {error}", file=sys.stderr)
        statuses = {exceptions.GatewayError: UNREACHABLE, exceptions.SolverError: UNSOLVABLE}
        return statuses.get(type(error), 1)
    return 0


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    # rattler's threads can outlive an orderly shutdown of the interpreter, and crash it.
    os._exit(status)
