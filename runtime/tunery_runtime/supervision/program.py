"""What a node runs. This is one of the runtime's own tasks; `command` has what differs for a user's."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tunery_runtime.supervision.diagnosis import Diagnosis
from tunery_runtime.supervision.endings import Ending
from tunery_runtime.supervision.processes import Launch, Rank, Ranks
from tunery_runtime.supervision.run_folder import RunFolder
from tunery_runtime.supervision.suspension import Suspension


class Program:
    def __init__(
        self, spec: dict[str, Any], folder: RunFolder, node_folder: Path, suspension: Suspension
    ) -> None:
        self.ranks = Ranks(folder.log)
        self._spec = spec
        self._folder = folder
        self._node_folder = node_folder
        self._suspension = suspension
        self._diagnosis = Diagnosis(folder.path, node_folder)

    def start(self, environments: list[dict[str, str]], cleanup: ExitStack) -> None:
        cleanup.callback(self.ranks.kill_all)
        for env in environments:
            has_peers = env["WORLD_SIZE"] != "1"
            self.ranks.start(
                Launch(int(env["RANK"]), has_peers, self._spec["command"], env, self._folder.path)
            )

    def busy(self) -> bool:
        return bool(self.ranks.running) and not self.ranks.failed

    def activity(self) -> object:
        """For the watchdog, a change in this is progress, besides the ranks' calls to `tunery.job`."""
        return None

    def diagnose(self, rank: Rank) -> Ending:
        return self._diagnosis.of(rank, self._suspension.warned)

    def ending(self) -> Ending:
        """When no rank has failed."""
        return self._suspension.ending() if self._suspended() else Ending("completed")

    def _suspended(self) -> bool:
        return (self._node_folder / "suspended").exists()
