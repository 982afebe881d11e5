"""The supervisor's side of the run folder (docs/run-folder.md). Nothing here ever creates that folder."""

from __future__ import annotations

import json
import os
import socket
import time
import uuid
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Iterator

from tunery_runtime.supervision import outputs
from tunery_runtime.supervision.endings import NO_ROOM, Ending, NodeError, disk_full, lost
from tunery_runtime.supervision.masking import Secrets
from tunery_runtime.supervision.shared_files import AppendOnly, Log, patiently

SPEC_VERSION = 1
LOOK_SECONDS = 0.25
# A file that is missing for a moment, as during a remount, has not been purged.
LOOKS_TO_CONFIRM_A_PURGE = 8
LISTED_OUTPUTS = 200
BALLAST_BYTES = 1 << 15


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


class RunFolder:
    def __init__(self, path: Path, node: int, launch: str) -> None:
        self.path = path
        self.node = node
        self.log = Log(path / "logs" / f"node-{node}.log")
        self.telemetry = AppendOnly(path / "telemetry" / f"node-{node}.jsonl")
        self.secrets = Secrets()
        self.output_folders = [path / "outputs"]
        self._keeps_any_outputs = False
        # What the last look found: the worker's files by name, and the other nodes' by index.
        self.orders: dict[str, str] = {}
        self.exits: dict[int, dict[str, Any]] = {}
        self.stalls: dict[int, dict[str, Any]] = {}
        self._launch = launch
        self._nodes = 1
        self._next_look = 0.0
        self._looks_without_claim = 0
        self._taken_over = False
        self._exit_draft = path / f".draft-exit-{node}"

    def claim(self) -> bool:
        """Whether this process is the one that runs this node of the attempt."""
        if patiently(lambda: self._create_once(self.path / "claim", self._launch)) != self._launch:
            return False
        # A requeued Slurm job comes back under the same launch name.
        process, own_claim = uuid.uuid4().hex, self.path / "rendezvous" / f"node-{self.node}"
        return patiently(lambda: self._create_once(own_claim, process)) == process

    def open(self) -> dict[str, Any]:
        """Make room for what this node will write, and return the spec."""
        return patiently(self._open)

    def look(self) -> bool:
        """Read what others have written, unless the last look was a moment ago."""
        if time.monotonic() < self._next_look:
            return False
        # A hiccup must not end the job: what was last read stands, and the next look tries again.
        self._look_at_claim()
        with suppress(OSError):
            # Listing first keeps NFS from remembering that a name was missing.
            for path in self.path.iterdir():
                if path.name in ("request", "save", "deadline"):
                    with suppress(OSError, ValueError):
                        self.orders[path.name] = _read(path)
        if self._nodes > 1:
            self._collect(self.path / "exit", "node-", self.exits)
            self._collect(self.path / "rendezvous", "stall-", self.stalls)
        self._next_look = time.monotonic() + LOOK_SECONDS
        return True

    def purged(self) -> Ending | None:
        if self._looks_without_claim < LOOKS_TO_CONFIRM_A_PURGE:
            return None
        return lost("purged", f"The files of the run folder {self.path} were removed while the attempt ran.")

    def purged_by_now(self) -> Ending | None:
        """Like `purged`, but waits to be sure."""
        self._look_at_claim()
        while 0 < self._looks_without_claim < LOOKS_TO_CONFIRM_A_PURGE:
            time.sleep(LOOK_SECONDS)
            self._look_at_claim()
        return self.purged()

    def full(self) -> Ending | None:
        error = self.log.no_room or self.telemetry.no_room
        return disk_full(self.path, error.strerror) if error else None

    def failure_elsewhere(self) -> Ending | None:
        for record in sorted(self.exits.values(), key=lambda record: record["cause"] == "peer"):
            if Ending(record["outcome"]).failed:
                how = record["cause"] or record["outcome"]
                return lost(
                    "peer", f"This node stopped because the attempt ended on {record['node']} ({how})."
                )
        return None

    def announce_master(self, address: str, port: int) -> None:
        self._publish(self.path / "rendezvous" / "master.json", {"address": address, "port": port})

    def master(self) -> tuple[str, int] | None:
        with suppress(OSError):
            for path in (self.path / "rendezvous").iterdir():
                if path.name == "master.json":
                    master = json.loads(path.read_bytes())
                    return master["address"], master["port"]
        return None

    def announce_stall(self, report: dict[str, Any]) -> None:
        self.stalls[self.node] = report
        with suppress(OSError):
            self._publish(self.path / "rendezvous" / f"stall-{self.node}.json", report)

    def record_exit(self, ending: Ending, started_at: float) -> None:
        self.log.close()
        self.telemetry.close()
        if self._taken_over:
            raise FileExistsError("another launch has claimed it")
        ending = ending._replace(message=ending.message and self.secrets.mask(ending.message))
        record = {**ending._asdict(), "node": node_name(), "started_at": started_at, "ended_at": time.time()}
        with suppress(OSError):
            record.update(self._left_behind(ending))
        try:
            patiently(lambda: self._write_exit(record))
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            # A file system that copies on write gives the room back only when the file goes.
            self._exit_draft.unlink(missing_ok=True)
            self._write_exit(record)
        self.exits[self.node] = record

    def _left_behind(self, ending: Ending) -> dict[str, Any]:
        """What the worker must see before it concludes, however late the file system shows it there."""
        roots = self.output_folders if self._keeps_any_outputs or ending.outcome == "completed" else []
        collected = (name for name, flaw in outputs.survey(self.path, roots) if flaw is None)
        saved = [
            path.parent.name[len("step-") :] for path in self.path.glob("checkpoints/step-*/manifest.json")
        ]
        return {
            "outputs": list(islice(collected, LISTED_OUTPUTS)),
            "checkpoint": max((int(step) for step in saved if step.isdecimal()), default=None),
        }

    def _open(self) -> dict[str, Any]:
        (self.path / "exit").mkdir(exist_ok=True)
        # The exit record is later written over this, and so needs no new room on a full disk.
        _overwrite(self._exit_draft, os.urandom(BALLAST_BYTES))
        spec: dict[str, Any] = json.loads((self.path / "spec.json").read_bytes())
        if spec["version"] != SPEC_VERSION:
            raise NodeError(f"spec.json has version {spec['version']}; this runtime reads {SPEC_VERSION}.")
        self._nodes = spec["nodes"]
        if spec["task"].get("kind") == "command":
            self.output_folders.append(Path(spec["task"]["working_dir"]) / "outputs")
            self._keeps_any_outputs = True
        for name in ("logs", "outputs", "telemetry"):
            (self.path / name).mkdir(exist_ok=True)
        self.log.write()
        return spec

    def _write_exit(self, record: dict[str, Any]) -> None:
        (self.path / "exit").mkdir(exist_ok=True)
        _overwrite(self._exit_draft, json.dumps(record).encode())
        self._exit_draft.replace(self.path / "exit" / f"node-{self.node}.json")

    def _look_at_claim(self) -> None:
        if self.purged():
            return
        try:
            self._taken_over = _read(self.path / "claim") != self._launch
            self._looks_without_claim = self._looks_without_claim + 1 if self._taken_over else 0
        except (FileNotFoundError, NotADirectoryError):
            self._looks_without_claim += 1
        except (OSError, ValueError):
            self._looks_without_claim = 0

    def _collect(self, folder: Path, prefix: str, found: dict[int, dict[str, Any]]) -> None:
        with suppress(OSError):
            for path in folder.glob(f"{prefix}*.json"):
                with suppress(OSError, ValueError):
                    if (node := int(path.stem[len(prefix) :])) not in found:
                        found[node] = json.loads(path.read_bytes())

    def _create_once(self, path: Path, text: str) -> str:
        """Create the file unless it exists, and return what it holds."""
        if not path.exists():
            # link() is atomic on NFS, but a repeated call can report a failure after succeeding,
            # so the content decides.
            with self._draft(path, text) as draft, suppress(FileExistsError):
                os.link(draft, path)
        return _read(path)

    def _publish(self, path: Path, value: object) -> None:
        def publish() -> None:
            with self._draft(path, json.dumps(value)) as draft:
                draft.replace(path)

        patiently(publish)

    @contextmanager
    def _draft(self, path: Path, text: str) -> Iterator[Path]:
        draft = self.path / f".draft-{uuid.uuid4().hex}"
        try:
            _overwrite(draft, text.encode())
            if path.parent != self.path:
                path.parent.mkdir(exist_ok=True)
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip()


def _overwrite(path: Path, data: bytes) -> None:
    """Write over the blocks that the file already has."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(data)
        file.truncate()
        os.fsync(file.fileno())
