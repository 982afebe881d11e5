"""Curves for scripts that do not call `job.log`, from what they write and print anyway."""

from __future__ import annotations

import json
import math
import threading
import time
from contextlib import suppress
from pathlib import Path

from tunery_runtime.supervision.curves.event_files import EventFiles
from tunery_runtime.supervision.curves.points import Point, same_curve
from tunery_runtime.supervision.curves.trainer_lines import TrainerLines
from tunery_runtime.supervision.run_folder import RunFolder
from tunery_runtime.supervision.shared_files import AppendOnly
from tunery_runtime.supervision.waiting import Background

ROUND_SECONDS = 1.0
# Time for the last round, after which a dead mount no longer holds up the exit record.
FINISH_SECONDS = 20
# A curve is drawn from the best source that has it. Printed values are rounded.
JOB_LOG, EVENT_FILES, PRINTED = range(3)


class Curves:
    """Made before the ranks start. It works on a thread, since a folder can take long to list."""

    def __init__(self, folder: RunFolder, roots: list[Path], distributed: bool) -> None:
        self.printed = TrainerLines(folder.log.say)
        self._folder = folder
        self._event_files = EventFiles(roots, distributed)
        self._events_path = folder.path / "events.jsonl"
        # Rank 0 is on this node and appends whole lines too, so the kernel keeps them apart.
        self._events = AppendOnly(self._events_path)
        self._events_read = 0
        self._best_source: dict[str, int] = {}
        self._last_step: dict[str, int] = {}
        self._own_lines: set[bytes] = set()
        self._ended = threading.Event()
        self._thread: Background[None] | None = None

    def start(self) -> None:
        self._thread = Background(self._follow)

    def finish(self) -> None:
        self._ended.set()
        if self._thread and self._thread.finishes_within(FINISH_SECONDS):
            try:
                self._thread.result()
            except Exception as error:
                self._folder.log.say(f"Curves are incomplete, as reading them failed: {error!r}")
        self._events.close()

    def _follow(self) -> None:
        written: list[Point] = []
        printed: list[Point] = []
        last = False
        while not last:
            last = self._ended.wait(ROUND_SECONDS)
            # Points wait a round, in which a better source can show that it has the same curve.
            newly_printed, newly_written = self.printed.take(last), self._event_files.read(last)
            self._note_job_log()
            for point in newly_written:
                self._claim(point.name, EVENT_FILES)
            if last:
                written, printed = written + newly_written, printed + newly_printed
            self._publish(self._unseen(written, EVENT_FILES) + self._unseen(printed, PRINTED))
            written, printed = newly_written, newly_printed

    def _note_job_log(self) -> None:
        with suppress(OSError), self._events_path.open("rb") as events:
            events.seek(self._events_read)
            for line in events:
                if not line.endswith(b"\n"):
                    break
                self._events_read += len(line)
                if line in self._own_lines:
                    self._own_lines.remove(line)
                    continue
                with suppress(ValueError, KeyError, TypeError):
                    for name in json.loads(line)["values"]:
                        self._claim(name, JOB_LOG)

    def _claim(self, name: str, source: int) -> bool:
        curve = same_curve(name)
        self._best_source[curve] = min(source, self._best_source.get(curve, source))
        return self._best_source[curve] == source

    def _unseen(self, points: list[Point], source: int) -> list[Point]:
        unseen = []
        for point in points:
            fresh = point.step > self._last_step.get(point.name, -1)
            if fresh and math.isfinite(point.value) and self._claim(point.name, source):
                self._last_step[point.name] = point.step
                unseen.append(point)
        return unseen

    def _publish(self, points: list[Point]) -> None:
        steps: dict[int, dict[str, float]] = {}
        for point in points:
            steps.setdefault(point.step, {})[self._folder.secrets.mask(point.name)] = point.value
        events = [
            {"type": "metrics", "time": time.time(), "step": step, "values": values}
            for step, values in sorted(steps.items())
        ]
        if lines := [json.dumps(event).encode() + b"\n" for event in events]:
            self._own_lines.update(lines)
            self._events.write(b"".join(lines))
