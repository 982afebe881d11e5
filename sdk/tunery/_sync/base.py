"""What a folder last had in common with a workspace."""

from __future__ import annotations

from pathlib import Path

from tunery._http import Http
from tunery._local import Note
from tunery._sync.tree import Tree


class Base:
    """Each path's `Entry.version` at the last push or pull. Without it, any difference is a local change."""

    def __init__(self, http: Http, name: str, root: Path) -> None:
        # Another key may be another project's, whose workspace of this name never had these files.
        self._note = Note("workspaces", http.login, name, root)
        self.versions: dict[str, str] = self._note.read()

    def become(self, tree: Tree) -> None:
        versions = {path: entry.version for path, entry in tree.items()}
        if versions != self.versions:
            self._note.write(versions)
