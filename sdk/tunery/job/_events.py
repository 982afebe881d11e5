"""The run folder's `events.jsonl`."""

from __future__ import annotations

import json
import math
import threading
import time
from typing import Literal, Mapping, SupportsFloat

from tunery.job._process import current, rank
from tunery.job._secrets import mask

EVENTS = "events.jsonl"
_appending = threading.Lock()


def message(text: str, level: Literal["info", "warn", "error"] = "info") -> None:
    """Add a sentence to the job's events. Only rank 0's calls count."""
    if level not in ("info", "warn", "error"):
        raise ValueError(f"level must be 'info', 'warn' or 'error', not {level!r}")
    emit("message", level=level, message=storable(text))


def listening(address: str) -> None:
    """Announce that this job now answers requests at `host:port`."""
    emit("listening", address=address)


def finite(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    numbers = {name: value if type(value) is int else float(value) for name, value in values.items()}
    return {name: number for name, number in numbers.items() if math.isfinite(number)}


def storable(text: str) -> str:
    """Without secrets, and without the lone surrogates of file names, which strict JSON readers refuse."""
    return mask(str(text)).encode(errors="replace").decode()


def emit(kind: str, **fields: object) -> None:
    run_folder = current().run_folder
    if run_folder and rank() == 0:
        with _appending, (run_folder / EVENTS).open("ab") as events:
            events.write(json.dumps({"type": kind, "time": time.time(), **fields}).encode() + b"\n")
