"""`tunery watch`, which is also how `tunery tune` follows its job."""

from __future__ import annotations

import math
import queue
import sys
import threading
import time
from argparse import Namespace
from typing import TYPE_CHECKING, Iterator, TextIO

from tunery.cli import following, service, terminal
from tunery.cli.panel import Panel
from tunery.cli.progress import Progress

if TYPE_CHECKING:
    from tunery import Job, StreamEvent

REDRAW_SECONDS = 0.25
#: Off a terminal, a step gets a line after this long, or this share of the job.
LINE_SECONDS, LINE_SHARE = 60, 0.1


def watch(args: Namespace) -> int:
    job = service.find_job(service.connect(), args.job)
    with following.detachable([job], f"tunery watch {job.id}"):
        if args.json:
            for event in job.stream(logs=False):
                terminal.say_json({"type": event.type, "id": event.id, "data": event.data}, compact=True)
        else:
            follow(job, sys.stdout)
    status = following.conclude(job)
    if job.get("fine_tuned_model") and not args.json:
        terminal.say(f"Its model is {job['fine_tuned_model']}")
    return status


def follow(job: Job, stream: TextIO) -> None:
    progress = Progress(job.kind == "fine_tune")
    if not terminal.is_terminal(stream):
        _print_lines(job, progress, stream)
        return
    panel = Panel(stream)
    for events in _batches(job):
        for event in events:
            progress.add(event)
        messages = [following.styled_message(event.data) for event in events if following.is_news(event)]
        panel.draw(job, progress, messages)


def _print_lines(job: Job, progress: Progress, stream: TextIO) -> None:
    printed_at, printed_part, unprinted = -math.inf, -1, False

    def print_step() -> None:
        parts = progress.position(not job.has_ended), progress.values(), progress.gpu_use()
        terminal.say("  ".join(filter(None, parts)), stream=stream)

    for event in job.stream(logs=False):
        progress.add(event)
        if following.is_news(event):
            if unprinted:
                print_step()
                unprinted = False
            terminal.say(terminal.one_line(event.data.message), stream=stream)
        elif event.type == "status" and job.status in following.WAITING:
            terminal.say(terminal.one_line(job.status_detail), stream=stream)
        elif event.type == "metrics":
            part = int((progress.share or 0) / LINE_SHARE + 1e-9)
            unprinted = part == printed_part and event.data.time < printed_at + LINE_SECONDS
            if not unprinted:
                print_step()
                printed_at, printed_part = event.data.time, part
    if unprinted:
        print_step()


def _batches(job: Job) -> Iterator[list[StreamEvent]]:
    """The stream's events, gathered so that a long history or a fast job costs few redraws."""
    arrived: queue.SimpleQueue[StreamEvent | Exception | None] = queue.SimpleQueue()

    def read() -> None:
        try:
            for event in job.stream(logs=False):
                arrived.put(event)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, name="stream", daemon=True).start()
    while True:
        items = [arrived.get()]
        time.sleep(REDRAW_SECONDS)
        items += [arrived.get() for _ in range(arrived.qsize())]
        yield [item for item in items if item is not None and not isinstance(item, Exception)]
        if isinstance(items[-1], Exception):
            raise items[-1]
        if items[-1] is None:
            return
