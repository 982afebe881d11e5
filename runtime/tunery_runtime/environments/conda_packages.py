"""Installing conda packages into a prefix."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from tunery_runtime import conda_forge
from tunery_runtime.environments.build import NETWORK_REMEDY, Build, Ran, say


def install(
    build: Build, prefix: Path, channels: list[str], specs: list[str], env: Mapping[str, str] | None = None
) -> None:
    def run(cache: Path) -> Ran:
        options = ["--link-scripts", *(f"--channel={channel}" for channel in channels)]
        command = [sys.executable, "-m", conda_forge.__name__, *options, "--", str(prefix), str(cache)]
        return build.run(
            *command, *specs, env={"PYTHONPATH": os.environ.get("PYTHONPATH", ""), **(env or {})}
        )

    ran = run(build.conda_cache)
    if ran.status not in (0, conda_forge.UNREACHABLE, conda_forge.UNSOLVABLE):
        # The installer crashed, a download broke off, or a purge has been through the cache.
        say("Trying once more, without the cache of packages.")
        ran = run(build.scratch / "conda")
    if ran.status == conda_forge.UNREACHABLE:
        raise ran.failure("A conda channel could not be read", NETWORK_REMEDY)
    if ran.status == conda_forge.UNSOLVABLE:
        raise ran.failure("No set of conda packages meets the dependencies", _remedy(ran.output, specs))
    if ran.status:
        raise ran.failure("The conda packages could not be installed", "The log has the whole output.")


def _remedy(output: str, specs: list[str]) -> str:
    if "__cuda" in output.partition("error:")[2]:
        return (
            "They need a CUDA driver that is not assumed here. Name the version that the compute nodes "
            'support under `variables`, as in `CONDA_OVERRIDE_CUDA: "12.6"`.'
        )
    if any(spec.replace("==", "=").count("=") == 2 and "," not in spec for spec in specs):
        return (
            "Exact builds belong to one platform and channel; write the file with "
            "`conda env export --from-history`."
        )
    return "Check their names and channels, or loosen their versions."


def installed(prefix: Path) -> dict[str, str]:
    records = (json.loads(file.read_bytes()) for file in prefix.glob("conda-meta/*.json"))
    return {record["name"]: f"{record['version']} {record['build']}" for record in records}
