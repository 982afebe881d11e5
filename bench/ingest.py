"""Parse, validate and normalise chat JSONL on one core, in turns with Hugging Face `datasets`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import chats

READER = Path(os.environ["TUNERYD"]).parent / "examples" / "read"
ROUNDS = 5
MEGABYTES = 200


def ours(source: Path, folder: Path) -> tuple[float, int]:
    with (folder / "records.jsonl").open("w+b") as records:
        started = time.perf_counter()
        subprocess.run([READER, source], stdout=records, stderr=subprocess.DEVNULL, check=True)
        seconds = time.perf_counter() - started
        records.seek(0)
        return seconds, sum(1 for _ in records)


def peer(source: Path, folder: Path) -> tuple[float, int]:
    script = Path(__file__).with_name("ingest_peer.py")
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder)}
    seconds, count = subprocess.check_output([sys.executable, script, source, folder], env=env).split()
    return float(seconds), int(count)


def compare(words: int) -> None:
    rates: dict[str, list[float]] = {"tunery": [], "datasets": []}
    counts = set()
    with tempfile.TemporaryDirectory() as root:
        source = Path(root) / "chats.jsonl"
        chats.write(source, MEGABYTES, words=words)
        for _ in range(ROUNDS):
            for name, read in ("tunery", ours), ("datasets", peer):
                with tempfile.TemporaryDirectory(dir=root) as folder:
                    seconds, count = read(source, Path(folder))
                rates[name].append(MEGABYTES / seconds)
                counts.add(count)
    (count,) = counts
    print(f"{count} records of {MEGABYTES * chats.MB // count} bytes")
    for name, values in rates.items():
        print(f"  {name:9} {statistics.median(values):4.0f} MB/s ({min(values):.0f} to {max(values):.0f})")
    print(f"  ratio     {statistics.median(rates['tunery']) / statistics.median(rates['datasets']):4.1f}")


os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
compare(words=44)
compare(words=3)
