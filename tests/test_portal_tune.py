"""The form for a new fine-tune."""

import json
import re
import sys

import pytest
from playwright.sync_api import expect

import tiny_classifiers
import tiny_pipeline
from attempts import preparation
from classifier_jobs import Task
from harness import lessons, materials, receiver, servers, tuneryd
from harness.browser import audit, tolerate
from harness.client import DOCUMENT, Client
from harness.lessons import LESSONS, TINY
from harness.terminals import Shell
from harness.tuning import Form, Preparer
from harness.waiting import until
from harness.world import Caller

SMOL, RESNET = "HuggingFaceTB/SmolLM2-135M-Instruct", "timm/resnet18.a1_in1k"
PAINTER = "tunery-tests/painter"
MARKUP = "<img src=x onerror=alert(1)>"
AWKWARD = """-it's "$HOME" `id` $(id) \\n !! %s ü 😀 </textarea>"""
JOBS = "/v1/fine_tuning/jobs"
A100 = {"gpus_per_node": 1, "gpu_type": "a100"}


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres, s3, hub):
    hub.publish(
        PAINTER, {"model_index.json": b"{}", "unet/diffusion_pytorch_model.safetensors": b"never read"}
    )
    settings = {
        "HF_ENDPOINT": hub.url,
        "TUNERY_ALLOWED_MODELS": f"tunery-tests/*,{SMOL},{RESNET}",
        "TUNERY_UPLOAD_IDLE_SECONDS": "2",
        **receiver.SETTINGS,
    }
    with tuneryd.apart(tmp_path_factory.mktemp("tune"), postgres, s3, **settings) as service:
        http = Client(service.client.url, service.token).http
        http.event_hooks = {}
        service.worker = Preparer(Caller(http, service.token, **{"tunery-worker": "pretend.1"}))
        yield service


@pytest.fixture
def team(site):
    client = site.client.in_new_project()
    client.project = client.get("/v1/projects")["data"][0]["id"]
    site.admin("grant-cluster", site.cluster, client.project)
    return client


@pytest.fixture
def form(browse, team):
    return lambda query="": Form(browse(team, f"/jobs/new?{query}"))


def listed(client):
    return [job["id"] for job in client.get("/v1/jobs")["data"]]


def settings_of(job):
    changing = "id", "created_at", "status", "status_detail", "queue_position", "integrations"
    servers = [integration["mlflow"] for integration in job["integrations"]]
    return {name: value for name, value in job.items() if name not in changing} | {"mlflow": servers}


def test_a_dataset_brings_its_method_models_and_defaults(site, team, form):
    empty = form().page
    expect(empty.get_by_role("link", name="Upload a dataset")).to_be_visible()
    audit(empty, "tune-empty")

    chats, pictures = (
        team.upload(LESSONS, f"{MARKUP}.jsonl").id,
        materials.upload(team, "image_classification"),
    )
    site.worker.train(earlier := team.post(JOBS, **lessons.request(chats))["id"])
    tuned = team.wait(earlier)["fine_tuned_model"]
    tune = form()
    tune.button("Start fine-tune").click()
    tune.expect_refusal("Dataset", "Choose a dataset")

    offered = tune.page.locator("#suggestions .mono")
    tune.fill({"Dataset": chats, "Name": "mine"})
    expect(offered).to_have_text([TINY, SMOL, tuned])
    expect(tune["Dataset"]).to_contain_text(MARKUP)
    expect(tune["Base model"]).to_have_value(TINY)
    expect(tune["LoRA"]).to_be_checked()
    expect(tune["Learning rate"]).to_have_attribute("placeholder", "5e-4")
    tune.fill({"Steps": "1000", "Longest sequence": "64"})
    expect(tune["Learning rate"]).to_have_attribute("placeholder", "2e-4")
    audit(tune.page, "tune-form")

    tune.fill({"Dataset": pictures})
    expect(offered).to_have_text([RESNET])
    expect(tune["All weights"]).to_be_checked()
    expect(tune["Learning rate"]).to_have_attribute("placeholder", "3e-4")
    expect(tune["Longest sequence"]).to_be_hidden()
    tune.fill({"Base model": TINY, "Resolution": "32", "Partition": "big"})
    expect(tune["GPU type"].locator("option")).to_have_text(["Any", "a100"])
    expect(tune.page.locator("#limits")).to_contain_text("at most 4 nodes and 8 GPUs a node")

    tune.page.reload()
    expect(tune["Partition"]).to_have_value("big")
    job = team.job(tune.start())
    assert (job["model"], job["name"], job["compute"]["partition"]) == (TINY, "mine", "big")
    chosen = job["method"]["image_classification"]["hyperparameters"]
    assert [chosen[name] for name in ("max_steps", "resolution", "lora")] == [1000, 32, False]
    assert chosen["learning_rate"] == 3e-4


def test_refusals_are_beside_their_field_and_a_repeated_start_makes_one_job(team, form):
    tune = form(f"file={team.upload(LESSONS).id}&model={TINY}")
    tolerate(tune.page, 400, 403, "net::ERR_")
    for label, wrong, right, said in [
        ("Epochs", "many", "", "whole number"),
        ("Weight decay", "2", "0.1", "Use a number from 0 to below 1"),
        ("LoRA rank", "5000", "4", "Use 1 to 1024"),
        ("Metadata", "{", "", "not valid JSON"),
        ("GPUs per node", "9", "2", "allows at most"),
        ("Base model", "someone/else", TINY, "not among this service's base models"),
    ]:
        tune.unfold()
        tune.fill({label: wrong})
        tune.unfold(False)
        tune.button("Start fine-tune").click()
        tune.expect_refusal(label, said)
        expect(tune[label]).to_have_value(wrong)
        if label == "Weight decay":
            audit(tune.page, "tune-refused")
        tune.fill({label: right})
        expect(tune.page.get_by_role("alert")).to_have_count(0)
    assert not listed(team)

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    tune.page.route(f"**{JOBS}", lose_the_answer, times=1)
    tune.button("Start fine-tune").click()
    expect(tune.page.get_by_role("alert")).to_contain_text("cannot be reached")
    made = listed(team)
    tune.button("Start fine-tune").evaluate("(button) => { button.click(); button.click(); }")
    assert [tune.started()] == made == listed(team)


def test_a_preflight_waits_fails_passes_and_goes_stale(site, team, form, tmp_path, tiny_files):
    for name, content in tiny_files.items():
        (tmp_path / name).write_bytes(content)
    records = [{"prompt": "Sky?", "completion": MARKUP}, {"prompt": "Long?", "completion": "a" * 200}]

    def prepared(name, **machine):
        options = {"hyperparameters": {"max_length": 64}, "machine": A100 | machine}
        return preparation(tmp_path / name, tmp_path, records, **options).run_here().preflight()

    tune = form(f"file={team.upload(records).id}&model={TINY}")
    stale = tune.page.get_by_text("The settings have changed")
    abandoned = tune.run_preflight()
    expect(tune.panel).to_have_attribute("data-state", "waiting")
    audit(tune.page, "tune-waiting")

    cramped = prepared("cramped", gpu_memory_gb=1e-4)
    site.worker.prepare(tune.run_preflight(), cramped)
    assert team.job(abandoned)["status"] == "cancelled"
    expect(tune.panel).to_contain_text(cramped["refusal"]["message"])
    field = tune.page.locator(f"[name$='{cramped['refusal']['param']}'][aria-invalid]")
    expect(field).to_be_focused()
    audit(tune.page, "tune-failed")

    tune.fill({"Longest sequence": "64"})
    expect(stale).to_be_visible()
    site.worker.prepare(checked := tune.run_preflight(), prepared("roomy"))
    expect(tune.panel).to_have_attribute("data-state", "done")
    expect(tune.panel.locator(".tokens mark")).to_have_text(f"{MARKUP}<|end|>")
    expect(tune.panel).to_contain_text(re.compile(r"Truncated\s*1 record"))
    expect(tune.panel).to_contain_text("of 40 GB on each GPU")
    expect(tune.panel).to_contain_text("Only the first 64 tokens are used")
    audit(tune.page, "tune-passed")

    tune.fill({"Batch size": "2"})
    expect(stale).to_be_visible()
    audit(tune.page, "tune-stale")
    tune.fill({"Batch size": "", "Name": "only a label"})
    expect(stale).to_be_hidden()
    job = team.job(tune.start())
    assert (job["seed"], job["dry_run"]) == (team.job(checked)["seed"], False)
    assert listed(team) == [job["id"]]


def test_the_preflights_of_the_other_methods(site, team, browse, tmp_path, tiny_files):
    def language(method, file, folder):
        for name, content in tiny_files.items():
            (folder / name).write_bytes(content)
        return preparation(folder / "run", folder, team.records(file), method=method).run_here().preflight()

    def classifier(build, examples, folder):
        build(folder / "base")
        return Task(folder, folder / "base", examples).preflight

    def diffusion(folder):
        tiny_pipeline.build(folder / "base")
        records = tiny_pipeline.squares(tar := folder / "pictures.tar")
        options = {"method": "text_to_image", "images": [tar]}
        return preparation(folder / "run", folder / "base", records, **options).run_here().preflight()

    page = browse(team, "/jobs/new")
    for method, shown in {
        "dpo": ["With the chosen answer", "Blue.<|end|>", "With the rejected answer", "Green.<|end|>"],
        "pretraining": ["Tokens", materials.VERSES[0]],
        "text_classification": ["Tokens", "Classifier head", *tiny_classifiers.WORDS],
        "image_classification": ["Resolution", *tiny_classifiers.COLOURS],
        "text_to_image": ["Resolution", "Enlarged", "Cropped"],
    }.items():
        file, folder = materials.upload(team, method), tmp_path / method
        folder.mkdir()
        if method == "text_to_image":
            preflight = diffusion(folder)
        elif method == "text_classification":
            preflight = classifier(tiny_classifiers.build_text, tiny_classifiers.texts(12), folder)
        elif method == "image_classification":
            preflight = classifier(tiny_classifiers.build_image, tiny_classifiers.paintings(12), folder)
        else:
            preflight = language(method, file, folder)
        page.goto(f"/jobs/new?file={file}&model={PAINTER if method == 'text_to_image' else TINY}")
        tune = Form(page)
        site.worker.prepare(job := tune.run_preflight(), preflight)
        assert team.job(job)["method"]["type"] == method
        for text in "The preflight passed", "Memory", "GPU-hours", *shown:
            expect(tune.panel).to_contain_text(text)
        if method in ("dpo", "image_classification"):
            audit(page, f"tune-{method}")


def test_the_three_snippets_make_the_forms_job(team, form, tmp_path):
    file, validation = team.upload(LESSONS).id, team.upload(LESSONS[:1]).id
    tune, shell = form(f"file={file}&model={TINY}"), Shell(tmp_path, team)
    tune.unfold()
    tune.fill(
        {"Validation set": validation, "Name": AWKWARD, "Experiment": "--", "Suffix": "a\tb", "Seed": "7"}
    )
    tune.fill({"Steps": "0", "Learning rate": ".0000001", "LoRA alpha": "3", "Quantization": '"nf4"'})
    tune.fill({"Activation checkpointing": "false", "Hold records out for validation": False})
    tune.fill({"Partition": "big", "Nodes": "2", "Priority": "low", "Skip invalid records": True})
    tune.fill({"Metadata": json.dumps({"a=b": "\r\u0085\u2028\nJOB\n", "007": "null", "": AWKWARD})})
    prompts = [f"\n{AWKWARD}\\\nJOB\n", "=x"]
    for prompt in prompts:
        tune.button("Add a prompt").click()
        tune.page.keyboard.insert_text(prompt)
    snippets = tune.snippets()
    audit(tune.page, "tune-code")
    tune.button("Close").click()
    job = team.job(tune.start())
    assert (job["name"], job["sample_prompts"], job["metadata"][""]) == (AWKWARD, prompts, AWKWARD)

    for language, text in snippets.items():
        before = listed(team)
        program = [sys.executable, "-c"] if language == "Python" else ["sh", "-c"]
        # Followed, a job that no worker runs would never end.
        shell.run(text.replace("tunery tune", "python -m tunery tune --detach"), program=program)
        (made,) = set(listed(team)) - set(before)
        assert settings_of(team.job(made)) == settings_of(job), text


def test_a_clone_drops_nothing(site, team, form, hub):
    chosen = {
        **{
            "n_epochs": 2,
            "batch_size": 3,
            "learning_rate": 4e-5,
            "learning_rate_multiplier": 0.8,
            "max_steps": 9,
        },
        **{"warmup_ratio": 0.0, "weight_decay": 0.01, "eval_every_steps": 2, "early_stopping_patience": 3},
        **{"checkpoint_every_steps": 4, "checkpoint_every_seconds": 5, "max_length": 99, "beta": 0.3},
        **{"lora": {"rank": 2, "alpha": 5, "dropout": 0.25}, "quantization": "nf4", "strategy": "ddp"},
        **{"activation_checkpointing": False, "micro_batch_size": 1, "precision": "bf16"},
    }
    compute = {"nodes": 2, "gpus_per_node": 3, "partition": "big", "gpu_type": "a100", "priority": "low"}
    compute |= {"cluster": site.cluster, "cpus_per_node": 5, "memory_gb": 6, "time_limit_minutes": 7}
    file, validation = materials.upload(team, "dpo"), materials.upload(team, "dpo")
    request = lessons.request(
        file, chosen, "dpo", validation_file=validation, compute=compute, hold_out=False
    )
    request |= {"name": AWKWARD, "experiment": " e ", "suffix": "s", "metadata": {"k": AWKWARD}}
    request |= {
        "sample_prompts": [f"\n{AWKWARD}\n", "2"],
        "merge_weights": True,
        "skip_invalid_records": True,
    }
    with receiver.Receiver() as mlflow:
        request["integrations"] = [{"type": "mlflow", "mlflow": {"url": mlflow.url}}]
        original = team.post(JOBS, **request)
        tune = form(f"clone={original['id']}")
        expect(tune["Base model"]).to_have_value(f"{TINY}@{hub.tiny_revision}")
        audit(tune.page, "tune-clone")
        names = set(tune.page.locator("#tune [name]").evaluate_all("(all) => all.map((one) => one.name)"))
        clone = team.job(tune.start())
        for job in original, clone:
            team.post(f"/v1/jobs/{job['id']}/cancel")
    assert settings_of(clone) == settings_of(original)

    schemas = DOCUMENT["components"]["schemas"]
    settings = {
        prefix + name
        for prefix, schema in {
            "": "NewFineTune",
            "compute.": "Compute",
            "hyperparameters.": "HyperparameterChoices",
        }.items()
        for name in schemas[schema]["properties"]
    }
    lacking = {setting for setting in settings if not any(name.startswith(setting) for name in names)}
    assert lacking == {"method", "dry_run", "ephemeral"}


def test_a_clone_whose_file_is_gone_is_refused_and_not_changed(team, form):
    validation = team.upload(LESSONS[:1]).id
    job = lessons.start(team, validation_file=validation)
    team.post(f"/v1/jobs/{job}/cancel")
    team.openai.files.delete(validation)
    tune = form(f"clone={job}")
    tolerate(tune.page, 404)
    tune.button("Start fine-tune").click()
    tune.expect_refusal("Validation set", f"No file {validation}")


def test_viewers_and_strangers_are_refused(site, team, browse):
    job, file = lessons.start(team), team.upload(LESSONS, "private.jsonl").id
    page = browse(team.with_new_key("viewer"), "/jobs/new")
    tolerate(page, 403)
    expect(page.get_by_text("Viewers cannot start jobs")).to_be_visible()
    expect(page.locator("main :is(input, button)")).to_have_count(0)
    audit(page, "tune-viewer")

    assert site.client.http.get("/jobs/new", params={"clone": job}).status_code == 404
    site.admin("grant-cluster", site.cluster, "default")
    other = site.client.http.get("/jobs/new", params={"file": file, "preflight": job}).text
    assert "no such dataset" in other
    assert "private.jsonl" not in other
    assert job not in other


def test_an_ephemeral_dry_run_leaves_no_trace(site, team):
    file = team.upload(LESSONS).id
    assert team.refusal(400, "POST", JOBS, json=lessons.request(file, ephemeral=True))["param"] == "ephemeral"
    with receiver.Receiver() as server:
        endpoint = receiver.Endpoint(team, server, "fine_tuning.job.succeeded")
        old, young, kept = jobs = [
            team.post(JOBS, **lessons.request(file, dry_run=True, ephemeral=ephemeral))["id"]
            for ephemeral in (True, True, False)
        ]
        for job in jobs:
            site.worker.prepare(job, {})
        endpoint.settled()
        assert [event["data"]["id"] for event in endpoint.received()] == [kept] == listed(team)
    ageing = f"UPDATE jobs SET finished_at = now() - interval '2 hours' WHERE id IN ('{old}', '{kept}')"
    servers.sql(site.database_url, ageing)
    until(lambda: team.http.get(f"/v1/jobs/{old}").status_code == 404)
    assert [team.job(job)["status"] for job in (young, kept)] == ["succeeded"] * 2
