"""How long `up --demo` takes once everything is installed, and how soon a later `up` is ready."""

import statistics
import tempfile
import time
from pathlib import Path

from harness import tuneryd

ROUNDS = 5


def demo(folder: Path) -> float:
    started = time.perf_counter()
    with tuneryd.standalone(folder, "--demo") as up:
        up.api.wait_for("The service stays up", timeout=1800)
        assert "That took" in up.api.output(), up.api.output()
        return time.perf_counter() - started


def restart(folder: Path) -> float:
    started = time.perf_counter()
    with tuneryd.standalone(folder):
        return time.perf_counter() - started


with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
    print(f"demo, with any download:  {demo(Path(first)):.0f} s")
    print(f"demo, on a new folder:    {demo(Path(second)):.0f} s")
    restarts = [restart(Path(second)) for _ in range(ROUNDS)]
    print(f"a later up is ready in:   {statistics.median(restarts):.2f} s (at most {max(restarts):.2f})")
