"""Reading and creating jobs, as fast as the service answers, with the keys of many projects."""

import asyncio
import secrets
import time

import wrk
from scale_fleet import Fleet
from scale_site import Site

CONNECTIONS = 32


async def read(site: Site, fleet: Fleet, seconds: int) -> wrk.Run:
    script = wrk.in_turn(wrk.Request(job.owner.token, f"/v1/jobs/{job.id}") for job in fleet.jobs)
    return await site.load(script, CONNECTIONS, seconds)


async def create(site: Site, fleet: Fleet, seconds: int, fine_tunes: bool) -> tuple[wrk.Run, float]:
    """Also gives the rate up to the moment when the last job has its first attempt."""
    requests = [
        wrk.Request(link.token, "/v1/fine_tuning/jobs", fine_tune)
        if fine_tunes
        else wrk.Request(link.token, "/v1/jobs", command)
        for link, fine_tune, command in fleet.projects
    ]
    name, started = secrets.token_hex(4), time.perf_counter()
    run = await site.load(wrk.in_turn(requests, name), CONNECTIONS, seconds)
    async with asyncio.timeout(600):
        while await site.sql("SELECT kind FROM chores LIMIT 1"):
            await asyncio.sleep(0.2)
    took = time.perf_counter() - started
    counts = await site.sql(
        f"""SELECT count(*), count(*) FILTER (WHERE EXISTS (SELECT FROM attempts WHERE job_id = j.id))
            FROM jobs j WHERE starts_with(idempotency_key, '{name}-')"""
    )
    made, admitted = map(int, counts.split("|"))
    # When a run ends, wrk abandons a request on each connection.
    assert run.requests <= made <= run.requests + CONNECTIONS and admitted == made, (run, counts)
    return run, made / took


async def measure_reads(site: Site, fleet: Fleet) -> None:
    with site.spending() as spent:
        run = await read(site, fleet, seconds=10)
    print(f"Reads with {len(fleet.projects)} keys: {run.per_second:,.0f} a second (target: 8,000)")
    print(f"  p99 {run.p99_ms:.1f} ms; {spent.each(run.requests)}")


async def measure_creation(site: Site, fleet: Fleet) -> None:
    for kind in "Commands", "Fine-tunes":
        with site.spending() as spent:
            run, admitted = await create(site, fleet, seconds=5, fine_tunes=kind == "Fine-tunes")
        print(f"{kind} from {len(fleet.projects)} projects: {run.per_second:,.0f} a second (target: 1,000)")
        print(f"  p99 {run.p99_ms:.0f} ms; {admitted:,.0f} a second until each has its first attempt")
        print(f"  {spent.each(run.requests)}")
