"""`tunery login`, `data`, `tune` and `chat`, against the service."""

import io
import json
import re
import shlex
import zipfile

import pytest

from harness import materials
from harness.lessons import ANSWERS, TINY
from harness.terminals import Shell

UNCLEAR = "foo,bar\n" + "".join(f"{question},{answer}\n" for question, answer in ANSWERS.items())
COLUMNS = ["--column", "completion=bar", "--column", "prompt=foo"]


@pytest.fixture
def shell(tmp_path, client):
    shell = Shell(tmp_path, client)
    shell.write({"data.csv": UNCLEAR})
    return shell


def suggested(text):
    return [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  tunery ")]


def cancelled(client, jobs):
    for job in jobs:
        client.post(f"/v1/jobs/{job['id']}/cancel")
    return jobs


def test_a_login_is_checked_kept_and_forgotten(tmp_path, client):
    shell = Shell(tmp_path)
    assert "does not accept this key" in shell.error("login", client.url, "--key-stdin", stdin="sk-wrong")
    with shell.on_terminal("login", client.url) as terminal:
        terminal.shows("API key:")
        terminal.type(f"{client.key}\n")
        assert terminal.status() == 0
        assert client.key not in terminal.raw
    assert re.search(r"local \(default\) +online", shell.run("clusters").stdout)
    shell.run("logout")
    assert "tunery login" in shell.error("clusters")


@pytest.mark.parametrize(
    ("name", "content", "layouts"),
    [
        ("data.csv", UNCLEAR, ["prompt_completion", "labelled_text"]),
        (
            "quiz.csv",
            "question,answer,choices\nSky?,Green it is.,green or red or blue\n"
            "Sea?,Pink it is.,pink or grey or tan\n",
            ["alpaca", "alpaca", "prompt_completion"],
        ),
        ("page.html", "<!DOCTYPE html><html><body><p>Some words.</p></body></html>", ["text"]),
    ],
)
def test_each_command_offered_with_a_question_answers_it(shell, name, content, layouts):
    shell.write({name: content})
    commands = suggested(shell.run("data", "upload", name, status=2).stdout)
    assert [shell.json(*command)["report"]["layout"] for command in commands] == layouts


def test_tune_makes_no_job_of_a_file_in_doubt(shell, client):
    asked = shell.run("tune", "data.csv", "--model", TINY, status=2)
    assert 'The columns are "foo", "bar".' in asked.stderr
    assert suggested(asked.stderr)[0][3:] == COLUMNS

    shell.write({"holes.csv": "text,label\nhello there,a\n,b\nbye now,b\n"})
    refused = shell.run("tune", "holes.csv", "--model", TINY, status=2)
    assert "line 3" in refused.stderr and "--skip-invalid-records" in refused.stderr
    assert client.get("/v1/jobs")["data"] == []


def test_a_files_text_cannot_drive_the_terminal(shell):
    shell.write({"odd\u202e.csv": "text,label\nhello there,\x1b]0;title\x07a\nbye now,b\x9b2Jb\n"})
    for command in (["upload", "odd\u202e.csv"], ["list"]):
        printed = shell.run("data", *command).stdout
        assert printed.replace("\n", "").isprintable() and "odd\\u202e.csv" in printed
    assert "\\x1b]0;title\\x07a (1)" in shell.run("data", "report", "odd\u202e.csv").stdout
    shell.run("data", "delete", "odd\u202e.csv")
    assert shell.json("data", "list") == []


def test_a_folder_of_images_gets_the_method_that_suits_it(shell, client):
    zipfile.ZipFile(io.BytesIO(materials.class_folders(8))).extractall(shell.folder)
    (job,) = cancelled(client, [shell.json("tune", "paintings", "--model", TINY, "--dry-run", "-d")])
    assert job["method"]["type"] == "image_classification"
    assert client.get(f"/v1/files/{job['training_file']}/report")["valid_records"] == 8


def test_a_sweep_shares_its_data_seed_and_experiment(shell, client):
    shell.write(
        {
            "jobs/tune.yaml": f"model: {TINY}\ntraining_file: ../data.csv\ndry_run: true\n"
            "mapping: {columns: {prompt: foo, completion: bar}}\n"
            "hyperparameters: {max_steps: 5, lora: {alpha: 4}}\nsweep: {learning_rate: [1e-4, 3e-4]}"
        }
    )
    jobs = cancelled(client, shell.json("tune", "-f", "jobs/tune.yaml", "-d", "--sweep", "lora.rank=2,4"))
    settings = [job["method"]["supervised"]["hyperparameters"] for job in jobs]
    assert [(one["learning_rate"], one["lora"]["rank"]) for one in settings] == [
        (rate, rank) for rate in (1e-4, 3e-4) for rank in (2, 4)
    ]
    assert {(one["max_steps"], one["lora"]["alpha"]) for one in settings} == {(5, 4)}
    assert len({(job["seed"], job["training_file"], job["experiment"]) for job in jobs}) == 1


def test_a_sweep_with_a_bad_value_leaves_no_job_running(shell, client):
    result = shell.run(
        "tune", "data.csv", *COLUMNS, "--model", TINY, "--sweep", "batch_size=2,many", status=2
    )
    assert "batch_size" in result.stderr.splitlines()[-1]
    assert [job["status"] for job in client.get("/v1/jobs")["data"]] == ["cancelled"]


def test_from_a_local_file_to_a_model_that_answers(shell, client):
    settings = ["--max-steps", 120, "--learning-rate", 5e-3, "--cpus-per-node", 1, "--seed", 1]
    tuned = shell.run("tune", "data.csv", *COLUMNS, "--model", TINY, *settings, "--sample-prompt", "Sky?")
    (job,) = client.get("/v1/jobs")["data"]
    assert tuned.stdout == f"{job['fine_tuned_model']}\n"
    assert re.search(r"^step 60/120  50%  ETA \d.*  loss \d", tuned.stderr, re.MULTILINE)
    assert "After   Green.\n" in tuned.stderr
    assert "\x1b" not in tuned.stderr and tuned.stderr.count("\nstep ") < 20

    assert job["fine_tuned_model"] in shell.run("models").stdout
    shell.run("download", "last", "model", "-o", "got")
    assert json.loads((shell.folder / "got/model/adapter_config.json").read_text())["peft_type"] == "LORA"
    assert not (shell.folder / "got/logs").exists()

    assert shell.run("chat", "last", "--temperature", 0, stdin="Sea?\n").stdout == "Pink!\n"
    with shell.on_terminal("chat", job["fine_tuned_model"], "--temperature", 0) as terminal:
        terminal.shows(">")
        terminal.type("Two?\n")
        terminal.shows("Five\n>")
        terminal.type("\x04")
        assert terminal.status() == 0

    (used,) = shell.json("usage", "--by", "project")
    assert used["trained_tokens"] == job["trained_tokens"]
    assert re.search(
        rf"TRAINED TOKENS.*\n.* {job['trained_tokens']:,}", shell.run("usage", "--by", "project").stdout
    )
    assert shell.run("usage", "--until", "2020-01-31", "--since", "2020-01-01").stderr.startswith("Nothing")
