"""This process's place in the job, and what it remembers between calls."""

from __future__ import annotations

import os
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Protocol


class PendingSave(Protocol):
    """What it takes to wait for a checkpoint."""

    run_folder: Path
    step: int
    under_way: Path

    def halt_training(self) -> None: ...


@dataclass
class Process:
    #: Both folders are None outside a job.
    run_folder: Path | None
    node_folder: Path | None
    stepping: bool = False
    #: Whether a Trainer that was given to `attach` has begun to train.
    has_trained: bool = False
    polled_at: float | None = None
    pace: dict[str, float] = field(default_factory=lambda: {"step_seconds": 0.0, "save_seconds": 0.0})
    save_requests_answered: int = 0
    saved_steps: set[int] = field(default_factory=set)
    meetings: int = 0
    #: The background save that was begun last and not yet waited for, and this rank's part in it.
    in_flight: tuple[PendingSave, Future[None]] | None = None

    def next_meeting(self) -> int:
        """A number that the ranks agree on, since they all meet in the same order."""
        self.meetings += 1
        return self.meetings


def current() -> Process:
    return _process_in(os.environ.get("TUNERY_RUN_FOLDER"), os.environ.get("TUNERY_NODE_FOLDER"))


def rank() -> int:
    """This process's index among all of the job's processes."""
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    """How many processes the job has, over all nodes."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


@lru_cache(maxsize=1)
def _process_in(run_folder: str | None, node_folder: str | None) -> Process:
    return Process(Path(run_folder) if run_folder else None, Path(node_folder) if node_folder else None)
