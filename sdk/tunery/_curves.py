"""A job's metrics by name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Iterable

from tunery import types

if TYPE_CHECKING:
    from tunery._stream import StreamEvent


class Curves:
    """Built from `job.metrics()`, or event by event from `job.stream()`. Both give the same.

    Values that were not finite are left out.
    """

    def __init__(self, points: Iterable[types.MetricPoint] = ()) -> None:
        self._curves: dict[str, dict[int, Any]] = {}
        for point in points:
            self._record(point)

    def add(self, event: StreamEvent) -> None:
        """Takes any event, and acts on `metrics` and `rewind`."""
        if event.type == "metrics":
            self._record(event.data)
        elif event.type == "rewind":
            last = event.data["step"]
            kept = {
                name: {step: value for step, value in curve.items() if step <= last}
                for name, curve in self._curves.items()
            }
            self._curves = {name: curve for name, curve in kept.items() if curve}

    def _record(self, point: types.MetricPoint) -> None:
        for name, value in point.data.items():
            if not isinstance(value, str):
                self._curves.setdefault(name, {})[point.step or 0] = value

    def names(self) -> list[str]:
        return sorted(self._curves)

    def series(self, name: str) -> list[tuple[int, Any]]:
        """Steps and values, in order. Empty if there is no such metric."""
        return sorted(self._curves.get(name, {}).items())

    def latest(self) -> dict[str, Any]:
        return {name: curve[max(curve)] for name, curve in self._curves.items()}
