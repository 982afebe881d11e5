"""Why a rank failed."""

from __future__ import annotations

import re
import shutil
import signal
from pathlib import Path

from tunery_runtime.supervision.endings import Ending, disk_full, lost
from tunery_runtime.supervision.processes import Rank
from tunery_runtime.supervision.run_folder import node_name

OUT_OF_MEMORY = re.compile(
    r"MemoryError\b|CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED|std::bad_alloc"
    r"|can't allocate memory|Cannot allocate memory"
)
LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Dist(Network|Store)Error|nccl(Remote|System)Error"
    r"|gloo/transport/|collective operation timeout|Timed out waiting \d+ms for|connectFullMesh failed"
)
NO_ROOM = re.compile(
    r"No space left on device|(Disk q|Q)uota exceeded|PytorchStreamWriter failed writing file"
)
FILE_SYSTEM_FAULT = re.compile(r"Stale file handle|Input/output error|Transport endpoint is not connected")
# How shells, `subprocess` and a DataLoader report it.
CHILD_KILLED = re.compile(r"\bKilled\b|SIGKILL")
NEARLY_FULL_BYTES = 1 << 24


def kernel_oom_kills() -> int:
    """How many processes the kernel has killed for memory, at a cgroup's limit or the machine's."""
    try:
        found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0


class Diagnosis:
    """Made before the ranks start."""

    def __init__(self, run_folder: Path, node_folder: Path) -> None:
        self._run_folder = run_folder
        self._node_folder = node_folder
        self._oom_kills_at_start = kernel_oom_kills()

    def of(self, rank: Rank, warned: bool) -> Ending:
        code, error = rank.process.returncode, _last_error(rank)
        sentence = self.sentence(rank)
        # A sentence may quote the user's data, so only an error is searched.
        found = None if sentence else NO_ROOM.search(error)
        if found or (self._node_folder / "disk-full").exists():
            evidence = f"rank {rank.number}: {found[0] if found else 'the disk or the quota is full'}"
            return disk_full(self._full_folder(error), evidence)
        if sentence:
            return Ending("error", sentence)
        killed = rank.ending_signal == signal.SIGKILL
        if (killed or CHILD_KILLED.search(error)) and kernel_oom_kills() > self._oom_kills_at_start:
            return Ending("out_of_memory", f"The kernel killed rank {rank.number} for lack of memory.")
        if killed:
            if warned:
                return Ending("suspended", f"Rank {rank.number} was killed when the grace period ended.")
            return lost("killed", f"Rank {rank.number} was killed (SIGKILL) on {node_name()}.")
        message = rank.tail()
        if code < 0:
            message += f"\nRank {rank.number} was ended by signal {-code} ({signal.strsignal(-code)})."
        elif not message:
            message = f"Rank {rank.number} exited with status {code} and printed nothing."
        if OUT_OF_MEMORY.search(error):
            return Ending("out_of_memory", message.strip())
        if rank.has_peers and LOST_PEER.search(error):
            return lost("peer", message.strip())
        return Ending("lost" if FILE_SYSTEM_FAULT.search(error) else "error", message.strip())

    def sentence(self, rank: Rank | None) -> str | None:
        """What was passed to `job.fail`: by this rank, else by any, as a command can start ranks itself."""
        own = self._node_folder.glob(f"failure-{rank.number}") if rank else ()
        for failure in (*own, *sorted(self._node_folder.glob("failure-*"))):
            return failure.read_text(encoding="utf-8", errors="replace")
        return None

    def _full_folder(self, error: str) -> str:
        if str(self._node_folder) in error or (
            str(self._run_folder) not in error
            and shutil.disk_usage(self._node_folder).free < NEARLY_FULL_BYTES
        ):
            return f"{self._node_folder.parent} on {node_name()}"
        return str(self._run_folder)


def _last_error(rank: Rank) -> str:
    """The last traceback, or failing that the last lines: an earlier error was survived."""
    _, found, rest = rank.tail().rpartition("Traceback (most recent call last)")
    if found:
        return rest
    # torch follows an error in its C++ threads with that thread's frames.
    return "\n".join([line for line in rest.splitlines() if line and not line.startswith("frame #")][-8:])
