"""`tunery jobs`, `pause`, `resume` and `cancel`."""

from __future__ import annotations

import time
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from tunery.cli import details, flags, job_file, ranking, service, terminal, words

if TYPE_CHECKING:
    from tunery import Job


def jobs(args: Namespace) -> None:
    client = service.connect()
    if args.job:
        details.show(service.find_job(client, args.job), args.json)
        return
    filters = job_file.given(args, ("status", "experiment", "kind"))
    # An experiment is shown whole, or its best job might be left out.
    limit = args.limit or (None if args.experiment else service.DEFAULT_LIMIT)
    found = list(client.jobs.list(limit=limit and limit + 1, **filters))
    if args.rank_by:
        ranking.show(found[:limit], args.rank_by, args.json)
        return
    header = ("ID", "NAME", "STATUS", "EXPERIMENT", "CREATED", "TIME")
    empty = "No such jobs." if filters else "No jobs yet. Start one with `tunery tune` or `tunery run`."
    service.show_list(args, found[:limit], header, _row, empty)
    if limit and len(found) > limit and not args.limit:
        terminal.note(f"These are the newest {limit}. `--limit N` shows more.", "dim")


def pause(args: Namespace) -> None:
    job = service.find_job(service.connect(), args.job).pause()
    service.confirm(args, job, f"Paused {job.id}. Go on with `tunery resume {job.id}`.")


def resume(args: Namespace) -> None:
    compute: Any = job_file.given(args, flags.COMPUTE)
    job = service.find_job(service.connect(), args.job).resume(compute=compute or None)
    service.confirm(args, job, f"Resumed {job.id} on {words.compute(job.compute)}.")


def cancel(args: Namespace) -> None:
    client = service.connect()
    # All are found first, so that a slip in one name cancels nothing.
    found = [service.find_job(client, word) for word in args.job]
    for job in found:
        had_ended = job.has_ended
        if not had_ended:
            job.cancel()
        if not args.json:
            terminal.say(
                f"{job.id} had already ended: {job.status}." if had_ended else f"Cancelled {job.id}."
            )
    if args.json:
        terminal.say_json(found[0] if len(found) == 1 else found)


def _row(job: Job) -> tuple[object, ...]:
    name = " ".join(filter(None, (job.name or job.get("model") or job.get("command"), ranking.settings(job))))
    age = (job.finished_at or time.time()) - job.created_at
    name = terminal.shorten(name, 60)
    return job.id, name, job.status, job.experiment, words.ago(job.created_at), words.duration(age)
