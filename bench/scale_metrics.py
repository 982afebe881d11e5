"""Metric points from all running jobs, as fast as they are stored, beside MLflow on the same PostgreSQL."""

import asyncio
import json
import random
import time
from contextlib import ExitStack

import aiohttp

from harness import servers
from harness.mlflow import Mlflow
from scale_fleet import TOKENS_A_STEP, VALUES_A_STEP, Fleet, Link, Worker
from scale_site import Site

SECONDS = 15
# At the target's rate, this is what each of 2,000 jobs writes between two sweeps of its worker.
STEPS_A_DELIVERY = 6
MLFLOW_PROCESSES, MLFLOW_CLIENTS = 2, 4
# The most that it takes in one request.
MLFLOW_BATCH = 1000


async def flood(fleet: Fleet, seconds: int) -> tuple[int, float]:
    """How many steps were delivered, and the points a second."""
    started, before = time.perf_counter(), sum(job.step for job in fleet.jobs)

    async def keep_delivering(worker: Worker) -> None:
        while time.perf_counter() < started + seconds:
            await worker.deliver(worker.jobs, STEPS_A_DELIVERY)

    await asyncio.gather(*map(keep_delivering, fleet.workers))
    steps = sum(job.step for job in fleet.jobs) - before
    return steps, steps * VALUES_A_STEP / (time.perf_counter() - started)


async def check_stored(site: Site, fleet: Fleet) -> None:
    rows = await site.sql(
        f"""SELECT job_id, count(*), count(DISTINCT step), max(step) FROM job_events
            WHERE kind = 'metrics' AND (data->>'trained_tokens')::bigint = step * {TOKENS_A_STEP}
            GROUP BY 1"""
    )
    assert set(rows.split()) == {f"{job.id}|{job.step}|{job.step}|{job.step}" for job in fleet.jobs}
    tokens = int(await site.sql("SELECT sum(trained_tokens) FROM usage"))
    assert tokens == TOKENS_A_STEP * sum(job.step for job in fleet.jobs)
    job = fleet.jobs[0]
    curves = (await job.owner.call("GET", f"/v1/jobs/{job.id}/curves"))["data"]
    assert [curve["count"] for curve in curves] == [job.step] * VALUES_A_STEP


async def log_to(server: Mlflow, until: float) -> int:
    """As one run. Gives the number of points."""
    async with aiohttp.ClientSession(server.url) as http:
        link, sent = Link(http, "none"), 0
        run = (await link.call("POST", "/api/2.0/mlflow/runs/create", {"experiment_id": "0"}))["run"]["info"]
        while time.perf_counter() < until:
            now = int(time.time() * 1000)
            points = [
                {
                    "key": f"curve_{n % VALUES_A_STEP}",
                    "step": n // VALUES_A_STEP,
                    "timestamp": now,
                    "value": random.random(),
                }
                for n in range(sent, sent + MLFLOW_BATCH)
            ]
            body = json.dumps({"run_id": run["run_id"], "metrics": points})
            await link.send("POST", "/api/2.0/mlflow/runs/log-batch", body)
            sent += MLFLOW_BATCH
        return sent


async def mlflow_rate(site: Site) -> float:
    database = site.postgres.new_database()
    url = database.replace("postgres://", "postgresql+psycopg2://")
    with ExitStack() as stack:
        processes = [
            await asyncio.to_thread(stack.enter_context, Mlflow(site.folder, url))
            for _ in range(MLFLOW_PROCESSES)
        ]
        started = time.perf_counter()
        clients = (log_to(processes[n % MLFLOW_PROCESSES], started + SECONDS) for n in range(MLFLOW_CLIENTS))
        sent = sum(await asyncio.gather(*clients))
        took = time.perf_counter() - started
    assert int(servers.sql(database, "SELECT count(*) FROM metrics")) == sent
    return sent / took


async def measure(site: Site, fleet: Fleet) -> None:
    peer = await mlflow_rate(site)
    with site.spending() as spent:
        steps, rate = await flood(fleet, SECONDS)
    await check_stored(site, fleet)
    print(f"Points from {len(fleet.jobs):,} running jobs: {rate:,.0f} a second (target: 250,000)")
    print(f"  {steps:,} steps; {spent.each(steps)}")
    print(f"  MLflow: {peer:,.0f} a second; Tunery has {rate / peer:.1f} times that (target: 25)")
