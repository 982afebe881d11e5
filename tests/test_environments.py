"""Environments through the API: their versions, their builds beside the worker, and jobs that run in them."""

import os
import secrets
import threading
from pathlib import Path

import pytest

from harness import accounts, cluster, commands, containers, packages, pythons, sites, tuneryd
from harness.waiting import until


def define(client, **definition):
    return client.post("/v1/environments", **{"name": f"env{secrets.token_hex(4)}", **definition})


def start(client, environment, command="true", **more):
    return commands.start(client, command, environment=environment["name"], **more)


def output(client, environment, command, **more):
    """The log of a job that succeeds."""
    return client.log(client.wait(start(client, environment, command, **more))["id"])


def builds(client, environment):
    return client.every(f"/v1/environments/{environment['id']}/builds")


@pytest.fixture(scope="module")
def index():
    with packages.Index() as index:
        yield index


@pytest.fixture
def package(index):
    """The name of a package that no cache has seen. It has a command of the same name."""
    name = f"seed{secrets.token_hex(4)}"
    index.publish(name, "1.5", command=name)
    return name


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres, s3, shared_slurm, index):
    folder = tmp_path_factory.mktemp("environments")
    profile = sites.own_cache(folder) | {"pretend_gpus": True, "env": index.settings}
    # conda's packages are large, so they stay in the tests' own cache.
    profile["cache_dir"].mkdir()
    (profile["cache_dir"] / "conda").symlink_to(Path(os.environ["TUNERY_CACHE_DIR"], "conda"))
    with tuneryd.apart(folder, postgres, s3) as service, service.new_worker(shared_slurm, profile=profile):
        service.admin("allow-own-code", service.cluster, "--yes")
        service.cache = profile["cache_dir"]
        yield service
    shared_slurm.reset()


def test_a_name_gains_a_version_with_each_new_definition(site):
    client = site.client
    first, again, second = (define(client, name="vision", requirements=text) for text in ("a", "a", "b"))
    third = define(client, name="vision", requirements="b", python="3.12")

    assert again == first and [made["version"] for made in (first, second, third)] == [1, 2, 3]
    assert client.every("/v1/environments", name="vision") == [third, second, first]
    for reference, meant in {"vision": third, "vision@2": second, first["id"]: first}.items():
        assert client.get(f"/v1/environments/{reference}") == meant
    client.in_new_project().refusal(404, "GET", f"/v1/environments/{first['id']}")

    assert client.http.delete("/v1/environments/vision@3").is_success
    assert client.get("/v1/environments/vision") == second
    assert client.http.delete("/v1/environments/vision").is_success
    client.refusal(404, "GET", "/v1/environments/vision@1")


@pytest.mark.parametrize(
    "definition",
    [
        {},
        {"requirements": "a", "conda": "dependencies: []"},
        {"conda": "dependencies: []", "python": "3.11"},
        {"requirements": "a", "python": "--help"},
        {"image": "python:3.12"},
        {"name": "runtime", "requirements": "a"},
        {"name": "a@2", "requirements": "a"},
    ],
)
def test_a_definition_that_makes_no_sense_is_refused(site, definition):
    site.client.refusal(400, "POST", "/v1/environments", json={"name": "odd", **definition})


def test_two_jobs_share_one_build_and_hold_no_gpu_meanwhile(site, index, package, shared_slurm):
    client, environment = site.client, define(site.client, requirements=package)
    index.wheel(package, "1.5").gate = gate = threading.Event()
    command, compute = f'echo "Has $({package} {package})"', {"gpus_per_node": 1}
    jobs = [start(client, environment, command, compute=compute) for _ in range(2)]
    try:
        until(lambda: "".join(map(client.log, jobs)), lambda log: "Waiting for" in log and "Resolved" in log)
        assert not shared_slurm.live_jobs() and not any(map(client.runs, jobs))
        assert [client.job(job)["gpu_hours"] for job in jobs] == [0, 0]
    finally:
        gate.set()

    logs = [client.log(client.wait(job)["id"]) for job in jobs]
    assert all("Has 1.5" in log for log in logs)
    assert sorted(f"    {package} 1.5\n" in log for log in logs) == [False, True]
    [build] = builds(client, environment)
    assert (build["cluster"], build["status"]) == ("hpc", "ready") and f"    {package} 1.5\n" in build["log"]

    # Under another name it is the same environment, and the first build's log is not forgotten.
    asked = len(index.requests)
    assert "Has 1.5" in output(client, define(client, requirements=package), command)
    assert "Building" not in output(client, environment, command) and len(index.requests) == asked
    assert builds(client, environment) == [build]


def test_a_failed_build_is_explained_and_tried_again(site, index):
    client, name = site.client, f"late{secrets.token_hex(4)}"
    environment = define(client, requirements=name)
    job = client.wait(start(client, environment), "failed")

    assert job["error"]["code"] == "environment_failed" and client.outcomes(job["id"]) == [
        ("prepare", "error")
    ]
    assert "Check the packages' names" in job["error"]["message"] and name in job["error"]["message"]
    [build] = builds(client, environment)
    assert (build["status"], build["job_id"]) == ("failed", job["id"]) and "was not found" in build["log"]

    index.publish(name, "1.0")
    ahead = client.wait(start(client, environment, dry_run=True))
    assert client.outcomes(ahead["id"]) == [("prepare", "completed")]
    assert [build["status"] for build in builds(client, environment)] == ["ready"]


def test_a_purged_environment_is_built_again(site, package):
    client, environment = site.client, define(site.client, requirements=package)
    client.wait(start(client, environment, dry_run=True))
    # A purge goes by age, so it takes uv's copy too.
    purged = list(site.cache.glob(f"**/{package}/cli.py"))
    assert len(purged) == 2
    for path in purged:
        path.unlink()

    assert "Has 1.5" in output(client, environment, f'echo "Has $({package} {package})"')


def test_an_environment_whose_interpreter_is_gone_is_built_again(site, package):
    client, environment = site.client, define(site.client, requirements=package)
    client.wait(start(client, environment, dry_run=True))
    [folder] = (path.parents[3] for path in site.cache.glob(f"envs/*/lib/*/site-packages/{package}"))
    (folder / "bin/python").unlink()
    (folder / "bin/python").symlink_to(folder / "upgraded-away")

    job = client.wait(start(client, environment, f'echo "Has $({package} {package})"'))["id"]
    assert "Has 1.5" in client.log(job) and [build["job_id"] for build in builds(client, environment)] == [
        job
    ]


def test_extra_packages_lie_on_top_of_the_runtime(site, package):
    program = f"import {package}, safetensors; print('Has', {package}.VERSION, safetensors.__file__)"
    log = output(
        site.client, define(site.client, extra_packages=[package, "torch"]), f'python -c "{program}"'
    )
    assert f"Has 1.5 {pythons.PACKAGES}/safetensors" in log
    assert f"on top of the runtime:\n    {package} 1.5\n==>" in log


def test_a_job_logs_and_saves_from_conda_on_python_3_8(site, package):
    client = site.client
    file = f"dependencies: [python=3.8, pip: [{package}]]\nvariables: {{SOIL: loam, LIGHT: low}}"
    program = f"""
import os, sys, {package}
from tunery import job
job.log(step=1, loss=0.5)
with job.checkpoint(1) as folder:
    (folder / 'state').write_text('saved')
print('Has', sys.version[:4], os.environ['SOIL'], os.environ['LIGHT'])
"""
    job = start(client, define(client, conda=file), f'python -c "{program}"', env={"LIGHT": "full"})

    assert "Has 3.8. loam full" in client.log(client.wait(job)["id"])
    assert [point["data"]["loss"] for point in client.metrics(job)] == [0.5]
    assert [saved["step_number"] for saved in client.every(f"/v1/jobs/{job}/checkpoints")] == [1]


def test_building_needs_the_permission_for_own_code(site, index, package):
    client, environment = site.client, define(site.client, requirements=package)
    site.admin("allow-own-code", site.cluster, "--off")
    try:
        request = {"command": "true", "environment": environment["name"], "dry_run": True}
        assert client.refusal(403, "POST", "/v1/jobs", json=request)["code"] == "own_code_not_allowed"
    finally:
        site.admin("allow-own-code", site.cluster, "--yes")
    assert not builds(client, environment) and f"/simple/{package}/" not in index.paths()


def test_an_image_is_refused_where_no_containers_run(site):
    environment = define(site.client, image="docker://registry.invalid/a:1")
    request = {"command": "true", "environment": environment["name"]}
    assert "container" in site.client.refusal(400, "POST", "/v1/jobs", json=request)["message"]


def test_jobs_run_in_apptainer_images_as_an_ordinary_user(service):
    client = service.client
    with (
        accounts.unprivileged() as account,
        cluster.slurm(nodes=1, account=account) as slurm,
        packages.Registry() as registry,
    ):
        images, path = account.folder / "images", f"{os.defpath}:{containers.APPTAINER.parent}"
        bare = containers.build_image(images / "bare")
        address = registry.publish("garden", packages.image_with_python(images / "garden"))
        profile = {
            "python": {
                "executable": pythons.ReadyMade(account.folder / "python", account=account).executable
            },
            "readable_folders": [images],
            # Mounting a .sif takes FUSE, which not every machine offers.
            "env": {"APPTAINER_NOHTTPS": "true", "APPTAINER_UNSQUASH": "true"},
            "slurm": {
                "container": {"runtime": "apptainer", "options": ["--unsquash"]},
                "setup": [f"export PATH={path}"],
            },
        }
        with service.new_worker(slurm, profile=profile, PATH=f"{os.environ['PATH']}:{path}"):
            service.admin("allow-own-code", service.cluster, "--yes")
            sites.cluster_when(client, "online")
            command = (
                "test -e /tunery-test-image && python3 -c 'from tunery import job; job.log(step=1, a=2)'"
            )
            pulled, without_python = (
                start(client, define(client, image=str(i)), command) for i in (address, bare)
            )
            client.wait(pulled)
            error = client.wait(without_python, "failed")["error"]
        slurm.assert_nothing_left()

    assert f"Pulling {address}" in client.log(pulled) and "not checked" not in client.log(pulled)
    assert [point["data"]["a"] for point in client.metrics(pulled)] == [2]
    assert error["code"] == "environment_failed" and "has no `python3`" in error["message"]
