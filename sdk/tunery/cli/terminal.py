"""All output goes through here, so that no one's text can drive the terminal.

Results go to standard output, and everything else to standard error.
"""

from __future__ import annotations

import json
import os
import re
import sys
import unicodedata
from typing import Any, Iterable, Sequence, TextIO

# Control characters, line separators, and the marks that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_STATUS_STYLES = {"succeeded": "green", "running": "cyan", "paused": "yellow", "failed": "red"}
_NARROWEST_COLUMN = 16


def clean(text: object, keep: str = "") -> str:
    """The text with its control characters spelled out, but for those in `keep`."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], str(text))


def one_line(text: object) -> str:
    return clean(re.sub(r"\s*[\r\n]\s*", " ", str(text).strip()))


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def size(stream: TextIO) -> tuple[int, int]:
    """Columns and rows. A terminal that has not been told its size says 0."""
    columns, rows = os.get_terminal_size(stream.fileno())
    return columns or 80, rows or 24


def styled(text: str, style: str | None, stream: TextIO) -> str:
    if style and text and is_terminal(stream) and not os.environ.get("NO_COLOR"):
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
    return text


def status_style(status: str) -> str | None:
    return _STATUS_STYLES.get(status)


def width(text: str) -> int:
    return sum(map(_cells, text))


def _cells(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def shorten(text: str, cells: int) -> str:
    if width(text) <= cells:
        return text
    used = 0
    for index, character in enumerate(text):
        used += _cells(character)
        if used > cells - 3:
            return text[:index] + "..."
    return text


def say(text: object = "", style: str | None = None, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    print(styled(clean(text), style, stream), file=stream, flush=True)


def note(text: object = "", style: str | None = None) -> None:
    say(text, style, sys.stderr)


def say_json(value: Any, compact: bool = False) -> None:
    print(json.dumps(value, indent=None if compact else 2), flush=True)


def table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    empty: str = "",
    whole: Sequence[str] = ("ID", "SNAPSHOT"),
) -> None:
    """On a terminal the widest columns are cut to fit, but never those in `whole`, which get copied."""
    cells = [["-" if cell in (None, "") else clean(cell) for cell in row] for row in rows]
    if not cells:
        if empty:
            note(empty)
        return
    widths = [max(map(width, column)) for column in zip(header, *cells)]
    if is_terminal(sys.stdout):
        flexible = [index for index, title in enumerate(header) if title not in whole]
        for _ in range(sum(widths) + 2 * (len(widths) - 1) - size(sys.stdout)[0]):
            widest = max(flexible, key=widths.__getitem__)
            if widths[widest] > _NARROWEST_COLUMN:
                widths[widest] -= 1
    for row in [list(header), *cells]:
        parts = []
        for title, cell, room in zip(header, row, widths):
            text = shorten(cell, room)
            style = "dim" if cell is title else status_style(cell) if title == "STATUS" else None
            parts.append(styled(text, style, sys.stdout) + " " * (room - width(text)))
        print("  ".join(parts).rstrip())


def fields(pairs: Iterable[tuple[str, object]], stream: TextIO | None = None) -> None:
    """Names and values in two columns, without those that have no value."""
    stream = stream or sys.stdout
    shown = [(clean(name), clean(value)) for name, value in pairs if value not in (None, "")]
    room = max((width(name) for name, _ in shown), default=0)
    for name, value in shown:
        print(styled(name, "dim", stream) + " " * (room - width(name) + 2) + value, file=stream)


def say_lines(text: str, stream: TextIO | None = None) -> None:
    print(clean(text.replace("\r\n", "\n").rstrip(), keep="\n\t"), file=stream, flush=True)
