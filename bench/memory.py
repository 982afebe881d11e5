"""The server's peak memory while it takes in a large file, and how other requests fare meanwhile."""

import statistics
import tempfile
import threading
import time
from pathlib import Path

import chats
from harness import servers, tuneryd
from harness.client import Client
from processes import megabytes_of


def keep_asking(client: Client, done: threading.Event, waits: list[float]) -> None:
    # Checking each answer against the schema would be most of what was timed.
    client.http.event_hooks = {}
    while not done.wait(0.01):
        started = time.perf_counter()
        client.get("/v1/files", limit=1)
        waits.append(1000 * (time.perf_counter() - started))


def measure(name: str, setup: tuneryd.Standalone | tuneryd.Apart, source: Path) -> None:
    done, waits = threading.Event(), list[float]()
    other = threading.Thread(
        target=keep_asking, args=[Client(setup.client.url, setup.client.key), done, waits]
    )
    other.start()
    started = time.perf_counter()
    with source.open("rb") as data:
        file = setup.client.settled(setup.client.openai.files.create(file=data, purpose="fine-tune").id)
    seconds = time.perf_counter() - started
    done.set()
    other.join()
    assert file.status == "processed" and file.status_details is None, file
    peak = megabytes_of(setup.api.pid, "VmHWM")
    slowest = statistics.quantiles(waits, n=100, method="inclusive")[98]
    print(
        f"{source.name:14} {name:7} peak {peak:3.0f} MB, ready in {seconds:4.1f} s; "
        f"other requests: median {statistics.median(waits):.1f} ms, p99 {slowest:.0f} ms"
    )


for megabytes in 200, 2000:
    for extension in "jsonl", "json":
        with tempfile.TemporaryDirectory() as root, servers.postgres() as postgres, servers.minio() as s3:
            source = Path(root) / f"{megabytes} MB.{extension}"
            chats.write(source, megabytes, as_array=extension == "json")
            with tuneryd.standalone(Path(root)) as alone:
                measure("folder", alone, source)
            with tuneryd.apart(Path(root), postgres, s3) as apart:
                measure("S3", apart, source)
