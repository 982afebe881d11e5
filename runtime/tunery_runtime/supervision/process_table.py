"""What /proc says about processes."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Process(NamedTuple):
    pid: int
    parent: int
    state: str
    # With that of the children it has waited for, so a family's total does not fall when one ends.
    cpu_seconds: float
    memory_bytes: int

    @property
    def stopped(self) -> bool:
        return self.state in ("T", "t")

    @property
    def runs(self) -> bool:
        return not self.stopped and self.state != "Z"

    def catches(self, signal_number: int) -> bool:
        with suppress(OSError):
            status = Path(f"/proc/{self.pid}/status").read_bytes()
            if mask := re.search(rb"^SigCgt:\s*(\w+)", status, re.MULTILINE):
                return bool(int(mask[1], 16) >> (signal_number - 1) & 1)
        return False


def family(pid: int) -> list[Process]:
    """The process and its descendants, generation by generation."""
    found: list[Process] = []
    children: dict[int, list[Process]] = defaultdict(list)
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit():
            with suppress(OSError, IndexError):
                process = _parse(int(entry.name), (entry / "stat").read_bytes())
                (found if process.pid == pid else children[process.parent]).append(process)
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


def job_pids(node_folder: Path) -> set[int]:
    """The processes that have imported `tunery.job`. Some may have ended."""
    return {int(path.name[len("pid-") :]) for path in node_folder.glob("pid-[0-9]*")}


def _parse(pid: int, stat: bytes) -> Process:
    # The fields of proc_pid_stat(5) from the third on; the name before them can hold anything.
    fields = stat.rpartition(b")")[2].split()
    cpu_seconds = sum(map(int, fields[11:15])) / TICKS_PER_SECOND
    return Process(pid, int(fields[1]), fields[0].decode(), cpu_seconds, int(fields[21]) * PAGE_BYTES)
