"""Which of an attempt's files the worker will collect."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable, Iterator

LONGEST_PATH_BYTES = 1000
CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")
NOT_UTF8 = re.compile("[\ud800-\udfff]")


def survey(run_folder: Path, roots: Iterable[Path]) -> Iterator[tuple[str, str | None]]:
    """Each file's path from the run folder, with the reason why it will be left out, if there is one."""
    waiting = [root for root in roots if os.path.lexists(root)]
    while waiting:
        path = waiting.pop()
        name = os.path.relpath(path, run_folder)
        if (flaw := _flaw(path, name)) or not path.is_dir():
            yield name, flaw
            continue
        try:
            waiting += sorted(path.iterdir(), reverse=True)
        except OSError as error:
            yield name, f"it cannot be listed ({error.strerror})"


def _flaw(path: Path, name: str) -> str | None:
    if NOT_UTF8.search(name):
        return "its name is not UTF-8"
    if CONTROL.search(name):
        return "its name holds a control character"
    if len(name.encode()) > LONGEST_PATH_BYTES:
        return f"its path is over {LONGEST_PATH_BYTES} bytes"
    try:
        if path.is_symlink():
            return "it is a link; copy the file instead"
        if not (path.is_file() or path.is_dir()):
            return "it is not a plain file"
    except OSError as error:
        return f"it cannot be reached ({error.strerror})"
    return None if os.access(path, os.R_OK) else "it cannot be read"
