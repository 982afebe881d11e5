"""When a request is tried again, and how long after."""

from __future__ import annotations

import random
import time
from email.utils import parsedate_to_datetime

from tunery.errors import ConnectionFailed, RateLimited, ServerError, WaitTimedOut

# What a long wait sits out: the service may be restarting.
OUTAGES = (ConnectionFailed, RateLimited, ServerError)
LONGEST_RETRY_AFTER = 60.0


def back_off(failures: int, longest: float = 8.0) -> float:
    return min(0.25 * 2.0 ** min(failures, 10), longest) * random.uniform(0.5, 1)


def retry_after(header: str | None) -> float | None:
    """The header gives seconds, or a date."""
    if header is None:
        return None
    try:
        return max(0.0, float(header))
    except ValueError:
        try:
            return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
        except (TypeError, ValueError):
            return None


class Deadline:
    """Of a wait for something that goes on without us. No timeout is no deadline."""

    def __init__(self, timeout: float | None, what: str) -> None:
        self._timeout, self._what, self._start = timeout, what, time.monotonic()

    def left(self) -> float:
        return float("inf") if self._timeout is None else self._start + self._timeout - time.monotonic()

    def check(self) -> None:
        if self.left() <= 0:
            raise WaitTimedOut(f"Stopped waiting for {self._what} after {self._timeout:g} s; it goes on.")

    def sleep(self, seconds: float) -> None:
        self.check()
        time.sleep(max(0.0, min(seconds, self.left())))
