"""One node of an attempt, from the claim to the exit record."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
import uuid
from contextlib import ExitStack
from pathlib import Path

from tunery_runtime.supervision import diagnosis, network
from tunery_runtime.supervision.environment import rank_environments
from tunery_runtime.supervision.processes import SUSPEND_SIGNALS, Ranks
from tunery_runtime.supervision.run_folder import Ending, NodeError, RunFolder

POLL_SECONDS = 0.05
RENDEZVOUS_SECONDS = 600
# How long a rank that lost its peer waits for that peer's own, more telling, failure.
FIRST_CAUSE_SECONDS = 5


def supervise(path: Path) -> int:
    started_at = time.time()
    folder = RunFolder(path, int(os.environ.get("SLURM_NODEID", "0")))
    node = Node(folder)
    if not folder.claim(os.environ.get("TUNERY_LAUNCH_ID", "").strip() or uuid.uuid4().hex):
        print(f"{path} belongs to another launch.", file=sys.stderr)
        return 0
    try:
        with ExitStack() as cleanup:
            ending = node.run(cleanup)
    except NodeError as error:
        ending = Ending("error", str(error))
    except Exception:
        ending = Ending("error", traceback.format_exc())
    folder.record_exit(ending, started_at)
    return int(ending.failed)


class Node:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._warned = False
        for number in SUSPEND_SIGNALS:
            signal.signal(number, self._note_warning)

    def run(self, cleanup: ExitStack) -> Ending:
        spec = self._folder.spec()
        log = cleanup.enter_context(self._folder.open_log())
        if ending := self._reason_to_stop():
            return ending
        # With several nodes, the others may not have been asked yet and would wait for this one.
        if spec["nodes"] == 1 and self._asked_to_suspend():
            return Ending("suspended")

        address = network.node_address(spec["node_address"], spec["nodes"])
        if self._folder.node == 0:
            port = cleanup.enter_context(network.reserve_port(address)).getsockname()[1]
            self._folder.announce_master(address, port)
        deadline = time.monotonic() + RENDEZVOUS_SECONDS
        while (master := self._folder.master()) is None:
            if ending := self._reason_to_stop():
                return ending
            if time.monotonic() > deadline:
                raise NodeError(f"Node 0 did not announce itself within {RENDEZVOUS_SECONDS} seconds.")
            time.sleep(POLL_SECONDS)

        # Flags live on the node, because NFS can hide a new file for longer than a grace period.
        node_folder = Path(tempfile.mkdtemp(prefix="tunery-"))
        cleanup.callback(shutil.rmtree, node_folder, ignore_errors=True)
        (self._folder.path / "outputs").mkdir(exist_ok=True)
        oom_kills = diagnosis.kernel_oom_kills()
        ranks = Ranks(log)
        cleanup.callback(ranks.kill_all)
        for env in rank_environments(spec, self._folder, node_folder, address, master):
            ranks.start(spec["command"], env, self._folder.path)
        return self._watch(ranks, node_folder, oom_kills)

    def _watch(self, ranks: Ranks, node_folder: Path, oom_kills: int) -> Ending:
        while ranks.running and not ranks.failed:
            if ending := self._reason_to_stop():
                return ending
            if self._asked_to_suspend():
                (node_folder / "suspend-requested").touch()
            ranks.poll(POLL_SECONDS)
        if not ranks.failed:
            return Ending("suspended" if (node_folder / "suspended").exists() else "completed")

        deadline = time.monotonic() + FIRST_CAUSE_SECONDS
        while all(map(diagnosis.lost_a_peer, ranks.failed)) and time.monotonic() < deadline:
            if ending := self._reason_to_stop():
                return ending
            ranks.poll(POLL_SECONDS)
        culprit = min(ranks.failed, key=diagnosis.lost_a_peer)
        return diagnosis.diagnose(culprit, node_folder, oom_kills, self._warned)

    def _reason_to_stop(self) -> Ending | None:
        if self._folder.request() == "cancel":
            return Ending("cancelled")
        return self._folder.failure_elsewhere()

    def _asked_to_suspend(self) -> bool:
        return self._warned or self._folder.request() == "suspend"

    def _note_warning(self, *_: object) -> None:
        self._warned = True
