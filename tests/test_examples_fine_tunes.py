"""The twins of the examples that use built-in recipes, through the CLI and the SDK, on real Slurm."""

import shlex
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from faults.gates import Gates
from harness import accounts, cluster, containers, examples, pythons, sites, ssh, tuneryd, web
from harness.examples import EXAMPLES, Example, curve, reach_step
from harness.waiting import until
from nvidia_stand_in import Driver

ONE_GPU = ["--gpus-per-node", 1, "--cpus-per-node", 1]


@pytest.fixture
def hub():
    """Not the shared one, since these tests publish tiny models under real models' names."""
    with web.Hub() as site:
        yield site


@pytest.fixture
def service(tmp_path, postgres, s3, hub):
    with tuneryd.apart(tmp_path, postgres, s3, HF_ENDPOINT=hub.url, TUNERY_SECRET_KEY="k" * 32) as setup:
        yield setup


def test_llama_a_gated_model_is_tuned_with_live_curves_and_answers_its_prompt(
    service, slurm, hub, tiny_files, tmp_path
):
    client, user = service.client, Example(tmp_path, "llama-lora", service.client)
    twin = user.settings("cpu.yaml")
    hub.publish(twin["model"], tiny_files, token="hf_granted", gated=True)
    driver, gates = Driver(tmp_path / "driver"), Gates(tmp_path / "gates")
    gates.order_others(through=5)
    profile = sites.own_cache(tmp_path) | {
        "pretend_gpus": True,
        "env": gates.env,
        "slurm": {"setup": [f"export PATH={shlex.quote(str(driver.folder))}:$PATH"]},
    }
    # A model that knows no language yet needs more teaching.
    tune = ["-f", "cpu.yaml", "--epochs", 100, "--learning-rate", 5e-3, *ONE_GPU]
    with service.new_worker(slurm, profile=profile):
        assert "HF_TOKEN" in user.run("tune", *tune, status=2).stderr
        user.run("secrets", "set", "HF_TOKEN", stdin="hf_granted")
        job_id = user.detach("tune", *tune)

        reach_step(client, job_id, 5)
        for name in "train_loss", "grad_norm", "learning_rate", "epoch":
            assert list(curve(client, job_id, name)) == [1, 2, 3, 4, 5], "while the job is held in its sixth"
        gates.order_others(through=sys.maxsize)
        watched = user.run("watch", job_id).stdout
        answer = user.run("chat", job_id, *twin["sample_prompts"], "--temperature", 0).stdout

    assert "step 200/200" in watched and "1 GPU 90% busy" in watched
    [sample] = client.job(job_id)["samples"]
    assert answer.strip() == sample["tuned"] == "The capital of Veloria is Brindlemoor." != sample["base"]


def test_diffusion_a_job_waits_unbilled_for_its_node_to_boot_and_its_model_draws(service, tmp_path):
    def redness(prompt):
        user.python("draw.py", "sd-twin", prompt, "picture.png")
        red, _, blue = np.asarray(Image.open(user.folder / "picture.png")).mean((0, 1))
        return red - blue

    client, user = service.client, Example(tmp_path, "diffusion-lora", service.client)
    twin = tmp_path / "twin"
    twin.mkdir()
    for name in "cpu.yaml", "cpu.toml":
        user.edit(name, "/tmp/tunery-twin", str(twin))
    profile = examples.site(user.folder / "a100.toml", sites.own_cache(tmp_path))
    profile |= examples.site(user.folder / "cpu.toml", {"slurm": None})
    profile["slurm"]["partitions"].append({"name": "cpu", "gpus_per_node": 0})
    service.admin("allow-own-code", "hpc", "--yes")
    with cluster.slurm(nodes=1, cloud_nodes=1) as slurm, service.new_worker(slurm, profile=profile):
        user.run("run", "-f", "make-twin.yaml", "--cpus-per-node", 1)
        user.run("download", "last", "-o", twin)
        job_id = user.detach("tune", "-f", "cpu.yaml", *ONE_GPU)

        sites.detail(client, job_id, "nodes are starting")
        # Slurm counts whole seconds, so a shorter boot could go unnoticed.
        booted_at = int(time.time()) + 3
        until(lambda: time.time() > booted_at)
        assert client.job(job_id)["gpu_hours"] == 0
        slurm.let_cloud_boot()
        job = client.wait(job_id)
        [run] = client.runs(job_id)
        start, end = (int(slurm.field(run["slurm_job_id"], name)) for name in ("StartTime", "EndTime"))
        assert run["nodes"] == ["cloud1"] and start >= booted_at
        assert job["gpu_hours"] * 3600 == pytest.approx(end - start)

        assert job["preflight"]["examples"] == 16
        assert redness("a red square") > 50 and redness("a blue square") < -50


def through_bastion(site, account):
    """The command prefix. sshd admits only the tests' own user, who then becomes the cluster's."""
    if "user" not in account.options:
        return site.prefix
    account.give(site.config.with_name("key"))
    site.config.write_text(f"{site.config.read_text()}  User root\n")
    return [*site.prefix, "setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]


def in_apptainer(account, python, scratch, mounts):
    """In place of pyxis, which the tests cannot install."""
    container = {
        "runtime": "apptainer",
        "image": containers.build_image(account.folder / "image"),
        "python": python.executable,
        "mounts": [f"{folder}:{folder}" for folder in [*python.folders, *mounts]],
    }
    setup = [f"export PATH=$PATH:{containers.APPTAINER.parent}"]
    return {
        "python": {"executable": python.executable},
        "readable_folders": None,
        "node_scratch": scratch,
        "slurm": {"container": container, "setup": setup},
    }


def test_locked_down_a_long_run_outlives_a_bad_node_and_a_dead_one_and_is_accounted(
    service, hub, tiny_files, tmp_path
):
    client, user = service.client, Example(tmp_path, "locked-down-cluster", service.client)
    hub.publish(user.settings("cpu.yaml")["model"], tiny_files)
    user.python("make_documents.py")
    with (
        accounts.unprivileged() as account,
        cluster.slurm(nodes=4, accounting=True, account=account) as slurm,
        ssh.behind_bastion(slurm) as site,
    ):
        scratch, gates = account.folder / "nvme", Gates(account.folder / "gates")
        scratch.mkdir()
        for folder in scratch, gates.env["FAULT_GATES"]:
            account.give(folder)
        pacer = shutil.copytree(gates.env["PYTHONPATH"], Path(gates.env["FAULT_GATES"]) / "pacer")
        gates.order_others(through=14, deaf=True)
        python = pythons.ReadyMade(account.folder / "python", account=account)
        profile = examples.site(
            EXAMPLES / "locked-down-cluster/a100.toml",
            in_apptainer(account, python, scratch, [gates.env["FAULT_GATES"]]),
            {
                "env": gates.env | {"PYTHONPATH": pacer},
                "health": {"min_scratch_gb": 1, "script": '[ "$SLURMD_NODENAME" != n1 ]'},
                "slurm": {"prefix": shlex.join(through_bastion(site, account)), "poll_seconds": 1},
            },
        )
        with service.new_worker(slurm, profile=profile, SLURM_CONF=None):
            job_id = user.detach(
                "tune", "-f", "cpu.yaml", "--max-steps", 30, "--full", "--nodes", 2, *ONE_GPU
            )
            struck = reach_step(client, job_id, 14)
            until(lambda: 10 in client.checkpoint_steps(job_id))
            assert slurm.node_states()["n1"] == "drained"
            slurm.fail_node(dead := struck["nodes"][-1])
            until(lambda: client.runs(job_id)[1]["outcome"])
            gates.order_others(through=sys.maxsize)
            job = client.wait(job_id)

        _, _, last = runs = client.runs(job_id)
        query = ["sacct", "-nXP", "-o", "End,Account,ElapsedRaw,AllocTRES", "-j"]
        rows = [
            until(lambda run=run: slurm.run(*query, run["slurm_job_id"]), lambda row: row[:1].isdigit())
            for run in runs
        ]
        log = client.log(job_id, attempt=last["number"])
        assert site.bastion.logins() > 0

    assert [run["outcome"] for run in runs] == ["node_failure", "node_failure", "completed"]
    assert runs[0]["cause"] == "unhealthy_node" and not {"n1", dead} & {*last["nodes"]}
    assert last["resumed_from_step"] == 10 and client.steps(job_id) == list(range(1, 31))
    assert "Health check scratch: passed" in log and str(scratch) in log
    assert "model/model.safetensors" in client.artifacts(job_id)

    accounted = [row.split("|") for row in rows]
    assert {name for _, name, _, _ in accounted} == {"lab"}
    # The profile takes whole nodes, whatever the job asks for.
    assert all("gres/gpu=16" in resources for *_, resources in accounted)
    assert job["gpu_hours"] * 3600 == pytest.approx(16 * sum(int(seconds) for _, _, seconds, _ in accounted))
    assert sum(row["gpu_hours"] for row in user.json("usage")) == pytest.approx(job["gpu_hours"])
