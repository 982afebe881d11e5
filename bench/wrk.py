"""wrk as a load generator. A run fails unless every answer is a success."""

import json
import subprocess
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

SUMMARY = """
function done(summary, latency)
    local e = summary.errors
    local failed = e.connect + e.read + e.write + e.status + e.timeout
    print(summary.requests, failed, summary.duration, latency:percentile(50), latency:percentile(99))
end
"""
# The idempotency key is the only part that is made anew for each request.
IN_TURN = """
local requests, sent = {{}}, 0
function init()
    for key, path, body in ([==[{lines}]==]):gmatch("(%S+) (%S+) ([^\\n]*)") do
        local headers = {{Authorization = "Bearer " .. key, Host = wrk.host}}
        if body == "" then
            table.insert(requests, wrk.format("GET", path, headers))
        else
            headers["Content-Type"], headers["Idempotency-Key"] = "application/json", "{run}-NUMBER"
            table.insert(requests, wrk.format("POST", path, headers, body))
        end
    end
end
function request()
    sent = sent + 1
    return (requests[sent % #requests + 1]:gsub("NUMBER", sent))
end
"""


class Request(NamedTuple):
    """A GET, or with a body a POST that has an idempotency key."""

    key: str
    path: str
    body: dict[str, object] | None = None


class Run(NamedTuple):
    connections: int
    requests: int
    per_second: float
    median_ms: float
    p99_ms: float


def in_turn(requests: Iterable[Request], run: str = "") -> str:
    """A script that sends these, round and round. `run` begins the idempotency keys."""
    lines = (f"{key} {path} {json.dumps(body) if body else ''}" for key, path, body in requests)
    return IN_TURN.format(lines="\n".join(lines), run=run)


def load(script: str, url: str, connections: int, seconds: int) -> Run:
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as file:
        print(script, SUMMARY, file=file, flush=True)
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=30", "-s", file.name, url]
        output = subprocess.check_output(command, text=True)
    requests, failed, microseconds, median, p99 = map(float, output.splitlines()[-1].split())
    assert requests and not failed, output
    return Run(connections, int(requests), requests / microseconds * 1e6, median / 1000, p99 / 1000)
