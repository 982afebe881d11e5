"""Projects, with their keys and secrets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunery import types
from tunery._api import Routes
from tunery._http import Route
from tunery._paging import Pager, Paging

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params


class Projects(Routes):
    def list(self, **paging: Unpack[Paging]) -> Pager[types.Project]:
        return Pager(self._http, types.Project, Route("GET /v1/projects"), **paging)

    def get(self, id: str) -> types.Project:
        return types.Project(self._http.call(Route("GET /v1/projects/{id}", id)))

    def create(self, **fields: Unpack[params.NewProject]) -> types.Project:
        return types.Project(self._http.call(Route("POST /v1/projects"), fields))

    def change(self, id: str, **fields: Unpack[params.QuotaChanges]) -> types.Project:
        """None lifts a limit."""
        return types.Project(self._http.call(Route("POST /v1/projects/{id}", id), fields, repeatable=True))

    def delete(self, id: str, *, confirm: str) -> types.Deleted:
        """With all that it holds. `confirm` is its name. `deleted` is false while its work is stopping."""
        return types.Deleted(
            self._http.call(Route("DELETE /v1/projects/{id}", id), query={"confirm": confirm})
        )


class ApiKeys(Routes):
    def list(self, **paging: Unpack[Paging]) -> Pager[types.ApiKey]:
        return Pager(self._http, types.ApiKey, Route("GET /v1/api_keys"), **paging)

    def create(self, **fields: Unpack[params.NewApiKey]) -> types.ApiKey:
        """Only this answer has the key's `value`."""
        return types.ApiKey(self._http.call(Route("POST /v1/api_keys"), fields))

    def delete(self, id: str) -> types.Deleted:
        return types.Deleted(self._http.call(Route("DELETE /v1/api_keys/{id}", id)))

    def limits(self, id: str) -> types.KeyLimits:
        return types.KeyLimits(self._http.call(Route("GET /v1/api_keys/{id}/limits", id)))

    def change_limits(self, id: str, **fields: Unpack[params.RateChanges]) -> types.KeyLimits:
        return types.KeyLimits(
            self._http.call(Route("POST /v1/api_keys/{id}/limits", id), fields, repeatable=True)
        )


class Secrets(Routes):
    def list(self, **paging: Unpack[Paging]) -> Pager[types.ProjectSecret]:
        return Pager(self._http, types.ProjectSecret, Route("GET /v1/secrets"), **paging)

    def create(self, **fields: Unpack[params.NewSecret]) -> types.ProjectSecret:
        """Stores a secret, or replaces the one of that name."""
        return types.ProjectSecret(self._http.call(Route("POST /v1/secrets"), fields, repeatable=True))

    def delete(self, id: str) -> types.Deleted:
        return types.Deleted(self._http.call(Route("DELETE /v1/secrets/{id}", id)))
