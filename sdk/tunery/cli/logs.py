"""`tunery logs`, which is also how `tunery run` follows its job."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from contextlib import closing
from typing import TYPE_CHECKING, TextIO

from tunery.cli import following, service, terminal
from tunery.cli.errors import Problem

if TYPE_CHECKING:
    from tunery import Job
    from tunery.types import LogLines

_COLOUR = re.compile(r"(\x1b\[[0-9;]*m)")
_OTHER_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))")


class LogPrinter:
    """Prints stretches of several nodes' logs. A terminal gets their colours, and no other escapes."""

    def __init__(self, stream: TextIO, name_nodes: bool) -> None:
        self._stream = stream
        self._name_nodes = name_nodes
        self._on_terminal = stream.isatty()
        #: The attempt and node whose last line has not ended.
        self._open_line: tuple[int | None, int | None] | None = None
        self._after_return = False

    def write(self, lines: LogLines) -> None:
        if self._open_line != (lines.attempt, lines.node):
            self.close()
        text = _tame(lines.text) if self._on_terminal else lines.text
        prefix = f"[{lines.node}] " if self._name_nodes and lines.node is not None else ""
        for piece in re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text):
            begins = self._open_line is None or (self._after_return and piece != "\n")
            self._stream.write(terminal.styled(prefix, "dim", self._stream) * begins + piece)
            self._open_line = None if piece.endswith("\n") else (lines.attempt, lines.node)
            self._after_return = piece.endswith("\r")
        if self._on_terminal and "\x1b" in text:
            self._stream.write("\x1b[0m")
        self._stream.flush()

    def close(self) -> None:
        if self._open_line:
            print(file=self._stream, flush=True)
        self._open_line = None

    def note(self, text: str, style: str) -> None:
        if self._on_terminal or self._stream is sys.stderr:
            self.close()
        terminal.note(terminal.one_line(text), style)


def logs(args: Namespace) -> int:
    job = service.find_job(service.connect(), args.job)
    if args.attempt is not None and (job.has_ended or not args.follow):
        _require_attempt(job, args.attempt)
    if not args.follow:
        with closing(LogPrinter(sys.stdout, job.compute.nodes > 1 and args.node is None)) as printer:
            for lines in job.logs(attempt=args.attempt, node=args.node):
                if args.json:
                    terminal.say_json(lines, compact=True)
                else:
                    printer.write(lines)
        return 0
    with following.detachable([job], f"tunery logs -f {job.id}"):
        if args.json:
            for event in job.stream():
                if event.type == "log" and _is_wanted(event.data, args.attempt, args.node):
                    terminal.say_json(event.data, compact=True)
        else:
            follow(job, False, args.attempt, args.node)
    return following.conclude(job)


def follow(job: Job, to_stderr: bool, attempt: int | None = None, node: int | None = None) -> None:
    """Print the job's logs until it ends, with its messages and what it waits for on standard error."""
    stream = sys.stderr if to_stderr else sys.stdout
    with closing(LogPrinter(stream, job.compute.nodes > 1 and node is None)) as printer:
        for event in job.stream():
            if event.type == "log" and _is_wanted(event.data, attempt, node):
                printer.write(event.data)
            elif following.is_news(event):
                printer.note(*following.styled_message(event.data))
            elif event.type == "status" and job.status in following.WAITING:
                printer.note(job.status_detail, "dim")


def _require_attempt(job: Job, number: int) -> None:
    if all(attempt.number != number for attempt in job.attempts()):
        raise Problem(
            f"{job.id} has no attempt {number}. `tunery jobs {job.id}` lists them.", code="not_found"
        )


def _is_wanted(lines: LogLines, attempt: int | None, node: int | None) -> bool:
    return attempt in (None, lines.attempt) and node in (None, lines.node)


def _tame(text: str) -> str:
    parts = _COLOUR.split(text)
    parts[::2] = [terminal.clean(_OTHER_ESCAPE.sub("", part), keep="\r\n\t\b") for part in parts[::2]]
    return "".join(parts)
