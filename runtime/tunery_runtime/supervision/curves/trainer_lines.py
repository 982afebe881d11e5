"""The `{'loss': '2.31', …}` lines that a transformers `Trainer` prints.

They name no step. The progress bar does, but only its redrawing just after the line is up to date.
"""

from __future__ import annotations

import ast
import re
import threading
import time
from contextlib import suppress
from typing import Callable

from tunery_runtime.supervision.curves.points import Point, trainer_name

LOGS = re.compile(rb"(\{'[^\r\n{}]*'epoch': [^\r\n{}]*\})\r?\n")
BAR = re.compile(rb"\r *\d+%\|[^|\r\n]*\| *(\d+)/(\d+) \[")
# An evaluation's bar, on the row below, and the start of one.
LOWER_BAR = re.compile(rb"\n+\r[^\r\n\x1b]*((\x1b\[A)+|\x1b?\[?$)")
# Older versions print numbers bare.
NOT_FINITE = re.compile(r"(?<=: )-?(nan|inf)\b")
KEPT_BYTES = 1 << 14
BAR_SECONDS = 5


class TrainerLines:
    """Fed on one thread, and emptied on another."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._lock = threading.Lock()
        self._text = b""
        self._points: list[Point] = []
        # The line that waits for its bar, and since when.
        self._waiting: dict[str, float] = {}
        self._printed_at = 0.0
        self._step = 0
        self._has_bar = self._explained = False

    def feed(self, data: bytes) -> None:
        with self._lock:
            self._text += data
            self._look_for_bar()
            while b"'epoch': " in self._text and (line := LOGS.search(self._text)):
                self._settle_without_bar()
                self._waiting, self._printed_at = _values(line[1]), time.monotonic()
                self._text = self._text[line.end() :]
                self._look_for_bar()
            self._text = self._text[-KEPT_BYTES:]
            if self._step and not self._has_bar and not self._explained:
                self._explained = True
                self._say("The Trainer shows no progress bar, so its curves count logged lines, not steps.")

    def take(self, ended: bool) -> list[Point]:
        with self._lock:
            if ended or time.monotonic() - self._printed_at > BAR_SECONDS:
                self._settle_without_bar()
            points, self._points = self._points, []
        return points

    def _look_for_bar(self) -> None:
        if self._waiting:
            before_next_line = self._text.partition(b"{'")[0]
            if bar := BAR.search(LOWER_BAR.sub(b"", before_next_line)):
                self._has_bar = True
                self._waiting["total_steps"] = int(bar[2])
                self._settle(int(bar[1]))

    def _settle_without_bar(self) -> None:
        if self._waiting:
            self._settle(self._step + ("train_loss" in self._waiting and not self._has_bar))

    def _settle(self, step: int) -> None:
        self._points += [Point(step, name, value) for name, value in self._waiting.items()]
        self._step, self._waiting = step, {}


def _values(line: bytes) -> dict[str, float]:
    try:
        logs = ast.literal_eval(NOT_FINITE.sub("None", line.decode()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return {}
    if not isinstance(logs, dict) or not any(str(key).startswith(("loss", "eval_")) for key in logs):
        return {}
    values = {}
    for key, value in logs.items():
        with suppress(ValueError, TypeError, OverflowError):
            if name := trainer_name(str(key)):
                values[name] = float(value)
    return values
