"""Finding the files that a snapshot holds."""

from __future__ import annotations

import os
import re
import stat
from pathlib import Path

from tunery._sync.ignore import Rules
from tunery.errors import WorkspaceError

MOST_FILES = 200_000
LONGEST_PATH_BYTES = 1024
# Control characters, and what stands for bytes that are not UTF-8.
UNSENDABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Walk:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.files: dict[str, os.stat_result] = {}
        #: A sentence for each thing that was left out though no rule said so.
        self.skipped: list[str] = []
        self._enter(str(root), "", Rules.above(root), (root,))

    def _enter(self, folder: str, prefix: str, rules: Rules, followed: tuple[Path, ...]) -> None:
        entries = list(os.scandir(folder))
        if any(entry.name in (".gitignore", ".tuneryignore") for entry in entries):
            rules = rules.within(folder, prefix)
        for entry in entries:
            path, is_link = prefix + entry.name, entry.is_symlink()
            is_folder = os.path.isdir(entry.path) if is_link else entry.is_dir()  # noqa: PTH112
            if rules.leave_out(entry, path, is_folder):
                continue
            try:
                if UNSENDABLE.search(entry.name) or len(path.encode()) > LONGEST_PATH_BYTES:
                    self._skip(repr(path), "its name is too long, is not UTF-8, or has a control character")
                elif is_link and is_folder:
                    self._follow(entry, path, rules, followed)
                elif is_folder:
                    self._enter(entry.path, f"{path}/", rules, followed)
                elif is_link and not os.path.exists(entry.path):  # noqa: PTH110
                    self._skip(path, "it is a link to nothing")
                elif stat.S_ISREG((found := entry.stat()).st_mode):
                    self.files[path] = found
                else:
                    self._skip(path, "it is a socket, a pipe or a device")
            except FileNotFoundError:
                pass  # Removed since the folder was listed.
            except PermissionError:
                raise unreadable(path) from None
        if len(self.files) > MOST_FILES:
            raise WorkspaceError(
                f"{self._root} has more than {MOST_FILES:,} files, found so far as {prefix or './'}. "
                "List data in .tuneryignore, and give it to the job as an input."
            )

    def _follow(self, link: os.DirEntry[str], path: str, rules: Rules, followed: tuple[Path, ...]) -> None:
        target, here = Path(link.path).resolve(), Path(link.path).parent.resolve()
        if target in (*followed, here, *here.parents):
            self._skip(path, "it is a link to a folder that holds it")
        elif self._root not in target.parents:
            self._skip(path, "it is a link to a folder outside")
        else:
            self._enter(link.path, f"{path}/", rules, (*followed, target))

    def _skip(self, path: str, why: str) -> None:
        self.skipped.append(f"{path} was left out: {why}.")


def unreadable(path: str) -> WorkspaceError:
    return WorkspaceError(f"{path} cannot be read. Change its permissions, or list it in .tuneryignore.")
