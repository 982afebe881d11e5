"""`job.attach`, with the real Trainer in this process."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from tunery import job

STEPS_PER_EPOCH, STEPS = 4, 14


def new_trainer(output_dir, callbacks=(), **arguments):
    set_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = BertForSequenceClassification(BertConfig(vocab_size=20, **sizes))
    rows = [
        {"input_ids": torch.randint(20, (5,)), "labels": index % 2} for index in range(STEPS_PER_EPOCH * 4)
    ]
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.05,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "report_to": [],
        "use_cpu": True,
        "disable_tqdm": True,
        **arguments,
    }
    # The opposite labels, so that the best model is an early one.
    held_out = [{**row, "labels": 1 - row["labels"]} for row in rows]
    args = TrainingArguments(str(output_dir), **settings)
    return Trainer(model, args, train_dataset=rows, eval_dataset=held_out, callbacks=list(callbacks))


class Asks(TrainerCallback):
    def __init__(self, step, flag):
        self.step, self.flag = step, flag

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step:
            self.flag.write_text("1")


class Job:
    """Plays the supervisor. Like a real one's, an attempt's folder is gone before the next begins."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.attempts, self.events, self.saved = 0, [], []

    def attempt(self, ask_at=None, flag="suspend-requested", callbacks=(), attach=job.attach, **arguments):
        self.attempts += 1
        run = self.folder / f"run-{self.attempts}"
        (run / "node").mkdir(parents=True)
        self.monkeypatch.setenv("TUNERY_RUN_FOLDER", str(run))
        self.monkeypatch.setenv("TUNERY_NODE_FOLDER", str(run / "node"))
        trainer = new_trainer(run / "out", [Asks(ask_at, run / "node" / flag), *callbacks], **arguments)
        try:
            attach(trainer).train()
        except SystemExit:
            assert (run / "node" / "suspended").exists()
            trainer = None
        self.events += map(json.loads, (run / "events.jsonl").read_text().splitlines())
        self.left_by_trainer = sorted(path.name for path in run.glob("out/checkpoint-*"))
        for step in sorted(int(path.name[5:]) for path in run.glob("checkpoints/*")):
            self.saved.append(step)
            kept = (run / "checkpoints" / f"step-{step}").rename(self.folder / f"step-{step}")
            self.monkeypatch.setenv("TUNERY_RESUME_DIR", str(kept))
        shutil.rmtree(run)
        return trainer

    def curve(self, name):
        return [
            (each["step"], each["values"][name]) for each in self.events if name in each.get("values", ())
        ]


@pytest.fixture
def a_job(tmp_path, monkeypatch):
    return Job(tmp_path, monkeypatch)


def history(trainer, key):
    return [(logs["step"], logs[key]) for logs in trainer.state.log_history if key in logs]


def assert_same_weights(one, other):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)


def test_suspended_within_an_epoch_and_at_its_end_it_trains_as_an_unbroken_one(a_job, tmp_path):
    unbroken = new_trainer(tmp_path / "laptop")
    unbroken.train()

    assert a_job.attempt(ask_at=6) is None
    assert a_job.left_by_trainer == []
    assert a_job.attempt(ask_at=2 * STEPS_PER_EPOCH) is None
    resumed = a_job.attempt(ask_at=STEPS)

    assert a_job.saved == [6, 8]
    assert_same_weights(resumed, unbroken)
    assert a_job.curve("train_loss") == history(unbroken, "loss")
    assert a_job.curve("eval_loss") == history(unbroken, "eval_loss")
    assert {total for _, total in a_job.curve("total_steps")} == {STEPS}


def test_the_best_model_and_the_patience_of_early_stopping_outlive_an_attempt(a_job, tmp_path):
    best = {"save_strategy": "epoch", "load_best_model_at_end": True, "save_total_limit": 1, "max_steps": 40}
    unbroken = new_trainer(tmp_path / "laptop", [EarlyStoppingCallback(3)], **best)
    unbroken.train()
    best_step = int(Path(unbroken.state.best_model_checkpoint).name.split("-")[1])
    assert unbroken.state.global_step == best_step + 3 * STEPS_PER_EPOCH < 40

    for step in best_step, best_step + 5, best_step + 9:
        assert a_job.attempt(ask_at=step, callbacks=[EarlyStoppingCallback(3)], **best) is None
    resumed = a_job.attempt(callbacks=[EarlyStoppingCallback(3)], **best)
    assert resumed.state.global_step == unbroken.state.global_step
    assert_same_weights(resumed, unbroken)


def test_it_saves_when_the_trainer_would_and_when_a_user_asks(a_job):
    saving = {"save_strategy": "steps", "save_steps": 5, "save_only_model": True}
    a_job.attempt(ask_at=7, flag="save-requested", **saving)
    assert a_job.saved == [5, 7, 10]
    assert a_job.left_by_trainer == ["checkpoint-10", "checkpoint-14", "checkpoint-5"]
    assert (a_job.folder / "step-5" / "optimizer.pt").exists()


def test_a_trainer_that_never_saves_is_saved_by_the_clock(a_job):
    a_job.attempt(attach=lambda trainer: job.attach(trainer, checkpoint_every_seconds=0), max_steps=3)
    assert a_job.saved == [1, 2]


def test_a_second_training_leaves_the_curves_and_checkpoints_of_the_first_alone(a_job):
    def train_twice(trainer):
        job.attach(trainer).train()
        return trainer

    a_job.attempt(attach=train_twice, max_steps=3, save_strategy="steps", save_steps=2)
    assert a_job.saved == [2]
    assert [step for step, _ in a_job.curve("train_loss")] == [1, 2, 3]
    assert "Only the first" in a_job.events[-1]["message"]


def test_outside_a_job_the_trainer_is_left_alone():
    untouchable = object()
    assert job.attach(untouchable) is untouchable
