"""The node's own disk."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import socket
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator

from tunery_runtime.supervision.endings import NO_ROOM, Ended, NodeError, disk_full
from tunery_runtime.supervision.run_folder import node_name

# Locked for as long as its supervisor lives.
HELD = "held"
# A socket's path has 107 bytes. A DataLoader whose workers cannot make theirs waits for ever.
LONGEST_TMPDIR_BYTES = 64


def scratch_dir(spec: dict[str, Any]) -> Path:
    if spec["scratch_dir"] is None:
        return Path(tempfile.gettempdir())
    path = os.path.expandvars(spec["scratch_dir"])
    if unset := re.search(r"\$\{?(\w+)", path):
        raise NodeError(f"scratch_dir uses ${unset[1]}, which is not set on {node_name()}; fix the profile.")
    return Path(path).absolute()


@contextmanager
def node_folder(scratch: Path) -> Iterator[Path]:
    """A fresh private folder, removed afterwards."""
    # With the host's name, since a scratch folder may be shared while its locks are not.
    prefix = f"tunery-{socket.gethostname()}-"
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(scratch, prefix)
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=scratch))
        lock = (folder / f"{HELD}.draft").open("w")
    except OSError as error:
        place = f"{scratch} on {node_name()}"
        if error.errno in NO_ROOM:
            raise Ended(disk_full(place, error.strerror)) from error
        raise NodeError(f"No folder can be made in {place} ({error.strerror}); check scratch_dir.") from error
    try:
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(lock.name).rename(folder / HELD)
        yield folder
    finally:
        lock.close()
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def short_name(folder: Path) -> Iterator[Path]:
    """A path to the folder that leaves room for a socket's name below it, where one can be had."""
    link = Path("/tmp", f"tunery-{uuid.uuid4().hex[:12]}")
    if len(os.fsencode(folder)) > LONGEST_TMPDIR_BYTES:
        with suppress(OSError):
            link.symlink_to(folder)
    try:
        yield link if link.is_symlink() else folder
    finally:
        with suppress(OSError):
            link.unlink()


def _remove_abandoned(scratch: Path, prefix: str) -> None:
    """What supervisors that were killed have left."""
    for folder in scratch.glob(f"{prefix}{'?' * 8}"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with (folder / HELD).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
