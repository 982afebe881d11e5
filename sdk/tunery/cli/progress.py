"""How far a job has come, from its stream."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

import tunery
from tunery.cli import words

if TYPE_CHECKING:
    from tunery import StreamEvent

#: How many of the latest steps the pace is taken from.
PACE_STEPS = 50
_LOSSES = ("train_loss", "loss")
_FAVOURITES = ("full_valid_loss", "full_valid_accuracy", "eval_loss", "epoch", "tokens_per_second")
_SHORT_NAMES = {
    "train_loss": "loss",
    "full_valid_loss": "valid loss",
    "full_valid_accuracy": "valid accuracy",
    "tokens_per_second": "tokens/s",
}


class Progress:
    def __init__(self, fine_tune: bool) -> None:
        self.curves = tunery.Curves()
        self.step: int | None = None
        self._fine_tune = fine_tune
        self._latest: dict[str, Any] = {}
        self._attempt: int | None = None
        #: Each node's newest sample of its GPUs.
        self._gpus: dict[int | None, list[dict[str, Any]]] = {}
        self._gpus_attempt: int | None = None
        self._recent: deque[tuple[float, int]] = deque(maxlen=PACE_STEPS)

    def add(self, event: StreamEvent) -> None:
        self.curves.add(event)
        if event.type == "rewind":
            self.step, self._latest = event.data.step if event.data.step >= 0 else None, self.curves.latest()
            self._recent.clear()
        elif event.type == "system":
            if event.data.attempt != self._gpus_attempt:
                self._gpus_attempt, self._gpus = event.data.attempt, {}
            self._gpus[event.data.node] = event.data.data.get("gpus") or []
        elif event.type == "metrics" and event.data.step is not None:
            # The wait between two attempts says nothing of the pace.
            if event.data.attempt != self._attempt:
                self._recent.clear()
            self._attempt, self.step = event.data.attempt, event.data.step
            values = event.data.data.items()
            self._latest.update({name: value for name, value in values if not isinstance(value, str)})
            self._recent.append((event.data.time, event.data.step))

    @property
    def total(self) -> int | None:
        return int(self._latest.get("total_steps") or 0) or None

    @property
    def share(self) -> float | None:
        return min(1.0, max(0, self.step or 0) / self.total) if self.total else None

    @property
    def curve_name(self) -> str | None:
        """The loss, or failing that whatever the job logs."""
        names = self._names()
        likeliest = [name for name in _LOSSES if name in names] + [name for name in names if "loss" in name]
        return next(iter(likeliest + names), None)

    def seconds_left(self) -> float | None:
        if not self.total or not self._recent:
            return None
        (began, first), (ended, last) = self._recent[0], self._recent[-1]
        return (ended - began) / (last - first) * (self.total - last) if first < last < self.total else None

    def position(self, running: bool) -> str:
        parts = [f"step {self.step or 0:,}"]
        if self.share is not None:
            parts = [f"{parts[0]}/{self.total:,}", f"{int(self.share * 100)}%"]
        if running and (left := self.seconds_left()) is not None:
            parts.append(f"ETA {words.duration(left)}")
        return "  ".join(parts)

    def values(self) -> str:
        names = [self.curve_name, *_FAVOURITES, *(() if self._fine_tune else self._names())]
        shown = [name for name in dict.fromkeys(names) if name and name in self._latest][:6]
        return "  ".join(
            f"{_SHORT_NAMES.get(name, name)} {words.number(self._latest[name])}" for name in shown
        )

    def gpu_use(self) -> str:
        """How busy the GPUs are on average, and the memory of the fullest. A driver may report neither."""
        gpus = [gpu for of_node in self._gpus.values() for gpu in of_node]
        parts = []
        if busy := [gpu["utilization_percent"] for gpu in gpus if gpu.get("utilization_percent") is not None]:
            parts.append(f"{sum(busy) / len(busy):.0f}% busy")
        if sized := [gpu for gpu in gpus if gpu.get("memory_bytes") and gpu.get("memory_total_bytes")]:
            fullest = max(sized, key=lambda gpu: gpu["memory_bytes"] / gpu["memory_total_bytes"])
            parts.append(
                f"{words.size(fullest['memory_bytes'])} of {words.size(fullest['memory_total_bytes'])}"
            )
        return f"{words.count(len(gpus), 'GPU')} {', '.join(parts)}" if parts else ""

    def _names(self) -> list[str]:
        return [name for name in self._latest if name not in ("step", "total_steps")]
