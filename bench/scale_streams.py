"""A live stream of every running job, while each writes a step a second."""

import asyncio
import random
import re
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from scale_fleet import Fleet, Job, Worker, a_few_at_once
from scale_site import Site

SECONDS = 15
# That of the real worker's courier.
SWEEP_SECONDS = 0.4
POOL = 16
STEP = re.compile(rb'"object":"job.metric".*?"step":(\d+)')


class Follower:
    """Fails unless each step comes once and in order."""

    def __init__(self, job: Job) -> None:
        self.job, self.step = job, job.step
        self.arrivals: list[float] = []

    async def open(self) -> aiohttp.ClientResponse:
        owner, job = self.job.owner, self.job.id
        after = (await owner.call("GET", f"/v1/fine_tuning/jobs/{job}/events?limit=1"))["last_id"]
        response = await owner.http.get(f"/v1/jobs/{job}/stream?after={after}", headers=owner.headers)
        response.raise_for_status()
        return response

    async def read(self, response: aiohttp.ClientResponse) -> None:
        rest = b""
        async with response:
            async for chunk in response.content.iter_any():
                whole, _, rest = (rest + chunk).rpartition(b"\n\n")
                for step in STEP.findall(whole):
                    self.step += 1
                    assert int(step) == self.step
                    self.arrivals.append(time.perf_counter())
        raise AssertionError(f"the stream of {self.job.id} ended")


@asynccontextmanager
async def following(fleet: Fleet) -> AsyncIterator[list[Follower]]:
    """At the end, waits until every stream has caught up."""
    followers = [Follower(job) for job in fleet.jobs]
    responses = await a_few_at_once(follower.open() for follower in followers)
    async with asyncio.TaskGroup() as group:
        readers = [
            group.create_task(one.read(response)) for one, response in zip(followers, responses, strict=True)
        ]
        yield followers
        async with asyncio.timeout(120):
            while any(follower.step < follower.job.step for follower in followers):
                await asyncio.sleep(0.1)
        for reader in readers:
            reader.cancel()


async def sweep(worker: Worker, start: float, times: dict[str, list[tuple[float, float]]]) -> None:
    """Notes for each step when it was written, and when it was sent."""
    due = {job.id: start + random.random() for job in worker.jobs}
    await asyncio.sleep(random.uniform(0, SWEEP_SECONDS))
    while (now := time.perf_counter()) < start + SECONDS:
        ready = [job for job in worker.jobs if due[job.id] <= now]
        for job in ready:
            times[job.id].append((due[job.id], now))
            due[job.id] += 1
        await worker.deliver(ready, 1)
        await asyncio.sleep(now + SWEEP_SECONDS - time.perf_counter())


def spread(delays: list[float]) -> str:
    cuts = statistics.quantiles(delays, n=100)
    return f"median {cuts[49] * 1000:.0f} ms, p99 {cuts[98] * 1000:.0f} ms"


async def measure(site: Site, fleet: Fleet) -> None:
    times: dict[str, list[tuple[float, float]]] = {job.id: [] for job in fleet.jobs}
    async with following(fleet) as followers:
        with site.spending() as spent:
            await asyncio.gather(*(sweep(worker, time.perf_counter(), times) for worker in fleet.workers))
        connections = await site.sql(
            """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
                   AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""
        )
    assert int(connections) <= POOL
    steps = [step for one in followers for step in zip(times[one.job.id], one.arrivals, strict=True)]
    print(
        f"{len(followers):,} live streams, with {connections} database connections (target: p99 under 500 ms)"
    )
    print(f"  from the worker's sending: {spread([arrived - sent for (_, sent), arrived in steps])}")
    print(f"  from the job's writing: {spread([arrived - written for (written, _), arrived in steps])}")
    print(f"  {len(steps):,} steps; {spent.each(len(steps))}")
