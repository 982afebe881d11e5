"""A folder as a list of hashes, and the difference between two such lists."""

from __future__ import annotations

import os
import stat
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict, Iterable, Mapping, NamedTuple

from tunery._local import AnyPath, Note, measure, stamp
from tunery._sync.walk import Walk, unreadable
from tunery._transfer.progress import Progress
from tunery.errors import WorkspaceError

# A file this young could be changed again within the same tick of the file system's clock (two seconds
# at its coarsest), and would then look the same. Its hash is not remembered.
SETTLED_NANOSECONDS = 3 * 10**9


class Entry(NamedTuple):
    sha256: str
    bytes: int
    executable: bool

    @property
    def version(self) -> str:
        return self.sha256 + "x" * self.executable


Tree = Dict[str, Entry]


@dataclass(frozen=True)
class Diff:
    """What a push would change. False if that is nothing."""

    added: list[str]
    changed: list[str]
    removed: list[str]

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.removed)


def compare(local: Tree, remote: Tree) -> Diff:
    changed = (path for path, entry in local.items() if remote.get(path, entry) != entry)
    return Diff(sorted(local.keys() - remote.keys()), sorted(changed), sorted(remote.keys() - local.keys()))


def tree_of(files: Iterable[Mapping[str, Any]]) -> Tree:
    return {
        file["path"]: Entry(file["sha256"], file["bytes"], bool(file.get("executable"))) for file in files
    }


def is_executable(found: os.stat_result) -> bool:
    return bool(found.st_mode & stat.S_IXUSR)


def existing(folder: AnyPath) -> Path:
    if not Path(folder).is_dir():
        raise WorkspaceError(f"{folder} is not a folder.")
    return Path(folder).resolve()


def read_tree(root: Path, show_progress: bool | None) -> tuple[Tree, list[str]]:
    """The folder's files, and what was skipped. Only those whose stamp has changed are read."""
    settled_before = time.time_ns() - SETTLED_NANOSECONDS
    walk, cache = Walk(root), Note("hashes", root)
    known, kept, tree = cache.read(), {}, {}
    with Progress("hashing", None, show_progress) as progress:
        for path, found in walk.files.items():
            key = f"{stamp(found)} {path}"
            sha256, size = known.get(key), found.st_size
            if sha256 is None:
                try:
                    sha256, size = measure(f"{root}/{path}")
                except FileNotFoundError:
                    continue
                except PermissionError:
                    raise unreadable(path) from None
                progress.add(size)
            if max(found.st_mtime_ns, found.st_ctime_ns) < settled_before and size == found.st_size:
                kept[key] = sha256
            tree[path] = Entry(sha256, size, is_executable(found))
    if kept != known:
        cache.write(kept)
    return tree, walk.skipped
