"""Waiting for something on the service, through its restarts."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Callable

from tunery._http import Http, Route
from tunery._retries import OUTAGES, Deadline


def poll(http: Http, route: Route, accept: Callable[[Any], object], deadline: Deadline) -> Any:
    """The first answer that `accept` takes."""
    pause = 0.1
    while True:
        answer = None
        with suppress(*OUTAGES):
            patience = max(1.0, min(http.timeout, deadline.left()))
            answer = http.call(route, max_retries=0, read_timeout=patience)
        if answer is not None and accept(answer):
            return answer
        deadline.sleep(pause)
        pause = min(pause * 1.2, 2.0)
