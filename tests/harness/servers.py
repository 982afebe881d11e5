"""PostgreSQL and MinIO, each in a folder of its own."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions

from harness import process_tree
from harness.ports import free_port
from harness.waiting import until


def program(name):
    return str(Path(os.environ["TEST_SERVERS"]) / name)


@contextmanager
def short_folder():
    """Outside pytest's folder, which is too deep for socket paths and closed to other accounts."""
    with tempfile.TemporaryDirectory(prefix="tunery-test-") as folder:
        Path(folder).chmod(0o711)
        yield Path(folder)


class Server:
    """A process that can be killed, and started again on the same port and data. Subclasses add `answers`."""

    stop_signal = signal.SIGTERM

    def __init__(self, command, **options):
        self._command = command
        self._options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}

    def start(self):
        self.process = subprocess.Popen(self._command, **self._options)
        until(lambda: self.process.poll() is not None or self.answers(), timeout=60)
        assert self.process.poll() is None, f"{self._command[0]} ended with {self.process.returncode}"

    def kill(self):
        self.process.send_signal(signal.SIGSTOP)
        children = process_tree.descendants(self.process.pid)
        process_tree.kill(*children, self.process.pid)
        self.process.wait()
        until(lambda: not any(map(process_tree.is_alive, children)))

    @contextmanager
    def outage(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.send_signal(self.stop_signal)
        self.process.wait()


class Postgres(Server):
    stop_signal = signal.SIGINT

    def __init__(self, folder, durable=False):
        account = {} if os.geteuid() else {"user": "nobody", "extra_groups": []}
        password, self._port = secrets.token_hex(8), str(free_port())
        (folder / "password").write_text(password)
        if account:
            shutil.chown(folder, "nobody")
        initdb = [program("initdb"), "-D", "data", "-U", "test", "-A", "scram-sha-256", "--pwfile=password"]
        if not durable:
            # An unoptimised client would spend longer on each login than on most tests' queries.
            initdb += ["-c", "scram_iterations=1"]
        subprocess.run([*initdb, "-E", "UTF8", "-N"], cwd=folder, check=True, capture_output=True, **account)
        server = [program("postgres"), "-D", "data", "-p", self._port, "-h", "127.0.0.1", "-k", ""]
        super().__init__(server if durable else [*server, "-F"], cwd=folder, **account)
        self._server = f"postgres://test:{password}@127.0.0.1:{self._port}"
        self.admin_url = f"{self._server}/postgres"

    def answers(self):
        return (
            subprocess.run([program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", self._port]).returncode == 0
        )

    def new_database(self):
        name = f"test_{secrets.token_hex(6)}"
        sql(self.admin_url, f"CREATE DATABASE {name}")
        return f"{self._server}/{name}"


def sql(url, statement):
    return subprocess.check_output([program("psql"), "-XAtc", statement, url], text=True).strip()


@contextmanager
def postgres(durable=False):
    with short_folder() as folder, Postgres(folder, durable) as server:
        yield server


class S3(Server):
    def __init__(self, folder):
        address, secret = f"127.0.0.1:{free_port()}", secrets.token_hex(12)
        quiet = dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
        env = {"HOME": str(folder), "MINIO_ROOT_USER": "test", "MINIO_ROOT_PASSWORD": secret, **quiet}
        super().__init__([program("minio"), "server", "--address", address, folder / "data"], env=env)
        self.url = f"http://{address}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": secret,
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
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

    def unfinished(self, bucket):
        """The keys of its multipart uploads. MinIO lists every bucket's, but finds only this one's parts."""

        def is_here(upload):
            try:
                return self.client.list_parts(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])
            except self.client.exceptions.NoSuchUpload:
                return False

        listed = self.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
        return [upload["Key"] for upload in listed if is_here(upload)]

    def sizes(self, bucket):
        return [item["Size"] for item in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])]


@contextmanager
def minio():
    with short_folder() as folder, S3(folder) as server:
        yield server
