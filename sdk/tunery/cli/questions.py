"""A report's question, with the commands that answer it."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any, Iterator, Mapping, TextIO

from tunery.cli import flags, following, terminal

if TYPE_CHECKING:
    from tunery.types import FileReport


def show(report: FileReport, command: list[str], stream: TextIO) -> None:
    terminal.say(stream=stream)
    for line in textwrap.wrap(report.question or "", 100):
        terminal.say(line, "yellow", stream)
    if not (answers := report.answers):
        return
    terminal.say(stream=stream)
    several = len(answers) > 1
    terminal.say("To answer, adapt and run" + (" one of these:" if several else ":"), stream=stream)
    for answer in answers:
        terminal.say("  " + following.command(*command, *_as_flags(answer.mapping)), stream=stream)


def _as_flags(mapping: Mapping[str, Any]) -> Iterator[str]:
    for field, column in mapping.get("columns", {}).items():
        yield from ("--column", f"{field}={column}")
    for key in flags.MAPPING:
        if key == "header" and key in mapping:
            yield "--header" if mapping[key] else "--no-header"
        elif key in mapping:
            yield from (f"--{key.replace('_', '-')}", str(mapping[key]))
