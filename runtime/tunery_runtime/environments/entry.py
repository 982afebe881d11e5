"""An environment's folder as an entry of the worker's cache: its lock, and the mark that it is whole."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tunery_runtime.environments.build import say

COMPLETE = ".complete"


def is_complete(folder: Path) -> bool:
    return (folder / COMPLETE).exists()


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Hold the entry's lock, and give its file descriptor."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{folder}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another job, which is building the same environment.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield lock.fileno()
        finally:
            # Closing alone would leave it with any daemon that a tool has started.
            fcntl.flock(lock, fcntl.LOCK_UN)


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Empty the folder, give a scratch folder, and mark the entry complete if the block succeeds.

    It is filled in place, since environments hold their own path and cannot be moved.
    """
    if folder.exists():
        say("Removing what is left of an earlier build.")
        shutil.rmtree(folder)
    scratch = folder / ".build"
    scratch.mkdir(parents=True)
    try:
        yield scratch
        shutil.rmtree(scratch)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / COMPLETE).write_text("0")
