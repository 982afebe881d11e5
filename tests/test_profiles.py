"""What a profile makes Slurm be asked for, as Slurm itself records it. No job here leaves the queue."""

import re

import pytest

from harness import lessons, profiles, sites
from harness.client import Client
from harness.cluster import unlimited
from harness.sites import HELD
from harness.waiting import until

A100 = {"name": "train", "gpu_type": "a100", "gpus_per_node": 8, "cpus_per_node": 64, "memory_gb": 400}


def held(service, slurm, **settings):
    return service.new_worker(slurm, profile=profiles.merged(HELD, {"slurm": settings}))


def submit(client, **compute):
    return sites.submitted(client, lessons.start(client, compute=compute))


def record(slurm, slurm_id, *names):
    """Fields of `scontrol show job`, less what Slurm's releases variously put before `gpu`."""
    shown = unlimited(slurm.run("scontrol", "show", "job", slurm_id))
    fields = dict(re.findall(r"(\S+?)=(?:gres[:/])?(\S*)", shown))
    return [fields.get(name) for name in names]


def refusal(client, **compute):
    body = lessons.request(client.upload(lessons.LESSONS).id, compute=compute)
    return client.refusal(400, "POST", "/v1/fine_tuning/jobs", json=body)


def test_each_job_goes_to_the_partition_that_suits_it_and_a_misfit_is_refused_at_once(service, slurm):
    client = service.client
    partitions = [A100 | {"max_nodes": 2, "max_time_minutes": 90}, {"name": "cpu", "gpus_per_node": 0}]
    with held(service, slurm, partitions=partitions):
        shapes = sites.cluster_when(client, "online")["capabilities"]["shapes"]
        assert [shape["partition"] for shape in shapes] == ["train", "cpu"]
        for compute, field, hint in [
            ({"partition": "urgent"}, "partition", "cpu, train"),
            ({"gpu_type": "h100"}, "gpu_type", "a100"),
            ({"gpus_per_node": 9}, "gpus_per_node", "at most 8, not 9"),
            ({"partition": "cpu", "gpus_per_node": 1}, "gpus_per_node", "at most 0, not 1"),
            ({"nodes": 3}, "nodes", "at most 2, not 3"),
            ({"cpus_per_node": 65}, "cpus_per_node", "at most 64, not 65"),
            ({"memory_gb": 401}, "memory_gb", "at most 400, not 401"),
            ({"time_limit_minutes": 91}, "time_limit_minutes", "at most 90, not 91"),
        ]:
            error = refusal(client, **compute)
            assert error["param"] == f"compute.{field}" and hint in error["message"], error
        assert client.get("/v1/jobs")["data"] == []

        for compute, expected in [
            ({}, ["train", "gpu:a100:1", "8", "50G", "01:30:00"]),
            (
                {"gpus_per_node": 4, "time_limit_minutes": 5},
                ["train", "gpu:a100:4", "32", "200G", "00:05:00"],
            ),
            ({"gpus_per_node": 0, "memory_gb": 3}, ["cpu", None, "4", "3G", "UNLIMITED"]),
            ({"partition": "cpu", "cpus_per_node": 2, "memory_gb": 1}, ["cpu", None, "2", "1G", "UNLIMITED"]),
        ]:
            names = "Partition", "TresPerNode", "CPUs/Task", "MinMemoryNode", "TimeLimit"
            assert record(slurm, submit(client, **compute), *names) == expected


def test_a_job_carries_its_projects_account_and_its_submitter_and_can_choose_no_other(
    service, accounted_slurm
):
    slurm, default, vision = accounted_slurm, service.client, sites.new_project(service, "vision")
    key = default.post("/v1/api_keys", name="ada", role="member")
    ada = Client(default.url, key["value"])
    with held(service, slurm, account="lab", account_by_project={"vision": "team"}):
        assert record(slurm, submit(vision), "Account") == ["team"]
        assert "account" in refusal(ada, account="team")["message"]
        for field in "partition", "gpu_type":
            for text in "train --account=team", "train\n#SBATCH --account=team", "--account=team":
                assert refusal(ada, **{field: text})["param"] == f"compute.{field}"

        job_id = lessons.start(ada, name="vision", metadata={"account": "team", "project": "vision"})
        found = record(slurm, sites.submitted(ada, job_id), "Account", "Comment")
        assert found == ["lab", f"{job_id}:default:{key['id']}"]


def test_a_priority_chooses_the_qos_and_the_partition(service, accounted_slurm):
    slurm, client = accounted_slurm, service.client
    partitions = [A100, A100 | {"name": "urgent", "priorities": ["urgent"], "qos": "high"}]
    by_priority = {"low": "low", "high": "high", "urgent": "low"}
    with held(service, slurm, partitions=partitions, qos="normal", qos_by_priority=by_priority):
        assert {
            priority: record(slurm, submit(client, priority=priority), "Partition", "QOS")
            for priority in ("low", "normal", "high", "urgent")
        } == {
            "low": ["train", "low"],
            "normal": ["train", "normal"],
            "high": ["train", "high"],
            "urgent": ["urgent", "high"],
        }
        assert refusal(client, partition="urgent", priority="high")["param"] == "compute.partition"


@pytest.mark.parametrize(
    ("gpu_flag", "memory_flag", "nodes", "expected"),
    [
        ("gres", "mem", 2, {"TresPerNode": "gpu:a100:2", "MinMemoryNode": "8G"}),
        ("untyped-gres", "mem-per-cpu", 1, {"TresPerNode": "gpu:2", "MinMemoryCPU": "2G"}),
        ("gpus-per-node", "mem-per-gpu", 2, {"TresPerNode": "gpu:a100:2", "MemPerTres": "gpu:4096"}),
        # The cluster's own default for memory.
        ("gpus", "none", 1, {"TresPerJob": "gpu:a100:2", "MinMemoryCPU": "1000M"}),
        ("gpus", "mem", 2, {"TresPerNode": "gpu:a100:2", "TresPerJob": None}),
        ("none", "mem", 1, {"TresPerNode": None, "TresPerJob": None, "MinMemoryNode": "8G"}),
    ],
)
def test_gpus_and_memory_are_asked_for_as_the_site_wants(
    service, slurm, gpu_flag, memory_flag, nodes, expected
):
    client = service.client
    compute = {"nodes": nodes, "gpus_per_node": 2, "gpu_type": "a100", "cpus_per_node": 4, "memory_gb": 8}
    with held(service, slurm, gpu_flag=gpu_flag, memory_flag=memory_flag):
        job_id = lessons.start(client, compute=compute)
        assert record(slurm, sites.submitted(client, job_id), *expected) == list(expected.values())
    asked = re.findall(r"^#SBATCH --(mem[\w-]*)=", client.runs(job_id)[0]["script"], re.MULTILINE)
    assert asked == [memory_flag] * (memory_flag != "none")


def test_a_profile_adds_directives_and_omits_ours(service, slurm):
    client = service.client
    settings = {
        "partitions": [A100 | {"name": "grace", "directives": ["--nice=7"]}],
        "directives": ["--hold", "--mem=5G", "--contiguous"],
        "memory_flag": "none",
        "time_limit_minutes": 30,
        "exclude": ["n[1-2]"],
        "omit": ["comment", "time", "partition", "cpus-per-task"],
    }
    with held(service, slurm, **settings):
        slurm_id = submit(client)
    added = record(slurm, slurm_id, "Nice", "MinMemoryNode", "Contiguous", "ExcNodeList", "Requeue")
    assert added == ["7", "5G", "1", "n[1-2]", "0"]
    omitted = record(slurm, slurm_id, "Comment", "TimeLimit", "Partition", "CPUs/Task")
    assert omitted == [None, "UNLIMITED", "train", "1"]


def test_no_text_of_a_users_reaches_the_script_or_slurm(service, slurm):
    client, text = service.client, "zebra\n#SBATCH --nice=9\n$(echo zebra) `echo zebra` ';\""
    key = client.post("/v1/api_keys", name="zebra $(id)", role="member")
    user = Client(client.url, key["value"])
    client.refusal(400, "POST", "/v1/projects", json={"name": text})
    body = lessons.request(user.upload(lessons.LESSONS, name="zebra $(id).jsonl").id)
    body |= {"name": text, "suffix": text, "experiment": text, "metadata": {text: text}}
    with held(service, slurm):
        job = user.post("/v1/fine_tuning/jobs", **body)
        slurm_id = sites.submitted(user, job["id"])
    assert (job["name"], job["suffix"], job["experiment"]) == (text, text, text)
    script = slurm.run("scontrol", "write", "batch_script", slurm_id, "-")
    assert script == user.runs(job["id"])[0]["script"]
    assert "zebra" not in script + slurm.run("scontrol", "show", "job", slurm_id)


def test_no_more_jobs_are_submitted_than_the_cap_and_the_most_urgent_is_next(service, slurm):
    client = service.client
    with held(service, slurm, max_submitted_jobs=2) as worker:
        first, second = (lessons.start(client) for _ in range(2))
        slurm_ids = {sites.submitted(client, job_id) for job_id in (first, second)}
        # A new worker must count the jobs of the one before.
        worker.stop()
        worker.start()
        usual, urgent = (lessons.start(client, compute={"priority": name}) for name in ("normal", "high"))
        for job_id in usual, urgent:
            sites.detail(client, job_id, "allows 2")
        assert set(slurm.live_jobs()) == slurm_ids

        sites.cancel(client, first)
        sites.submitted(client, urgent)
        assert len(slurm.live_jobs()) == 2 and slurm.count_jobs_of(usual) == 0
        sites.cancel(client, second)
        until(lambda: slurm.count_jobs_of(usual))
