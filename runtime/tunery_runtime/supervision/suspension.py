"""Telling the ranks to save, or to save and stop. The flags are local: NFS can hide a file for too long."""

from __future__ import annotations

import signal
from pathlib import Path

from tunery_runtime.supervision.deadline import Deadline
from tunery_runtime.supervision.endings import Ending
from tunery_runtime.supervision.processes import SUSPEND_SIGNALS


class Suspension:
    def __init__(self) -> None:
        self.warned = False
        # By TERM, which unlike USR1 ends the programs of a command.
        self.terminated = False
        # The outcome that the first reason to suspend leads to.
        self.outcome: str | None = None
        self._saves: str | None = None
        self._flagged = False
        for number in SUSPEND_SIGNALS:
            signal.signal(number, self._note_warning)

    def consider(self, orders: dict[str, str], deadline: Deadline, node_folder: Path | None) -> None:
        if orders.get("request") == "suspend":
            self.outcome = self.outcome or "suspended"
        if self.outcome is None and deadline.is_near(orders.get("deadline"), node_folder):
            self.outcome = "time_limit"

    def tell_ranks(self, orders: dict[str, str], node_folder: Path) -> None:
        if self.warned:
            (node_folder / "warned").touch()
        if self.outcome and not self._flagged:
            (node_folder / "suspend-requested").touch()
            self._flagged = True
        saves = orders.get("save", "")
        if saves.isdecimal() and saves != self._saves:
            draft = node_folder / "save-requested.draft"
            draft.write_text(saves)
            draft.replace(node_folder / "save-requested")
            self._saves = saves

    def ending(self, message: str | None = None) -> Ending:
        return Ending(self.outcome or "suspended", message)

    def _note_warning(self, number: int, _: object) -> None:
        self.warned = True
        self.terminated |= number == signal.SIGTERM
        self.outcome = self.outcome or "suspended"
