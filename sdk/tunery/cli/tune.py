"""`tunery tune`: from a local file to a finished model."""

from __future__ import annotations

import copy
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import tunery
from tunery.cli import (
    data,
    details,
    flags,
    following,
    job_file,
    paths,
    questions,
    reports,
    service,
    sweep,
    terminal,
    watch,
    words,
)
from tunery.cli.errors import Problem
from tunery.cli.launch import launch

_FIELDS = ("model", "seed", "suffix", "sample_prompts", "merge_weights", "skip_invalid_records", "hold_out")


def tune(args: Namespace) -> int:
    file = job_file.load(args)
    body = file.body
    if "command" in body:
        raise Problem(f"{args.file} has a `command`. Start it with `tunery run -f`.")
    body.update(job_file.given(args, _FIELDS))
    points = sweep.grid(body)
    if not (args.training_file or body.get("training_file")):
        raise Problem("Name the data to train on, as in `tunery tune data.csv --model MODEL`.")
    if not body.get("model") and not (points and "model" in points[0]):
        raise Problem(
            "Name the model to start from with `--model`, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    method, hyperparameters = _take_method(args, body)
    mapping = body.pop("mapping", None) or {}
    flagged = data.mapping_of(args)
    job_file.merge(mapping, "columns", flagged.pop("columns", None))
    mapping.update(flagged)

    sources = {}
    for key in ("training_file", "validation_file"):
        word, folder = (vars(args)[key], Path()) if vars(args)[key] else (body.get(key), file.folder)
        if word:
            # A slip in the second path should not wait for the first upload.
            sources[key] = paths.id_or_path(word, folder)
    client = service.connect()
    for key, source in sources.items():
        body[key], suited = _read(client, source, mapping, bool(body.get("skip_invalid_records")))
        method = method or suited

    shared: dict[str, Any] = {}

    def create(body: dict[str, Any], point: sweep.Point) -> tunery.Job:
        body, settings = {**shared, **body}, copy.deepcopy(hyperparameters)
        for key, value in point.items():
            if key in ("model", "seed"):
                body[key] = value if key == "model" else job_file.scalar(value)
            else:
                _set(settings, key, job_file.scalar(value))
        body["method"] = {"type": method, method: {"hyperparameters": settings}}
        job = client.fine_tuning.create(**body)
        # The seed also picks the records that are held out, so only jobs that share it can be compared.
        shared.setdefault("seed", job["seed"])
        return job

    return launch(args, client, body, points, create, lambda job: _follow(job, method, args.json))


def _take_method(args: Namespace, body: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Take the method and its hyperparameters out of the job, in whichever form they are, under the flags."""
    method, settings = body.pop("method", None), body.pop("hyperparameters", None) or {}
    if method and not isinstance(method, str):
        try:
            nested, method = dict(method), method["type"]
            inner = dict(nested.pop(method, None) or {})
            settings = {**(inner.pop("hyperparameters", None) or {}), **settings}
            understood = not inner and len(nested) == 1
        except (KeyError, TypeError, ValueError):
            understood = False
        if not understood:
            raise Problem("`method` must be a method's name, or {type: NAME, NAME: {hyperparameters: {…}}}.")
    settings.update(job_file.given(args, flags.HYPERPARAMETERS))
    if args.full and args.lora_rank:
        raise Problem("`--full` trains without LoRA, so it cannot go with `--lora-rank`.")
    if args.full:
        settings["lora"] = False
    if args.lora_rank:
        _set(settings, "lora.rank", args.lora_rank)
    for key, value in args.set or ():
        _set(settings, key, job_file.scalar(value))
    return args.method or method, settings


def _set(settings: dict[str, Any], key: str, value: object) -> None:
    key = key.replace("-", "_")
    *outer, last = {"epochs": "n_epochs", "lora_rank": "lora.rank"}.get(key, key).split(".")
    for name in outer:
        if not isinstance(settings.get(name), dict):
            settings[name] = {}
        settings = settings[name]
    settings[last] = value


def _read(
    client: tunery.Client, source: str | Path, mapping: dict[str, Any], skip_invalid: bool
) -> tuple[str, str]:
    """The file's id, and the method that suits it."""
    file = data.dataset(client, source, mapping)
    report = data.report_of(client, file)

    def refusal(why: str) -> Problem:
        return Problem(f"{file.filename} {why}", code="invalid_file", file={**file, "report": report})

    if report.question:
        terminal.note(f"{file.filename} is {file.id}, and its report has a question.")
        questions.show(report, ["data", "map", file.id], sys.stderr)
        terminal.note()
        raise refusal("needs a mapping. Tune the id that `data map` gives, or add its flags to this command.")
    if file.status == "error" or report.layout is None:
        raise refusal(f"cannot be trained on. {file.status_details}")
    terminal.note(reports.summary(file, report))
    if (invalid := reports.invalid_records(report)) and not skip_invalid:
        reports.show_problems(report, sys.stderr, "error")
        raise refusal(
            f"has {words.count(invalid, 'invalid record')}. Mend it, or add `--skip-invalid-records`."
        )
    return file.id, flags.METHODS[report.layout]


def _follow(job: tunery.Job, method: str | None, as_json: bool) -> int:
    watch.follow(job, sys.stderr)
    status = following.conclude(job, as_json)
    if as_json:
        return status
    if job.dry_run:
        details.show_preflight(job, sys.stdout)
    elif model := job.get("fine_tuned_model"):
        details.show_samples(job, sys.stderr)
        terminal.note()
        terminal.say(model, "bold")
        if method in ("supervised", "dpo"):
            terminal.note(f"Try it:    tunery chat {job.id}", "dim")
        terminal.note(f"Fetch it:  tunery download {job.id} model", "dim")
    return status
