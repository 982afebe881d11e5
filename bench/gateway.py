"""What the gateway adds to a request, with keys, metering and logging on, beside nginx as a plain proxy.

The replica is nginx with a fixed answer. This process plays the worker that announces it.
"""

import argparse
import hashlib
import json
import socket
import statistics
import tempfile
from contextlib import suppress
from pathlib import Path

from harness import servers, tuneryd, web
from harness.client import Client
from harness.ports import free_port
from harness.waiting import until
from processes import cpu_seconds
from wrk import Run, load

MODEL, PATH = "tunery-tests/fixed-answer", "/v1/chat/completions"
INPUT_TOKENS, OUTPUT_TOKENS = 300, 12
MANY = 32
QUESTION = {"model": MODEL, "messages": [{"role": "user", "content": "Where is my parcel? " * 60}]}
ANSWER = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "created": 1,
    "model": MODEL,
    "choices": [
        {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "On its way."}}
    ],
    "usage": {
        "prompt_tokens": INPUT_TOKENS,
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    },
}
NGINX = """
daemon off;
worker_processes 1;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    keepalive_requests 1000000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    {upstream}
    server {{ listen {address}; {locations} }}
}}
"""
WRK = """
wrk.method, wrk.body = "POST", [==[{body}]==]
wrk.headers["Content-Type"], wrk.headers["Authorization"] = "application/json", "Bearer {key}"
"""


class Nginx(servers.Server):
    def __init__(self, folder: Path, locations: str, upstream: str = "") -> None:
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        folder.mkdir()
        conf = folder / "nginx.conf"
        conf.write_text(NGINX.format(address=self.address, locations=locations, upstream=upstream))
        super().__init__(["nginx", "-p", folder, "-c", conf, "-e", "stderr"], stderr=None)

    def answers(self) -> bool:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self._port)):
            return True
        return False


def fixed_replica(folder: Path, secret: str) -> Nginx:
    identity = hashlib.sha256(f"identity:{secret}".encode()).hexdigest()
    return Nginx(
        folder,
        f"""location = /identity {{ return 200 {identity}; }}
        location = {PATH} {{
            default_type application/json;
            add_header Tunery-Usage "{INPUT_TOKENS} {OUTPUT_TOKENS} 0";
            return 200 '{json.dumps(ANSWER)}';
        }}""",
    )


def plain_proxy(folder: Path, address: str) -> Nginx:
    return Nginx(
        folder,
        'location / { proxy_pass http://replica; proxy_http_version 1.1; proxy_set_header Connection ""; }',
        f"upstream replica {{ server {address}; keepalive {2 * MANY}; keepalive_requests 1000000000; }}",
    )


class Worker:
    """Takes the attempt of a pinned replica, and says where it listens."""

    def __init__(self, service: tuneryd.Apart) -> None:
        self._client = Client(service.client.url, service.token)
        self._client.http.headers["Tunery-Worker"] = "bench.host"
        self._sync()
        service.client.post("/v1/deployments", model=MODEL, min_replicas=1)
        self._id = until(self._sync)[0]["attempt_id"]
        self.secret = self._client.get(f"/worker/v1/attempts/{self._id}")["work"]["secret"]

    def _sync(self) -> list[dict]:
        capabilities = {
            "default_gpus_per_node": 0,
            "capacity": {},
            "shares_gpus": False,
            "rations_uploads": False,
            "shapes": [],
            "readable_folders": [],
        }
        return self._client.post("/worker/v1/sync", capabilities=capabilities)["desired"]["assignments"]

    def announce(self, address: str) -> None:
        line = json.dumps({"type": "listening", "address": address}) + "\n"
        stretch = {"feed": {"kind": "events"}, "from_offset": 0, "to_offset": len(line), "text": line}
        deliveries = [{"attempt_id": self._id, "stretches": [stretch]}]
        self._client.http.post("/worker/v1/feeds", json=deliveries).raise_for_status()


def check_metering(client: Client, answered: int, abandoned: int) -> int:
    """When a run ends, wrk abandons a request on each connection, which may or may not have been answered."""

    def totals() -> list[int]:
        days = client.every("/v1/usage", model=MODEL)
        return [sum(day[name] for day in days) for name in ("requests", "input_tokens", "output_tokens")]

    requests, *tokens = until(totals, lambda totals: totals[0] >= answered, timeout=30)
    assert requests <= answered + abandoned, f"{requests} were metered, and {answered} answered"
    assert tokens == [requests * INPUT_TOKENS, requests * OUTPUT_TOKENS]
    return requests


def report(runs: dict[str, list[Run]]) -> None:
    medians, rates = {}, {}
    print(f"{'':8} {'1 connection: median':>21} {'p99':>9} {f'{MANY} connections':>18}   each round")
    for name, own in runs.items():
        alone = [run for run in own if run.connections == 1]
        crowded = [run.per_second for run in own if run.connections == MANY]
        medians[name] = statistics.median(run.median_ms for run in alone)
        rates[name], p99 = statistics.median(crowded), statistics.median(run.p99_ms for run in alone)
        rounds = " ".join(f"{rate:,.0f}" for rate in crowded)
        print(f"{name:8} {medians[name]:18.3f} ms {p99:6.3f} ms {rates[name]:16,.0f}/s   {rounds}")
    print(f"nginx adds {medians['nginx'] - medians['direct']:.3f} ms")
    print(f"the gateway adds {medians['gateway'] - medians['direct']:.3f} ms  (target: under 0.3)")
    print(f"the gateway has {rates['gateway'] / rates['nginx']:.0%} of nginx's rate  (target: at least 25%)")


def compare(service: tuneryd.Apart, addresses: dict[str, str], rounds: int, seconds: int) -> None:
    client = service.client
    script = WRK.format(body=json.dumps(QUESTION), key=client.key)
    for address in addresses.values():
        assert client.post(f"http://{address}{PATH}", **QUESTION) == ANSWER
    print(f"A POST of {len(json.dumps(QUESTION))} bytes; the medians of {rounds} rounds of {seconds} s")
    runs: dict[str, list[Run]] = {name: [] for name in addresses}
    spent = 0.0
    for connections in [1, MANY] * rounds:
        for name, address in addresses.items():
            before = cpu_seconds(service.api.pid)
            runs[name].append(load(script, f"http://{address}{PATH}", connections, seconds))
            if (name, connections) == ("gateway", MANY):
                spent += cpu_seconds(service.api.pid) - before
    report(runs)
    ours = runs["gateway"]
    crowded = sum(run.requests for run in ours if run.connections == MANY)
    print(f"the gateway's CPU at {MANY} connections: {spent / crowded * 1e6:.0f} µs a request")
    answered = 1 + sum(run.requests for run in ours)
    metered = check_metering(client, answered, sum(run.connections for run in ours))
    print(f"{answered:,} answered, none with an error; {metered:,} metered")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=int, nargs="?", default=5, help="of each run")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as root,
        servers.postgres() as postgres,
        servers.minio() as s3,
        web.Hub() as hub,
        tuneryd.apart(folder := Path(root), postgres, s3, HF_ENDPOINT=hub.url) as service,
    ):
        hub.publish(MODEL, dict.fromkeys(["config.json", "model.safetensors"], b""))
        worker = Worker(service)
        with (
            fixed_replica(folder / "replica", worker.secret) as replica,
            plain_proxy(folder / "proxy", replica.address) as proxy,
        ):
            worker.announce(replica.address)
            gateway = service.client.url.removeprefix("http://")
            addresses = {"direct": replica.address, "nginx": proxy.address, "gateway": gateway}
            compare(service, addresses, options.rounds, options.seconds)


main()
