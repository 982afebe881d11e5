"""Jobs in the order of a metric."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Sequence

import tunery
from tunery.cli import details, terminal, words

if TYPE_CHECKING:
    from tunery import Job

#: The key of a job's metadata that holds its place in a sweep.
SWEEP = "sweep"
AUTO = "auto"
#: What ranks jobs by default: the first of these that they log.
_DEFAULTS = (
    "full_valid_loss",
    "(eval|val|valid|validation)[_/]loss",
    "train[_/]loss",
    "loss",
    ".*loss.*",
    ".*",
)
_BOOKKEEPING = ("epoch", "learning_rate")
_HIGHER_IS_BETTER = re.compile("acc|f1|auc|reward|score|precision|recall|bleu|rouge|top_?[0-9]|per_second")


def settings(job: Job) -> str:
    return str((job.metadata or {}).get(SWEEP, ""))


def show(jobs: Sequence[Job], rank_by: str | None, as_json: bool) -> None:
    """Only the jobs that succeeded get a rank: the others' numbers are from part of a run."""
    curves = [tunery.Curves(job.metrics()) for job in jobs]
    logged = sorted({name for one in curves for name in one.names()} - {"step", "total_steps"})
    metric, highest = _order(None if rank_by == AUTO else rank_by, logged)
    values = [_value(job, one, metric) for job, one in zip(jobs, curves)]
    scored = [
        (job, value) for job, value in zip(jobs, values) if value is not None and job.status == "succeeded"
    ]
    scored.sort(key=lambda pair: pair[1], reverse=highest)
    ranked = {job.id for job, _ in scored}
    rows: list[tuple[int | None, Job, float | None]] = [(rank, *pair) for rank, pair in enumerate(scored, 1)]
    rows += [(None, job, value) for job, value in zip(jobs, values) if job.id not in ranked]

    if as_json:
        results: list[Any] = [
            {**job, "rank": rank, "metric": metric, "value": value} for rank, job, value in rows
        ]
        terminal.say_json(results)
    else:
        terminal.table(
            ("RANK", "SETTINGS", terminal.clean(metric or "metric").upper(), "STATUS", "ID"),
            [
                (
                    rank,
                    settings(job) or job.name,
                    None if value is None else words.number(value),
                    job.status,
                    job.id,
                )
                for rank, job, value in rows
            ],
            "No such jobs.",
        )
    if jobs and not logged:
        terminal.note("The jobs have logged no metrics to rank them by.", "yellow")
    elif jobs and metric not in logged:
        terminal.note(f"No job has logged {metric}. Give `--rank-by` one of: {', '.join(logged)}.", "yellow")


def _order(rank_by: str | None, logged: list[str]) -> tuple[str | None, bool]:
    """The metric, and whether its highest value is the best."""
    if rank_by and rank_by.endswith((":min", ":max")):
        return rank_by[:-4], rank_by.endswith(":max")
    names = [name for name in logged if name not in _BOOKKEEPING]
    metric = rank_by or next((name for one in _DEFAULTS for name in names if re.fullmatch(one, name)), None)
    lowered = (metric or "").lower()
    return metric, "loss" not in lowered and bool(_HIGHER_IS_BETTER.search(lowered))


def _value(job: Job, curves: tunery.Curves, metric: str | None) -> float | None:
    """The result's: the last value, or with early stopping that of the evaluation that was kept."""
    series: dict[int, float] = dict(curves.series(metric)) if metric else {}
    if not series:
        return None
    evaluations = curves.series("full_valid_loss")
    if evaluations and details.hyperparameters(job).get("early_stopping_patience"):
        return series.get(min(evaluations, key=lambda point: point[1])[0])
    return series[max(series)]
