"""A grid of jobs in one experiment."""

from __future__ import annotations

import itertools
import math
import time
from argparse import Namespace
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable, Dict

import tunery
from tunery.cli import errors, following, ranking, terminal, words
from tunery.cli.errors import Problem

if TYPE_CHECKING:
    from tunery import Job

Point = Dict[str, str]

MOST_JOBS = 100
POLL_SECONDS = 1


def grid(body: dict[str, Any]) -> list[Point]:
    """Take `sweep` out of the job. Without one, there are no points."""
    axes = body.pop("sweep", None) or {}
    for key, values in axes.items():
        if not (isinstance(values, list) and values and all(isinstance(one, str) and one for one in values)):
            raise Problem(f"The sweep's `{key}` needs a list of values, such as {key}=1e-4,3e-4.")
    if (size := math.prod(map(len, axes.values()))) > MOST_JOBS:
        raise Problem(f"This sweep has {size:,} jobs, and the most is {MOST_JOBS}. Give fewer values.")
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())] if axes else []


def run(
    args: Namespace,
    client: tunery.Client,
    body: dict[str, Any],
    points: list[Point],
    create: Callable[[dict[str, Any], Point], Job],
) -> int:
    experiment = body.get("experiment") or f"sweep-{time.strftime('%Y%m%d-%H%M%S')}"
    jobs = _create_all({**body, "experiment": experiment}, points, create)
    terminal.note(f"Created {words.count(len(jobs), 'job')} in the experiment {experiment}.")
    if args.detach:
        if args.json:
            terminal.say_json(jobs)
        else:
            terminal.say_lines("\n".join(job.id for job in jobs))
        return errors.OK
    way_back = following.command(
        "jobs", "--experiment", experiment, "--rank-by", args.rank_by or ranking.AUTO
    )
    with following.detachable(jobs, way_back):
        jobs = _wait(client, experiment, jobs)
    terminal.note()
    ranking.show(jobs, args.rank_by, args.json)
    return errors.job_status(*(job.status for job in jobs))


def _create_all(
    body: dict[str, Any], points: list[Point], create: Callable[[dict[str, Any], Point], Job]
) -> list[Job]:
    """All or none: half a grid would hold GPUs for a comparison that cannot be made."""
    jobs: list[Job] = []
    for point in points:
        label = " ".join(f"{key}={value}" for key, value in point.items())
        try:
            jobs.append(
                create({**body, "metadata": {**(body.get("metadata") or {}), ranking.SWEEP: label}}, point)
            )
        except (Exception, KeyboardInterrupt):
            for job in jobs:
                with suppress(tunery.Conflict, tunery.InvalidRequest):
                    job.cancel()
            if jobs:
                terminal.note(f"{label} was not created, so the jobs before it were cancelled.", "yellow")
            raise
    return jobs


def _wait(client: tunery.Client, experiment: str, jobs: list[Job]) -> list[Job]:
    """Print each change of status. One list is polled, since a stream for each job would meet the limits."""
    known = {job.id: job for job in jobs}
    room = max(terminal.width(ranking.settings(job)) for job in jobs)
    told: dict[str, str] = {}
    while True:
        for job in known.values():
            if told.get(job.id) != job.status:
                told[job.id] = job.status
                why = f": {terminal.one_line(job.error.message)}" if job.error else ""
                line = f"{ranking.settings(job):{room}}  {job.id}  {job.status}{terminal.shorten(why, 200)}"
                terminal.note(line, terminal.status_style(job.status) or "dim")
        if all(job.has_ended for job in known.values()):
            return list(known.values())
        time.sleep(POLL_SECONDS)
        # A sweep lasts for hours, in which the service may well restart.
        with suppress(tunery.ConnectionFailed, tunery.ServerError, tunery.RateLimited):
            known = {
                job.id: job
                for job in reversed(list(client.jobs.list(experiment=experiment)))
                if job.id in known
            }
