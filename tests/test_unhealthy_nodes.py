"""What the nodes of a real Slurm say about themselves, and what follows from it."""

import shlex

import pytest

from harness import lessons, receiver, tuneryd
from harness.held_ranks import HeldRanks
from harness.waiting import until
from nvidia_stand_in import Driver

MIB = 1 << 20
FAULT = "the fan has stopped"


class SiteCheck:
    """A site's own health script, which fails on the nodes that it is told to."""

    def __init__(self, folder):
        self._folder = folder
        self.profile = {
            "health": {"script": f"! cat {shlex.quote(str(folder))}/$SLURMD_NODENAME 2>/dev/null"}
        }

    def fail_on(self, node):
        (self._folder / node).write_text(FAULT)

    def pass_on(self, node):
        (self._folder / node).unlink()


@pytest.fixture
def service(tmp_path, postgres, s3, hub):
    with tuneryd.apart(tmp_path, postgres, s3, HF_ENDPOINT=hub.url, **receiver.SETTINGS) as setup:
        yield setup


@pytest.fixture
def webhook(service):
    with receiver.Receiver() as running:
        yield receiver.Endpoint(service.client, running)


@pytest.fixture
def check(tmp_path):
    return SiteCheck(tmp_path)


@pytest.fixture
def held(tmp_path, slurm):
    return HeldRanks(tmp_path / "held", slurm)


@pytest.fixture
def driver(tmp_path):
    driver = Driver(tmp_path / "driver")
    driver.profile = {"slurm": {"setup": [f"export PATH={shlex.quote(str(driver.folder))}:$PATH"]}}
    return driver


def excluded(client):
    return {node["name"]: node["reason"] for node in client.get("/v1/clusters/hpc")["excluded_nodes"]}


def complaint(client, job_id):
    [message] = [message for message in client.messages(job_id) if "is avoided for" in message]
    return message


def test_a_node_that_fails_its_check_is_named_and_avoided_by_this_job_and_the_next(
    service, slurm, check, held, webhook
):
    client = service.client
    check.fail_on("n1")
    with service.new_worker(slurm, profile=check.profile | held.profile):
        job_id = lessons.start(client, {"max_steps": 2})
        assert held.wait(client, job_id)["nodes"] != ["n1"]
        later = lessons.start(client)
        assert "#SBATCH --exclude=n1\n" in held.wait(client, later)["script"]
        client.openai.fine_tuning.jobs.cancel(later)
        held.release()
        client.wait(job_id)

    failed, _ = client.runs(job_id)
    assert (failed["nodes"], failed["outcome"], failed["cause"]) == (["n1"], "node_failure", "unhealthy_node")
    said = complaint(client, job_id)
    assert "n1 failed its health check" in said and FAULT in said and "drained" not in said
    assert list(excluded(client)) == ["n1"] and FAULT in excluded(client)["n1"]
    assert slurm.node_states()["n1"] == "idle"
    assert len(client.runs(later)) == 1

    [node] = webhook.wait("cluster.node_unhealthy")
    assert (node["cluster"], node["node"], node["drained"]) == ("hpc", "n1", False) and FAULT in node[
        "message"
    ]
    [interruption] = webhook.wait("fine_tuning.job.interrupted")
    assert (interruption["id"], interruption["cause"]) == (job_id, "unhealthy_node")


@pytest.mark.parametrize("drain", [False, True], ids=["excluded", "drained"])
def test_a_job_with_too_few_healthy_nodes_waits_until_one_is_readmitted(service, slurm, check, held, drain):
    def shown_reason():
        return next(
            node["reason"] for node in client.get("/v1/clusters/hpc")["nodes"] if node["name"] == "n2"
        )

    client = service.client
    check.fail_on("n2")
    profile = check.profile | held.profile | {"unhealthy_nodes": {"drain": drain}}
    with service.new_worker(slurm, profile=profile):
        job_id = lessons.start(client, compute={"nodes": 3, "cpus_per_node": 1})
        job = until(lambda: client.job(job_id), lambda job: job["error"] or "healthy" in job["status_detail"])
        assert job["status"] == "queued", job
        assert "Waiting for healthy nodes: too few are left without n2" in job["status_detail"]
        assert list(excluded(client)) == ["n2"]
        assert ("It has been drained" in complaint(client, job_id)) == drain
        assert slurm.node_states()["n2"] == ("drained" if drain else "idle")

        check.pass_on("n2")
        if drain:
            reason = until(shown_reason)
            assert reason.startswith("tunery: ") and FAULT in reason
            slurm.run("scontrol", "update", "NodeName=n2", "State=RESUME")
        assert client.post("/v1/clusters/hpc", readmit_nodes=["n2"])["excluded_nodes"] == []
        assert held.wait(client, job_id, ranks=3)["nodes"] == ["n1", "n2", "n3"]
        assert [run["outcome"] for run in client.runs(job_id)] == ["node_failure", None]


def test_an_exclusion_ends_by_itself(service, slurm, check, held):
    client = service.client
    check.fail_on("c1")
    profile = check.profile | held.profile | {"unhealthy_nodes": {"exclude_minutes": 0.1}}
    with service.new_worker(slurm, profile=profile):
        job_id = lessons.start(client, compute={"partition": "cpu", "cpus_per_node": 1})
        until(lambda: ("run", "node_failure") in client.outcomes(job_id))
        check.pass_on("c1")
        assert held.wait(client, job_id)["nodes"] == ["c1"]
    assert excluded(client) == {}


def test_a_node_with_an_ecc_error_is_left_for_one_whose_gpus_are_sound(service, slurm, driver, held):
    client = service.client
    driver.set(node="n1", faults={1: {"ecc.errors.uncorrected.volatile.total": "2"}})
    with service.new_worker(slurm, profile=driver.profile | held.profile):
        job_id = lessons.start(client, compute={"gpus_per_node": 2, "cpus_per_node": 1})
        sound = held.wait(client, job_id, ranks=2)
        until(lambda: client.log(job_id, attempt=sound["number"]), lambda log: "check ecc: passed" in log)

    failed, _ = client.runs(job_id)
    assert failed["nodes"] == ["n1"] != sound["nodes"]
    assert "Health check ecc: failed, GPU 1" in client.log(job_id, attempt=failed["number"])
    assert "n1" in complaint(client, job_id) and "GPU 1" in complaint(client, job_id)
    assert list(excluded(client)) == ["n1"]


def test_telemetry_shows_each_node_and_only_the_jobs_own_gpus(service, slurm, driver):
    def busy_samples():
        points = client.metrics(job_id, type="system")
        return {point["node"]: point for point in points if point["data"]["cpu_percent"] > 0}

    def gpu(index, **differences):
        return {
            "index": index,
            "utilization_percent": 90 + index,
            "memory_bytes": 30000 * MIB,
            "memory_total_bytes": 40960 * MIB,
            "power_watts": 312.5,
            "temperature_celsius": 61,
        } | differences

    client = service.client
    driver.set(node="n2", faults={1: {"temperature.gpu": "83", "power.draw": "[N/A]"}})
    other = slurm.submit("sleep 600", "--nodelist=n1", "--gres=gpu:3")
    until(lambda: slurm.field(other, "State") == "RUNNING")
    profile = {"pretend_gpus": True, "telemetry_seconds": 0.5}
    with service.new_worker(
        slurm, profile=profile | {"slurm": driver.profile["slurm"] | {"exclude": ["n3"]}}
    ):
        job_id = lessons.start(client, compute={"nodes": 2, "gpus_per_node": 2, "cpus_per_node": 1})
        samples = until(busy_samples, lambda samples: len(samples) == 2)
        client.openai.fine_tuning.jobs.cancel(job_id)

    [run] = client.runs(job_id)
    for index, name in enumerate(run["nodes"]):
        assert (samples[index]["attempt"], samples[index]["data"]["node"]) == (run["number"], name)
        assert samples[index]["data"]["memory_bytes"] > 10 * MIB
    assert samples[0]["data"]["gpus"] == [gpu(3), gpu(4)]
    assert samples[1]["data"]["gpus"] == [gpu(0), gpu(1, temperature_celsius=83, power_watts=None)]


def test_a_check_that_fails_everywhere_drains_no_more_nodes_than_the_profile_allows(
    service, slurm, check, held
):
    client = service.client
    for node in "n1", "n2", "n3":
        check.fail_on(node)
    profile = check.profile | held.profile | {"unhealthy_nodes": {"drain": True, "max_drained": 1}}
    with service.new_worker(slurm, profile=profile):
        job_id = lessons.start(client)
        until(lambda: list(excluded(client)) == ["n1", "n2", "n3"])
        assert client.job(job_id)["status"] == "queued"
    assert sum(state.startswith("drain") for state in slurm.node_states().values()) == 1
