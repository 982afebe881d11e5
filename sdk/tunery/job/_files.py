"""Writing durably, and never bringing back a run folder that the worker has removed."""

from __future__ import annotations

import hashlib
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def describe_file(folder: Path, path: str) -> dict[str, Any]:
    """A file's entry in a manifest: `path`, `bytes` and `sha256`."""
    digest = hashlib.sha256()
    with (folder / path).open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
        return {"path": path, "bytes": file.tell(), "sha256": digest.hexdigest()}


def make_below(run_folder: Path, *names: str) -> Path:
    folder = run_folder
    for name in names:
        folder /= name
        folder.mkdir(exist_ok=True)
    return folder


def discard(run_folder: Path, folder: Path) -> None:
    """Remove a folder in one step, so that a worker that is taking it gets all of it or nothing."""
    aside = run_folder / f"discarded-{folder.name}"
    with suppress(FileNotFoundError):
        folder.rename(aside)
    shutil.rmtree(aside, ignore_errors=True)


def flush(path: Path) -> None:
    # Windows, where a job is only rehearsed, flushes neither a folder nor a file that is open for reading.
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(path: Path, text: str) -> None:
    draft = path.with_name(path.name + ".draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    # The worker takes a checkpoint away as soon as it has a manifest.
    with suppress(FileNotFoundError):
        flush(path.parent)
