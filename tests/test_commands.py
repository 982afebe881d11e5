"""Command jobs on the local cluster, through the REST API."""

import hashlib
import io
import json
import zipfile

import pytest
from tensorboard.summary import Writer

from harness import commands, lessons
from harness.commands import artifact
from harness.lessons import TINY
from harness.waiting import until


@pytest.fixture
def admin(up):
    return up.client


def results(client, job_id):
    return sorted(path for path in client.artifacts(job_id) if not path.startswith("logs/"))


def zipped(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return packed.getvalue()


def test_only_the_command_is_required_and_a_repeated_request_gives_the_same_job(admin):
    def create():
        headers = {"Idempotency-Key": "only-the-command"}
        return admin.http.post("/v1/jobs", json={"command": "echo hello"}, headers=headers).json()

    job = create()
    assert (job["object"], job["kind"], job["status"], job["environment"]) == (
        "job",
        "command",
        "queued",
        "runtime",
    )
    assert create()["id"] == job["id"]
    admin.wait(job["id"])
    assert admin.outcomes(job["id"]) == [("prepare", "completed"), ("run", "completed")]
    assert "hello\n" in admin.log(job["id"])
    assert [name for name, _, _ in admin.stream(job["id"])][-1] == "done"


def test_a_job_is_found_by_its_experiment_kind_and_status_and_a_dry_run_runs_nothing(admin):
    labels = {"name": "first try ✓", "experiment": "labelled commands", "metadata": {"lr": "0.1"}}
    job_id = commands.run(admin, "exit 1", dry_run=True, **labels)
    assert admin.runs(job_id) == []
    [job] = admin.get("/v1/jobs", experiment=labels["experiment"], kind="command", status="succeeded")["data"]
    assert {key: job[key] for key in ("id", *labels)} == {"id": job_id, **labels}
    for other in {"kind": "fine_tune"}, {"status": "failed"}:
        assert admin.get("/v1/jobs", experiment=labels["experiment"], **other)["data"] == []


LOOK = """#!/usr/bin/env python
import json, os, sys
from pathlib import Path
table, pictures, model, out = map(Path, sys.argv[1:])
files = {str(path.relative_to(pictures)): path for path in pictures.rglob("*") if path.is_file()}
seen = {
    "table": [table.name, table.read_text()],
    "pictures": {name: path.read_text() for name, path in files.items()},
    "writable": [path.name for path in (table, *files.values()) if path.stat().st_mode & 0o222],
    "model": json.loads((model / "config.json").read_text())["model_type"],
    "env": [os.environ["TABLE"] == f"at {table}", os.environ["TEXT"], os.environ.get("RANK")],
}
(out / "seen.json").write_text(json.dumps(seen))
"""


def test_files_archives_and_models_arrive_read_only_whatever_their_names(admin):
    pictures = {"cats/a b.txt": "1", "-rf": "2", "犬/$(id)'.txt": "3"}
    inputs = {
        "table": {"file": commands.upload(admin, b"a,b\n", "my $(id) 'data';.csv")},
        "pictures": {"file": commands.upload(admin, zipped(pictures), "pets.zip"), "unpack": True},
        "base": {"model": TINY},
    }
    line = "bin/look ${{inputs.table}} \"${{inputs.pictures}}\" '${{ inputs.base }}' ${{outputs.report}}"
    env = {"TABLE": "at ${{inputs.table}}", "TEXT": "'a' \"b\" $HOME `id`\nü"}
    job_id = commands.run(admin, line, {"bin/look": LOOK}, inputs=inputs, outputs=["report"], env=env)
    assert json.loads(artifact(admin, job_id, "report/seen.json")) == {
        "table": ["my___id___data__.csv", "a,b\n"],
        "pictures": pictures,
        "writable": [],
        "model": "llama",
        "env": [True, env["TEXT"], None],
    }


def test_a_fine_tunes_result_is_an_input_by_its_job_and_by_its_name(admin):
    tune = lessons.start(admin, {"max_steps": 1})
    line = "cp ${{inputs.tuned}}/adapter_model.safetensors outputs/"
    by_job = commands.run(admin, line, inputs={"tuned": {"job": tune}})
    assert admin.job(by_job)["inputs"]["tuned"]["output"] == "model"
    by_name = commands.run(admin, line, inputs={"tuned": {"model": admin.job(tune)["fine_tuned_model"]}})
    trained = admin.artifacts(tune)["model/adapter_model.safetensors"]["sha256"]
    for job_id in by_job, by_name:
        assert admin.artifacts(job_id)["outputs/adapter_model.safetensors"]["sha256"] == trained


@pytest.mark.parametrize("place", ["code", "inputs"])
def test_a_broken_archive_fails_the_job_before_it_runs(admin, place):
    cut = commands.upload(admin, commands.archive({"a": "x" * 5000}, "w")[:2000], "cut.tar")
    request = {"code": cut} if place == "code" else {"inputs": {"data": {"file": cut, "unpack": True}}}
    job_id = commands.run(admin, "echo ran", status="failed", **request)
    assert "cannot be unpacked" in admin.job(job_id)["error"]["message"]
    assert "ran\n" not in admin.log(job_id)


def test_outputs_are_collected_after_a_failure_and_the_log_names_those_that_are_not(admin):
    names = ["a b", "100%?#.txt", "-rf", "深い/ü", "it's", "back\\slash", ".hidden"]
    script = f"""
from pathlib import Path
for name in {names!r} + ["new\\nline", "not-utf8-\\udcff"]:
    Path("outputs", name).parent.mkdir(exist_ok=True)
    Path("outputs", name).write_text(name, errors="replace")
Path("outputs/link").symlink_to("../write.py")
raise ValueError("the loss is NaN")
"""
    line = "touch ${{outputs.model}}/empty; python write.py"
    job_id = commands.run(admin, line, {"write.py": script}, status="failed", outputs=["model"])
    error = admin.job(job_id)["error"]
    assert error["code"] == "command_failed"
    assert error["message"].endswith("ValueError: the loss is NaN\nThe command exited with status 1.")
    assert len(admin.runs(job_id)) == 1
    assert results(admin, job_id) == sorted(["model/empty", *(f"outputs/{name}" for name in names)])
    assert [artifact(admin, job_id, f"outputs/{name}") for name in names] == names
    assert admin.artifacts(job_id)["outputs/a b"]["sha256"] == hashlib.sha256(b"a b").hexdigest()
    assert admin.log(job_id).count("will not be collected") == 3


def test_a_pipeline_waits_for_each_step_and_fails_with_it(admin, tmp_path):
    gate = {"env": {"GATE": str(tmp_path / "gate")}}
    wait = 'until [ -e "$GATE" ]; do sleep 0.05; done; '
    first = commands.start(
        admin, wait + "echo 1 > ${{outputs.images}}/n; echo 2 > outputs/n", outputs=["images"], **gate
    )
    inputs = {"a": {"job": first, "output": "images"}, "b": {"job": first}}
    second = commands.start(
        admin, "cat ${{inputs.a}}/n ${{inputs.b}}/n > outputs/both; exit 1", inputs=inputs
    )
    third = commands.start(admin, "true", inputs={"a": {"job": second}})
    fourth = commands.start(admin, "true", inputs={"a": {"job": third}})
    until(lambda: admin.job(second)["status_detail"], lambda detail: first in detail)
    assert (admin.job(second)["status"], admin.attempts(second)) == ("queued", [])

    (tmp_path / "gate").touch()
    for job_id, source in (fourth, third), (third, second):
        error = admin.wait(job_id, "failed")["error"]
        assert (error["code"], source in error["message"], admin.attempts(job_id)) == (
            "input_failed",
            True,
            [],
        )
    assert artifact(admin, second, "outputs/both") == "1\n2\n"
    late = {"command": "true", "inputs": {"a": {"job": second}}}
    assert admin.refusal(400, "POST", "/v1/jobs", json=late)["code"] == "input_failed"
    late["inputs"]["a"] = {"job": first, "output": "model"}
    assert "outputs, images" in admin.refusal(400, "POST", "/v1/jobs", json=late)["message"]


def test_a_step_that_leaves_nothing_fails_the_next(admin):
    empty = commands.start(admin, "true")
    job_id = commands.run(admin, "true", status="failed", inputs={"a": {"job": empty}})
    assert "left no file" in admin.job(job_id)["error"]["message"]


def test_outputs_are_back_in_place_after_a_pause_and_kept_after_a_cancel(admin):
    line = """
        echo start | tee -a outputs/starts >> ${{outputs.model}}/starts
        if [ -e outputs/draft ]; then rm outputs/draft; else touch outputs/draft; fi
        python count.py && touch outputs/exported
    """
    job_id = commands.start(admin, line, {"count.py": commands.COUNTER}, outputs=["model"])
    until(lambda: admin.metrics(job_id))
    admin.post(f"/v1/jobs/{job_id}/pause")
    until(lambda: admin.runs(job_id)[0]["outcome"] == "suspended")
    assert results(admin, job_id) == ["model/starts", "outputs/draft", "outputs/starts"]

    paused_at = len(admin.metrics(job_id))
    admin.post(f"/v1/jobs/{job_id}/resume")
    until(lambda: len(admin.metrics(job_id)) > paused_at)
    admin.post(f"/v1/jobs/{job_id}/cancel")
    until(lambda: admin.runs(job_id)[1]["outcome"] == "cancelled")
    assert results(admin, job_id) == ["model/starts", "outputs/starts"]
    assert {artifact(admin, job_id, path) for path in results(admin, job_id)} == {"start\nstart\n"}
    steps = [point["step"] for point in admin.metrics(job_id)]
    assert steps == list(range(1, len(steps) + 1))


def test_a_script_that_never_heard_of_tunery_has_live_curves(admin, tmp_path):
    line = r"""
        printf "{'loss': '2.5', 'epoch': '1'}\n\r 50%%|#| 10/20 [00:01<00:01]"
        until [ -e "$RUNS" ]; do sleep 0.05; done; cp -r "$RUNS" .; sleep 1000
    """
    job_id = commands.start(admin, line, env={"RUNS": str(tmp_path / "runs")})
    commands.until_logged(admin, job_id, "10/20")
    writer = Writer(str(tmp_path / "draft"))
    writer.add_scalar("accuracy", 0.5, 10)
    writer.close()
    (tmp_path / "draft").rename(tmp_path / "runs")

    def at_step_10():
        points = [point["data"] for point in admin.metrics(job_id) if point["step"] == 10]
        return {name: value for point in points for name, value in point.items()}

    values = until(at_step_10, lambda values: {"accuracy", "train_loss"} <= set(values), timeout=60)
    assert (values["accuracy"], values["train_loss"], values["total_steps"]) == (0.5, 2.5, 20)
    admin.post(f"/v1/jobs/{job_id}/cancel")


SAVES_TO_OUTPUTS = """
import os
from tunery import job
saved = job.outputs_dir() / "saved-at-2"
for step in (3, 4) if saved.exists() else (1, 2, 3):
    job.log(step, loss=2 if saved.exists() else 1)
if not saved.exists():
    saved.touch()
    os.kill(os.getpid(), 9)
"""


def test_a_killed_script_is_tried_again_and_keeps_its_curve_up_to_where_it_goes_on(admin):
    job_id = commands.run(admin, "python train.py", {"train.py": SAVES_TO_OUTPUTS})
    points = [(point["step"], point["data"]["loss"]) for point in admin.metrics(job_id)]
    assert points == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert [run["outcome"] for run in admin.runs(job_id)] == ["lost", "completed"]


def test_on_the_services_own_cluster_only_an_instance_admin_may(admin, client):
    assert admin.get("/v1/clusters/local")["allows_own_code"]
    assert not client.get("/v1/clusters/local")["allows_own_code"]
    error = client.refusal(403, "POST", "/v1/jobs", json={"command": "true"})
    assert error["code"] == "own_code_not_allowed"
    assert "instance admins" in error["message"]


def test_another_projects_file_is_no_input(admin, client):
    theirs = commands.upload(client, b"private", "theirs.txt")
    for request in {"code": theirs}, {"inputs": {"a": {"file": theirs}}}:
        admin.refusal(404, "POST", "/v1/jobs", json={"command": "true", **request})


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"command": " "}, 400, "command"),
        ({"command": "cat ${{inputs.typo}}"}, 400, "command"),
        ({"command": "cat ${{outputs.model"}, 400, "command"),
        ({"comand": "true"}, 400, "comand"),
        ({"inputs": {"a": {}}}, 400, "inputs.a"),
        ({"inputs": {"a": {"file": "file-1", "job": "job-1"}}}, 400, "inputs.a"),
        ({"inputs": {"a": {"model": TINY, "unpack": True}}}, 400, "inputs.a"),
        ({"inputs": {"../a": {"model": TINY}}}, 400, "inputs.../a"),
        ({"inputs": {"a": {"file": "file-none"}}}, 404, "inputs.a"),
        ({"inputs": {"a": {"job": "job-none"}}}, 404, "inputs.a"),
        ({"inputs": {"a": {"folder": "/not/listed"}}}, 404, "inputs.a"),
        ({"outputs": ["logs"]}, 400, "outputs"),
        ({"outputs": ["a/b"]}, 400, "outputs"),
        ({"outputs": ["a", "a"]}, 400, "outputs"),
        ({"env": {"A=B": "c"}}, 400, "env.A=B"),
        ({"env": {"RANK": "1"}}, 400, "env.RANK"),
        ({"env": {"A": "${{inputs.typo}}"}}, 400, "env.A"),
        ({"secrets": {"TOKEN": "none"}}, 404, "secrets.TOKEN"),
        ({"code": "snap-none"}, 404, "code"),
        ({"environment": "none"}, 404, "environment"),
        ({"distribution": {"type": "mpi"}}, 400, "distribution.type"),
        (
            {"distribution": {"type": "pytorch", "processes_per_node": 0}},
            400,
            "distribution.processes_per_node",
        ),
        ({"stall_minutes": 0}, 400, "stall_minutes"),
    ],
    ids=str,
)
def test_a_bad_request_is_refused_by_its_field(admin, fields, status, param):
    assert admin.refusal(status, "POST", "/v1/jobs", json={"command": "true", **fields})["param"] == param


@pytest.mark.parametrize("fields", [{"command": "a\0b"}, {"command": "true", "env": {"A": "a\0b"}}])
def test_text_that_no_process_can_be_given_is_refused(admin, fields):
    assert "NUL" in admin.refusal(400, "POST", "/v1/jobs", json=fields)["message"]
