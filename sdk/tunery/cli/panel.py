"""The lines that `tunery watch` keeps up to date at the foot of a terminal."""

from __future__ import annotations

from typing import TYPE_CHECKING, TextIO

from tunery.cli import chart, terminal

if TYPE_CHECKING:
    from tunery import Job
    from tunery.cli.progress import Progress

WIDEST = 100
CHART_ROWS = 8


class Panel:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._unicode = "utf" in (stream.encoding or "").lower()
        self._widths: list[int] = []

    def draw(self, job: Job, progress: Progress, above: list[tuple[str, str]]) -> None:
        """Print the lines of `above` for good, and the panel below them. Each line comes with its style."""
        columns, rows = terminal.size(self._stream)
        # The terminal wraps the old lines anew if it has become narrower.
        height = sum(max(1, -(-width // columns)) for width in self._widths)
        room = min(columns - 1, WIDEST)
        lines = [
            (terminal.shorten(terminal.clean(text), room), style)
            for text, style in self._lines(job, progress, room, rows)
        ]
        lines = lines[: rows - 1]
        self._widths = [terminal.width(text) for text, _ in lines]
        kept = [(terminal.clean(text), style) for text, style in above]
        shown = "".join(terminal.styled(text, style, self._stream) + "\n" for text, style in [*kept, *lines])
        self._stream.write((f"\r\x1b[{height}A\x1b[J" if height else "") + shown)
        self._stream.flush()

    def _lines(self, job: Job, progress: Progress, columns: int, rows: int) -> list[tuple[str, str | None]]:
        lines: list[tuple[str, str | None]] = [("", None)]
        if progress.step is not None:
            name, height = progress.curve_name, min(CHART_ROWS, rows - 9)
            points = progress.curves.series(name) if name else []
            if len(points) > 1 and height >= 3 and columns >= 40:
                lines += [(line, None) for line in chart.draw(points, columns, height, self._unicode)]
                lines.append(("", None))
            position = progress.position(job.status == "running")
            lines += [(self._bar(progress.share, columns) + position, None), (progress.values(), None)]
        if job.status == "running" and (gpu_use := progress.gpu_use()):
            lines.append((gpu_use, None))
        if job.has_ended:
            return [*lines, ("", None)] if len(lines) > 1 else []
        if job.status == "running" and job.status_detail.startswith("Step ") and progress.step is not None:
            return lines
        return [*lines, (terminal.one_line(job.status_detail), terminal.status_style(job.status))]

    def _bar(self, share: float | None, columns: int) -> str:
        length = min(30, columns - 45)
        if share is None or length < 10:
            return ""
        done, to_do = "█░" if self._unicode else "#-"
        return (done * int(share * length)).ljust(length, to_do) + "  "
