"""Models, their aliases, and the deployments that serve them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Sequence
from urllib.parse import urlencode

from tunery import types
from tunery._api import Routes
from tunery._http import Route
from tunery._local import AnyPath
from tunery._paging import Pager, Paging
from tunery._transfer import downloads

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params


class Models(Routes):
    def list(self) -> Pager[types.Model]:
        return Pager(self._http, types.Model, Route("GET /v1/models"))

    def get(self, model: str) -> types.Model:
        return types.Model(self._http.call(Route("GET /v1/models/{model}", model)))

    def delete(self, model: str) -> types.Deleted:
        return types.Deleted(self._http.call(Route("DELETE /v1/models/{model}", model)))

    def files(self, model: str) -> Pager[types.WeightsFile]:
        return Pager(self._http, types.WeightsFile, Route("GET /v1/model_files"), model=model)

    def download(self, model: str, target: AnyPath) -> Sequence[Path]:
        """All of a tuned or imported model's files, verified, into the folder `target`."""

        def route(path: str) -> Route:
            file = Route("GET /v1/model_files/{path}", path)
            file.url += "?" + urlencode({"model": model})
            return file

        return downloads.save_tree(self._http, route, [*self.files(model)], "", Path(target))

    def import_adapter(self, **fields: Unpack[params.NewAdapter]) -> types.Model:
        return types.Model(self._http.call(Route("POST /v1/models"), fields))


class ModelAliases(Routes):
    def list(self) -> Pager[types.ModelAlias]:
        return Pager(self._http, types.ModelAlias, Route("GET /v1/model_aliases"))

    def get(self, name: str) -> types.ModelAlias:
        return types.ModelAlias(self._http.call(Route("GET /v1/model_aliases/{name}", name)))

    def create(self, **fields: Unpack[params.NewAlias]) -> types.ModelAlias:
        """Makes the alias, or moves it."""
        return types.ModelAlias(self._http.call(Route("POST /v1/model_aliases"), fields))

    def move(self, name: str, **fields: Unpack[params.AliasMove]) -> types.ModelAlias:
        return types.ModelAlias(self._http.call(Route("POST /v1/model_aliases/{name}", name), fields))

    def rollback(self, name: str, from_model: str | None = None) -> types.ModelAlias:
        """Goes back one version; with `from_model`, only if the alias points at that."""
        route = Route("POST /v1/model_aliases/{name}/rollback", name)
        return types.ModelAlias(self._http.call(route, {"from": from_model}))

    def delete(self, name: str) -> types.Deleted:
        return types.Deleted(self._http.call(Route("DELETE /v1/model_aliases/{name}", name)))


class Deployments(Routes):
    def list(self, **paging: Unpack[Paging]) -> Pager[types.Deployment]:
        return Pager(self._http, types.Deployment, Route("GET /v1/deployments"), **paging)

    def get(self, id: str) -> types.Deployment:
        return types.Deployment(self._http.call(Route("GET /v1/deployments/{id}", id)))

    def create(self, **fields: Unpack[params.DeploymentSettings]) -> types.Deployment:
        return types.Deployment(self._http.call(Route("POST /v1/deployments"), fields))

    def change(self, id: str, **fields: Unpack[params.DeploymentSettings]) -> types.Deployment:
        return types.Deployment(
            self._http.call(Route("POST /v1/deployments/{id}", id), fields, repeatable=True)
        )

    def delete(self, id: str) -> types.Deleted:
        return types.Deleted(self._http.call(Route("DELETE /v1/deployments/{id}", id)))

    def logs(self, id: str, **paging: Unpack[Paging]) -> Pager[types.ReplicaLog]:
        return Pager(self._http, types.ReplicaLog, Route("GET /v1/deployments/{id}/logs", id), **paging)
