"""A large artifact, up as a worker sends it and down as a user gets it, beside direct S3 transfers."""

import hashlib
import http.client
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from harness.plotted import Lab
from harness.pretend_worker import ending
from harness.servers import S3
from processes import megabytes_of
from scale_site import Site

ROUNDS = 3
BUCKET, KEY = "direct", "artifact"


@contextmanager
def answer(
    method: str, url: str, headers: dict[str, str], source: Path | None
) -> Iterator[http.client.HTTPResponse]:
    """The kernel sends the body, so that the client takes little from the two cores."""
    address = urlsplit(url)
    length = {"Content-Length": str(source.stat().st_size)} if source else {}
    with closing(http.client.HTTPConnection(address.netloc)) as connection:
        connection.request(method, url.partition(address.netloc)[2], headers=headers | length)
        if source:
            with source.open("rb") as file:
                connection.sock.sendfile(file)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        yield response


def upload(method: str, url: str, headers: dict[str, str], source: Path) -> bytes:
    with answer(method, url, headers, source) as response:
        return response.read()


def download(url: str, headers: dict[str, str], target: Path) -> None:
    buffer = memoryview(bytearray(1 << 20))
    with answer("GET", url, headers, None) as response, target.open("r+b") as file:
        while count := response.readinto(buffer):
            file.write(buffer[:count])


def blank(path: Path, megabytes: int) -> None:
    """Downloads overwrite this. On a virtual machine, a new file's pages can cost more than the transfer."""
    path.touch()
    with path.open("r+b") as file:
        file.writelines([bytes(10**6)] * megabytes)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def measure(site: Site, s3: S3, megabytes: int) -> None:
    source, copy, lab = site.folder / "source", site.folder / "copy", Lab(site.admin)
    with source.open("wb") as file:
        file.writelines(random.randbytes(10**6) for _ in range(megabytes))
    content, url = {"sha256": sha256(source), "bytes": megabytes * 10**6}, site.admin.url
    rates: dict[tuple[str, str], list[float]] = defaultdict(list)
    s3.client.create_bucket(Bucket=BUCKET)

    @contextmanager
    def timed(direction: str, way: str) -> Iterator[None]:
        if direction == "down":
            blank(copy, megabytes)
        started = time.perf_counter()
        yield
        rates[direction, way].append(megabytes / (time.perf_counter() - started))
        if direction == "down":
            assert sha256(copy) == content["sha256"]

    def signed(operation: str) -> str:
        return s3.client.generate_presigned_url(operation, {"Bucket": BUCKET, "Key": KEY})

    for _ in range(ROUNDS):
        with timed("up", "one request"):
            upload("PUT", signed("put_object"), {}, source)
        with timed("down", "one request"):
            download(signed("get_object"), {}, copy)
        s3.client.delete_object(Bucket=BUCKET, Key=KEY)
        with timed("up", "boto3"):
            s3.client.upload_file(source, BUCKET, KEY)
        with timed("down", "boto3"), copy.open("r+b") as file:
            s3.client.download_fileobj(BUCKET, KEY, file)
        s3.client.delete_object(Bucket=BUCKET, Key=KEY)

        job = lab.submit()
        attempt = f"/worker/v1/attempts/{lab.worker.prepare_and_start(job)}"
        with timed("up", "Tunery"):
            assert json.loads(upload("POST", f"{url}{attempt}/blobs", lab.link.headers, source)) == content
        lab.link.post(f"{attempt}/ending", json=ending(artifacts=[{"path": "outputs/weights", **content}]))
        with timed("down", "Tunery"):
            key = {"Authorization": f"Bearer {lab.client.key}"}
            download(f"{url}/v1/jobs/{job}/artifacts/outputs/weights", key, copy)

    print(f"An artifact of {megabytes:,} MB, in MB/s (target: 80% of the faster direct transfer)")
    for direction in "up", "down":
        usual = {way: statistics.median(own) for (of, way), own in rates.items() if of == direction}
        listed = ", ".join(f"{way} {rate:,.0f}" for way, rate in usual.items())
        print(f"  {direction}: {listed}: {usual.pop('Tunery') / max(usual.values()):.0%}")
    print(f"  peak memory {megabytes_of(site.pid, 'VmHWM'):.0f} MB")
