"""A checkpoint's way from an empty folder to its manifest."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, SupportsFloat

from tunery.job import _events, _ranks, _vitals
from tunery.job._files import describe_file, discard, flush, make_below, publish
from tunery.job._process import current, local_rank, rank

MANIFEST = "manifest.json"
KEPT = 10
LAST_STEP = 2**32 - 1
# How long a rank whose folder was removed under it leaves for the rank that did so to report why.
FIRST_CAUSE_SECONDS = 5


def resume_dir() -> Path | None:
    """The checkpoint to go on from, or None on a first start. Treat it as read-only."""
    if folder := os.environ.get("TUNERY_RESUME_DIR"):
        _vitals.touch(f"resumed-{rank()}")
    return Path(folder) if folder else None


def life_state() -> int:
    """The number that was saved with the checkpoint in `resume_dir()`, or 0 on a first start."""
    if folder := os.environ.get("TUNERY_RESUME_DIR"):
        return int(json.loads(Path(folder, MANIFEST).read_bytes())["life_state"])
    # A rehearsal can begin in any state.
    return int(os.environ.get("TUNERY_LIFE_STATE", "0"))


@contextmanager
def checkpoint(
    step: int, life_state: int = 0, metrics: Mapping[str, SupportsFloat] | None = None
) -> Iterator[Path]:
    """Give an empty folder to save into, and commit it once every rank has left the block.

    Every rank must enter the block, and all get the same folder. If any of them raises or dies
    inside it, the checkpoint never counts. Outside a job the folder is thrown away.
    """
    with _vitals.saving():
        finish_writing()
        step, run_folder = unsaved(step), current().run_folder
        if run_folder is None:
            with tempfile.TemporaryDirectory() as scratch:
                yield Path(scratch)
            return
        save = Save(run_folder, step, life_state, metrics)
        save.open(writes=True)
        with save.writing(lambda stage, value: _ranks.meet(run_folder, value)):
            yield save.folder
        _ranks.meet(run_folder)


def unsaved(step: int) -> int:
    step = int(step)
    if not 0 <= step <= LAST_STEP:
        raise ValueError(f"A checkpoint's step is from 0 to {LAST_STEP}, not {step}; count in larger units.")
    # A job goes on from its highest step, so a lower one would never be used.
    if step <= (newest := max(current().saved_steps, default=-1)):
        raise ValueError(f"Step {newest} is already saved; give each checkpoint a higher step than the last.")
    return step


def finish_writing() -> None:
    """Wait for this rank's part in the background save, if there is one, and raise its error."""
    process = current()
    if process.in_flight:
        save, part = process.in_flight
        save.halt_training()
        try:
            part.result()
        finally:
            process.in_flight = None
        process.saved_steps.add(save.step)


class Save:
    """One rank's view of one checkpoint. Training stands still from its creation."""

    def __init__(
        self, run_folder: Path, step: int, life_state: int, metrics: Mapping[str, SupportsFloat] | None
    ) -> None:
        self.run_folder = run_folder
        self.step = step
        self.folder = run_folder / "checkpoints" / f"step-{step}"
        #: Exists from `open` until the checkpoint is committed or given up, or the run folder is removed.
        self.under_way = run_folder / "rendezvous" / f"saving-step-{step}"
        #: The ranks that write, each with the first rank of its node. Rank 0 is always among them.
        self.writers: dict[int, int] = {}
        self._manifest = {
            "step": step,
            "life_state": int(life_state),
            "metrics": _events.finite(metrics or {}),
        }
        self._started_at = time.monotonic()
        # The seconds that training stood still before, and since when it does now. Both threads read it.
        self._halt: tuple[float, float | None] = (0.0, self._started_at)

    def release_training(self) -> None:
        self._halt = self._halted_seconds(), None

    def halt_training(self) -> None:
        self._halt = self._halted_seconds(), time.monotonic()

    def _halted_seconds(self) -> float:
        before, since = self._halt
        return before if since is None else before + time.monotonic() - since

    def open(self, writes: bool) -> None:
        """Make the empty folder. A collective."""
        if rank() == 0:
            shutil.rmtree(self.folder, ignore_errors=True)
            make_below(self.run_folder, "rendezvous")
            self.under_way.touch()
            make_below(self.run_folder, "checkpoints", self.folder.name)
        nodes = _ranks.meet(self.run_folder, rank() - local_rank() if writes or rank() == 0 else None)
        self.writers = {writer: node for writer, node in enumerate(nodes) if node is not None}

    @contextmanager
    def writing(self, meet: Callable[[str, object], list[Any]]) -> Iterator[None]:
        """Commit what the writers write inside the block. `meet` takes a stage and a value to share."""
        try:
            # Creating it again makes an NFS client forget that it once saw no such folder.
            make_below(self.run_folder, "checkpoints", self.folder.name)
            yield
            meet("written", None)
            # Only a node can flush its own writes, and its files may be missing from another's listing.
            first_here = min(writer for writer, node in self.writers.items() if node == self.writers[rank()])
            seen = meet("flushed", _flush_tree(self.folder) if rank() == first_here else [])
            if rank() == 0:
                self._commit(sorted(set().union(*seen)))
        except BaseException:
            self._give_up()
            raise
        current().saved_steps.add(self.step)
        if rank() == 0:
            _vitals.note_pace(save_seconds=time.monotonic() - self._started_at)
            _events.emit("saved", step=self.step, seconds=self._halted_seconds())
            self.under_way.unlink(missing_ok=True)
            _prune(self.run_folder)

    def _commit(self, paths: list[str]) -> None:
        files = [describe_file(self.folder, path) for path in paths]
        # A library that makes its own folders can hide that the earlier files have gone.
        if not self.under_way.exists():
            raise FileNotFoundError(f"{self.folder} was removed while it was being written.")
        # Steps before a checkpoint are never repeated, so their metrics must outlive a crash as well.
        with suppress(FileNotFoundError):
            flush(self.run_folder / _events.EVENTS)
        publish(self.folder / MANIFEST, json.dumps({**self._manifest, "files": files}))
        flush(self.folder.parent)

    def _give_up(self) -> None:
        first = self.under_way.exists()
        with suppress(OSError):
            self.under_way.unlink()
        # A folder that has its manifest is whole, and the worker may be taking it.
        if not (self.folder / MANIFEST).exists():
            shutil.rmtree(self.folder, ignore_errors=True)
        if not first:
            # Empty only if the writing itself brought them back.
            with suppress(OSError):
                if not (self.run_folder / "rendezvous").exists():
                    self.folder.parent.rmdir()
                    self.run_folder.rmdir()
            if len(self.writers) > 1:
                time.sleep(FIRST_CAUSE_SECONDS)


def _prune(run_folder: Path) -> None:
    """Keep the newest checkpoints and the best, since they pile up while no worker collects them."""
    paths = list((run_folder / "checkpoints").iterdir())
    if len(paths) <= KEPT:
        return
    losses: dict[int, float | None] = {}
    for path in paths:
        with suppress(OSError):
            manifest = json.loads((path / MANIFEST).read_bytes())
            losses[manifest["step"]] = manifest["metrics"].get("full_valid_loss")
    best = sorted((loss, step) for step, loss in losses.items() if loss is not None)[:1]
    for step in set(sorted(losses)[:-KEPT]) - {step for _, step in best}:
        discard(run_folder, run_folder / "checkpoints" / f"step-{step}")


def _flush_tree(folder: Path) -> list[str]:
    """Put everything below `folder` on disk, and list its files."""
    files = []
    for path in folder.rglob("*"):
        if path.is_symlink() or not (path.is_file() or path.is_dir()):
            raise ValueError(f"A checkpoint holds only plain files and folders; copy {path} into it.")
        if path == folder / MANIFEST:
            raise ValueError(f"A checkpoint's {MANIFEST} is written by Tunery; rename yours.")
        flush(path)
        if path.is_file():
            files.append(path.relative_to(folder).as_posix())
    flush(folder)
    return files
