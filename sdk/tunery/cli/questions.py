"""A report's question, with the commands that answer it.

A question is a sentence that names, in backquotes, the keys of a mapping and the fields that would settle it.
Where it leaves a choice to the user, the command has a word in capitals to replace.
"""

from __future__ import annotations

import re
import textwrap
from typing import TYPE_CHECKING, Any, Iterator, TextIO

from tunery.cli import flags, following, terminal

if TYPE_CHECKING:
    from tunery.types import FileReport

_TO_REPLACE = {
    "folder": "FOLDER",
    "sheet": "SHEET",
    "records": "KEY",
    "encoding": "ENCODING",
    "delimiter": "CHARACTER",
    "file_pattern": "{label}_*",
}
# The examples in JSON, which the commands stand in for.
_EXAMPLES = re.compile(r" Say which to use with a mapping, such as \{.*?\}\} or \{.*?\}\}\.")


def show(report: FileReport, command: list[str], given: dict[str, Any], stream: TextIO) -> None:
    """`given` is the mapping that the file was read with, which each answer adds to."""
    terminal.say(stream=stream)
    for line in textwrap.wrap(_EXAMPLES.sub("", report.question or ""), 100):
        terminal.say(line, "yellow", stream)
    terminal.say(stream=stream)
    choices = list(answers(report))
    terminal.say("To answer, adapt and run" + (" one of these:" if len(choices) > 1 else ":"), stream=stream)
    for answer in choices:
        mapping = {**given, **answer, "columns": {**given.get("columns", {}), **answer.get("columns", {})}}
        terminal.say("  " + following.command(*command, *_as_flags(mapping)), stream=stream)


def answers(report: FileReport) -> Iterator[dict[str, Any]]:
    question, columns = report.question or "", report.columns or []
    # Users' words are in double quotes, and may hold anything.
    own_words = re.sub(r'"[^"]*"', '""', question)
    named = re.findall(r"`(\w+)`", own_words)
    quoted = [column for column in columns if f'"{column}"' in question.partition(" The columns are ")[0]]
    subject = quoted[0] if quoted else "COLUMN"
    found: list[dict[str, Any]] = []

    if "first_wins" in named:
        first, second = [*quoted, "FIRST", "SECOND"][:2]
        tests = {"first_wins": "COLUMN = VALUE", "second_wins": "COLUMN = OTHER"}
        found.append({"columns": {"first": first, "second": second, **tests}})
    if "desirable" in named:
        found += [{"columns": {"desirable": test}} for test in (f"{subject} >= LOWEST", "")]
    found += [{"columns": {field: subject}} for field in ("input", "system") if field in named]
    found += [{key: value} for key, value in _TO_REPLACE.items() if key in named]
    for key, value in re.findall(r"`(layout|format|header)` to (\w+)", own_words):
        found.append({key: value == "true" if key == "header" else value})
    found += [
        {"layout": layout} for layout in re.findall(r"or to (\w+)", own_words) if layout in flags.METHODS
    ]
    if not found or (_EXAMPLES.search(question) and "layout" not in named):
        first, second = columns if len(columns) == 2 else ("COLUMN", "COLUMN")
        found.append({"columns": {"prompt": first, "completion": second}})
        found.append({"columns": {"text": first, "label": second}})
    return iter(found)


def _as_flags(mapping: dict[str, Any]) -> Iterator[str]:
    for field, column in mapping["columns"].items():
        yield from ("--column", f"{field}={column}")
    for key in flags.MAPPING:
        if key == "header" and key in mapping:
            yield "--header" if mapping[key] else "--no-header"
        elif key in mapping:
            yield from (f"--{key.replace('_', '-')}", str(mapping[key]))
