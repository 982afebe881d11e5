"""Noticing that the ranks make no progress, and showing where they stand."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tunery_runtime.supervision.endings import Ending, lost
from tunery_runtime.supervision.process_table import family, job_pids
from tunery_runtime.supervision.processes import Rank
from tunery_runtime.supervision.program import Program
from tunery_runtime.supervision.run_folder import RunFolder, node_name
from tunery_runtime.supervision.waiting import POLL_SECONDS, Stopwatch

SLOW_STEP_FACTOR = 5
# How long to wait for the other nodes to ask for their stacks, and again for the stacks themselves.
STACK_SECONDS = 10
QUIET_SECONDS = 0.3


class Signs(NamedTuple):
    """What a rank shows in the node folder. Any change is progress."""

    touched_at: float | None
    in_a_step: bool


class Watchdog:
    def __init__(
        self, settings: dict[str, float], folder: RunFolder, node_folder: Path, program: Program
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._node_folder = node_folder
        self._ranks = program.ranks
        self._program = program
        self._activity: object = None
        self._started_at = time.time()
        self._signs: dict[int, Signs] = {}
        self._silence = Stopwatch()
        self._longest_step = 0.0

    def stalled(self) -> bool:
        """Whether every rank here has been silent for too long. One that hangs soon holds up the others."""
        signs = {rank.number: self._signs_of(rank) for rank in self._ranks.running.values()}
        stepping = bool(self._signs) and all(sign.in_a_step for sign in self._signs.values())
        silence = self._silence.seconds()
        activity = self._program.activity()
        if (signs, activity) != (self._signs, self._activity):
            if stepping:
                self._longest_step = max(self._longest_step, silence)
            self._signs, self._activity, self._silence = signs, activity, Stopwatch()
            return False
        limit = self._settings["stall_seconds" if stepping else "start_seconds"]
        return silence > max(limit, SLOW_STEP_FACTOR * self._longest_step)

    def show_stacks(self, nodes: int) -> Ending:
        """Put each rank's stack in the log, together with the other nodes, and name the likely culprit."""
        self._folder.log.say("The job makes no progress. The stack of each rank follows.")
        ranks = sorted(self._ranks.running.values(), key=lambda rank: rank.number)
        printed_before = {rank: rank.bytes_printed for rank in ranks}
        asked = [rank for rank in ranks if self._ask_for_stack(rank)]
        stopped = {rank: [each.pid for each in family(rank.process.pid) if each.stopped] for rank in ranks}
        suspects = [
            {
                "rank": rank.number,
                "stopped": bool(stopped[rank]),
                "silent_since": self._signs_of(rank).touched_at or self._started_at,
            }
            for rank in ranks
        ]
        self._folder.announce_stall({"node": node_name(), "ranks": suspects})

        # Waking or killing a rank sets its peers moving, so that waits until they too have been asked.
        waited = Stopwatch()
        while len({*self._folder.stalls, *self._folder.exits}) < nodes and waited.seconds() < STACK_SECONDS:
            self._ranks.poll(POLL_SECONDS)
            self._folder.look()
        for rank in asked:
            for pid in stopped[rank]:
                _send(pid, signal.SIGCONT)

        def unanswered() -> list[Rank]:
            return [rank for rank in asked if rank.bytes_printed == printed_before[rank]]

        waited = Stopwatch()
        while (self._ranks.poll(QUIET_SECONDS) or unanswered()) and waited.seconds() < STACK_SECONDS:
            pass
        for rank in unanswered():
            self._folder.log.say(f"Rank {rank.number} gave no stack; it may be stuck in a driver or a mount.")
        verdict = _verdict(list(self._folder.stalls.values()))
        self._folder.log.say(verdict)
        return lost("hung", verdict)

    def _signs_of(self, rank: Rank) -> Signs:
        stepping, saving, progress = (
            self._node_folder / f"{name}-{rank.number}" for name in ("stepping", "saving", "progress")
        )
        touched_at = None
        with suppress(FileNotFoundError):
            touched_at = progress.stat().st_mtime
        return Signs(touched_at, stepping.exists() and not saving.exists())

    def _ask_for_stack(self, rank: Rank) -> bool:
        # The rank may be a shell around the real programs, and USR2 would end a shell.
        pids = job_pids(self._node_folder)
        able = [
            each for each in family(rank.process.pid) if each.pid in pids and each.catches(signal.SIGUSR2)
        ]
        for process in able:
            _send(process.pid, signal.SIGUSR2)
        if not able:
            self._folder.log.say(
                f"Rank {rank.number} cannot show its stack, as it has not imported tunery.job."
            )
        return bool(able)


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _verdict(reports: list[dict[str, Any]]) -> str:
    ranks = [{**rank, "node": report["node"]} for report in reports for rank in report["ranks"]]
    suspect = min(ranks, key=lambda rank: (not rank["stopped"], rank["silent_since"]))
    silence = time.time() - suspect["silent_since"]
    sign = (
        "was stopped by a signal" if suspect["stopped"] else f"was silent longest, for {silence:.0f} seconds"
    )
    return (
        f"The job made no progress: rank {suspect['rank']} on {suspect['node']} {sign}. "
        "The ranks' stacks are in the logs."
    )
