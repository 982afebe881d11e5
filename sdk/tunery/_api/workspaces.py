"""Workspaces: immutable snapshots of a folder of code."""

from __future__ import annotations

from pathlib import Path
from typing import IO, TYPE_CHECKING

from tunery import types
from tunery._api import Routes
from tunery._http import Route
from tunery._local import AnyPath, replacing
from tunery._paging import Pager, Paging
from tunery._sync.base import Base
from tunery._sync.pull import Plan, Pull
from tunery._sync.push import Push, push
from tunery._sync.tree import Diff, compare, existing, read_tree, tree_of
from tunery._transfer import downloads
from tunery._transfer.progress import Progress
from tunery.errors import NotFound

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Workspaces(Routes):
    def push(self, name: str, folder: AnyPath = ".") -> Push:
        """Makes a snapshot, sending only content that the project lacks."""
        return push(self._http, name, existing(folder))

    def diff(self, name: str, folder: AnyPath = ".", snapshot: str = "latest") -> Diff:
        """How the folder differs from a snapshot. Before the first push, every file is `added`."""
        try:
            remote = tree_of(self.files(name, snapshot))
        except NotFound:
            if snapshot != "latest":
                raise
            remote = {}
        return compare(read_tree(existing(folder), self._http.progress)[0], remote)

    def pull(
        self, name: str, folder: AnyPath = ".", snapshot: str = "latest", *, force: bool = False
    ) -> Pull:
        """Without `force`, raises `LocalChanges` and touches nothing if work done here would be lost."""
        found, root = self.snapshot(name, snapshot), Path(folder).resolve()
        remote, base = tree_of(self.files(name, found.id)), Base(self._http, name, root)
        try:
            if base.snapshot_id:
                self.snapshot(name, base.snapshot_id)
        except NotFound:
            base.forget()  # What was pushed has been deleted, so the files here may be the only copy.
        plan = Plan(root, remote, base.versions, force)
        plan.carry_out(lambda file: self._fetch_archive(name, found, file))
        base.become(found.id, remote)
        return Pull(found, plan.write, plan.remove, sorted(plan.keep))

    def download_archive(self, name: str, target: AnyPath, id: str = "latest") -> Path:
        """The snapshot as a tar."""
        found = self.snapshot(name, id)
        place = downloads.file_target(Path(target), f"{found.id}.tar")
        with replacing(place) as file:
            self._fetch_archive(name, found, file)
        return place

    def _fetch_archive(self, name: str, snapshot: types.Snapshot, file: IO[bytes]) -> None:
        route = Route("GET /v1/workspaces/{name}/snapshots/{id}/archive", name, snapshot.id)
        with Progress(name, snapshot.bytes, self._http.progress) as progress:
            downloads.fetch(self._http, route, file, progress)

    def files(self, name: str, id: str = "latest") -> list[types.SnapshotFile]:
        route = Route("GET /v1/workspaces/{name}/snapshots/{id}/files", name, id)
        return types.SnapshotFiles(self._http.call(route)).files

    def snapshots(self, name: str, **paging: Unpack[Paging]) -> Pager[types.Snapshot]:
        return Pager(self._http, types.Snapshot, Route("GET /v1/workspaces/{name}/snapshots", name), **paging)

    def snapshot(self, name: str, id: str = "latest") -> types.Snapshot:
        return types.Snapshot(self._http.call(Route("GET /v1/workspaces/{name}/snapshots/{id}", name, id)))

    def delete_snapshot(self, name: str, id: str) -> types.Deleted:
        return types.Deleted(self._http.call(Route("DELETE /v1/workspaces/{name}/snapshots/{id}", name, id)))

    def list(self, **paging: Unpack[Paging]) -> Pager[types.Workspace]:
        return Pager(self._http, types.Workspace, Route("GET /v1/workspaces"), **paging)

    def get(self, name: str) -> types.Workspace:
        return types.Workspace(self._http.call(Route("GET /v1/workspaces/{name}", name)))

    def delete(self, name: str) -> types.Deleted:
        return types.Deleted(self._http.call(Route("DELETE /v1/workspaces/{name}", name)))
