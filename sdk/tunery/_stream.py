"""Following a job over any number of connections."""

from __future__ import annotations

import json
import socket
import threading
from contextlib import closing, contextmanager, suppress
from typing import Any, Iterator, NamedTuple

import httpx

from tunery import types
from tunery._http import Http, Route
from tunery._resource import Resource, Untyped
from tunery._retries import LONGEST_RETRY_AFTER, OUTAGES, Deadline, back_off
from tunery._sse import frames

# The service sends a comment every 15 seconds, so a connection that is silent for longer is dead.
SILENCE_SECONDS = 45.0
PAYLOADS: dict[str, type[Resource]] = {
    "message": types.JobEvent,
    "metrics": types.MetricPoint,
    "system": types.MetricPoint,
    "log": types.LogLines,
}


class StreamEvent(NamedTuple):
    #: `message`, `metrics`, `system`, `log`, `rewind`, `status`, `done`, or one of a newer server's.
    type: str
    data: Any
    #: To go on `after`. `status` and `done` have none.
    id: str | None


def follow(
    http: Http, job_id: str, after: str | None, logs: bool, deadline: Deadline
) -> Iterator[StreamEvent]:
    route, status, failures = Route("GET /v1/jobs/{id}/stream", job_id), None, 0
    while True:
        asked_to_wait = 0.0
        try:
            for event in _connection(http, route, {"after": after, "logs": logs}, deadline):
                after, failures = event.id or after, 0
                if event.type == "status":
                    # Each connection tells it afresh.
                    if event.data == status:
                        continue
                    status = dict(event.data)
                yield event
                if event.type == "done":
                    return
        except (httpx.RequestError, *OUTAGES) as outage:
            asked_to_wait = min(getattr(outage, "retry_after", None) or 0, LONGEST_RETRY_AFTER)
        deadline.sleep(max(asked_to_wait, back_off(failures, longest=5)))
        deadline.check()
        failures += 1


def _connection(http: Http, route: Route, query: dict[str, Any], deadline: Deadline) -> Iterator[StreamEvent]:
    response = http.exchange(
        route,
        lambda response: response,
        query=query,
        keep_open=True,
        max_retries=0,
        read_timeout=max(0.1, min(SILENCE_SECONDS, deadline.left())),
    )
    with closing(response), _cut_at(deadline, response):
        for frame in frames(response.iter_bytes()):
            if frame.event == "error":
                return  # The next connection is refused with the reason, if that lasts.
            data = json.loads(frame.data)
            kind = PAYLOADS.get(frame.event, Untyped)
            yield StreamEvent(frame.event, kind(data) if isinstance(data, dict) else data, frame.id)


@contextmanager
def _cut_at(deadline: Deadline, response: httpx.Response) -> Iterator[None]:
    """A read's own timeout starts again with every event."""

    def cut() -> None:
        with suppress(OSError):
            response.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(deadline.left(), cut)
    timer.daemon = True
    if deadline.left() < threading.TIMEOUT_MAX:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
