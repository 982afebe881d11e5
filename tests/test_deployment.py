"""docker-compose.yml and the systemd units."""

import configparser
import json
import os
import re
import stat
import subprocess
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import pytest

from harness import commands, compose, tuneryd
from harness.client import Client
from harness.prometheus import DEPLOY, query
from harness.waiting import until

EVERYTHING = ["--profile", "monitoring"]


class Project:
    def __init__(self, folder):
        self.folder = folder
        compose.copy_project(folder)
        self.new_env().check_returncode()
        self.secrets = dict(line.split("=") for line in (folder / ".env").read_text().splitlines())

    def new_env(self):
        return subprocess.run([self.folder / "deploy/compose/new-env"], capture_output=True, text=True)

    def config(self, *options):
        result = compose.config(self.folder, *options)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_no_secret_has_a_default_and_none_is_ever_replaced(project):
    file = project.folder / ".env"
    text = file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert project.new_env().returncode == 1 and file.read_text() == text
    assert len(set(project.secrets.values())) == len(project.secrets)
    for name in project.secrets:
        file.write_text(re.sub(f"{name}=.*", "", text))
        result = compose.config(project.folder)
        assert result.returncode != 0 and name in result.stderr and "new-env" in result.stderr


def test_services_are_unprivileged_checked_and_kept_apart(project):
    services = project.config(*EVERYTHING)["services"]
    assert set(services) - set(project.config()["services"]) == {"prometheus", "grafana"}
    for name, service in services.items():
        assert service["user"].partition(":")[0] not in ("0", "root"), name
        assert ("healthcheck" in service) == (service["restart"] != "no"), name
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", [])), name
        binds = [mount for mount in service.get("volumes", []) if mount["type"] == "bind"]
        assert all(Path(mount["source"]).exists() and mount["read_only"] for mount in binds), name
    worker = services["worker"]
    assert worker["user"] == compose.dockerfile("USER")
    assert [name for name, secret in project.secrets.items() if secret in str(worker)] == [
        "TUNERY_CLUSTER_TOKEN"
    ]
    neighbours = {name for name, other in services.items() if other["networks"].keys() & worker["networks"]}
    assert neighbours == {"worker", "api"}


def test_the_gpu_option_and_further_settings(project):
    (project.folder / "api.env").write_text("TUNERY_LOG_FORMAT=json\n")
    services = project.config("-f", "docker-compose.yml", "-f", "deploy/compose/gpu.yml")["services"]
    (device,) = services["worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert device["capabilities"] == ["gpu"]
    assert services["api"]["environment"]["TUNERY_LOG_FORMAT"] == "json"


def test_its_commands_and_settings_take_a_dataset_through_a_job_and_outlast_a_restart(project):
    with compose.Stack(project.config(*EVERYTHING), project.secrets) as stack:
        stack.up()
        containers, client = stack.containers, Client(stack.url("api"), project.secrets["TUNERY_ADMIN_KEY"])
        allowing = containers["api"].execute("tuneryd", "admin", "allow-own-code", "local", "--yes")
        assert allowing.returncode == 0, allowing.stderr

        # Large enough to be stored in parts.
        records = [{"text": f"{number} " + "word " * 200_000} for number in range(20)]
        dataset = client.upload(records)
        assert dataset.status == "processed", dataset.status_details
        job = commands.run(
            client, "wc -l < ${{inputs.data}} > outputs/lines", inputs={"data": {"file": dataset.id}}
        )
        until(lambda: query(stack.url("prometheus"), 'tunery_attempts_ended_total{outcome="completed"} > 0'))

        endpoint = f"http://127.0.0.1:{stack.ports['8333']}"
        unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED, proxies={})
        stranger = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", config=unsigned)
        with pytest.raises(botocore.exceptions.ClientError, match="AccessDenied"):
            stranger.list_objects_v2(Bucket="tunery")
        assert not containers["worker"].is_healthy(TUNERY_CLUSTER_TOKEN="another")

        for name in "worker", "api", "storage":
            containers[name].stop()
            assert name == "worker" or not containers[name].is_healthy()
        for name in "storage", "api", "register", "worker":
            containers[name].start()
        assert commands.artifact(client, job, "outputs/lines").strip() == "20"
        assert [(one["name"], one["is_default"]) for one in client.get("/v1/clusters")["data"]] == [
            ("local", True)
        ]


def test_a_cluster_is_never_given_a_short_token_anothers_or_a_second_one(service):
    def ensure(name, token):
        settings = {"DATABASE_URL": service.database_url, "TUNERY_CLUSTER_TOKEN": token}
        return tuneryd.run("admin", "ensure-cluster", name, **settings)

    assert "TUNERY_CLUSTER_TOKEN needs 32" in ensure("new", "short").stderr
    assert "hpc has this token" in ensure("new", service.token).stderr
    assert "rotate-cluster-token" in ensure("hpc", "t" * 32).stderr
    assert ensure("hpc", service.token).returncode == 0
    assert [cluster["name"] for cluster in service.client.get("/v1/clusters")["data"]] == ["hpc"]


@pytest.mark.parametrize(("name", "scope"), [("tunery", "--system"), ("tunery-worker@", "--user")])
def test_systemd_accepts_the_unit(name, scope, tmp_path):
    text = (DEPLOY / f"systemd/{name}.service").read_text()
    unit = tmp_path / f"{name.replace('@', '@hpc')}.service"
    unit.write_text(text.replace("/usr/local/bin/tuneryd", os.environ["TUNERYD"]))
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    result = subprocess.run(
        ["systemd-analyze", "verify", scope, unit], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr


def test_the_workers_unit_stops_the_worker_alone():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "systemd/tunery-worker@.service")
    assert unit["Service"]["KillMode"] == "process"
    assert "'exec tuneryd worker" in unit["Service"]["ExecStart"]
