"""Making a snapshot of a folder."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from tunery import types
from tunery._http import Http, Route
from tunery._sync.base import Base
from tunery._sync.contents import STORING_SECONDS, Sender
from tunery._sync.tree import Tree, read_tree
from tunery.errors import Conflict

HASHES_AT_ONCE = 10_000


@dataclass(frozen=True)
class Push:
    snapshot: types.Snapshot
    sent_files: int
    sent_bytes: int
    #: Sentences, to show as warnings.
    skipped: list[str]


def push(http: Http, name: str, root: Path) -> Push:
    tree, skipped = read_tree(root, http.progress)
    base, sender = Base(http, name, root), Sender(http, name, root, tree)
    new = {entry.sha256 for path, entry in tree.items() if base.versions.get(path) != entry.version}
    sender.send(_missing(http, name, sorted(new)))
    try:
        snapshot = _commit(http, name, tree)
    except Conflict as conflict:
        if conflict.code != "content_missing":
            raise
        # What was pushed before has been deleted since.
        sender.send(_missing(http, name, sorted({entry.sha256 for entry in tree.values()})))
        snapshot = _commit(http, name, tree)
    base.become(snapshot.id, tree)
    return Push(snapshot, sender.files, sender.bytes, sorted(skipped) + sender.warnings)


def _missing(http: Http, name: str, hashes: list[str]) -> set[str]:
    route = Route("POST /v1/workspaces/{name}/missing", name)
    batches = (hashes[at : at + HASHES_AT_ONCE] for at in range(0, len(hashes), HASHES_AT_ONCE))
    return {
        one for batch in batches for one in http.call(route, {"sha256": batch}, repeatable=True)["sha256"]
    }


def _commit(http: Http, name: str, tree: Tree) -> types.Snapshot:
    files = [
        {"path": path, "sha256": sha256, "bytes": size, "executable": executable}
        for path, (sha256, size, executable) in tree.items()
    ]
    route = Route("POST /v1/workspaces/{name}/snapshots", name)
    return types.Snapshot(http.call(route, {"files": files}, repeatable=True, read_timeout=STORING_SECONDS))
