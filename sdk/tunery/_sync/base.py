"""What a folder last had in common with a workspace."""

from __future__ import annotations

from pathlib import Path

from tunery._http import Http
from tunery._local import Note
from tunery._sync.tree import Tree


class Base:
    """The snapshot of the last push or pull. Without it, any difference is a local change."""

    def __init__(self, http: Http, name: str, root: Path) -> None:
        self._note = Note("workspaces", http.identity, name, root)
        noted = self._note.read()
        self.snapshot_id: str | None = noted.get("snapshot")
        #: Each path's `Entry.version`.
        self.versions: dict[str, str] = noted.get("versions", {})

    def forget(self) -> None:
        self.snapshot_id, self.versions = None, {}

    def become(self, snapshot_id: str, tree: Tree) -> None:
        if snapshot_id != self.snapshot_id:
            versions = {path: entry.version for path, entry in tree.items()}
            self._note.write({"snapshot": snapshot_id, "versions": versions})
