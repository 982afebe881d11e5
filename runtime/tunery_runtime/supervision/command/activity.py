"""A command's signs of life. Often only rank 0 prints, so each node tells the others of its own."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path

from tunery_runtime.supervision.processes import Ranks

EXCHANGES_PER_LIMIT = 10


class Activity:
    def __init__(self, ranks: Ranks, node_folder: Path, run_folder: Path, stall_seconds: float) -> None:
        self._ranks = ranks
        self._node_folder = node_folder
        self._shared = run_folder / "rendezvous" / "activity"
        self._exchange_seconds = stall_seconds / EXCHANGES_PER_LIMIT
        self._next_exchange = 0.0
        self._told: object = None
        self._heard = b""

    def signs(self) -> object:
        """Changes when any process of the job has printed or called `tunery.job`."""
        printed = [rank.bytes_printed for rank in self._ranks.running.values()]
        # A command can start ranks itself, under numbers of its own.
        own = printed, {path.stat().st_mtime for path in self._node_folder.glob("progress-*")}
        if time.monotonic() >= self._next_exchange:
            self._next_exchange = time.monotonic() + self._exchange_seconds
            with suppress(OSError):
                if own != self._told:
                    self._shared.write_text(str(time.time()))
                    self._told = own
                self._heard = self._shared.read_bytes()
        return own, self._heard
