"""Curves, suspend and resume for a transformers `Trainer`. Only `job.attach` imports this."""

from __future__ import annotations

import json
import shutil
from functools import wraps
from numbers import Real
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from tunery.job import _ranks, _steps
from tunery.job._checkpoints import MANIFEST, checkpoint, resume_dir
from tunery.job._endings import suspend
from tunery.job._events import message
from tunery.job._process import current, local_rank, rank

# Logged once, at the end. This `train_loss` is the mean of the whole run.
SUMMARY = ("train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos")
# Where a checkpoint keeps the best model so far, for `load_best_model_at_end`.
BEST = "best"
NOT_THE_MODEL = ("optimizer.*", "scheduler.pt", "rng_state*", BEST, MANIFEST)


def attach(trainer: Any, checkpoint_every_seconds: float) -> None:
    callback, train = JobCallback(checkpoint_every_seconds), trainer.train
    trainer.add_callback(callback)

    @wraps(train)
    def train_or_resume(resume_from_checkpoint: Any = None, *more: Any, **options: Any) -> Any:
        if current().has_trained:
            # A job has one row of steps and checkpoints, and the first training has taken it.
            message("Only the first trainer.train() of a script has curves and checkpoints.", "warn")
            trainer.remove_callback(callback)
            return train(resume_from_checkpoint, *more, **options)
        current().has_trained = True
        if trainer.args.save_only_model:
            message("save_only_model is turned off, as a resumed job needs the optimizer.", "warn")
            trainer.args.save_only_model = False
        if folder := resume_dir():
            trainer.args.restore_callback_states_from_checkpoint = True
            callback.restore_best(folder, trainer.args)
        return train(str(folder) if folder else resume_from_checkpoint, *more, **options)

    trainer.train = train_or_resume


class JobCallback(TrainerCallback):
    """Has the Trainer save as it always does, and makes each save a checkpoint of the job."""

    def __init__(self, checkpoint_every_seconds: float) -> None:
        self._every_seconds = checkpoint_every_seconds
        self._saved_at: float | None = None
        self._save_wanted = self._suspend_wanted = False
        # The step that is being saved only because this asked.
        self._extra_step: int | None = None
        self._best: str | None = None

    def restore_best(self, folder: Path, args: Any) -> None:
        """The saved state names it by a path in the last attempt's folder."""
        best = json.loads((folder / "trainer_state.json").read_bytes()).get("best_model_checkpoint")
        if best and args.load_best_model_at_end:
            self._best = str(Path(args.output_dir, Path(best).name))
            if args.should_save:
                source = folder / BEST if (folder / BEST).is_dir() else folder
                for name in _model_files(source):
                    _copy(source / name, Path(self._best, name))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.best_model_checkpoint = self._best or state.best_model_checkpoint

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        values: dict[str, Any] = {
            "train_loss" if key == "loss" else key: value
            for key, value in (logs or {}).items()
            if isinstance(value, Real) and key not in (*SUMMARY, "step")
        }
        if set(values) - {"epoch", "num_input_tokens_seen"}:
            _steps.log(state.global_step, **{**values, "total_steps": state.max_steps})

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _steps.progress()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        poll = _steps.poll()
        self._saved_at = poll.clock if self._saved_at is None else self._saved_at
        self._suspend_wanted = poll.suspend
        self._save_wanted |= poll.suspend or poll.checkpoint
        self._save_wanted |= poll.clock - self._saved_at >= self._every_seconds
        # A run that resumed from an epoch's last step would leave out that epoch's evaluation.
        if not _ends_an_epoch(state):
            self._ask_for_save(state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._ask_for_save(state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Resumed from its last step, a Trainer would take one more.
        if control.should_training_stop:
            return
        saved = Path(args.output_dir, f"checkpoint-{state.global_step}")
        if state.global_step not in current().saved_steps:
            _commit(saved, args, state)
        is_best = state.best_model_checkpoint and Path(state.best_model_checkpoint).name == saved.name
        if state.global_step == self._extra_step and args.should_save and not is_best:
            shutil.rmtree(saved, ignore_errors=True)
        self._save_wanted, self._saved_at = False, None
        if self._suspend_wanted:
            suspend()

    def _ask_for_save(self, state: Any, control: Any) -> None:
        if self._save_wanted and not control.should_save and not control.should_training_stop:
            control.should_save, self._extra_step = True, state.global_step


def _ends_an_epoch(state: Any) -> bool:
    return float(state.epoch).is_integer()


def _commit(saved: Path, args: Any, state: Any) -> None:
    losses = [logs["loss"] for logs in state.log_history if "loss" in logs]
    with checkpoint(state.global_step, metrics={"train_loss": losses[-1]} if losses else None) as folder:
        sources = {name: saved / name for name in _files(saved)} if local_rank() == 0 else {}
        best = Path(state.best_model_checkpoint or saved)
        if args.load_best_model_at_end and rank() == 0 and best.name != saved.name:
            sources.update({f"{BEST}/{name}": best / name for name in _model_files(best)})
        # A node may not see the files of another. Each is copied by the first rank that sees it.
        seen = _ranks.meet(folder.parents[1], list(sources))
        for name in set(sources).difference(*seen[: rank()]):
            _copy(sources[name], folder / name)


def _files(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _model_files(folder: Path) -> list[str]:
    tops = {name: Path(name.partition("/")[0]) for name in _files(folder)}
    return [name for name, top in tops.items() if not any(map(top.match, NOT_THE_MODEL))]


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
