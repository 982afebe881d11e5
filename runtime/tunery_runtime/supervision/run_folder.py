"""The supervisor's side of the run folder (docs/run-folder.md)."""

from __future__ import annotations

import json
import os
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Iterator, NamedTuple

SPEC_VERSION = 1


class Ending(NamedTuple):
    outcome: str
    message: str | None = None

    @property
    def failed(self) -> bool:
        return self.outcome in ("error", "out_of_memory")


class NodeError(Exception):
    """Something is wrong with the node or the spec, and one sentence says what."""


class RunFolder:
    def __init__(self, path: Path, node: int) -> None:
        self.path = path
        self.node = node

    def claim(self, launch: str) -> bool:
        """Whether this process is the one that runs this node of the attempt."""
        if self._create_once(self.path / "claim", launch) != launch:
            return False
        # A requeued Slurm job comes back under the same launch name.
        process = uuid.uuid4().hex
        return self._create_once(self.path / "rendezvous" / f"node-{self.node}", process) == process

    def spec(self) -> dict[str, Any]:
        spec: dict[str, Any] = json.loads((self.path / "spec.json").read_bytes())
        if spec["version"] != SPEC_VERSION:
            raise NodeError(f"spec.json has version {spec['version']}; this runtime reads {SPEC_VERSION}.")
        return spec

    def request(self) -> str | None:
        # Here and below, a hiccup of the shared file system must not end the job: the next poll looks again.
        with suppress(OSError):
            return _read(self.path / "request")
        return None

    def open_log(self) -> BinaryIO:
        (self.path / "logs").mkdir(exist_ok=True)
        return (self.path / "logs" / f"node-{self.node}.log").open("ab")

    def announce_master(self, address: str, port: int) -> None:
        self._publish(self.path / "rendezvous" / "master.json", {"address": address, "port": port})

    def master(self) -> tuple[str, int] | None:
        # Listing first keeps NFS from remembering that the name was missing.
        for path in (self.path / "rendezvous").iterdir():
            if path.name == "master.json":
                master = json.loads(path.read_bytes())
                return master["address"], master["port"]
        return None

    def failure_elsewhere(self) -> Ending | None:
        """How another node failed, if one has."""
        with suppress(OSError):
            for path in sorted((self.path / "exit").glob("node-*.json")):
                record = json.loads(path.read_bytes())
                ending = Ending(record["outcome"], record["message"])
                if ending.failed:
                    return ending
        return None

    def record_exit(self, ending: Ending, started_at: float) -> None:
        record = {**ending._asdict(), "started_at": started_at, "ended_at": time.time()}
        self._publish(self.path / "exit" / f"node-{self.node}.json", record)

    def _create_once(self, path: Path, text: str) -> str | None:
        """Create the file unless it exists, and return what it holds."""
        if not path.exists():
            # link() is atomic on NFS, but a repeated call can report a failure after succeeding,
            # so the content decides.
            with self._draft(path, text) as draft, suppress(FileExistsError):
                os.link(draft, path)
        return _read(path)

    def _publish(self, path: Path, value: object) -> None:
        with self._draft(path, json.dumps(value)) as draft:
            draft.replace(path)

    @contextmanager
    def _draft(self, path: Path, text: str) -> Iterator[Path]:
        path.parent.mkdir(exist_ok=True)
        draft = self.path / f".draft-{uuid.uuid4().hex}"
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def _read(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8").strip()
    except FileNotFoundError:
        return None
