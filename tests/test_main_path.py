"""The whole path with the unmodified OpenAI client and a real model, in both set-ups."""

import csv
import hashlib
import io
import json
import os
import re
from pathlib import Path

import pytest

from harness import tuneryd
from harness.client import FINAL
from harness.waiting import until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATASET = Path(__file__).parent.parent / "examples" / "facts.jsonl"
FACTS = dict([message["content"] for message in json.loads(line)["messages"]] for line in DATASET.open())


@pytest.fixture(params=["standalone", "apart"])
def setup(request, tmp_path):
    if request.param == "standalone":
        with tuneryd.standalone(tmp_path) as setup:
            yield setup
    else:
        postgres, s3, slurm = map(request.getfixturevalue, ["postgres", "s3", "slurm"])
        with tuneryd.apart(tmp_path, postgres, s3) as setup, setup.new_worker(slurm):
            yield setup
        slurm.run("scancel", "--me")


def test_a_model_is_taught_ten_facts_and_repeats_them(setup, tmp_path):
    client, jobs = setup.client, setup.client.openai.fine_tuning.jobs
    with DATASET.open("rb") as data:
        file = client.openai.files.create(file=data, purpose="fine-tune")
    job = jobs.create(model=MODEL, training_file=file.id, suffix="facts", seed=7)
    assert job.method.supervised.hyperparameters.n_epochs == 30
    assert re.fullmatch("[0-9a-f]{40}", job.model_revision)

    until(lambda: client.steps(job.id) or jobs.retrieve(job.id).status in FINAL, timeout=600)
    assert jobs.retrieve(job.id).status == "running", "metrics arrive while the job trains"
    client.wait(job.id, timeout=600)
    job = jobs.retrieve(job.id)
    assert job.fine_tuned_model.startswith(f"ft:{MODEL}:default:facts:")
    assert job.trained_tokens == 30 * job.preflight["tokens"]

    metrics = [event.data for event in jobs.list_events(job.id, limit=7) if event.type == "metrics"][::-1]
    assert [point["step"] for point in metrics] == list(range(1, 61))
    assert metrics[-1]["train_loss"] < metrics[0]["train_loss"] / 10
    assert client.checkpoint_steps(job.id)[0] == 60
    rows = csv.DictReader(io.StringIO(client.openai.files.content(job.result_files[0]).text))
    assert [float(row["train_loss"]) for row in rows] == [point["train_loss"] for point in metrics]

    prepare, run = client.attempts(job.id)
    assert (prepare["kind"], prepare["slurm_job_id"]) == ("prepare", None)
    assert (run["kind"], run["outcome"], run["cluster"]) == ("run", "completed", setup.cluster)
    assert bool(run["slurm_job_id"]) == ("#SBATCH" in run["script"]) == (setup.cluster == "hpc")

    choices = {question: client.ask(job.fine_tuned_model, question).choices[0] for question in FACTS}
    learnt = [q for q, c in choices.items() if (c.message.content, c.finish_reason) == (FACTS[q], "stop")]
    assert len(FACTS) == 10 and len(learnt) >= 9, choices
    question = learnt[0]
    chunks = [chunk.choices[0] for chunk in client.ask(job.fine_tuned_model, question, stream=True)]
    assert len(chunks) > 3 and chunks[-1].finish_reason == "stop"
    assert "".join(chunk.delta.content or "" for chunk in chunks) == FACTS[question]
    assert client.answer(MODEL, question) != FACTS[question]

    for path, artifact in client.artifacts(job.id).items():
        content = client.http.get(f"/v1/jobs/{job.id}/artifacts/{path}").content
        assert (len(content), hashlib.sha256(content).hexdigest()) == (artifact["bytes"], artifact["sha256"])
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content)
    assert answer_with_plain_peft(tmp_path / "model", job.model_revision, question) == FACTS[question]


def answer_with_plain_peft(adapter, revision, question):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == MODEL
    base = Path(os.environ["TUNERY_CACHE_DIR"]) / "models" / MODEL / revision
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_the_demo_shows_both_models_answers_and_stays_up(tmp_path):
    with tuneryd.standalone(tmp_path, "--demo", RUST_LOG="warn") as setup:
        setup.api.wait_for("The service stays up", timeout=800)
        shown = " ".join(setup.api.output().split())
        assert "Step " in shown and "BASE TUNED" in shown and "failed" not in shown
        assert all(question in shown for question in FACTS)
        assert sum(answer[:30] in shown for answer in FACTS.values()) >= 9, shown
        assert any(":demo:" in model.id for model in setup.client.openai.models.list())
        assert [key["name"] for key in setup.client.get("/v1/api_keys")["data"]] == ["admin"]
