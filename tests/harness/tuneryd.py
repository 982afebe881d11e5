"""tuneryd as real processes: all in one, or the API and a Slurm worker apart."""

import os
import re
import secrets
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.client import Client
from harness.servers import free_port
from harness.waiting import until


def environment(**settings):
    """The tests' environment, less anything that would point tuneryd at the developer's own services."""
    foreign = re.compile("TUNERY_(?!CACHE_DIR)|AWS_|AZURE_|GOOGLE_|DATABASE_URL|SLURM|SBATCH|RUST_LOG")
    return {name: value for name, value in os.environ.items() if not foreign.match(name)} | settings


def run(*arguments, **settings):
    command = [os.environ["TUNERYD"], *map(str, arguments)]
    return subprocess.run(command, env=environment(**settings), capture_output=True, text=True, timeout=60)


class Process:
    def __init__(self, log, arguments, ready, **settings):
        self._log, self._arguments, self._ready, self._env = log, arguments, ready, environment(**settings)
        self._process = None

    def start(self):
        command = [os.environ["TUNERYD"], *map(str, self._arguments)]
        with self._log.open("a") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)
        self.pid = self._process.pid
        self.wait_for(self._ready)

    def output(self):
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def wait_for(self, pattern, timeout=300):
        until(self.output, lambda text: re.search(pattern, text) or self._process.poll() is not None, timeout)
        assert re.search(pattern, self.output()), self.output()

    def stop(self, how=signal.SIGTERM):
        self._process.send_signal(how)
        return self._process.wait(timeout=90)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()


def descendants(pid):
    """Each living descendant's command line, by id."""
    found = {}
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(OSError):
            for child in map(int, (thread / "children").read_text().split()):
                found[child] = Path(f"/proc/{child}/cmdline").read_text().replace("\0", " ")
                found |= descendants(child)
    return found


def processes(pid, word):
    return [child for child, line in descendants(pid).items() if word in line]


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def kill(*pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def api_process(folder, arguments, **settings):
    key, address = f"sk-{secrets.token_hex(16)}", f"127.0.0.1:{free_port()}"
    arguments = [*arguments, "--listen", address]
    process = Process(folder / "api.log", arguments, "is ready at", **{"TUNERY_ADMIN_KEY": key, **settings})
    return process, Client(f"http://{address}", key)


class Standalone:
    cluster = "local"

    def __init__(self, folder, *flags, **settings):
        self.data_dir = folder / "data"
        self.api, self.client = api_process(folder, ["up", "--data-dir", self.data_dir, *flags], **settings)


@contextmanager
def standalone(folder, *flags, **settings):
    setup = Standalone(folder, *flags, **settings)
    with setup.api:
        yield setup


class Apart:
    """The API on an external PostgreSQL and S3, with the cluster `hpc` registered."""

    cluster = "hpc"

    def __init__(self, folder, postgres, s3, **settings):
        self.folder, self.database_url = folder, postgres.new_database()
        self.bucket = f"tunery-{secrets.token_hex(4)}"
        self._hub = {name: value for name, value in settings.items() if name == "HF_ENDPOINT"}
        storage = {"TUNERY_STORAGE_URL": f"s3://{self.bucket}/objects", **s3.env}
        self.api, self.client = api_process(
            folder, ["serve"], DATABASE_URL=self.database_url, **storage, **settings
        )

    def admin(self, *arguments):
        result = run("admin", *arguments, DATABASE_URL=self.database_url)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def new_worker(self, slurm, name="worker", profile="", ready="the worker is connected", **settings):
        path = self.folder / f"{name}.toml"
        path.write_text(
            f'url = "{self.client.url}"\nwork_dir = "{self.folder / name} files"\n'
            'node_address = "127.0.0.1"\n'
            f"slurm.poll_seconds = 0.3\nslurm.file_grace_seconds = 3\n{profile}"
        )
        settings = {"TUNERY_CLUSTER_TOKEN": self.token, **slurm.env, **self._hub, **settings}
        return Process(self.folder / f"{name}.log", ["worker", "--profile", path], ready, **settings)


@contextmanager
def apart(folder, postgres, s3, **settings):
    setup = Apart(folder, postgres, s3, **settings)
    with setup.api:
        setup.token = setup.admin("add-cluster", setup.cluster, "--default")
        yield setup
