"""One job in full."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING, Any, Mapping, TextIO

from tunery.cli import terminal, words

if TYPE_CHECKING:
    from tunery import Job
    from tunery.types import Attempt

LONGEST_SAMPLE = 1000


def show(job: Job, as_json: bool) -> None:
    attempts = list(job.attempts())
    if as_json:
        terminal.say_json({**job, "attempts": attempts})
        return
    method = job.get("method") or {}
    terminal.fields(
        [
            ("Job", job.id),
            ("Name", job.name),
            ("Experiment", job.experiment),
            ("Status", job.status if job.has_ended else f"{job.status}: {job.status_detail}"),
            ("Command", job.get("command")),
            ("Code", job.get("code")),
            ("Environment", job.get("environment")),
            *((f"Input {name}", _settings(source)) for name, source in (job.get("inputs") or {}).items()),
            ("Outputs", ", ".join(job.get("outputs") or ())),
            ("Base model", job.get("model")),
            ("Revision", job.get("model_revision")),
            ("Method", method.get("type")),
            ("Settings", _settings(hyperparameters(job))),
            ("Data", job.get("training_file")),
            ("Validation", job.get("validation_file")),
            ("Seed", job.get("seed")),
            ("Tuned model", job.get("fine_tuned_model")),
            ("Compute", f"{words.compute(job.compute)}, {job.compute.priority} priority"),
            ("GPU-hours", f"{job.gpu_hours:,.2f}" if job.gpu_hours else None),
            ("Metadata", _settings(job.metadata or {})),
            *(
                (one["type"], one.get("run_url") or one.get("last_error"))
                for one in job.get("integrations") or ()
            ),
            ("Created", words.date(job.created_at)),
            ("Finished", job.finished_at and words.date(job.finished_at)),
        ]
    )
    if attempts:
        terminal.say()
        terminal.table(("ATTEMPT", "KIND", "OUTCOME", "SLURM", "NODES", "STEPS", "TIME"), map(_row, attempts))
    if job.dry_run:
        show_preflight(job, sys.stdout)
    show_samples(job, sys.stdout)
    if job.error:
        terminal.say()
        terminal.say(f"Error: {job.error.code}", "red")
        terminal.say_lines(job.error.message)


def hyperparameters(job: Job) -> Mapping[str, Any]:
    method = job.get("method")
    return method[method["type"]]["hyperparameters"] if method else {}


def show_preflight(job: Job, stream: TextIO) -> None:
    found = dict(job.preflight or {})
    script = found.pop("script", None)
    if found:
        terminal.say(stream=stream)
        pairs = [(name, value) for name, value in found.items() if value not in ([], {})]
        terminal.fields(
            ((name, _settings(one) if isinstance(one, dict) else one) for name, one in pairs), stream
        )
    if script:
        terminal.say(stream=stream)
        terminal.say_lines(script, stream)


def show_samples(job: Job, stream: TextIO) -> None:
    for sample in job.get("samples") or ():
        terminal.say(stream=stream)
        texts = [("Prompt", sample["prompt"]), ("Before", sample["base"]), ("After", sample["tuned"])]
        terminal.fields(
            (
                (name, terminal.shorten(terminal.one_line(text), LONGEST_SAMPLE))
                for name, text in texts
                if text is not None
            ),
            stream,
        )


def _settings(values: Mapping[str, Any]) -> str:
    return " ".join(
        f"{name}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for name, value in values.items()
        if value is not None
    )


def _row(attempt: Attempt) -> tuple[object, ...]:
    began, ended = attempt.started_at, attempt.ended_at
    return (
        attempt.number,
        attempt.kind,
        (attempt.outcome or attempt.state) + (f" ({attempt.cause})" if attempt.cause else ""),
        attempt.slurm_job_id,
        ",".join(attempt.nodes),
        attempt.last_step and f"{attempt.resumed_from_step or 0} to {attempt.last_step}",
        words.duration(ended - began) if began and ended else None,
    )
