"""The service under many jobs, requests and streams, at full size and at a tenth."""

import argparse
import asyncio
import resource
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp

import scale_artifact
import scale_metrics
import scale_requests
import scale_streams
from harness import servers
from harness.world import open_world
from processes import megabytes_of
from scale_fleet import Fleet
from scale_lists import Archive
from scale_site import Site

STORED_JOBS, PROJECTS, RUNNING_A_PROJECT, ARTIFACT_MB = 1_000_000, 100, 20, 2000
# Creation comes last, since its jobs stay in the workers' lists.
FLEET_ROWS = {
    "reads": scale_requests.measure_reads,
    "metrics": scale_metrics.measure,
    "streams": scale_streams.measure,
    "creation": scale_requests.measure_creation,
}
ROWS = ["lists", *FLEET_ROWS, "memory", "artifact"]


@contextmanager
def new_site() -> Iterator[tuple[Site, servers.S3]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.postgres(durable=True) as postgres,
        servers.minio() as s3,
        open_world(Path(folder), postgres, s3) as world,
    ):
        yield Site(world, postgres), s3


async def all_at_once(site: Site, fleet: Fleet, archive: Archive, seconds: int = 10) -> None:
    async with scale_streams.following(fleet):
        await asyncio.gather(
            site.load(archive.script("get", "list, any page"), connections=4, seconds=seconds),
            scale_requests.read(site, fleet, seconds),
            scale_requests.create(site, fleet, seconds, fine_tunes=True),
            scale_metrics.flood(fleet, seconds),
        )
    await scale_metrics.check_stored(site, fleet)


async def measure(site: Site, rows: list[str], size: float) -> None:
    await asyncio.sleep(3)
    idle, mapped = megabytes_of(site.pid, "VmRSS"), megabytes_of(site.pid, "RssFile")
    archive = Archive(site, round(STORED_JOBS * size)) if {"lists", "memory"} & set(rows) else None
    if archive and "lists" in rows:
        await archive.measure()
    if not {*FLEET_ROWS, "memory"} & set(rows):
        return
    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(site.admin.url, **unlimited) as http, asyncio.TaskGroup() as group:
        fleet = Fleet(http, site.admin, round(PROJECTS * size))
        await fleet.start(RUNNING_A_PROJECT)
        # Autovacuum would within a minute. Until then, plans are for the tables as they were, all but empty.
        await site.sql("ANALYZE jobs, attempts, job_events, curve_summaries, api_keys, projects, clusters")
        polls = [group.create_task(worker.keep_polling()) for worker in fleet.workers]
        for name, row in FLEET_ROWS.items():
            if name in rows:
                await row(site, fleet)
        if archive and "memory" in rows:
            await all_at_once(site, fleet, archive)
            peak = megabytes_of(site.pid, "VmHWM")
            print(f"Memory: {idle:.0f} MB idle (target: under 50), {peak:.0f} MB at most (target: under 400)")
            print(f"  of the first, {mapped:.0f} MB are the program's and its libraries' files")
        for poll in polls:
            poll.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; all, if none is named")
    parser.add_argument("--sizes", nargs="+", type=float, default=[0.1, 1], help="1 is the full size")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row is called {unknown.pop()}")
    rows, most_files = options.rows or ROWS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for size in options.sizes:
        print(f"\nAt {size:g} of the full size")
        if set(rows) - {"artifact"}:
            with new_site() as (site, _):
                asyncio.run(measure(site, rows, size))
        if "artifact" in rows:
            with new_site() as (site, s3):
                scale_artifact.measure(site, s3, round(ARTIFACT_MB * size))


main()
