"""Numbers and times, as people read them."""

from __future__ import annotations

import time
from typing import Any, Mapping


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def size(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:.1f} TB"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def ago(moment: float) -> str:
    return f"{duration(time.time() - moment).split()[0]} ago"


def date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def compute(resources: Mapping[str, Any]) -> str:
    gpus = resources.get("gpus_per_node")
    each = f" x {count(gpus, 'GPU')}" if gpus else ""
    return f"{resources['cluster']}, {count(resources['nodes'], 'node')}{each}"
