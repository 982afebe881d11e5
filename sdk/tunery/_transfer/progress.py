"""Progress bars, on standard error."""

from __future__ import annotations

import sys
import time
from typing import Any

# A transfer that is over by then shows nothing, and does not pay for importing tqdm.
DELAY_SECONDS = 0.3


class Progress:
    """Counts bytes. Unless `shown` says otherwise, it is drawn only on a terminal."""

    def __init__(self, label: str, total: int | None, shown: bool | None) -> None:
        self._shown = (sys.stderr is not None and sys.stderr.isatty()) if shown is None else shown
        self._label, self._total, self._since = label, total, time.monotonic()
        self._bar: Any = None
        self.done = 0

    def add(self, count: int) -> None:
        self.done += count
        if self._bar is not None:
            self._bar.update(count)
        elif self._shown and time.monotonic() - self._since >= DELAY_SECONDS:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._label, total=self._total, initial=self.done, unit="B", unit_scale=True, leave=False
            )

    def back_to(self, done: int) -> None:
        """For a request that is tried again."""
        self.add(done - self.done)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
