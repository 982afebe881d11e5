"""Why a rank failed."""

from __future__ import annotations

import re
import signal
from pathlib import Path

from tunery_runtime.supervision.processes import Rank
from tunery_runtime.supervision.run_folder import Ending

OUT_OF_MEMORY = re.compile(
    r"MemoryError\b|CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED|std::bad_alloc"
    r"|can't allocate memory|Cannot allocate memory"
)
LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|DistNetworkError|ncclRemoteError|gloo/transport/"
)


def kernel_oom_kills() -> int:
    """How many processes the kernel has killed for memory, at a cgroup's limit or the machine's."""
    try:
        found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0


def lost_a_peer(rank: Rank) -> bool:
    """Whether this failure only echoes another rank's."""
    return bool(LOST_PEER.search(_last_error(rank)))


def diagnose(rank: Rank, node_folder: Path, oom_kills_at_start: int, warned: bool) -> Ending:
    sentence = node_folder / f"failure-{rank.number}"
    if sentence.exists():
        return Ending("error", sentence.read_text(encoding="utf-8"))
    code = rank.process.returncode
    # A shell reports its child's signal as 128 + N.
    if code in (-signal.SIGKILL, 128 + signal.SIGKILL):
        if kernel_oom_kills() > oom_kills_at_start:
            return Ending("out_of_memory", f"The kernel killed rank {rank.number} for lack of memory.")
        if warned:
            return Ending("suspended", f"Rank {rank.number} was killed when the grace period ended.")
    message = rank.tail()
    if code < 0:
        message += f"\nRank {rank.number} was ended by signal {-code} ({signal.strsignal(-code)})."
    elif not message:
        message = f"Rank {rank.number} exited with status {code} and printed nothing."
    return Ending("out_of_memory" if OUT_OF_MEMORY.search(_last_error(rank)) else "error", message.strip())


def _last_error(rank: Rank) -> str:
    """The last traceback, or failing that the last lines: an earlier error was survived."""
    _, found, rest = rank.tail().rpartition("Traceback (most recent call last)")
    return rest if found else "\n".join(rest.splitlines()[-8:])
