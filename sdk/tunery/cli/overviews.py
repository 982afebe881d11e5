"""`tunery models`, `clusters` and `usage`."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING, Any, Callable

from tunery.cli import job_file, service, terminal, words

if TYPE_CHECKING:
    from tunery.types import Cluster, Model

_MEASURES: dict[str, Callable[[Any], str]] = {
    "gpu_hours": "{:,.2f}".format,
    "cost": "{:,.2f}".format,
    "trained_tokens": "{:,}".format,
    "requests": "{:,}".format,
    "input_tokens": "{:,}".format,
    "output_tokens": "{:,}".format,
    "images": "{:,}".format,
    "stored_bytes": words.size,
}


def models(args: Namespace) -> None:
    def row(model: Model) -> tuple[object, ...]:
        made_by = model.method or ("imported" if model.parent else "base")
        kind = f"alias of {model.alias_of}" if model.alias_of else made_by
        return model.id, kind, words.ago(model.created)

    empty = "No models yet. Make one with `tunery tune DATA --model MODEL`."
    service.show_list(args, service.connect().models.list(), ("ID", "KIND", "CREATED"), row, empty)


def clusters(args: Namespace) -> None:
    def row(cluster: Cluster) -> tuple[object, ...]:
        return (
            cluster.name + " (default)" * cluster.is_default,
            cluster.status,
            len(cluster.nodes),
            f"{cluster.free_gpus} of {cluster.gpus}" if cluster.gpus else None,
            cluster.running_jobs,
            cluster.queued_jobs,
            "yes" if cluster.get("allows_own_code") else "no",
            cluster.status_detail,
        )

    header = ("NAME", "STATUS", "NODES", "FREE GPUS", "RUNNING", "QUEUED", "OWN CODE", "NOTE")
    empty = "This project has no cluster. Ask an admin to grant it one."
    service.show_list(args, service.connect().clusters.list(), header, row, empty)


def usage(args: Namespace) -> None:
    filters = job_file.given(args, ("start_date", "end_date", "project", "user", "cluster", "model"))
    rows = list(service.connect().usage.list(group_by=args.by, **filters))
    if args.json:
        terminal.say_json(rows)
        return
    keys = [key.strip() for key in args.by.split(",") if key.strip()]
    measures = [name for name in _MEASURES if name == "gpu_hours" or any(row.get(name) for row in rows)]
    lines = [[*(row[key] for key in keys), *(_measure(name, row[name]) for name in measures)] for row in rows]
    if len(rows) > 1:
        # What is stored on one day is stored on the next too, so it has no sum.
        sums = {name: sum(row[name] or 0 for row in rows) for name in measures if name != "stored_bytes"}
        lines.append(
            ["total", *[" "] * (len(keys) - 1), *(_measure(name, sums.get(name)) for name in measures)]
        )
    header = [name.upper().replace("_BYTES", "").replace("_", " ") for name in keys + measures]
    terminal.table(header, lines, "Nothing was used in that time.")


def _measure(name: str, value: float | None) -> str | None:
    return None if value is None else _MEASURES[name](value)
