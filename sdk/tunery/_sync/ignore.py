"""What a snapshot leaves out: `.tuneryignore` decides first, then the defaults, then git's files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from tunery._local import PARTIAL_PREFIX
from tunery._sync.patterns import Patterns, as_bytes

ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class Layer(NamedTuple):
    patterns: Patterns
    #: A path from the workspace's top becomes one from the file's folder by losing so much, and gaining this.
    cut: int
    lead: str = ""


class Rules(NamedTuple):
    """Those in force in one folder, nearest file first."""

    own: tuple[Layer, ...] = ()
    git: tuple[Layer, ...] = ()

    @staticmethod
    def above(root: Path) -> Rules:
        """Those of the repository that holds the folder, unless that ignores the folder itself."""
        top = next((folder for folder in (root, *root.parents) if os.path.lexists(folder / ".git")), root)
        rules, folder, prefix = Rules(git=_layers(top / ".git/info/exclude", "")), top, ""
        for name in root.relative_to(top).parts:
            rules = Rules(git=_layers(folder / ".gitignore", prefix) + rules.git)
            if _verdict(rules.git, as_bytes(prefix + name), as_bytes(name), True):
                return Rules()
            folder, prefix = folder / name, f"{prefix}{name}/"
        return Rules(
            git=tuple(Layer(layer.patterns, 0, as_bytes(prefix)[layer.cut :]) for layer in rules.git)
        )

    def within(self, folder: str, prefix: str) -> Rules:
        """With the folder's own files added. `prefix` is its path from the top, and a slash."""
        return Rules(
            _layers(Path(folder, ".tuneryignore"), prefix) + self.own,
            _layers(Path(folder, ".gitignore"), prefix) + self.git,
        )

    def leave_out(self, entry: os.DirEntry[str], path: str, is_folder: bool) -> bool:
        name = entry.name
        if name == ".git" or name.startswith(PARTIAL_PREFIX):
            return True
        path, name = as_bytes(path), as_bytes(name)
        if self.own and (verdict := _verdict(self.own, path, name, is_folder)) is not None:
            return verdict
        if is_folder and (name == "__pycache__" or path == "outputs" or _is_environment(entry.path)):
            return True
        return bool(_verdict(self.git, path, name, is_folder))


def _layers(file: Path, prefix: str) -> tuple[Layer, ...]:
    return (Layer(Patterns(file.read_bytes()), len(as_bytes(prefix))),) if file.is_file() else ()


def _verdict(layers: tuple[Layer, ...], path: str, name: str, is_folder: bool) -> bool | None:
    for patterns, cut, lead in layers:
        if (verdict := patterns.ignores(lead + path[cut:], name, is_folder)) is not None:
            return verdict
    return None


def _is_environment(folder: str) -> bool:
    return any(os.access(f"{folder}/{mark}", os.F_OK) for mark in ENVIRONMENT_MARKS)
