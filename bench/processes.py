"""What a process has used, from /proc."""

import os
import re
from pathlib import Path


def cpu_seconds(pid: int) -> float:
    """With that of the children that it has reaped."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def megabytes_of(pid: int, field: str) -> float:
    """`VmRSS` is its resident size now, and `VmHWM` the peak of that."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6
