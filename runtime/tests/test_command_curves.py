"""Progress bars and curves, from what the real tqdm, Trainer and TensorBoard writers produce."""

import io
import json
import shutil
import time
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest
import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary import Writer
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from transformers import Trainer, TrainingArguments

from attempts import wait_for
from commands import command_attempt
from tunery_runtime.supervision import curves
from tunery_runtime.supervision.console import Console
from tunery_runtime.supervision.curves.event_files import EventFiles
from tunery_runtime.supervision.curves.trainer_lines import TrainerLines
from tunery_runtime.supervision.masking import Secrets
from tunery_runtime.supervision.run_folder import RunFolder


class Pipe(io.TextIOBase):
    """A rank's output, write by write."""

    encoding = "utf-8"

    def __init__(self, feed):
        self.feed = feed

    def write(self, text):
        if text:
            self.feed(text.encode())
        return len(text)


def logged(monkeypatch, show):
    log = bytearray()
    with monkeypatch.context() as clock:
        now = [0.0]
        clock.setattr(time, "monotonic", lambda: now[0])
        console = Console(log.extend, b"", Secrets())
        show(Pipe(console.feed), now)
        console.feed(b"")
    return log.decode().splitlines()


def test_a_bar_gets_a_line_now_and_then_and_at_its_end(monkeypatch):
    def show(pipe, now):
        for step in tqdm(range(10_000), file=pipe, mininterval=0, miniters=1):
            now[0] += 0.01
            if step == 5000:
                tqdm.write("halfway", file=pipe)

    lines = logged(monkeypatch, show)
    assert 20 < len(lines) < 60
    assert lines.count("halfway") == 1
    assert "10000/10000" in lines[-1]
    assert all(line.strip() for line in lines)


def test_bars_below_one_another_do_not_flood_either(monkeypatch):
    def show(pipe, _):
        for _ in tqdm(range(2), file=pipe, mininterval=0):
            for _ in tqdm(range(500), file=pipe, mininterval=0, miniters=1, leave=False):
                pass
        print("first\r\n\nsecond\r\nsecond", file=pipe)

    lines = logged(monkeypatch, show)
    assert len(lines) < 12, lines
    assert lines[-4:] == ["first", "", "second", "second"]
    assert "\x1b" not in "".join(lines)


def test_a_bar_shows_while_it_stands_still(tmp_path):
    with command_attempt(tmp_path, r"printf '\r10%%\r20%%'; sleep 1000") as attempt:
        attempt.until(lambda: attempt.log().endswith("20%\n"))


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


def train(folder, feed, **arguments):
    torch.manual_seed(0)
    rows = [{"x": torch.randn(2), "labels": torch.randn(1)} for _ in range(16)]
    settings = {
        "max_steps": 12,
        "logging_steps": 3,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "report_to": [],
    }
    args = TrainingArguments(
        str(folder), save_strategy="no", use_cpu=True, **{"disable_tqdm": False, **settings, **arguments}
    )
    trainer = Trainer(Line(2, 1), args, train_dataset=rows, eval_dataset=rows)
    with redirect_stdout(Pipe(feed)), redirect_stderr(Pipe(feed)):
        trainer.train()
    return trainer


def history(trainer, key):
    return [
        (logs["step"], pytest.approx(logs[key], rel=1e-3))
        for logs in trainer.state.log_history
        if key in logs
    ]


def curve(points, name):
    return [(point.step, point.value) for point in points if point.name == name]


def test_the_trainers_printed_lines_get_their_steps_from_its_bar(tmp_path):
    output = bytearray()
    trainer = train(tmp_path, output.extend)
    for size in 1, 7, 100, len(output):
        lines = TrainerLines(pytest.fail)
        for at in range(0, len(output), size):
            lines.feed(bytes(output[at : at + size]))
        points = lines.take(ended=False)
        assert curve(points, "train_loss") == history(trainer, "loss")
        assert curve(points, "eval_loss") == history(trainer, "eval_loss")
        assert {total for _, total in curve(points, "total_steps")} == {12}


def test_without_a_bar_the_lines_are_counted_and_the_log_says_so(tmp_path):
    said = []
    lines = TrainerLines(said.append)
    train(tmp_path, lines.feed, disable_tqdm=True)
    lines.feed(b"{'loss': 0.5, 'grad_norm': nan, 'epoch': 9.0}\n{'lr': 1, 'epoch': 1}\n{'a' 'epoch': (}\n")
    points = lines.take(ended=True)
    assert [step for step, _ in curve(points, "train_loss")] == [1, 2, 3, 4, 5]
    assert (curve(points, "train_loss")[-1], curve(points, "lr")) == ((5, 0.5), [])
    assert len(said) == 1


def test_scalars_are_read_in_every_form_and_nothing_else(tmp_path):
    files = EventFiles([tmp_path], distributed=False)
    with SummaryWriter(tmp_path / "deep" / "runs") as writer:
        writer.add_scalar("old", 0.5, 1)
        writer.add_image("picture", torch.rand(3, 400, 400), 1)
        writer.add_scalar("new", 1.5, 2, new_style=True)
        writer.add_scalar("double", 0.1, 3, new_style=True, double_precision=True)
        writer.add_histogram("weights", torch.rand(9), 3)
        writer.add_text("note", "text", 3)
        writer.add_scalars("pair", {"a": 1, "b": 2}, 4)
        tensors = {"int": np.int32(-3), "long": np.int64(7), "half": np.float16(0.25), "row": np.ones(2)}
        values = [Summary.Value(tag=tag, tensor=make_tensor_proto(value)) for tag, value in tensors.items()]
        writer.file_writer.add_event(Event(summary=Summary(value=values)), 5)
    own = Writer(str(tmp_path / "own"))
    own.add_scalar("tensorboard", 2.5, 6)
    own.close()
    assert sorted(files.read(last=True)) == [
        (1, "old", 0.5),
        (2, "new", 1.5),
        (3, "double", 0.1),
        (4, "pair_a/pair", 1),
        (4, "pair_b/pair", 2),
        (5, "half", 0.25),
        (5, "int", -3),
        (5, "long", 7),
        (6, "tensorboard", 2.5),
    ]


def write(folder, points, tag="loss", **options):
    with SummaryWriter(folder, **options) as writer:
        for step, value in points:
            writer.add_scalar(tag, value, step)
    return max(folder.glob("*.tfevents.*"), key=lambda path: int(path.name.rpartition(".")[2]))


def test_a_file_is_followed_as_it_grows_and_read_once_wherever_it_goes(tmp_path):
    write(tmp_path / "code" / "came-with-the-code", [(1, 9)])
    files = EventFiles([tmp_path / "code"], distributed=False)
    whole = write(tmp_path / "elsewhere", [(1, 1), (2, 2), (3, 3)])
    growing, points = tmp_path / "code" / whole.name, []
    for size in range(whole.stat().st_size + 1):
        growing.write_bytes(whole.read_bytes()[:size])
        points += files.read(last=True)
    shutil.copytree(tmp_path / "code", tmp_path / "code" / "outputs")
    (tmp_path / "code" / "events.out.tfevents.broken").write_bytes(bytes(100))
    assert curve(points + files.read(last=True), "loss") == [(1, 1), (2, 2), (3, 3)]
    assert len(points) == 3


@pytest.mark.parametrize(("distributed", "names"), [(True, ["loss"]), (False, ["loss", "second/loss"])])
def test_another_process_with_the_same_tags_is_a_rank_or_else_another_run(tmp_path, distributed, names):
    files = EventFiles([tmp_path], distributed)
    write(tmp_path / "first", [(1, 1)])
    other = write(tmp_path / "second", [(1, 2)])
    other.rename(other.with_name("events.out.tfevents.1700000000.n2.77.0"))
    assert [point.name for point in files.read(last=True)] == names


@pytest.fixture
def following(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "ROUND_SECONDS", 0.05)
    follower = curves.Curves(RunFolder(tmp_path, 0, "launch"), [tmp_path], distributed=False)
    follower.start()
    yield follower
    follower.finish()


def published(folder, *names):
    path = folder / "events.jsonl"
    events = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [
        (event["step"], value) for event in events for name, value in event["values"].items() if name in names
    ]


def test_a_trainer_that_prints_and_writes_event_files_has_each_point_once(tmp_path, following):
    trainer = train(tmp_path, following.printed.feed, report_to=["tensorboard"])
    following.finish()
    assert published(tmp_path, "train_loss", "train/loss", "loss") == history(trainer, "loss")
    assert published(tmp_path, "eval_loss", "eval/loss") == history(trainer, "eval_loss")


def test_points_come_live_and_yield_to_the_scripts_own(tmp_path, following):
    (tmp_path / "events.jsonl").write_text('{"type": "metrics", "step": 1, "values": {"loss": 7}}\n')
    with SummaryWriter(tmp_path / "runs") as writer:
        for step in 1, 2:
            writer.add_scalar("Loss/train", 0, step)
            writer.add_scalar("accuracy", float("nan"), step)
            writer.add_scalar("accuracy", step, step)
            wait_for(lambda step=step: (step, step) in published(tmp_path, "accuracy"))
    assert published(tmp_path, "accuracy") == [(1, 1), (2, 2)]
    assert published(tmp_path, "loss", "Loss/train") == [(1, 7)]


def test_the_supervisors_events_and_rank_0s_do_not_tear_one_another(tmp_path):
    script = r"""
import time
from tunery import job
for step in range(1, 1501):
    print(f"{{'loss': '{step}', 'epoch': '1'}}\n\r  1%| | {step}/1500 [", end="")
    job.log(step, other=step)
while "train_loss" not in (job.outputs_dir().parents[1] / "events.jsonl").read_text():
    job.message("x" * 20_000)
    time.sleep(0.01)
"""
    attempt = command_attempt(tmp_path, "python both.py", {"both.py": script}).run()
    for name in "train_loss", "other":
        points = [event["values"][name] for event in attempt.events("metrics") if name in event["values"]]
        assert points == list(range(1, 1501))
