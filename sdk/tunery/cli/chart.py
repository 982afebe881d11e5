"""A curve in text."""

from __future__ import annotations

from typing import Sequence

from tunery.cli import words

#: The bit of each dot of a Braille character, by row and column.
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_LABEL_WIDTH = 9


def draw(points: Sequence[tuple[int, float]], columns: int, rows: int, unicode: bool) -> list[str]:
    """`rows` lines of plot and one of steps. Steps that share a column of dots are averaged."""
    cells = columns - _LABEL_WIDTH - 2
    first, last = points[0][0], points[-1][0]
    across, down = cells * 2, rows * 4
    shared: dict[int, list[float]] = {}
    for step, value in points:
        shared.setdefault(round((step - first) / max(1, last - first) * (across - 1)), []).append(value)
    means = {x: sum(value / len(values) for value in values) for x, values in shared.items()}
    low, high = min(means.values()), max(means.values())
    # Halves, since the difference of two finite numbers may not be finite.
    span = high / 2 - low / 2
    corners = [
        (x, round((high / 2 - mean / 2) / span * (down - 1)) if span else down // 2)
        for x, mean in means.items()
    ]

    grid = [[0] * cells for _ in range(rows)]
    for (x0, y0), (x1, y1) in zip(corners, corners[1:] or corners):
        length = max(abs(x1 - x0), abs(y1 - y0), 1)
        for index in range(length + 1):
            x, y = round(x0 + (x1 - x0) * index / length), round(y0 + (y1 - y0) * index / length)
            grid[y // 4][x // 2] |= _DOTS[y % 4][x % 2]

    labels = {0: words.number(high), rows - 1: words.number(low)} if span else {rows // 2: words.number(low)}
    lines = [
        f"{labels.get(index, ''):>{_LABEL_WIDTH}} {'│' if unicode else '|'}"
        + "".join(" " if not dots else chr(0x2800 + dots) if unicode else "*" for dots in row).rstrip()
        for index, row in enumerate(grid)
    ]
    return [
        *lines,
        " " * (_LABEL_WIDTH + 2) + f"step {first:,}".ljust(cells - len(f"{last:,}")) + f"{last:,}",
    ]
