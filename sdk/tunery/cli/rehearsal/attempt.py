"""One start of the command, with the run folder and node folder that `tunery.job` expects."""

from __future__ import annotations

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tunery.cli.rehearsal.stage import Stage

#: How long the processes have to end after TERM.
STOP_SECONDS = 5


@dataclass
class Checkpoint:
    folder: Path
    step: int
    life_state: int
    files: int
    bytes: int


class Attempt:
    def __init__(self, number: int, scratch: Path, resume: Checkpoint | None) -> None:
        self.number, self.resume = number, resume
        self.run_folder, self._node_folder = scratch / f"attempt-{number}", scratch / f"node-{number}"
        #: By the wall clock, as the events' times are.
        self.started_at = self.ended_at = time.time()
        self.requested_at: float | None = None
        #: Each logged step with its time, and each saved one.
        self.logged: list[tuple[int, float]] = []
        self.saved: list[tuple[int, float]] = []
        #: The rank and status of the first process that failed by itself.
        self.failure: tuple[int, int] | None = None
        #: Whether all processes ended by themselves, with 0.
        self.exited = False
        self._processes: list[subprocess.Popen[bytes]] = []
        self._events_read = 0

    def start(self, stage: Stage, life_state: int | None, output: int) -> None:
        self.run_folder.mkdir()
        self._node_folder.mkdir()
        env = {
            **stage.env,
            "TUNERY_RUN_FOLDER": str(self.run_folder),
            "TUNERY_NODE_FOLDER": str(self._node_folder),
            "TUNERY_RESUME_DIR": str(self.resume.folder) if self.resume else "",
            "TUNERY_LIFE_STATE": str(life_state or 0),
        }
        if stage.distributed:
            env.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(stage.processes)))
            env.update(
                GROUP_RANK="0", GROUP_WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=_free_port()
            )
            env.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        for rank in range(stage.processes):
            self._processes.append(
                subprocess.Popen(
                    [shutil.which("bash") or "sh", "-c", stage.command],
                    cwd=stage.working_dir,
                    env={**env, "RANK": str(rank), "LOCAL_RANK": str(rank)} if stage.distributed else env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    start_new_session=True,
                )
            )

    def request_suspend(self) -> None:
        self.requested_at = time.time()
        (self._node_folder / "suspend-requested").touch()

    def poll(self) -> tuple[bool, list[str]]:
        """Whether it has ended, and the script's new messages."""
        statuses = [process.poll() for process in self._processes]
        self.failure = next(((rank, status) for rank, status in enumerate(statuses) if status), None)
        self.exited = all(status == 0 for status in statuses)
        self.ended_at = time.time()
        return self.exited or self.failure is not None, self._read_events()

    def stop(self) -> None:
        """End the processes and their descendants. TERM comes first, since a launcher must pass it on."""
        try:
            self._signal(signal.SIGTERM)
            deadline = time.monotonic() + STOP_SECONDS
            while self._signal(0) and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            self._signal(signal.SIGKILL)

    def has(self, flag: str) -> bool:
        """Whether a process has left such a file in the node folder. The flag is a pattern."""
        return any(self._node_folder.glob(flag))

    def reason(self) -> str | None:
        """What the script gave `job.fail`."""
        paths = sorted(self._node_folder.glob("failure-*"))
        return paths[0].read_text(encoding="utf-8") if paths else None

    def checkpoint(self) -> Checkpoint | None:
        """The newest that this attempt has committed."""
        found = []
        for path in self.run_folder.glob("checkpoints/step-*/manifest.json"):
            manifest = json.loads(path.read_bytes())
            sizes = [file["bytes"] for file in manifest["files"]]
            found.append(
                Checkpoint(path.parent, manifest["step"], manifest["life_state"], len(sizes), sum(sizes))
            )
        return max(found, key=lambda one: one.step, default=None)

    def _signal(self, number: int) -> bool:
        """Whether any process was left to get it."""
        reached = False
        for process in self._processes:
            process.poll()
            # macOS refuses a group that holds only zombies.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)
                reached = True
        return reached

    def _read_events(self) -> list[str]:
        messages = []
        with suppress(FileNotFoundError), (self.run_folder / "events.jsonl").open("rb") as file:
            file.seek(self._events_read)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._events_read += len(line)
                # Processes that all take themselves for rank 0 can garble a line.
                with suppress(ValueError):
                    event = json.loads(line)
                    if event["type"] in ("metrics", "saved"):
                        steps = self.logged if event["type"] == "metrics" else self.saved
                        steps.append((event["step"], event["time"]))
                    elif event["type"] == "message":
                        messages.append(event["message"])
        return messages


def _free_port() -> str:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])
