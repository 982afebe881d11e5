import json
import random
import shutil
import signal
from itertools import count

import numpy as np
import psutil
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from attempts import chat, preparation, training
from lessons import ANSWERS
from tunery import job
from tunery_runtime import recipes
from tunery_runtime.hardware import Hardware
from tunery_runtime.task import InputError
from tunery_runtime.train.loop import Trainer
from tunery_runtime.train.plan import Plan, micro_batches

FP32 = {"TUNERY_PRECISION": "fp32"}
CPU = Hardware(torch.device("cpu"), torch.float32)
DROPOUT = {"lora": {"rank": 4, "alpha": 12, "dropout": 0.1}}
WEIGHTS = "model/adapter_model.safetensors"


@pytest.fixture(scope="module")
def uneven(tmp_path_factory, model_dir):
    """26 and 21 records of uneven lengths: four steps an epoch, the last with two examples."""
    rng = random.Random(0)
    records = [chat(*("".join(rng.choices("abc ", k=rng.randint(1, 30))) for _ in "qa")) for _ in range(47)]
    return preparation(tmp_path_factory.mktemp("uneven"), model_dir, records[:26], records[26:]).run().outputs


@pytest.fixture
def train_here(tmp_path, model_dir, uneven, monkeypatch):
    """Train in this process, which spares a start-up and lets a test reach into the recipe."""
    numbers = count()

    def train(hyperparameters, adjust=None, resume_from="", model_dir=model_dir):
        attempt = train.last = training(tmp_path / str(next(numbers)), model_dir, uneven, hyperparameters)
        task = attempt.spec["task"]
        monkeypatch.setenv("TUNERY_RUN_FOLDER", str(attempt.folder))
        monkeypatch.setenv("TUNERY_RESUME_DIR", str(resume_from))
        monkeypatch.setattr(job, "_saved_steps", set())
        torch.manual_seed(task["seed"])
        recipe = recipes.load(task, CPU)
        if adjust:
            adjust(recipe)
        Trainer(recipe, CPU, task["hyperparameters"], task["seed"]).run()
        return attempt

    return train


def repeatable(attempt):
    """Each step's metrics, less the one that depends on the clock."""
    return {step: values | {"tokens_per_second": 0} for step, values in attempt.metrics().items()}


def assert_same_course(attempt, reference, steps):
    for step in steps:
        assert repeatable(attempt)[step] == pytest.approx(repeatable(reference)[step], rel=1e-3)


def test_every_step_is_reported_and_the_loss_falls(tuned):
    metrics = tuned.metrics()
    assert [event["step"] for event in tuned.events("metrics")] == list(range(1, 121))
    assert metrics[120]["train_loss"] < metrics[1]["train_loss"] / 50
    assert metrics[120]["full_valid_mean_token_accuracy"] == 1
    assert metrics[120]["trained_tokens"] == 120 * metrics[1]["trained_tokens"]
    assert {30, 60, 90, 118, 119, 120} <= tuned.checkpoints().keys()
    assert len(tuned.checkpoints()) < 12
    assert (tuned.checkpoints()[120] / WEIGHTS).read_bytes() == (tuned.outputs / WEIGHTS).read_bytes()
    assert not list((tuned.folder / "home").iterdir())


def test_plain_peft_loads_the_result(tuned, model_dir):
    folder = tuned.outputs / "model"
    config = json.loads((folder / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("tunery/tiny", "0123abcd")
    for path in folder.iterdir():
        assert str(model_dir.parent).encode() not in path.read_bytes()
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_dir), folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for question, answer in ANSWERS.items():
        prompt = tokenizer.apply_chat_template(
            chat(question)["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(output) == f"{answer}<|end|>"


def test_resuming_three_ranks_mid_epoch_is_bit_identical(tmp_path, model_dir, uneven):
    settings = {**DROPOUT, "checkpoint_every_steps": 6}
    unbroken = training(tmp_path / "a", model_dir, uneven, settings, processes_per_node=3).run()
    start = str(unbroken.checkpoints()[6])
    resumed = training(
        tmp_path / "b", model_dir, uneven, settings, processes_per_node=3, resume_from=start
    ).run()
    assert list(unbroken.checkpoints()) == [4, 6, 8, 12]
    assert resumed.events("message")[0]["message"] == "Resumed from step 6"
    assert repeatable(resumed) == {step: repeatable(unbroken)[step] for step in range(7, 13)}
    assert (resumed.outputs / WEIGHTS).read_bytes() == (unbroken.outputs / WEIGHTS).read_bytes()


def test_resuming_from_any_step_is_bit_identical(train_here):
    settings = {**DROPOUT, "max_steps": 6, "checkpoint_every_steps": 1}
    unbroken = train_here(settings)
    assert list(unbroken.checkpoints()) == [1, 2, 3, 4, 5, 6]
    for done, folder in unbroken.checkpoints().items():
        resumed = train_here(settings, resume_from=folder)
        assert repeatable(resumed) == {step: repeatable(unbroken)[step] for step in range(done + 1, 7)}
        assert (resumed.outputs / WEIGHTS).read_bytes() == (unbroken.outputs / WEIGHTS).read_bytes()
    no_dropout = train_here(settings | {"lora": DROPOUT["lora"] | {"dropout": 0.0}})
    assert no_dropout.metrics()[1]["grad_norm"] != unbroken.metrics()[1]["grad_norm"]


def test_two_nodes_match_one_process(tmp_path, model_dir, uneven, train_here):
    two_nodes = training(tmp_path / "nodes", model_dir, uneven, {}, nodes=2, env=FP32).run()
    assert "full_valid_loss" in two_nodes.metrics()[4]
    assert_same_course(two_nodes, train_here({}), range(1, 13))


def test_a_warning_on_one_node_saves_and_stops_both(tmp_path, model_dir, uneven):
    with training(tmp_path, model_dir, uneven, {"max_steps": 10**6}, nodes=2) as attempt:
        attempt.until(attempt.metrics)
        ranks = [rank for node in attempt.supervisors for rank in psutil.Process(node.pid).children()]
        sockets = [socket for rank in ranks for socket in rank.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
        attempt.supervisors[1].send_signal(signal.SIGUSR1)
        attempt.wait("suspended")
    assert max(attempt.checkpoints()) == max(attempt.metrics())
    assert not (attempt.outputs / "model").exists()


def test_micro_batches_do_not_change_the_result(train_here):
    one_by_one = train_here({"n_epochs": 1}, lambda recipe: setattr(recipe, "micro_batch_size", 1))
    assert_same_course(one_by_one, train_here({"n_epochs": 1}), range(1, 5))


def test_zero_steps_only_evaluates(train_here, model_dir, uneven):
    attempt = train_here({"max_steps": 0})
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model_dir),
        AutoTokenizer.from_pretrained(model_dir),
    )
    losses = []
    for line in (uneven.parent / "validation.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"]
        ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False)[:-1])
        answer = len(messages[1]["content"]) + 1
        logits = model(ids[None]).logits[0, -answer - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[-answer:], reduction="none").tolist()
    assert attempt.metrics().keys() == {0}
    assert attempt.metrics()[0]["full_valid_loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert attempt.checkpoints() == {}


@pytest.mark.parametrize("fault", ["training loss", "gradient"])
def test_a_non_finite_step_is_never_applied_or_published(train_here, fault):
    def poison_third_step(recipe):
        score, steps = recipe.score, count(1)

        def poisoned(split, examples):
            result = score(split, examples)
            if next(steps) < 3:
                return result
            result.loss.register_hook(lambda gradient: gradient * torch.nan)
            return result if fault == "gradient" else result._replace(loss=result.loss + torch.inf)

        recipe.score = poisoned

    with pytest.raises(InputError, match=f"step 3: the {fault} is not finite"):
        train_here({"checkpoint_every_steps": 1}, poison_third_step)
    attempt = train_here.last
    assert list(attempt.metrics()) == list(attempt.checkpoints()) == [1, 2]
    assert attempt.events("message")[-1]["level"] == "error"
    assert not (attempt.outputs / "model").exists()


def test_a_last_update_that_breaks_the_model_is_not_published(train_here):
    with pytest.raises(InputError, match="not finite"):
        train_here({"max_steps": 1, "learning_rate": 3e38}, lambda recipe: recipe.sizes.pop("validation"))
    assert train_here.last.checkpoints() == {}


@pytest.mark.parametrize("filler", ["zeros", "a copy"])
def test_a_base_that_never_learned_its_stop_token_is_refused(tmp_path, model_dir, train_here, filler):
    base = shutil.copytree(model_dir, tmp_path / "base")
    weights = load_file(model_dir / "model.safetensors")
    weights["lm_head.weight"][1] = 0 if filler == "zeros" else weights["lm_head.weight"][5]
    save_file(weights, base / "model.safetensors")
    with pytest.raises(InputError, match=r"never learned <\|end\|>"):
        train_here({}, model_dir=base)


def test_missing_gpus_fail_the_job_with_a_sentence(tmp_path, model_dir, uneven):
    attempt = training(tmp_path, model_dir, uneven, {}, gpus_per_node=64).run("error")
    assert attempt.exit()["message"].startswith("This job was given 64 GPU(s) a node, but torch")


def test_each_epoch_deals_every_example_once_within_the_budget():
    rng = random.Random(1)
    for _ in range(100):
        examples, ranks, budget = rng.randint(1, 40), rng.randint(1, 5), rng.randint(1, 60)
        sizes = np.array([rng.randint(1, 30) for _ in range(examples)])
        plan = Plan(rng.randrange(2**31), examples, rng.randint(1, 12), rng.randint(1, 99), 1.0)
        first = rng.randrange(3) * plan.steps_per_epoch + 1
        groups = [
            group
            for step in range(first, first + plan.steps_per_epoch)
            for rank in range(ranks)
            for group in micro_batches(plan.batch(step), sizes, budget, rank, ranks)
        ]
        assert sorted(example for group in groups for example in group) == list(range(examples))
        assert all(len(group) == 1 or sizes[group].sum() <= budget for group in groups)
        rates = [plan.learning_rate(step) for step in range(1, plan.total_steps + 1)]
        assert min(rates) > 0
        assert max(rates) == 1
