"""The training loop: resume, step, validate, save, export."""

import json
import math
import time
from pathlib import Path
from typing import Any, NoReturn

import torch

from tunery import job
from tunery_runtime.hardware import Hardware
from tunery_runtime.recipes.interface import Recipe, Split
from tunery_runtime.task import InputError
from tunery_runtime.train import ranks
from tunery_runtime.train.optimizer import Optimizer
from tunery_runtime.train.plan import Plan, micro_batches

CHECKPOINT_SECONDS = 600
# A tiny dataset ends an epoch every step or two; saving at each would take longer than training.
EPOCH_END_SECONDS = 60


class Trainer:
    def __init__(
        self, recipe: Recipe, hardware: Hardware, hyperparameters: dict[str, Any], seed: int
    ) -> None:
        self._recipe = recipe
        self._hardware = hardware
        self._plan = Plan.of(hyperparameters, seed, len(recipe.sizes["training"]))
        self._checkpoint_every = hyperparameters["checkpoint_every_steps"]
        self._optimizer = Optimizer(recipe.model)
        self._step = self._trained_tokens = 0
        # transformers hands over a base in evaluation mode, whatever its wrapper says.
        recipe.model.train()

    def run(self) -> None:
        if folder := job.resume_dir():
            self._restore(folder)
            job.message(f"Resumed from step {self._step}")
        if self._plan.total_steps == 0:
            split: Split = "validation" if "validation" in self._recipe.sizes else "training"
            job.log(0, total_steps=0, epoch=0, trained_tokens=0, **self._evaluate(split))
        elif self._step < self._plan.total_steps:
            self._train()
        if job.rank() == 0:
            draft = job.outputs_dir() / "model.draft"
            self._recipe.export(draft)
            draft.replace(job.outputs_dir() / "model")

    def _train(self) -> None:
        plan = self._plan
        if job.should_suspend():
            job.suspend()
        saved_at = epoch_marked_at = self._clock()
        while self._step < plan.total_steps:
            self._step += 1
            metrics = self._train_step()
            now = self._clock()
            marks_epoch = plan.ends_epoch(self._step) and (
                plan.in_last_epochs(self._step) or now - epoch_marked_at >= EPOCH_END_SECONDS
            )
            if marks_epoch and "validation" in self._recipe.sizes:
                metrics |= self._evaluate("validation")
            elif self._step == plan.total_steps:
                # No later step would show that the last update broke the model.
                self._measure("training", plan.batch(self._step), learn=False)
            job.log(self._step, **metrics)

            stop = self._step < plan.total_steps and job.should_suspend()
            on_schedule = self._checkpoint_every and self._step % self._checkpoint_every == 0
            if stop or marks_epoch or on_schedule or now - saved_at >= CHECKPOINT_SECONDS:
                self._save(metrics)
                saved_at = self._clock()
            if marks_epoch:
                epoch_marked_at = saved_at
            if stop:
                job.suspend()

    def _train_step(self) -> dict[str, float]:
        started = time.monotonic()
        batch = self._plan.batch(self._step)
        torch.manual_seed(self._plan.dropout_seed(self._step, job.rank()))
        count, means = self._measure("training", batch, learn=True)
        grad_norm = self._optimizer.average_gradient(count)
        if not math.isfinite(grad_norm):
            self._diverged("gradient")
        learning_rate = self._plan.learning_rate(self._step)
        self._optimizer.step(learning_rate, grad_norm)
        tokens = int(self._recipe.sizes["training"][batch].sum())
        self._trained_tokens += tokens
        return {
            "total_steps": self._plan.total_steps,
            "epoch": self._step / self._plan.steps_per_epoch,
            **means,
            "grad_norm": grad_norm,
            "learning_rate": learning_rate,
            "tokens_per_second": tokens / (time.monotonic() - started),
            "trained_tokens": self._trained_tokens,
        }

    def _evaluate(self, split: Split) -> dict[str, float]:
        return self._measure(split, list(range(len(self._recipe.sizes[split]))), learn=False)[1]

    def _measure(self, split: Split, examples: list[int], *, learn: bool) -> tuple[float, dict[str, float]]:
        """Score the examples, shared out over the ranks. Returns what was counted, and the means."""
        recipe = self._recipe
        if recipe.model.training != learn:
            recipe.model.train(learn)
        names = ("loss", *recipe.metric_names)
        sums = torch.zeros(len(names) + 1, dtype=torch.float64, device=self._hardware.device)
        sizes = recipe.sizes[split]
        for group in micro_batches(examples, sizes, recipe.micro_batch_size, job.rank(), job.world_size()):
            with torch.set_grad_enabled(learn), self._hardware.autocast():
                score = recipe.score(split, group)
            if learn:
                torch.autograd.backward(score.loss)
            sums[:-1] += torch.stack([value.detach().double() for value in (score.loss, *score.metrics)])
            sums[-1] += score.terms
        ranks.add_up(sums)
        *totals, count = sums.tolist()
        if not math.isfinite(totals[0]):
            self._diverged(f"{split} loss")
        prefix = "train" if split == "training" else "full_valid"
        return count, {f"{prefix}_{name}": total / count for name, total in zip(names, totals, strict=True)}

    def _clock(self) -> float:
        """Rank 0's clock, so that every rank finds the same things due."""
        now = time.monotonic() if job.rank() == 0 else 0.0
        shared = torch.tensor(now, dtype=torch.float64, device=self._hardware.device)
        ranks.add_up(shared)
        return float(shared)

    def _diverged(self, what: str) -> NoReturn:
        reason = (
            f"Training stopped at step {self._step}: the {what} is not finite; try a lower learning_rate."
        )
        job.message(reason, "error")
        raise InputError(reason)

    def _save(self, metrics: dict[str, float]) -> None:
        if not self._optimizer.weights_are_finite():
            self._diverged("updated model")
        quality = {
            name: value for name, value in metrics.items() if name.startswith(("train_", "full_valid_"))
        }
        with job.checkpoint(self._step, metrics=quality) as folder:
            if job.rank() == 0:
                self._recipe.export(folder / "model")
                self._optimizer.save(folder / "optimizer.safetensors")
                position = {"step": self._step, "trained_tokens": self._trained_tokens}
                (folder / "position.json").write_text(json.dumps(position))

    def _restore(self, folder: Path) -> None:
        self._recipe.restore(folder / "model")
        self._optimizer.restore(folder / "optimizer.safetensors")
        position = json.loads((folder / "position.json").read_bytes())
        self._step, self._trained_tokens = position["step"], position["trained_tokens"]
