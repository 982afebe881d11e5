"""Points on curves, and the curves' names."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

# What the Trainer logs once, at the end. Its `train_loss` is the mean of the whole run.
TRAINER_SUMMARY = (
    "train_loss",
    "train_runtime",
    "train_samples_per_second",
    "train_steps_per_second",
    "total_flos",
)


class Point(NamedTuple):
    step: int
    name: str
    value: float


def trainer_name(key: str) -> str | None:
    """The curve for a key of the Trainer's logs, named as a fine-tune's is. `job.attach` does the same."""
    if key in TRAINER_SUMMARY:
        return None
    return "train_loss" if key == "loss" else key


@lru_cache(maxsize=4096)
def same_curve(name: str) -> str:
    """One key for `loss`, `train_loss` and `Loss/train`, which different sources give to one curve."""
    words = re.split(r"[\W_]+", name.lower())
    return " ".join(sorted(word for word in words if word not in ("train", "training")))
