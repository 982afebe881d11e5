"""What a script needs inside a Tunery job: live curves, checkpoints, suspend and resume.

    if folder := job.resume_dir():
        load(folder)
    ...
    job.log(step=step, loss=loss)
    stop = job.should_suspend()
    if job.should_checkpoint() or stop or step % 500 == 0:
        with job.checkpoint(step) as folder:
            save(folder)
    if stop:
        job.suspend()

Outside a job these are harmless, so one script runs everywhere. Only the standard library is used.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeVar

from tunery.job import _process, _signals, _vitals
from tunery.job._background import BackgroundCheckpoints, background_checkpoints
from tunery.job._checkpoints import checkpoint, life_state, resume_dir
from tunery.job._endings import fail, report_disk_full, suspend
from tunery.job._events import listening, message
from tunery.job._files import describe_file
from tunery.job._process import rank, world_size
from tunery.job._steps import Poll, log, poll, progress, should_checkpoint, should_suspend
from tunery.job._vitals import saving

__all__ = [
    "BackgroundCheckpoints",
    "Poll",
    "attach",
    "background_checkpoints",
    "checkpoint",
    "describe_file",
    "fail",
    "life_state",
    "listening",
    "log",
    "message",
    "outputs_dir",
    "poll",
    "progress",
    "rank",
    "report_disk_full",
    "resume_dir",
    "saving",
    "should_checkpoint",
    "should_suspend",
    "suspend",
    "world_size",
]

_vitals.offer_stacks()
_signals.absorb_warnings()

_Trainer = TypeVar("_Trainer")


def attach(trainer: _Trainer, checkpoint_every_seconds: float = 600) -> _Trainer:
    """Give a transformers `Trainer` live curves, suspend and resume. Call it before `trainer.train()`.

    Each of the Trainer's saves becomes a checkpoint of the job. It also saves when asked to, and when
    it has not for `checkpoint_every_seconds`. Outside a job, the Trainer is left as it is.
    """
    if _process.current().run_folder:
        from tunery.job import _trainer

        _trainer.attach(trainer, checkpoint_every_seconds)
    return trainer


def outputs_dir() -> Path:
    """The folder whose files are collected when the job ends. Outside a job, `./outputs`."""
    default = (_process.current().run_folder or Path.cwd()) / "outputs"
    folder = Path(os.environ.get("TUNERY_OUTPUTS_DIR") or default)
    folder.mkdir(exist_ok=True)
    return folder
