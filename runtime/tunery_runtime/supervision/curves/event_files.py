"""The scalars that this attempt adds to TensorBoard event files."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunery_runtime.supervision.curves.points import Point, trainer_name
from tunery_runtime.supervision.curves.records import Event, read_events
from tunery_runtime.supervision.curves.search import Search

# events.out.tfevents.TIME.HOST.PID.COUNT, and whatever suffix the script chose.
WRITER = re.compile(r"\.tfevents\.\d+\.(.+?\.\d+)\.\d+")
TRAINER_ARGUMENTS = "args/text_summary"


@dataclass
class EventFile:
    #: Where it was first seen. The folder's name tells its curves from others with the same tags.
    folder: Path
    writer: str
    #: Whether it lies below another's folder, as those of `add_scalars` do.
    nested: bool
    offset: int = 0
    by_trainer: bool = False


class EventFiles:
    def __init__(self, roots: list[Path], distributed: bool) -> None:
        self._search = Search(roots)
        self._distributed = distributed
        self._started_at = time.time()
        # By name and time of creation, so that a file that is copied or moved is not read twice.
        self._files: dict[tuple[str, float], EventFile] = {}
        self._at: dict[Path, EventFile | None] = {}
        self._first_with: dict[str, EventFile] = {}

    def read(self, last: bool) -> list[Point]:
        points: list[Point] = []
        for path in sorted(self._search.event_files(at_once=last), key=lambda path: len(path.parts)):
            with suppress(OSError):
                if path not in self._at:
                    self._identify(path)
                if source := self._at.get(path):
                    # Opening it anew makes NFS show what another node has added.
                    with path.open("rb") as file:
                        file.seek(source.offset)
                        for event in read_events(file):
                            source.offset = file.tell()
                            points += self._points(source, event) if event else []
        return points

    def _identify(self, path: Path) -> None:
        with path.open("rb") as file:
            first = next(read_events(file), None)
        if first is None:
            return
        # A writer always begins a new file, so an older one was restored or came with the code.
        if first.wall_time < self._started_at:
            self._at[path] = None
            return
        writer = found[1] if (found := WRITER.search(path.name)) else path.name
        nested = any(other.folder == path.parent.parent for other in self._files.values())
        source = EventFile(path.parent, writer, nested)
        self._at[path] = self._files.setdefault((path.name, first.wall_time), source)

    def _points(self, source: EventFile, event: Event) -> list[Point]:
        source.by_trainer |= TRAINER_ARGUMENTS in event.values
        scalars = {tag: value for tag, value in event.values.items() if value is not None}
        named = [(self._name(source, tag), value) for tag, value in scalars.items()]
        return [Point(event.step, name, value) for name, value in named if name]

    def _name(self, source: EventFile, tag: str) -> str | None:
        if source.by_trainer:
            return trainer_name(re.sub(r"^(eval|test)/", r"\1_", re.sub(r"^train/", "", tag)))
        first = self._first_with.setdefault(tag, source)
        if self._distributed and first.writer != source.writer:
            # Every rank has a writer of its own.
            return None
        if source.nested or first.folder != source.folder:
            return f"{source.folder.name}/{tag}"
        return tag
