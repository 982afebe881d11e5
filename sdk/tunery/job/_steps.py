"""What a script calls at every step."""

from __future__ import annotations

import json
import time
from typing import NamedTuple, SupportsFloat

from tunery.job import _background, _events, _ranks, _vitals
from tunery.job._process import current, rank


class Poll(NamedTuple):
    """The same on every rank."""

    #: As `should_suspend()`.
    suspend: bool
    #: As `should_checkpoint()`.
    checkpoint: bool
    #: Whether a checkpoint is being written in the background, so that another would have to wait.
    still_saving: bool
    #: Rank 0's monotonic clock, by which all ranks find the same things due.
    clock: float


def log(step: int, **values: SupportsFloat) -> None:
    """Add a point to the job's curves. Only rank 0's calls count."""
    _note_step()
    finite = _events.finite(values)
    # JSON has no such numbers, so they go as the texts "NaN", "Infinity" and "-Infinity".
    spelled = {name: json.dumps(float(value)) for name, value in values.items() if name not in finite}
    _events.emit("metrics", step=int(step), values={**finite, **spelled})
    if spelled:
        _events.message(f"Step {step} has no finite value for {', '.join(spelled)}.", "warn")


def progress() -> None:
    """Show that this rank is not hung, during long work between steps. Cheap, and not a collective."""
    _vitals.show_progress()
    _background.raise_if_failed()


def should_suspend() -> bool:
    """Whether the job has been asked to save and stop.

    Once torch.distributed is up this is a collective: every rank calls it, and all get one answer.
    """
    return _vote(answer_saves=False).suspend


def should_checkpoint() -> bool:
    """Whether a user has asked for a checkpoint since the last call. A collective like `should_suspend`."""
    return _vote(answer_saves=True).checkpoint


def poll() -> Poll:
    """`should_suspend()`, `should_checkpoint()` and a shared clock, for the price of one collective."""
    return _vote(answer_saves=True)


def _vote(answer_saves: bool) -> Poll:
    _note_step()
    process, now = current(), time.monotonic()
    if process.node_folder is None:
        return Poll(False, False, _background.is_writing(), now)
    requests = process.node_folder / "save-requested"
    suspend, save_requests, still_saving, clock, save_seconds = _ranks.highest(
        [
            (process.node_folder / "suspend-requested").exists(),
            int(requests.read_bytes()) if requests.exists() else 0,
            _background.is_writing(),
            now if rank() == 0 else 0.0,
            process.pace["save_seconds"],
        ]
    )
    _vitals.note_pace(step_seconds=now - (process.polled_at or now), save_seconds=save_seconds)
    process.polled_at = now
    checkpoint = save_requests > process.save_requests_answered
    if checkpoint and answer_saves:
        process.save_requests_answered = int(save_requests)
    return Poll(bool(suspend), checkpoint, bool(still_saving), clock)


def _note_step() -> None:
    progress()
    process = current()
    if not process.stepping:
        process.stepping = True
        flag = f"stepping-{rank()}"
        # A rank may be a shell line that runs several scripts, of which only the first announces.
        if not (process.node_folder and (process.node_folder / flag).exists()):
            _events.emit("training")
        _vitals.touch(flag)
