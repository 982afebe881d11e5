"""A worker, a service and a database that are not all of one release."""

import pytest

from harness import commands, lessons, sites, skew
from harness.backups import Place, succeeds
from harness.waiting import until

# It reads the runtime's files only once it is let go.
WAITING = """
import pathlib, sys, time

print("waiting", flush=True)
while not pathlib.Path(sys.argv[1]).exists():
    time.sleep(0.1)
from tunery import job

job.log(1, train_loss=1.0)
with job.checkpoint(1) as folder:
    (folder / "state").write_text("saved")
"""


def start_waiting(service, gate, **request):
    commands.allow(service.client, service.cluster)
    job = commands.start(service.client, f"python main.py {gate}", {"main.py": WAITING}, **request)
    commands.until_logged(service.client, job, "waiting")
    return job


def assert_undisturbed(client, job):
    client.wait(job)
    assert [run["outcome"] for run in client.runs(job)] == ["completed"]
    assert client.losses(job) == [(1, 1.0)]


def test_new_fields_are_ignored_and_another_protocol_is_refused_in_words_and_fails_no_job(
    service, slurm, tmp_path
):
    client, gate = service.client, tmp_path / "gate"
    with skew.Relay(client.url) as relay, service.new_worker(slurm, profile={"url": relay.url}) as worker:
        sites.cluster_when(client, "online")
        job = start_waiting(service, gate, distribution={"type": "pytorch"})
        relay.protocol = "99"
        gate.touch()
        worker.wait_for("speaks protocol 99.*upgrade the service")
        assert "upgrade the service" in sites.cluster_when(client, "offline")["status_detail"]
        sites.detail(client, job, "upgrade the service")
        relay.protocol = "0"
        until(lambda: "upgrade the worker" in str(client.get("/v1/clusters/hpc")["status_detail"]))
        relay.protocol = None
        assert_undisturbed(client, job)
        assert sites.cluster_when(client, "online")["status_detail"] is None
        assert relay.protocols_seen == {"1"}

        stray = {"Authorization": f"Bearer {service.token}", "tunery-worker": "a.b", "tunery-protocol": "99"}
        assert (
            client.refusal(409, "GET", "/worker/v1/identity", headers=stray)["code"] == "worker_incompatible"
        )
        assert client.get("/v1/clusters/hpc")["status"] == "online", "another worker is serving it"


def test_an_older_build_leaves_a_newer_schema_alone(tmp_path, postgres):
    place = Place(tmp_path, postgres)
    succeeds("migrate", **place.settings)
    place.sql("INSERT INTO _sqlx_migrations VALUES (9999, 'later', now(), true, '', 0)")
    for command in (
        ["serve", "--listen", "127.0.0.1:0"],
        ["migrate"],
        ["admin", "backup", tmp_path / "backup"],
    ):
        assert "from a newer tuneryd: it has had migration 9999" in place.refusal(*command)


@pytest.fixture
def workers(service, slurm, tmp_path, monkeypatch):
    """This build's worker and the next one's, on one work folder and one cache."""

    def both(**profile):
        service.shares_tokenized_data, profile = False, sites.own_cache(tmp_path) | profile
        old = service.new_worker(slurm, profile=profile)
        build = skew.another_build(tmp_path)
        with monkeypatch.context() as patch:
            patch.setenv("TUNERYD", str(build))
            new = service.new_worker(slurm, profile=profile)
        return old, new

    yield both
    (tmp_path / "tuneryd-next").unlink(missing_ok=True)


def test_a_running_job_keeps_its_runtime_through_an_upgrade_of_the_worker(service, workers, tmp_path):
    client, gate = service.client, tmp_path / "gate"
    old, new = workers(retention={"cache_days": 5 / 86400})

    def runtimes():
        return {path for path in (tmp_path / "cache/runtime").iterdir() if path.is_dir()}

    with old:
        sites.cluster_when(client, "online")
        job = start_waiting(service, gate)
    before = runtimes()
    with new:
        later = commands.run(client, "echo $PYTHONPATH")
        assert "cache/runtime/" in client.log(later) and not any(
            str(path) in client.log(later) for path in before
        )
        # The new runtime was used last, so by age alone the old one would have gone first.
        until(lambda: runtimes() <= before)
        gate.touch()
        assert_undisturbed(client, job)


def test_what_the_old_runtime_tokenized_is_not_taken_for_the_new_ones(service, slurm, workers):
    client = service.client
    old, new = workers(slurm={"prepare_partition": "cpu", **sites.HELD["slurm"]})

    def prepare():
        job = lessons.start(client, dry_run=True)
        return job, until(lambda: [a["slurm_job_id"] for a in client.attempts(job) if a["slurm_job_id"]])[0]

    def finish(job, slurm_id):
        sites.release(slurm, slurm_id)
        client.wait(job)
        assert client.outcomes(job) == [("prepare", "completed")]
        return [path for path in (new.work_dir / "prepared").iterdir() if path.is_dir()]

    with old:
        begun = prepare()
    with new:
        assert len(finish(*begun)) == 1
        assert len(finish(*prepare())) == 2
