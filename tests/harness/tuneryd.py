"""tuneryd as real processes: all in one, or the API and a Slurm worker apart."""

import os
import re
import secrets
import signal
import subprocess
from contextlib import contextmanager
from functools import cache

from harness import profiles
from harness.client import Client
from harness.ports import free_port
from harness.process_tree import descendants, is_alive, kill, processes  # noqa: F401
from harness.waiting import until


def environment(**settings):
    """The tests' environment, less anything that would point tuneryd at the developer's own services."""
    foreign = re.compile("TUNERY_(?!CACHE_DIR)|AWS_|AZURE_|GOOGLE_|DATABASE_URL|SLURM|SBATCH|RUST_LOG")
    return {name: value for name, value in os.environ.items() if not foreign.match(name)} | settings


def run(*arguments, **settings):
    command = [os.environ["TUNERYD"], *map(str, arguments)]
    return subprocess.run(command, env=environment(**settings), capture_output=True, text=True, timeout=60)


@cache
def help_pages(*command):
    """The help of this command and of each below it, by their words."""
    pages = {command: (text := run(*command, "--help").stdout)}
    below = re.search(r"^Commands:\n(.*?)\n\n", text, re.M | re.S)
    for name in re.findall(r"^  (?!help)([\w-]+)", below[1] if below else "", re.M):
        pages |= help_pages(*command, name)
    return pages


class Process:
    def __init__(self, log, arguments, ready, account=None, **settings):
        self._log, self._arguments, self._ready, self._env = log, arguments, ready, environment(**settings)
        self._program = account.runnable(os.environ["TUNERYD"]) if account else os.environ["TUNERYD"]
        self._options = account.options if account else {}
        self.prefix, self._process = [], None

    def start(self):
        command = [*self.prefix, self._program, *map(str, self._arguments)]
        with self._log.open("a") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(command, env=self._env, stdout=log, stderr=log, **self._options)
        self.pid = self._process.pid
        self.wait_for(self._ready)

    def output(self):
        return self._log.read_bytes()[self._log_start :].decode(errors="replace")

    def wait_for(self, pattern, timeout=300):
        until(self.output, lambda text: re.search(pattern, text) or self._process.poll() is not None, timeout)
        assert re.search(pattern, self.output()), self.output()

    def send(self, number):
        self._process.send_signal(number)

    def stop(self, how=signal.SIGTERM):
        self.send(how)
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


def _link_folder(link, target):
    for folder in link.parent, target:
        folder.mkdir(exist_ok=True)
    if not link.exists():
        link.symlink_to(target)


class Apart:
    """The API on an external PostgreSQL and S3, with the cluster `hpc` registered."""

    cluster = "hpc"
    # With the tests before it, which spares each the seconds that tokenizing takes.
    shares_tokenized_data = True

    def __init__(self, folder, postgres, s3, **settings):
        self.folder, self.database_url = folder, postgres.new_database()
        self.bucket = f"tunery-{secrets.token_hex(4)}"
        self._hub = {name: value for name, value in settings.items() if name == "HF_ENDPOINT"}
        storage = {"TUNERY_STORAGE_URL": f"s3://{self.bucket}/objects", **s3.env}
        self._settings = {"DATABASE_URL": self.database_url, **storage, **settings}
        self.api, self.client = api_process(folder, ["serve"], **self._settings)

    def another_api(self, name="another"):
        """One more process on the same database and storage, and a client of it."""
        (folder := self.folder / name).mkdir()
        process, client = api_process(folder, ["serve"], **self._settings)
        return process, Client(client.url, self.client.key)

    def admin(self, *arguments):
        result = run("admin", *arguments, DATABASE_URL=self.database_url)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def new_worker(self, slurm, name="worker", profile=None, ready="the worker is connected", **settings):
        """Runs under the cluster's account. A setting of None is left out of its environment."""
        account = slurm.account
        folder = account.folder if account else self.folder
        defaults = {
            "url": self.client.url,
            "work_dir": folder / f"{name} files",
            "node_address": "127.0.0.1",
            "slurm": {"poll_seconds": 0.3, "file_grace_seconds": 3},
        }
        profile, path = profiles.merged(defaults, profile or {}), folder / f"{name}.toml"
        path.write_text(profiles.toml(profile))
        if self.shares_tokenized_data and not account and profile.get("work_dir") == defaults["work_dir"]:
            _link_folder(defaults["work_dir"] / "prepared", self.folder.parent / "prepared")
        env = {
            "TUNERY_CLUSTER_TOKEN": self.token,
            **slurm.env,
            **self._hub,
            **(account.env if account else {}),
        }
        settings = profiles.merged(env, settings)
        worker = Process(
            self.folder / f"{name}.log", ["worker", "--profile", path], ready, account, **settings
        )
        worker.profile_path, worker.work_dir, worker.settings = path, profile.get("work_dir"), settings
        return worker


@contextmanager
def apart(folder, postgres, s3, **settings):
    setup = Apart(folder, postgres, s3, **settings)
    with setup.api:
        setup.token = setup.admin("add-cluster", setup.cluster, "--default")
        yield setup
