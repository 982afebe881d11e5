"""Clusters."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunery import types
from tunery._api import Routes
from tunery._http import Route
from tunery._paging import Pager

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params


class Clusters(Routes):
    def list(self) -> Pager[types.Cluster]:
        return Pager(self._http, types.Cluster, Route("GET /v1/clusters"))

    def get(self, id: str) -> types.Cluster:
        return types.Cluster(self._http.call(Route("GET /v1/clusters/{id}", id)))

    def create(self, **fields: Unpack[params.NewCluster]) -> types.Cluster:
        """Only this answer has the worker's `token`."""
        return types.Cluster(self._http.call(Route("POST /v1/clusters"), fields))

    def change(self, id: str, **fields: Unpack[params.ClusterChanges]) -> types.Cluster:
        return types.Cluster(self._http.call(Route("POST /v1/clusters/{id}", id), fields, repeatable=True))

    def abandon_work(self, id: str) -> types.Cluster:
        return types.Cluster(self._http.call(Route("POST /v1/clusters/{id}/abandon_work", id)))

    def rotate_token(self, id: str, **fields: Unpack[params.Rotation]) -> types.ClusterToken:
        return types.ClusterToken(self._http.call(Route("POST /v1/clusters/{id}/rotate_token", id), fields))
