"""What a script needs inside a Tunery job: live curves, checkpoints, suspend and resume.

    if folder := job.resume_dir():
        load(folder)
    ...
    job.log(step=step, loss=loss)
    stop = job.should_suspend()
    if stop or step % 500 == 0:
        with job.checkpoint(step) as folder:
            save(folder)
    if stop:
        job.suspend()

Outside a job these are harmless, so one script runs everywhere. Only the standard library is used.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import os
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator, Literal, Mapping, NoReturn, SupportsFloat

_MANIFEST = "manifest.json"
_meetings = itertools.count()
_saved_steps: set[int] = set()


def rank() -> int:
    """This process's index among all of the job's processes."""
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    """How many processes the job has, over all nodes."""
    return int(os.environ.get("WORLD_SIZE", "1"))


def outputs_dir() -> Path:
    """The folder whose files are collected when the job ends. Outside a job, `./outputs`."""
    folder = (_run_folder() or Path.cwd()) / "outputs"
    folder.mkdir(exist_ok=True)
    return folder


def log(step: int, **values: SupportsFloat) -> None:
    """Add a point to the job's curves. Only rank 0's calls count."""
    finite = _finite(values)
    _emit("metrics", step=int(step), values=finite)
    if left_out := [name for name in values if name not in finite]:
        message(f"Step {step} has no finite value for {', '.join(left_out)}.", "warn")


def message(text: str, level: Literal["info", "warn", "error"] = "info") -> None:
    """Add a sentence to the job's events. Only rank 0's calls count."""
    if level not in ("info", "warn", "error"):
        raise ValueError(f"level must be 'info', 'warn' or 'error', not {level!r}")
    _emit("message", level=level, message=_valid_unicode(text))


def listening(address: str) -> None:
    """Announce that this job now answers requests at `host:port`."""
    _emit("listening", address=address)


def resume_dir() -> Path | None:
    """The checkpoint to go on from, or None on a first start. Treat it as read-only."""
    folder = os.environ.get("TUNERY_RESUME_DIR")
    return Path(folder) if folder else None


def life_state() -> int:
    """The number that was saved with the checkpoint in `resume_dir()`, or 0 on a first start."""
    folder = resume_dir()
    return int(json.loads((folder / _MANIFEST).read_bytes())["life_state"]) if folder else 0


@contextmanager
def checkpoint(
    step: int, life_state: int = 0, metrics: Mapping[str, SupportsFloat] | None = None
) -> Iterator[Path]:
    """Give an empty folder to save into, and commit it once every rank has left the block.

    Every rank must enter the block, and all get the same folder. If any of them raises or dies
    inside it, the checkpoint never counts. Outside a job the folder is thrown away.
    """
    step = int(step)
    if step < 0 or step in _saved_steps:
        raise ValueError(f"Step {step} is negative or already saved; give each checkpoint its own step.")
    run_folder = _run_folder()
    if run_folder is None:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return

    folder = run_folder / "checkpoints" / f"step-{step}"
    if rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    _meet(run_folder)
    # Creating it again makes an NFS client forget that it once saw no such folder.
    folder.mkdir(parents=True, exist_ok=True)
    yield folder
    _meet(run_folder)
    # Only a node can flush its own writes, and its files may be missing from another's listing.
    seen = _meet(run_folder, _flush_tree(folder) if os.environ.get("LOCAL_RANK", "0") == "0" else [])
    if rank() == 0:
        manifest = {
            "step": step,
            "life_state": int(life_state),
            "metrics": _finite(metrics or {}),
            "files": [describe_file(folder, path) for path in sorted(set().union(*seen))],
        }
        _publish(folder / _MANIFEST, json.dumps(manifest))
        _flush(folder.parent)
    _meet(run_folder)
    _saved_steps.add(step)


def describe_file(folder: Path, path: str) -> dict[str, Any]:
    """A file's entry in a manifest: `path`, `bytes` and `sha256`."""
    digest = hashlib.sha256()
    with (folder / path).open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
        return {"path": path, "bytes": file.tell(), "sha256": digest.hexdigest()}


def should_suspend() -> bool:
    """Whether the job has been asked to save and stop.

    Once torch.distributed is up this is a collective: every rank calls it, and all get one answer.
    """
    node_folder = _node_folder()
    if node_folder is None:
        return False
    asked = (node_folder / "suspend-requested").exists()
    distributed = _distributed()
    if distributed is None:
        return asked
    device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
    votes = sys.modules["torch"].tensor(int(asked), device=device)
    distributed.all_reduce(votes)
    return bool(votes)


def suspend() -> NoReturn:
    """End this attempt. The command is run again later, from its newest checkpoint."""
    if node_folder := _node_folder():
        (node_folder / "suspended").touch()
    sys.exit(0)


def fail(reason: str) -> NoReturn:
    """Fail the job with a sentence for its owner, shown in place of a traceback."""
    if node_folder := _node_folder():
        (node_folder / f"failure-{rank()}").write_text(_valid_unicode(reason), encoding="utf-8")
    print(reason, file=sys.stderr)
    sys.exit(1)


def _run_folder() -> Path | None:
    folder = os.environ.get("TUNERY_RUN_FOLDER")
    return Path(folder) if folder else None


def _node_folder() -> Path | None:
    folder = os.environ.get("TUNERY_NODE_FOLDER")
    return Path(folder) if folder else None


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _finite(values: Mapping[str, SupportsFloat]) -> dict[str, float]:
    numbers = {name: value if type(value) is int else float(value) for name, value in values.items()}
    return {name: number for name, number in numbers.items() if math.isfinite(number)}


def _valid_unicode(text: str) -> str:
    """File names can hold lone surrogates, which strict JSON readers refuse."""
    return text.encode(errors="replace").decode()


def _emit(kind: str, **fields: object) -> None:
    run_folder = _run_folder()
    if run_folder and rank() == 0:
        with (run_folder / "events.jsonl").open("ab") as events:
            events.write(json.dumps({"type": kind, "time": time.time(), **fields}).encode() + b"\n")


def _meet(run_folder: Path, value: object = None) -> list[Any]:
    """Wait until every rank is here, and return what each one brought."""
    if distributed := _distributed():
        values = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value)
        return values
    if world_size() == 1:
        return [value]
    place = run_folder / "rendezvous" / f"meeting-{next(_meetings)}"
    place.mkdir(parents=True, exist_ok=True)
    _publish(place / f"{rank()}.json", json.dumps(value))
    while len(arrivals := sorted(place.glob("*.json"))) < world_size():
        time.sleep(0.02)
    return [json.loads(path.read_bytes()) for path in arrivals]


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _flush_tree(folder: Path) -> list[str]:
    """Put everything below `folder` on disk, and list its files."""
    files = []
    for path in folder.rglob("*"):
        if path.is_symlink() or not (path.is_file() or path.is_dir()):
            raise ValueError(f"A checkpoint holds only plain files and folders; copy {path} into it.")
        if path == folder / _MANIFEST:
            raise ValueError(f"A checkpoint's {_MANIFEST} is written by Tunery; rename yours.")
        _flush(path)
        if path.is_file():
            files.append(path.relative_to(folder).as_posix())
    _flush(folder)
    return files


def _publish(path: Path, text: str) -> None:
    draft = path.with_name(path.name + ".draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    # The worker removes a checkpoint as soon as it has stored it.
    with suppress(FileNotFoundError):
        _flush(path.parent)
