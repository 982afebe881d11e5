"""Reaching the service, and the jobs that users name."""

from __future__ import annotations

import re
from argparse import Namespace
from typing import Any, Callable, Iterable, Sequence, TypeVar

import tunery
from tunery.cli import terminal
from tunery.cli.errors import Problem

Item = TypeVar("Item")

DEFAULT_LIMIT = 20
#: How many of the newest jobs a name, or part of an id, is looked for in.
SEARCHED_JOBS = 1000
SHORTEST_PART = 4
_WHOLE_ID = re.compile(r"(ft)?job-\w{24,}")


def connect() -> tunery.Client:
    return tunery.Client()


def find_job(client: tunery.Client, word: str) -> tunery.Job:
    if _WHOLE_ID.fullmatch(word):
        return client.jobs.get(word)
    partly = []
    for job in client.jobs.list(limit=1 if word == "last" else SEARCHED_JOBS):
        if word in ("last", job.id, job.name):
            return job
        if len(word) >= SHORTEST_PART and (job.id.startswith(word) or job.id.endswith(word)):
            partly.append(job)
    if len(partly) > 1:
        raise Problem(f"{len(partly)} jobs have an id that starts or ends with {word}. Give more of it.")
    if not partly:
        what = "There are no jobs yet" if word == "last" else f"No job has the id or name `{word}`"
        raise Problem(f"{what}. See `tunery jobs`.", code="not_found")
    return partly[0]


def job_words() -> list[str]:
    """For the shell's completion, which must be quick and silent."""
    try:
        jobs = list(tunery.Client(timeout=2, max_retries=0).jobs.list(limit=50))
    except tunery.TuneryError:
        return []
    names = [job.name for job in jobs if job.name and job.name.isprintable()]
    return ["last", *(job.id for job in jobs), *names]


def show_list(
    args: Namespace,
    items: Iterable[Item],
    header: Sequence[str],
    row: Callable[[Item], Sequence[object]],
    empty: str,
) -> None:
    if args.json:
        terminal.say_json(list(items))
    else:
        terminal.table(header, map(row, items), empty)


def confirm(args: Namespace, result: Any, sentence: str) -> None:
    if args.json:
        terminal.say_json(result)
    else:
        terminal.say(sentence)
