"""Command jobs on a real Slurm. The worker's folder has a space in its name."""

import json
import secrets

import pytest

from harness import commands, sites, tuneryd
from harness.commands import artifact
from harness.waiting import until


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres, s3, shared_slurm):
    folder = tmp_path_factory.mktemp("commands")
    with tuneryd.apart(folder, postgres, s3, TUNERY_SECRET_KEY=secrets.token_hex(32)) as service:
        service.shelf = folder / 'it\'s "shared" $HOME'
        (service.shelf / "texts").mkdir(parents=True)
        (service.shelf / "texts" / "a").write_text("in place")
        profile = {
            "pretend_gpus": True,
            "readable_folders": [service.shelf],
            "checkpoints": {"command_grace_seconds": 1},
            "retention": {"run_folder_hours": 1},
        }
        service.shares_tokenized_data = False
        service.worker = service.new_worker(shared_slurm, profile=profile)
        with service.worker:
            sites.cluster_when(service.client, "online")
            service.member = sites.new_project(service, "vision")
            yield service


@pytest.fixture
def member(site, slurm):
    commands.allow(site.client, site.cluster)
    return site.member


def test_own_code_is_off_until_an_admin_has_seen_who_shares_the_cluster(site, slurm):
    member, cluster, job = site.member, f"/v1/clusters/{site.cluster}", {"command": "true"}
    site.admin("allow-own-code", site.cluster, "--off")
    for caller in member, site.client:
        error = caller.refusal(403, "POST", "/v1/jobs", json=job)
        assert (error["code"], "Ask an instance admin" in error["message"]) == ("own_code_not_allowed", True)
    everyone = {"allow_own_code": True, "shared_by": ["default", "vision"]}
    member.refusal(403, "POST", cluster, json=everyone)
    error = site.client.refusal(409, "POST", cluster, json={**everyone, "shared_by": ["default"]})
    assert (error["code"], "default, vision" in error["message"]) == ("confirm_sharing", True)
    assert not member.get(cluster)["allows_own_code"]

    site.admin("allow-own-code", site.cluster, "--yes")
    assert member.get(cluster)["allows_own_code"]
    preflight = member.job(commands.run(member, "true", dry_run=True))["preflight"]
    assert "#SBATCH" in preflight["script"]
    assert slurm.live_jobs() == {}
    site.client.with_new_key("viewer").refusal(403, "POST", "/v1/jobs", json=job)


def test_a_grant_needs_confirming_while_a_command_runs_though_own_code_is_off(site, member):
    job_id = commands.start(member, "sleep 1000")
    site.admin("allow-own-code", site.cluster, "--off")
    cluster = f"/v1/clusters/{site.cluster}"
    grant = {"grant": [site.client.post("/v1/projects", name="speech")["id"]]}
    assert site.client.refusal(409, "POST", cluster, json=grant)["code"] == "confirm_sharing"
    sites.cancel(member, job_id)
    site.client.post(cluster, **grant)
    site.client.post(cluster, revoke=grant["grant"])


def test_a_file_that_the_last_node_removes_is_not_taken_for_a_purge(member):
    line = """
        if [ $RANK = 1 ]; then touch outputs/shard; exit; fi
        until [ -e ../exit/node-1.json ]; do sleep 0.1; done
        mv outputs/shard outputs/merged
    """
    job_id = commands.run(member, line, compute={"nodes": 2})
    assert len(member.runs(job_id)) == 1
    assert "outputs/merged" in member.artifacts(job_id)


def test_any_path_reaches_the_program_however_it_is_quoted(site, member):
    line = r"""
        # It's the apostrophe that matters.
        cat ${{inputs.x}}/a "${{inputs.x}}/a" '${{inputs.x}}/a' "$X/a" > ${{outputs.out}}/all
        echo "$(cat ${{inputs.x}}/a) $(cat "${{inputs.x}}/a")" >> ${{outputs.out}}/all
    """
    request = {"inputs": {"x": {"folder": f"{site.shelf}/texts"}}, "env": {"X": "${{inputs.x}}"}}
    job_id = commands.run(member, line, outputs=["out"], **request)
    assert artifact(member, job_id, "out/all") == "in place" * 4 + "in place in place\n"


def test_a_listed_folder_is_read_in_place_and_a_missing_one_fails_the_job(site, member):
    line = "cd ${{inputs.x}} && pwd"
    job_id = commands.run(member, line, inputs={"x": {"folder": f"{site.shelf}/texts"}})
    assert f"{site.shelf}/texts\n" in member.log(job_id)
    job_id = commands.run(member, line, status="failed", inputs={"x": {"folder": f"{site.shelf}/none"}})
    assert f"{site.shelf}/none" in member.job(job_id)["error"]["message"]


def test_a_secret_reaches_the_command_and_is_shown_and_kept_nowhere(site, slurm):
    commands.allow(client := site.client, site.cluster)
    value = "hf_s3cr3t-va1ue"
    client.post("/v1/secrets", name="hub", value=value)
    line = """
        printf %s "$TOKEN" | rev > outputs/reversed
        printf %s "${TOKEN:0:5}"; sleep 0.2; echo "${TOKEN:5} was split"
        python -c 'import os; from tunery import job; job.message(os.environ["TOKEN"])'
        scontrol show job $SLURM_JOB_ID; set -x; false "$TOKEN"
    """
    job_id = commands.run(client, line, status="failed", secrets={"TOKEN": "hub"})
    assert artifact(client, job_id, "outputs/reversed").strip() == value[::-1]
    assert "*** was split" in client.log(job_id)
    job = client.job(job_id)
    assert (job["secrets"], "false ***" in job["error"]["message"]) == ({"TOKEN": "hub"}, True)
    logs = [artifact(client, job_id, path) for path in client.artifacts(job_id) if path.startswith("logs/")]
    shown = [job, client.attempts(job_id), list(client.stream(job_id)), logs, client.get("/v1/secrets")]
    assert value not in json.dumps(shown) + site.api.output() + site.worker.output()

    def holders():
        files = [path for path in site.worker.work_dir.rglob("*") if path.is_file()]
        assert "spec.json" in {path.name for path in files}
        return [path for path in files if value.encode() in path.read_bytes()]

    until(holders, lambda found: not found, timeout=60)


ALL_REDUCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(float(open(os.environ["NUMBERS"]).read().split()[dist.get_rank()]))
dist.all_reduce(total)
open(f"outputs/{os.environ['SLURMD_NODENAME']}", "w").write(f"{total.item()} of {dist.get_world_size()}")
dist.destroy_process_group()
"""


def test_a_step_on_cpu_feeds_a_torchrun_script_on_two_nodes(member):
    prepare = commands.start(member, "echo 3 4 > outputs/numbers", compute={"partition": "cpu"})
    job_id = commands.run(
        member,
        "torchrun --standalone --nproc_per_node 8 train.py",
        {"train.py": ALL_REDUCE},
        inputs={"data": {"job": prepare}},
        env={"NUMBERS": "${{inputs.data}}/numbers"},
        distribution={"type": "pytorch"},
        compute={"nodes": 2, "gpus_per_node": 1},
    )
    [run] = member.runs(job_id)
    assert member.runs(prepare)[0]["nodes"] == ["c1"]
    assert [artifact(member, job_id, f"outputs/{node}") for node in run["nodes"]] == ["7.0 of 2"] * 2
    assert member.job(job_id)["gpu_hours"] > 0
    assert {sample["node"] for sample in member.metrics(job_id, type="system")} == {0, 1}


@pytest.mark.parametrize(
    ("distribution", "count"),
    [(None, 2), ({"type": "pytorch"}, 4), ({"type": "pytorch", "processes_per_node": 3}, 6)],
)
def test_there_is_a_process_for_each_node_or_each_gpu_or_as_asked(member, distribution, count):
    compute = {"nodes": 2, "gpus_per_node": 2}
    job_id = commands.run(
        member, "touch outputs/$RANK-$WORLD_SIZE", distribution=distribution, compute=compute
    )
    made = {path for path in member.artifacts(job_id) if path.startswith("outputs/")}
    assert made == {f"outputs/{rank}-{count}" for rank in range(count)}


def test_a_failure_on_one_node_ends_the_others_and_is_the_jobs_error(member, slurm):
    line = "if [ $RANK = 1 ]; then trian; else sleep 1000; fi"
    job_id = commands.run(member, line, status="failed", compute={"nodes": 2})
    assert "On rank 1, the command exited with status 127" in member.job(job_id)["error"]["message"]
    slurm.assert_nothing_left()


def test_a_preempted_script_saves_below_its_shells_and_goes_on_with_no_step_repeated(member, slurm):
    files = {"count.py": commands.COUNTER, "run.sh": "python count.py\ntouch outputs/exported"}
    job_id = commands.start(
        member, "bash run.sh; touch outputs/exported", files, compute={"partition": "grace"}
    )
    until(lambda: member.metrics(job_id))
    slurm.preempt(sites.submitted(member, job_id))
    until(lambda: member.runs(job_id)[0]["outcome"])
    reached = len(member.metrics(job_id))
    until(lambda: len(member.metrics(job_id)) > reached)
    sites.cancel(member, job_id)
    assert member.runs(job_id)[0]["outcome"] == "preempted"
    assert member.get(f"/v1/jobs/{job_id}/ledger")["interruptions"][0]["lost_steps"] == 0
    assert member.metrics(job_id)[reached]["step"] == reached + 1
    assert "outputs/exported" not in member.artifacts(job_id)
    slurm.assert_nothing_left()


@pytest.mark.parametrize("interruption", ["preemption", "pause"])
def test_a_command_that_cannot_save_is_ended_and_run_again_with_its_outputs(member, slurm, interruption):
    line = "if [ -e outputs/begun ]; then echo again; else touch outputs/begun; echo waiting; sleep 1000; fi"
    job_id = commands.start(member, line, compute={"partition": "grace"})
    commands.until_logged(member, job_id, "waiting")
    if interruption == "preemption":
        slurm.preempt(sites.submitted(member, job_id))
    else:
        member.post(f"/v1/jobs/{job_id}/pause")
        slurm.assert_nothing_left()
        member.post(f"/v1/jobs/{job_id}/resume")
    member.wait(job_id)
    assert len(member.runs(job_id)) == 2
    assert "again\n" in member.log(job_id)
