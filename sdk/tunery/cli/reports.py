"""A dataset's report, for reading."""

from __future__ import annotations

from typing import TYPE_CHECKING, TextIO

from tunery.cli import flags, terminal, words

if TYPE_CHECKING:
    from tunery.types import File, FileReport

SHOWN_OF_A_KIND = 3
SHOWN_LABELS = 5


def show(file: File, report: FileReport, stream: TextIO) -> None:
    lengths = report.lengths
    characters = f"median {lengths.median:,}, longest {lengths.max:,}" if lengths and lengths.max else None
    terminal.fields(
        [
            ("File", f"{file.id}  {file.filename}, {words.size(file.bytes)}"),
            ("Layout", report.layout and f"{report.layout}, for the method {flags.METHODS[report.layout]}"),
            ("Fields", ", ".join(f"{field}={column}" for field, column in report["fields"].items())),
            ("Records", report.layout and _records(report)),
            ("Labels", _labels(report)),
            ("Characters", characters),
        ],
        stream,
    )
    show_problems(report, stream)


def summary(file: File, report: FileReport) -> str:
    return f"{file.filename} is {file.id}: {report.layout}, {_records(report)}."


def invalid_records(report: FileReport) -> int:
    return (report.records or 0) - (report.valid_records or 0)


def show_problems(report: FileReport, stream: TextIO, severity: str | None = None) -> None:
    chosen = [problem for problem in report.problems or () if severity in (None, problem.severity)]
    for code in dict.fromkeys(problem.code for problem in sorted(chosen, key=lambda one: one.severity)):
        some = [problem for problem in chosen if problem.code == code][:SHOWN_OF_A_KIND]
        style = "red" if some[0].severity == "error" else "yellow"
        for problem in some:
            spot = f"line {problem.line}" if problem.line else problem.record and f"record {problem.record}"
            place = "".join(f"{part}: " for part in (problem.file, spot) if part)
            terminal.say(f"{problem.severity}: {place}{problem.message}", style, stream)
        if (more := (report.problem_counts or {}).get(code, 0) - len(some)) > 0:
            terminal.say(f"  and {more:,} more like these", "dim", stream)


def _records(report: FileReport) -> str:
    counts = {
        "invalid": invalid_records(report),
        "left out": report.undesirable_records,
        "repeated": report.duplicates,
    }
    notes = ", ".join(f"{number:,} {kind}" for kind, number in counts.items() if number)
    return words.count(report.records or 0, "record") + (f" ({notes})" if notes else "")


def _labels(report: FileReport) -> str:
    commonest = ", ".join(f"{one.label} ({one.records:,})" for one in (report.labels or [])[:SHOWN_LABELS])
    more = (report.classes or 0) - SHOWN_LABELS
    return f"{commonest} and {more:,} more" if more > 0 else commonest
