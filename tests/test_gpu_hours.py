"""A job is billed for the time that Slurm gave it GPUs, and no other."""

import re
import time

import pytest

from harness import cluster, lessons
from harness.held_ranks import HeldRanks
from harness.waiting import until

# Slurm counts whole seconds, so any span that a test is to notice must be longer than one.
NOTICEABLE_SECONDS = 3


def let_time_pass():
    end = time.time() + NOTICEABLE_SECONDS
    until(lambda: time.time() > end)


def gpu_seconds(billed):
    return pytest.approx(billed["gpu_hours"] * 3600)


def accounted_gpu_seconds(slurm, attempt):
    query = ["sacct", "-nXP", "-j", attempt["slurm_job_id"], "-o", "End,ElapsedRaw,AllocTRES"]
    row = until(lambda: slurm.run(*query), lambda row: row[:1].isdigit())
    _, seconds, resources = row.split("|")
    return int(seconds) * int(re.search(r"gres/gpu=(\d+)", resources)[1])


def test_gpu_hours_agree_with_sacct_however_an_attempt_ends(service, accounted_slurm, tmp_path):
    slurm, client = accounted_slurm, service.client
    held = HeldRanks(tmp_path / "held", slurm)
    with service.new_worker(slurm, profile={**held.profile, "pretend_gpus": True, "slurm": {"qos": "low"}}):
        wide = lessons.start(client, compute={"nodes": 3, "gpus_per_node": 2, "cpus_per_node": 1})
        first = held.wait(client, wide, ranks=6)
        let_time_pass()
        urgent = slurm.preempt(first["slurm_job_id"], "sleep 600")
        until(lambda: client.runs(wide), lambda runs: runs[1:] and runs[1]["slurm_job_id"])
        before_the_wait = client.job(wide)["gpu_hours"]
        let_time_pass()
        assert client.job(wide)["gpu_hours"] == before_the_wait > 0
        slurm.run("scancel", urgent)
        held.wait(client, wide, ranks=6)
        until(lambda: client.runs(wide)[1]["gpu_hours"] * 3600 > 6 * NOTICEABLE_SECONDS)
        client.openai.fine_tuning.jobs.cancel(wide)
        until(lambda: client.runs(wide)[1]["outcome"])

        held.release()
        small = lessons.start(client, {"max_steps": 1}, compute={"gpus_per_node": 1, "cpus_per_node": 1})
        client.wait(small)

    for job_id, outcomes in (wide, ["preempted", "cancelled"]), (small, ["completed"]):
        runs = client.runs(job_id)
        assert [run["outcome"] for run in runs] == outcomes
        accounted = [accounted_gpu_seconds(slurm, run) for run in runs]
        assert accounted == [gpu_seconds(run) for run in runs]
        assert sum(accounted) == gpu_seconds(client.job(job_id))


def test_cloud_nodes_are_not_billed_while_they_boot_and_no_sacct_is_needed(service):
    def start_booting():
        compute = {"partition": "cloud", "gpus_per_node": 1, "cpus_per_node": 64}
        job_id = lessons.start(client, {"max_steps": 1}, compute=compute)
        until(lambda: client.job(job_id)["status_detail"], lambda detail: "nodes are starting" in detail)
        return job_id

    client = service.client
    with cluster.slurm(nodes=1, cloud_nodes=2) as slurm:
        assert "disabled" in slurm.attempt("sacct").stderr
        with service.new_worker(slurm, profile={"pretend_gpus": True}):
            patient, impatient = start_booting(), start_booting()
            let_time_pass()
            client.openai.fine_tuning.jobs.cancel(impatient)
            until(lambda: client.runs(impatient)[0]["outcome"])
            job = client.job(patient)
            assert (job["status"], job["gpu_hours"]) == ("queued", 0)
            booted_at = int(time.time())
            slurm.let_cloud_boot()
            job = client.wait(patient)
        [run] = client.runs(patient)
        start, end = (int(slurm.field(run["slurm_job_id"], name)) for name in ("StartTime", "EndTime"))

    assert run["nodes"][0].startswith("cloud")
    assert run["started_at"] == start >= booted_at
    assert end - start == gpu_seconds(job)
    assert (client.runs(impatient)[0]["outcome"], client.job(impatient)["gpu_hours"]) == ("cancelled", 0)


def test_an_exclusive_allocation_is_billed_for_all_of_its_gpus(service, accounted_slurm):
    slurm, client = accounted_slurm, service.client
    service.admin("allow-own-code", service.cluster, "--yes")
    with service.new_worker(slurm, profile={"pretend_gpus": True, "slurm": {"directives": ["--exclusive"]}}):
        job_id = client.post("/v1/jobs", command="sleep 1", compute={"gpus_per_node": 1})["id"]
        client.wait(job_id)
    (run,) = client.runs(job_id)
    assert run["gpus"] > 1
    assert accounted_gpu_seconds(slurm, run) == gpu_seconds(run)
