"""How long `tunery --help` takes, beside a Python that does nothing."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 50
COMMANDS = {
    "python -c pass": ["-c", "pass"],
    "tunery --help": ["-m", "tunery", "--help"],
    "tunery run --help": ["-m", "tunery", "run", "--help"],
}
# An installed package has its bytecode.
ENV = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
ENV["PYTHONPATH"] = str(Path(__file__).parents[1] / "sdk")


def milliseconds(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=ENV, stdout=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - started) * 1000


_warm_up, *rounds = [[milliseconds(words) for words in COMMANDS.values()] for _ in range(ROUNDS + 1)]
for name, times in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
    print(f"{name:18} {statistics.median(times):4.0f} ms ({min(times):.0f} to {max(times):.0f})")
