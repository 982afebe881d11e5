"""One node of an attempt, from the claim to the exit record."""

from __future__ import annotations

import os
import sys
import time
import traceback
import uuid
from contextlib import ExitStack
from pathlib import Path

from tunery_runtime.supervision import network, processes, resume, scratch
from tunery_runtime.supervision.command import Command
from tunery_runtime.supervision.deadline import Deadline
from tunery_runtime.supervision.endings import NO_ROOM, Ended, Ending, disk_full, lost
from tunery_runtime.supervision.environment import rank_environments
from tunery_runtime.supervision.health import Inspection
from tunery_runtime.supervision.program import Program
from tunery_runtime.supervision.run_folder import LOOK_SECONDS, RunFolder
from tunery_runtime.supervision.shared_files import HICCUPS
from tunery_runtime.supervision.suspension import Suspension
from tunery_runtime.supervision.telemetry import Telemetry
from tunery_runtime.supervision.waiting import POLL_SECONDS, Background, Stopwatch
from tunery_runtime.supervision.watchdog import Watchdog

RENDEZVOUS_SECONDS = 600
# How long a rank that lost its peer waits for that peer's own, more telling, failure.
FIRST_CAUSE_SECONDS = 5
# How long a failed node gives the others to write their records, before srun kills them for its exit status.
FAREWELL_SECONDS = 15


def supervise(path: Path) -> int:
    started_at = time.time()
    suspension = Suspension()
    launch = os.environ.get("TUNERY_LAUNCH_ID", "").strip() or uuid.uuid4().hex
    folder = RunFolder(path, int(os.environ.get("SLURM_NODEID", "0")), launch)
    try:
        if not folder.claim():
            print(f"{path} belongs to another launch.", file=sys.stderr)
            return 0
    except OSError as error:
        print(f"The run folder {path} cannot be claimed: {error.strerror}.", file=sys.stderr)
        return 1
    node = None
    try:
        node = Node(folder, suspension, started_at)
        ending = node.run()
    except Ended as early:
        ending = early.ending
    except Exception as error:
        hiccup = isinstance(error, OSError) and error.errno in HICCUPS
        ending = Ending("lost" if hiccup else "error", traceback.format_exc())
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            ending = disk_full(Path(error.filename).parent if error.filename else path, error.strerror)
    # Whatever the ranks made of it, a folder that is gone is the cause.
    ending = folder.purged_by_now() or ending
    try:
        folder.record_exit(ending, started_at)
    except OSError as error:
        print(f"No exit record can be written in {path} ({error}): {ending}", file=sys.stderr)
        return 1
    if node and ending.failed:
        node.wait_for_the_others()
    return int(ending.failed)


class Node:
    def __init__(self, folder: RunFolder, suspension: Suspension, started_at: float) -> None:
        self._folder = folder
        self._suspension = suspension
        self._spec = folder.open()
        self._deadline = Deadline(self._spec, started_at)
        self._scratch = scratch.scratch_dir(self._spec)
        self._health_seconds = self._spec["health"]["timeout_seconds"] if self._spec["health"] else 0

    def run(self) -> Ending:
        spec = self._spec
        processes.adopt_orphans()
        self._heed_before_start()
        if spec["health"] and (unhealthy := self._inspection().before_start(self._heed_before_start)):
            return unhealthy
        if self._folder.node == 0 and spec["resume_from"]:
            check = Background(lambda: resume.verify(Path(spec["resume_from"])))
            while not check.finishes_within(POLL_SECONDS):
                self._heed_before_start()
            check.result()

        with ExitStack() as cleanup:
            ending = self._run_ranks(cleanup)
        # A broken GPU can look like any error, like a hang or like a lost peer.
        if spec["health"] and ending.failed and ending.cause not in ("disk_full", "purged"):
            return self._inspection().after_failure() or ending
        return ending

    def wait_for_the_others(self) -> None:
        patience = FAREWELL_SECONDS
        if self._health_seconds and self._spec["gpus_per_node"]:
            patience += processes.KILL_SECONDS + self._health_seconds
        waited = Stopwatch()
        while len(self._folder.exits) < self._spec["nodes"] and waited.seconds() < patience:
            # After a warning, Slurm is ending the job anyway.
            if self._folder.purged() or self._suspension.warned:
                return
            time.sleep(POLL_SECONDS)
            self._folder.look()

    def _inspection(self) -> Inspection:
        return Inspection(self._spec, self._scratch, self._folder.log)

    def _run_ranks(self, cleanup: ExitStack) -> Ending:
        spec, folder = self._spec, self._folder
        node_folder = cleanup.enter_context(scratch.node_folder(self._scratch))
        address = network.node_address(spec["node_address"], spec["nodes"])
        if folder.node == 0:
            master = address, cleanup.enter_context(network.reserve_port(address)).getsockname()[1]
            folder.announce_master(*master)
        else:
            master = self._wait_for_master()

        kind = Command if spec["task"].get("kind") == "command" else Program
        program = kind(spec, folder, node_folder, self._suspension)
        self._suspension.tell_ranks(folder.orders, node_folder)
        program.start(rank_environments(spec, folder, node_folder, address, master), cleanup)
        if spec["telemetry_seconds"]:
            cleanup.callback(Telemetry(spec, folder.telemetry).stop)

        if ending := self._watch(program, node_folder):
            return ending
        return self._first_cause(program) if program.ranks.failed else program.ending()

    def _wait_for_master(self) -> tuple[str, int]:
        watchdog = self._spec["watchdog"]
        patience = self._health_seconds + (watchdog["start_seconds"] if watchdog else RENDEZVOUS_SECONDS)
        waited = Stopwatch()
        while (master := self._folder.master()) is None:
            self._heed_before_start()
            if waited.seconds() > patience:
                raise Ended(lost("peer", f"Node 0 did not announce itself within {patience:g} seconds."))
            time.sleep(LOOK_SECONDS)
        return master

    def _watch(self, program: Program, node_folder: Path) -> Ending | None:
        """Wait until the ranks end or one fails, unless there is a reason to stop them first."""
        folder, settings = self._folder, self._spec["watchdog"]
        watchdog = Watchdog(settings, folder, node_folder, program) if settings else None
        while program.busy():
            if folder.look():
                if watchdog and (folder.stalls or watchdog.stalled()):
                    return watchdog.show_stacks(self._spec["nodes"])
                if ending := self._reason_to_stop():
                    return ending
                self._suspension.consider(folder.orders, self._deadline, node_folder)
            self._suspension.tell_ranks(folder.orders, node_folder)
            program.ranks.poll(POLL_SECONDS)
        return None

    def _first_cause(self, program: Program) -> Ending:
        ranks, waited = program.ranks, Stopwatch()
        while True:
            endings = [program.diagnose(rank) for rank in ranks.failed]
            ending = min(endings, key=lambda ending: ending.cause == "peer")
            if ending.outcome == "suspended":
                return self._suspension.ending(ending.message)
            if ending.outcome == "error":
                return self._folder.full() or ending
            if ending.cause != "peer" or waited.seconds() > FIRST_CAUSE_SECONDS:
                return ending
            self._folder.look()
            if reason := self._reason_to_stop():
                return reason
            ranks.poll(POLL_SECONDS)

    def _heed_before_start(self) -> None:
        self._folder.look()
        if ending := self._reason_to_stop():
            raise Ended(ending)
        self._suspension.consider(self._folder.orders, self._deadline, None)
        # With several nodes, the others may not have been asked yet and would wait for this one.
        if self._spec["nodes"] == 1 and self._suspension.outcome:
            raise Ended(self._suspension.ending())

    def _reason_to_stop(self) -> Ending | None:
        if self._folder.orders.get("request") == "cancel":
            return Ending("cancelled")
        return self._folder.purged() or self._folder.full() or self._folder.failure_elsewhere()
