"""Turning what a rank prints for a terminal into lines for the log."""

from __future__ import annotations

import re
import time
from typing import Callable

from tunery_runtime.supervision.masking import Secrets

TAIL_BYTES = 4000
LONGEST_LINE_BYTES = 1 << 16
MOVES = re.compile(rb"(\n|\r|\x08+|\x1b\[1?A)")
# A progress bar is logged less often as the rank gets older: after this share of its age, within bounds.
FRAME_SHARE = 0.05
FRAME_SECONDS = (2.0, 30.0)


class Console:
    """Text that is drawn over, as a progress bar is, gets a line now and then and when it is left."""

    def __init__(
        self,
        write: Callable[[bytes], None],
        prefix: bytes,
        secrets: Secrets,
        listener: Callable[[bytes], None] | None = None,
    ) -> None:
        self._write = write
        self._prefix = prefix
        self._secrets = secrets
        self._listener = listener
        self._undecided = self._tail = b""
        # What has come since the cursor last moved, and what stood on the line before that.
        self._text = self._covered = b""
        self._redrawn = False
        self._rows_up = 0
        self._logged_frame = b""
        self._started_at = self._next_frame_at = time.monotonic()

    def feed(self, data: bytes) -> None:
        """No data means that the output has ended."""
        safe, self._undecided = self._secrets.mask_so_far(self._undecided + data, ended=not data)
        if self._listener:
            self._listener(safe)
        lines = []
        *pieces, rest = MOVES.split(self._text + safe)
        for text, move in zip(pieces[::2], pieces[1::2]):
            self._text = text
            if move == b"\n":
                lines += self._leave_line()
            else:
                self._covered, self._redrawn = self._visible(), True
                self._rows_up += move.endswith(b"A")
        self._text = rest
        if len(rest) >= LONGEST_LINE_BYTES or (not data and self._visible().strip()):
            self._rows_up = 0
            lines += self._leave_line()
        self._log(lines)
        self.show_progress()

    def show_progress(self) -> None:
        now, frame = time.monotonic(), self._visible().rstrip()
        if self._redrawn and frame and frame != self._logged_frame and now >= self._next_frame_at:
            shortest, longest = FRAME_SECONDS
            self._next_frame_at = now + min(max(shortest, (now - self._started_at) * FRAME_SHARE), longest)
            self._logged_frame = frame
            self._log([frame])

    def tail(self) -> str:
        tail = self._tail + self._visible()
        text = tail[-TAIL_BYTES:].decode(errors="replace").replace("\0", "").strip()
        return (text.partition("\n")[2] or text) if len(tail) >= TAIL_BYTES else text

    def _visible(self) -> bytes:
        return self._text or self._covered

    def _leave_line(self) -> list[bytes]:
        line, redrawn = self._visible(), self._redrawn
        # Bars below one another go down a row and up again at every frame.
        returning = self._rows_up > 0 and (not self._text or b"%|" in line)
        self._rows_up = self._rows_up - 1 if returning else 0
        self._text, self._covered, self._redrawn = b"", b"", False
        if returning or (redrawn and line.strip() in (b"", self._logged_frame.strip())):
            self._logged_frame = self._logged_frame if returning else b""
            return []
        return [line]

    def _log(self, lines: list[bytes]) -> None:
        if lines:
            self._tail = (self._tail + b"\n".join(lines) + b"\n")[-TAIL_BYTES:]
            self._write(b"".join(self._prefix + line + b"\n" for line in lines))
