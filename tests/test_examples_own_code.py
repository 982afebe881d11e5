"""The twins of the examples that bring their own scripts, and every example's full-sized job."""

import json
import re
import sys
import tomllib

import pytest

import tiny_classifiers
from faults.gates import Gates
from harness import examples, materials, sites, web
from harness.examples import EXAMPLES, ROOT, Example, curve, reach_step

TWO_NODES = ["--nodes", 2, "--gpus-per-node", 1, "--processes-per-node", 1, "--cpus-per-node", 1]
WEIGHTS = "model/model.safetensors"


@pytest.fixture
def hub():
    """Not the shared one, since these tests publish tiny models under real models' names."""
    with web.Hub() as site:
        yield site


def variables(gates):
    return [f"--env={name}={value}" for name, value in gates.env.items()]


def test_timm_a_cpu_job_feeds_a_sweep_on_two_nodes_in_a_conda_environment(service, slurm, hub, tmp_path):
    client, user = service.client, Example(tmp_path, "timm-classifier", service.client)
    base = user.settings("cpu.yaml")["inputs"]["base"]["model"]
    materials.publish(hub, base, tiny_classifiers.build_image, tmp_path / "base")
    user.python("make_archive.py")
    service.admin("allow-own-code", "hpc", "--yes")
    partitions = [{"name": "train", "gpus_per_node": 8}, {"name": "cpu", "gpus_per_node": 0}]
    with service.new_worker(slurm, profile={"pretend_gpus": True, "slurm": {"partitions": partitions}}):
        unpack = user.detach("run", "-f", "prepare.yaml")
        sweep = user.detach("run", "-f", "cpu.yaml", "--input", f"pets={unpack}/images", *TWO_NODES).split()
        timid, bold = (client.wait(job_id, timeout=600)["id"] for job_id in sweep)

    assert [run["nodes"] for run in client.runs(unpack)] == [["c1"]]
    assert sum(path.startswith("images/train/") for path in client.artifacts(unpack)) == 192
    [environment] = client.every("/v1/environments")
    assert environment["conda"] and client.job(bold)["environment"] == f"{environment['name']}@1"

    [run] = client.runs(bold)
    # 192 pictures in batches of 8 make 12 steps only if the two nodes share them.
    epochs = [12, 24, 36, 48]
    assert len(run["nodes"]) == 2 and list(curve(client, bold, "valid_accuracy")) == epochs
    checkpoints = client.every(f"/v1/jobs/{bold}/checkpoints", all="true")
    assert sorted(checkpoint["step_number"] for checkpoint in checkpoints) == epochs

    ranked = user.json("jobs", "--experiment", "pets", "--rank-by", "valid_accuracy:max")
    assert [job["id"] for job in ranked] == [bold, timid, unpack]
    assert curve(client, bold, "valid_accuracy")[48] > 0.9 > curve(client, timid, "valid_accuracy")[48]
    user.run("download", bold, "model", "-o", "outputs")
    labels = json.loads((user.folder / "outputs/model/config.json").read_text())["label_names"]
    assert labels == ["ginger", "russian_blue", "white"]


def bert_user(home, client=None):
    """The twin is long enough to be interrupted by hand. Here it takes 30 steps in each phase."""
    user = Example(home, "bert-own-script", client)
    user.edit("tiny.yml", r"{steps: \d+", "{steps: 30")
    user.python("make_corpus.py")
    return user


def test_bert_the_rehearsal_needs_no_service_and_resumes_in_the_phase_that_it_was_given(tmp_path):
    user = bert_user(tmp_path)
    rehearsal = ["--local", "--suspend-seconds", 1, "--life-state", 1]
    said = user.run("run", *rehearsal, "--", "python", "bert.py", "-c", "tiny.yml").stdout
    first, second = re.findall(r"Phase (\d), .* after step (\d+)", said)
    assert first == ("1", "30") and second[0] == "1" and int(second[1]) > 30
    assert (user.folder / "outputs" / WEIGHTS).exists()


def test_bert_a_preempted_script_resumes_its_own_code_and_ends_with_an_unbroken_runs_weights(
    service, accounted_slurm, tmp_path
):
    slurm, client, user = accounted_slurm, service.client, bert_user(tmp_path, service.client)
    slurm.limit("qos", "low", GraceTime=120)
    gates = Gates(tmp_path / "gates")
    gates.order_others(through=30)
    service.admin("allow-own-code", "hpc", "--yes")
    with service.new_worker(slurm, profile=examples.site(EXAMPLES / "bert-own-script/a100.toml")):
        preempted = user.detach("run", "-f", "cpu.yaml", *TWO_NODES, *variables(gates))
        unbroken = user.detach("run", "-f", "cpu.yaml", *TWO_NODES)
        (user.folder / "bert.py").write_text("half-way through an edit")
        assert "bert.py" in user.run("workspace", "diff").stdout
        user.run("workspace", "push")
        client.wait(unbroken, timeout=600)

        reach_step(client, preempted, 30)
        everything = ["--nodes", 3, "--gpus-per-node", 8, "--no-distribution", "--no-code"]
        user.run("run", "--priority", "high", *everything, "--", "true")
        gates.order_others(through=sys.maxsize)
        client.wait(preempted)

    first, second = client.runs(preempted)
    assert (first["outcome"], second["outcome"], len(second["nodes"])) == ("preempted", "completed", 2)
    assert 30 <= second["resumed_from_step"] <= 40, "it saved on the signal, long before a periodic save"
    losses = curve(client, preempted, "train_loss")
    assert losses == curve(client, unbroken, "train_loss") and losses[60] < losses[10]
    assert client.artifacts(preempted)[WEIGHTS]["sha256"] == client.artifacts(unbroken)[WEIGHTS]["sha256"]
    assert client.job(preempted)["environment"] == client.job(unbroken)["environment"] != "runtime"


def test_the_examples_pin_the_runtimes_versions_so_that_their_builds_download_no_second_torch():
    lock = tomllib.loads((ROOT / "runtime/uv.lock").read_text())
    locked = {(package["name"], package["version"]) for package in lock["package"]}
    for path in "timm-classifier/environment.yml", "bert-own-script/requirements.txt":
        pins = set(re.findall(r"([\w-]+)==(\S+)", (EXAMPLES / path).read_text()))
        assert pins and pins <= locked, path


FULL_SIZE = {
    "llama-lora": ("deploy/profiles/azure-cyclecloud-ndv4.toml", (1, 8)),
    "diffusion-lora": ("examples/diffusion-lora/a100.toml", (1, 4)),
    "timm-classifier": ("deploy/profiles/university.toml", (2, 4)),
    "bert-own-script": ("examples/bert-own-script/a100.toml", (2, 8)),
    "locked-down-cluster": ("examples/locked-down-cluster/a100.toml", (4, 8)),
}
DOLLY = {"instruction": "Sky?", "context": "", "response": "Blue.", "category": "open_qa"}


def bring_data(user):
    """A little of what each README asks for."""
    (data := user.folder / "data").mkdir()
    (data / "dolly.jsonl").write_text(json.dumps(DOLLY) + "\n")
    (data / "pictures").mkdir()
    for number, (picture, label) in enumerate(tiny_classifiers.paintings(4)):
        (data / f"pictures/{number}.png").write_bytes(picture)
        (data / f"pictures/{number}.txt").write_text(f"a painting of {label}")
    for script in {*user.folder.glob("make_*.py")} - {user.folder / "make_twin.py"}:
        user.python(script)


@pytest.mark.parametrize("example", FULL_SIZE)
def test_the_full_sized_job_is_accepted_by_its_site(service, slurm, hub, tiny_files, tmp_path, example):
    client, user = service.client, Example(tmp_path, example, service.client)
    (path, shape), real = FULL_SIZE[example], user.settings("a100.yaml")
    bring_data(user)
    if example == "diffusion-lora":
        files = {"model_index.json": b"{}", "unet/diffusion_pytorch_model.safetensors": b""}
        hub.publish(real["model"], files)
    for model in "meta-llama/Llama-2-7b-hf", "timm/resnet50.a1_in1k":
        hub.publish(model, tiny_files)
    service.admin("allow-own-code", "hpc", "--yes")
    # The worker says what its site allows, and has left before there is anything to run.
    with service.new_worker(slurm, profile=examples.site(ROOT / path, sites.own_cache(tmp_path))):
        sites.cluster_when(client, "online")

    inputs = []
    if example == "timm-classifier":
        inputs = ["--input", f"pets={user.detach('run', '-f', 'prepare.yaml')}/images"]
    job_ids = user.detach("run" if "command" in real else "tune", "-f", "a100.yaml", *inputs).split()
    jobs = [client.job(job_id) for job_id in job_ids]
    assert not any(job["error"] for job in jobs)
    assert {(job["compute"]["nodes"], job["compute"]["gpus_per_node"]) for job in jobs} == {shape}
