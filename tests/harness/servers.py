"""PostgreSQL, MinIO and Slurm, each in a folder of its own."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions

from harness.waiting import until

CLUSTER_SCRIPT = Path(__file__).parent.parent / "cluster.sh"


def program(name):
    return str(Path(os.environ["TEST_SERVERS"]) / name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def short_folder():
    """Outside pytest's folder, which is too deep for socket paths and closed to other accounts."""
    with tempfile.TemporaryDirectory(prefix="tunery-test-") as folder:
        Path(folder).chmod(0o711)
        yield Path(folder)


@contextmanager
def running(command, stop=signal.SIGTERM, **options):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        process.send_signal(stop)
        process.wait()


class Postgres:
    def __init__(self, port, password):
        self._server = f"postgres://test:{password}@127.0.0.1:{port}"
        self.admin_url = f"{self._server}/postgres"

    def new_database(self):
        name = f"test_{secrets.token_hex(6)}"
        sql(self.admin_url, f"CREATE DATABASE {name}")
        return f"{self._server}/{name}"


def sql(url, statement):
    return subprocess.check_output([program("psql"), "-XAtc", statement, url], text=True).strip()


@contextmanager
def postgres():
    account = {} if os.geteuid() else {"user": "nobody", "extra_groups": []}
    with short_folder() as folder:
        password, port = secrets.token_hex(8), free_port()
        (folder / "password").write_text(password)
        if account:
            shutil.chown(folder, "nobody")
        initdb = [program("initdb"), "-D", "data", "-U", "test", "-A", "scram-sha-256", "--pwfile=password"]
        subprocess.run([*initdb, "-E", "UTF8", "-N"], cwd=folder, check=True, capture_output=True, **account)
        server = [program("postgres"), "-D", "data", "-p", str(port), "-h", "127.0.0.1", "-k", "", "-F"]
        with running(server, signal.SIGINT, cwd=folder, **account):
            ready = [program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port)]
            until(lambda: subprocess.run(ready).returncode == 0, timeout=60)
            yield Postgres(port, password)


class S3:
    def __init__(self, port, secret):
        endpoint = f"http://127.0.0.1:{port}"
        self.env = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": secret,
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=endpoint,
            aws_access_key_id="test",
            aws_secret_access_key=secret,
            region_name="us-east-1",
            config=botocore.config.Config(retries={"max_attempts": 0}, proxies={}),
        )

    def answers(self):
        try:
            return bool(self.client.list_buckets())
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False

    def sizes(self, bucket):
        return [item["Size"] for item in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])]


@contextmanager
def minio():
    with short_folder() as folder:
        port, secret = free_port(), secrets.token_hex(12)
        quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        env = {"HOME": str(folder), "MINIO_ROOT_USER": "test", "MINIO_ROOT_PASSWORD": secret, **quiet}
        with running(
            [program("minio"), "server", "--address", f"127.0.0.1:{port}", folder / "data"], env=env
        ):
            s3 = S3(port, secret)
            until(s3.answers, timeout=60)
            yield s3


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command):
        return subprocess.check_output(command, env={**os.environ, **self.env}, text=True)

    def live_jobs(self):
        """The state of each job that is queued or holds an allocation, by id."""
        return dict(line.split() for line in self.run("squeue", "-h", "-o", "%i %T").splitlines())

    def count_jobs_of(self, owner_id):
        return self.run("squeue", "-h", "-t", "all", "-o", "%k").split().count(owner_id)


@contextmanager
def slurm():
    with short_folder() as folder:
        subprocess.run([CLUSTER_SCRIPT, "start", folder], check=True, stdout=subprocess.DEVNULL)
        try:
            yield Slurm(folder)
        finally:
            subprocess.run([CLUSTER_SCRIPT, "stop", folder], check=True)
