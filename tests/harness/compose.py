"""docker-compose.yml as plain processes: its own commands and settings, with other hosts, ports and paths."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack
from graphlib import TopologicalSorter
from pathlib import Path

from harness import servers
from harness.ports import free_port
from harness.waiting import until

ROOT = Path(__file__).parents[2]
PORTS = ["3000", "5432", "8080", "8333", "8888", "9090", "9333", "9340"]
HOSTS = r"(?:0\.0\.0\.0|(?<=[/@\"])(?:api|postgres|prometheus|storage)(?=:\d))"


def copy_project(folder):
    """Away from any secrets and settings that the checkout holds."""
    shutil.copy(ROOT / "docker-compose.yml", folder)
    shutil.copytree(ROOT / "deploy", folder / "deploy")


def config(folder, *options):
    command = [Path(os.environ["TEST_COMPOSE"], "bin/docker-compose"), *options, "config", "--format=json"]
    env = {"HOME": str(folder), "PATH": os.environ["PATH"]}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def dockerfile(instruction):
    return re.findall(rf"^{instruction} (.*)", (ROOT / "Dockerfile").read_text(), re.M)[-1]


class Container:
    def __init__(self, stack, name):
        self.name, self._stack, self._spec = name, stack, stack.services[name]
        self._folder = stack.folder / name
        self._folder.mkdir()
        self._paths, self._process = {}, None
        self._mount()
        path = [stack.folder / "bin", os.environ["TEST_SERVERS"], Path(os.environ["TEST_COMPOSE"], "bin")]
        own = {name: self._local(value) for name, value in self._spec.get("environment", {}).items()}
        # The machine's own way to its package index stands in for the container's network.
        network = {name: value for name, value in os.environ.items() if re.match("UV_|SSL_CERT_", name)}
        path = os.pathsep.join(map(str, [*path, os.environ["PATH"]]))
        env = {**network, "PATH": path, "HOME": str(self._folder), "TMPDIR": str(self._folder), **own}
        self._options = {"env": env, "cwd": self._folder}
        self._command = self._words([*self._entrypoint(), *self._spec["command"]])
        if name == "postgres":
            self._initialize_database(env)

    def _mount(self):
        for secret in self._spec.get("secrets", []):
            file = self._paths[secret["target"]] = self._folder / secret["source"]
            file.write_text(
                self._stack.secrets[self._stack.config["secrets"][secret["source"]]["environment"]]
            )
        mounts = self._spec.get("volumes", [])
        for mount in mounts:
            self._paths[mount["target"]] = self._folder / Path(mount["source"]).name
        if "/var/cache/tunery" in self._paths:
            self._paths["/var/cache/tunery"] = Path(os.environ["TUNERY_CACHE_DIR"])
        for mount in mounts:
            source, place = Path(mount["source"]), self._paths[mount["target"]]
            if mount["type"] == "volume" or source.is_dir():
                place.mkdir(exist_ok=True)
            if mount["type"] == "bind":
                for file in source.iterdir() if source.is_dir() else [source]:
                    (place / file.relative_to(source)).write_text(self._local(file.read_text()))

    def _local(self, text):
        text = re.sub(HOSTS, "127.0.0.1", text.replace("$$", "$"))
        text = re.sub(r"(?<=[:=])\d{4}\b(?!\w|@)", lambda port: self._stack.ports.get(port[0], port[0]), text)
        targets = "|".join(map(re.escape, self._paths)) or "(?!)"
        return re.sub(rf"(?<![\w/])(?:{targets})\b", lambda target: str(self._paths[target[0]]), text)

    def _words(self, words):
        return [self._local(word) for word in words]

    def _entrypoint(self):
        of_images = {"tunery": json.loads(dockerfile("ENTRYPOINT")), "prom/prometheus": ["prometheus"]}
        return self._spec.get("entrypoint") or of_images.get(self._spec["image"].partition(":")[0], [])

    def _initialize_database(self, env):
        """What the image's entry point does on an empty volume."""
        (volume,) = self._paths.values()
        env["PGDATA"], env["PGHOST"] = str(volume / "data"), str(volume)
        (password := volume / "password").write_text(env["POSTGRES_PASSWORD"])
        if not os.geteuid():
            shutil.chown(volume, "nobody")
            self._options |= {"user": "nobody", "extra_groups": []}
        assert env["POSTGRES_USER"] == env["POSTGRES_DB"]
        flags = [
            "-U",
            env["POSTGRES_USER"],
            "-A",
            "scram-sha-256",
            f"--pwfile={password}",
            "-E",
            "UTF8",
            "-N",
        ]
        self._run(["initdb", *flags, "-c", f"unix_socket_directories={volume}"]).check_returncode()
        creation = f"CREATE DATABASE {env['POSTGRES_DB']}\n"
        self._run(["postgres", "--single", "postgres"], input=creation).check_returncode()

    def _run(self, command, **more):
        return subprocess.run(command, capture_output=True, text=True, timeout=120, **self._options, **more)

    def execute(self, *words, **variables):
        """`docker compose exec`."""
        return self._run(["env", *(f"{name}={value}" for name, value in variables.items()), *words])

    def is_healthy(self, **variables):
        kind, *words = self._words(self._spec["healthcheck"]["test"])
        return (
            self.execute(*(["sh", "-c"] if kind == "CMD-SHELL" else []), *words, **variables).returncode == 0
        )

    def log(self):
        return f"{self.name}: {(self._folder / 'log').read_text()[-3000:]}"

    def start(self):
        """Until it is healthy, or if it has no health check, until it has succeeded."""
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._options)
        if "healthcheck" in self._spec:
            until(lambda: self._process.poll() is not None or self.is_healthy())
            assert self._process.poll() is None, self.log()
        else:
            assert self._process.wait(timeout=120) == 0, self.log()

    def stop(self):
        # SeaweedFS takes longer over SIGTERM than Docker waits.
        how = {"postgres": signal.SIGINT, "storage": signal.SIGKILL}.get(self.name, signal.SIGTERM)
        if self._process:
            self._process.send_signal(how)
            self._process.wait(timeout=90)


class Stack(ExitStack):
    """Every service but Grafana, started in the order of their dependencies."""

    def __init__(self, config, secrets):
        super().__init__()
        self.config, self.secrets = config, secrets
        self.services = {name: spec for name, spec in config["services"].items() if name != "grafana"}
        self.ports = {port: str(free_port()) for port in PORTS}
        self.containers = {}

    def url(self, service):
        (port,) = self.services[service]["ports"]
        return f"http://127.0.0.1:{self.ports[str(port['target'])]}"

    def up(self):
        self.folder = self.enter_context(servers.short_folder())
        (self.folder / "bin").mkdir()
        (self.folder / "bin/tuneryd").symlink_to(os.environ["TUNERYD"])
        needs = {name: spec.get("depends_on", {}) for name, spec in self.services.items()}
        for name in TopologicalSorter(needs).static_order():
            container = self.containers[name] = Container(self, name)
            self.callback(container.stop)
            container.start()
