"""The start and the end of following a job."""

from __future__ import annotations

import shlex
from contextlib import contextmanager
from typing import TYPE_CHECKING, Iterator, Sequence

from tunery.cli import errors, terminal, words
from tunery.cli.errors import Problem

if TYPE_CHECKING:
    from tunery import Job, StreamEvent
    from tunery.types import JobEvent

WAITING = ("validating_files", "queued", "paused")
#: How the messages begin that `announce` and `conclude` stand in for.
_RETOLD = ("Created the job, ", "The job succeeded", "The dry run is done")
_LEVEL_STYLES = {"info": "dim", "warn": "yellow", "error": "red"}


@contextmanager
def detachable(jobs: Sequence[Job], way_back: str) -> Iterator[None]:
    """Ctrl-C ends the following, and never the jobs."""
    try:
        yield
    except KeyboardInterrupt:
        if len(jobs) == 1:
            message = (
                f"the job goes on. Come back with `{way_back}`, or end it with `tunery cancel {jobs[0].id}`."
            )
        else:
            message = f"the jobs go on. Come back with `{way_back}`."
        raise Problem(f"Detached; {message}", errors.INTERRUPTED, "detached", jobs=jobs) from None


def announce(job: Job) -> None:
    name = f" ({job.name})" if job.name else ""
    terminal.note(f"Created {job.id}{name} on {words.compute(job.compute)}.")


def is_news(event: StreamEvent) -> bool:
    return event.type == "message" and not event.data.message.startswith(_RETOLD)


def styled_message(event: JobEvent) -> tuple[str, str]:
    return terminal.one_line(event.message), _LEVEL_STYLES[event.level]


def conclude(job: Job, as_json: bool = False) -> int:
    """Say how the job ended, and give the exit status that stands for that."""
    if as_json:
        terminal.say_json(job)
    took = words.duration((job.finished_at or job.created_at) - job.created_at)
    used = f", using {job.gpu_hours:,.2f} GPU-hours" if job.gpu_hours >= 0.005 else ""
    if job.status == "failed":
        terminal.note(f"{job.id} failed after {took}{used}. See `tunery jobs {job.id}`.", "red")
    elif job.status == "cancelled":
        terminal.note(f"{job.id} was cancelled after {took}.", "yellow")
    elif job.dry_run:
        terminal.note(f"{job.id} passed its dry run in {took}.", "green")
    else:
        terminal.note(f"{job.id} succeeded in {took}{used}.", "green")
    return errors.job_status(job.status)


def command(*words: str) -> str:
    """A command to copy."""
    return shlex.join(["tunery", *words])
