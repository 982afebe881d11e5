"""Jobs that span nodes of a real Slurm."""

import os
import resource
import signal
import subprocess

import pytest

from harness import isolation, lessons, pythons
from harness.held_ranks import HeldRanks
from harness.lessons import ENDLESS
from harness.waiting import until

TWO_NODES = {"nodes": 2, "cpus_per_node": 1}
# A CPU that has bf16 would use it, and its rounding alone is more than the runs may differ by.
BRIEFLY = {"max_steps": 12, "learning_rate": 5e-3, "precision": "fp32"}


def test_two_nodes_give_the_losses_of_one_even_beside_another_distributed_job(service, slurm, tmp_path):
    client, held = service.client, HeldRanks(tmp_path / "held", slurm)
    with service.new_worker(slurm, profile={**held.profile, "slurm": {"exclude": ["n3"]}}):
        alone = lessons.start(client, BRIEFLY)
        spread = lessons.start(client, BRIEFLY, compute=TWO_NODES)
        neighbour = lessons.start(client, BRIEFLY | {"learning_rate": 1e-4}, compute=TWO_NODES)
        ports = []
        for job_id in spread, neighbour:
            attempt = held.wait(client, job_id, ranks=2)
            assert attempt["nodes"] == ["n1", "n2"]
            assert attempt["script"] == slurm.run(
                "scontrol", "write", "batch_script", attempt["slurm_job_id"], "-"
            )
            processes = slurm.processes(attempt["slurm_job_id"]).values()
            ports += {process.env["MASTER_PORT"] for process in processes if "RANK" in process.env}
        assert len(ports) == len(set(ports)) == 2
        held.release()
        for job_id in alone, spread, neighbour:
            client.wait(job_id)
            assert client.outcomes(job_id) == [("prepare", "completed"), ("run", "completed")]

    expected, found, slower = (dict(client.losses(job_id)) for job_id in (alone, spread, neighbour))
    assert found == pytest.approx(expected, rel=2e-3)
    assert slower[1] == pytest.approx(expected[1], rel=2e-3)
    assert expected[12] + 0.1 < slower[12] < slower[1]


def test_a_stopped_rank_costs_one_attempt_and_a_crashed_one_is_blamed_before_its_peer(service, slurm):
    def logs(attempt):
        return [client.log(job_id, attempt=attempt["number"], node=node) for node in (0, 1)]

    client = service.client
    with service.new_worker(slurm, profile={"watchdog": {"stall_seconds": 20, "start_seconds": 90}}):
        job_id = lessons.start(client, ENDLESS | {"checkpoint_every_steps": 10}, compute=TWO_NODES)
        until(lambda: client.checkpoint_steps(job_id))
        [first] = client.runs(job_id)
        os.kill(slurm.ranks(first["slurm_job_id"])[1], signal.SIGSTOP)
        live = until(lambda: logs(first), lambda logs: all(" of 2: CPU" in log for log in logs))
        assert client.runs(job_id)[0]["state"] == "running"
        assert [("Rank 0 of 2" in log, "Rank 1 of 2" in log) for log in live] == [
            (True, False),
            (False, True),
        ]

        first, second = until(lambda: client.runs(job_id), lambda runs: runs[1:] and runs[1]["last_step"])
        assert (first["outcome"], first["cause"]) == ("lost", "hung")
        assert second["last_step"] > second["resumed_from_step"] >= 10
        crashing = slurm.ranks(second["slurm_job_id"])[1]
        resource.prlimit(crashing, resource.RLIMIT_CORE, (0, 0))
        os.kill(crashing, signal.SIGSEGV)
        error = client.wait(job_id, "failed")["error"]

    culprit = f"rank 1 on {first['nodes'][1]} was stopped by a signal"
    assert any(culprit in message for message in client.messages(job_id))
    for log in logs(first):
        assert "loop.py" in log.partition("The stack of each rank follows")[2]
    assert error["code"] == "training_failed"
    assert error["message"].endswith("Rank 1 was ended by signal 11 (Segmentation fault).")
    assert "peer" not in error["message"]
    assert [run["outcome"] for run in client.runs(job_id)] == ["lost", "error"]
    slurm.assert_nothing_left()


def test_a_job_needs_no_network_beyond_its_peers_and_no_writable_home(service, slurm, s3, hub, tmp_path):
    client, urls = service.client, [service.client.url, s3.url, hub.url]
    python = pythons.ReadyMade(tmp_path / "python", watch=urls)
    subprocess.run([python.executable, "-c", "pass"], check=True)
    [outside] = python.starts()
    assert outside["reaches"] == dict.fromkeys(urls, True) and outside["home_is_writable"]

    service.shares_tokenized_data = False
    with (
        isolation.cut_off(python) as executable,
        service.new_worker(slurm, profile={"python": {"executable": executable}}),
    ):
        job_id = client.wait(lessons.start(client, {"max_steps": 3}, compute=TWO_NODES))["id"]

    inside = python.starts()[1:]
    assert any("tunery_runtime.prepare" in start["command"] for start in inside)
    assert {start["rank"] for start in inside if "tunery_runtime.train" in start["command"]} == {0, 1}
    for start in inside:
        assert start["reaches"] == dict.fromkeys(urls, False) and not start["home_is_writable"], start
    assert client.steps(job_id) == [1, 2, 3]
    assert client.artifacts(job_id)["model/adapter_model.safetensors"]["bytes"] in s3.sizes(service.bucket)
