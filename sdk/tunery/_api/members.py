"""Who belongs to a project, and who is invited."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunery import types
from tunery._api import Routes
from tunery._http import Route
from tunery._paging import Pager, Paging

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params


class Members(Routes):
    def list(self, project: str, **paging: Unpack[Paging]) -> Pager[types.ProjectMember]:
        return Pager(
            self._http, types.ProjectMember, Route("GET /v1/projects/{id}/members", project), **paging
        )

    def create(self, project: str, **fields: Unpack[params.NewMember]) -> types.ProjectMember:
        return types.ProjectMember(self._http.call(Route("POST /v1/projects/{id}/members", project), fields))

    def change(self, project: str, user: str, **fields: Unpack[params.RoleChange]) -> types.ProjectMember:
        route = Route("POST /v1/projects/{id}/members/{user}", project, user)
        return types.ProjectMember(self._http.call(route, fields, repeatable=True))

    def delete(self, project: str, user: str, *, force: bool | None = None) -> types.Deleted:
        """Also revokes their keys for the project. `force` lets an instance admin remove the last owner."""
        route = Route("DELETE /v1/projects/{id}/members/{user}", project, user)
        return types.Deleted(self._http.call(route, query={"force": force}))


class Invitations(Routes):
    def list(self, project: str, **paging: Unpack[Paging]) -> Pager[types.Invitation]:
        return Pager(
            self._http, types.Invitation, Route("GET /v1/projects/{id}/invitations", project), **paging
        )

    def create(self, project: str, **fields: Unpack[params.NewInvitation]) -> types.Invitation:
        """Only this answer has the `link`."""
        return types.Invitation(self._http.call(Route("POST /v1/projects/{id}/invitations", project), fields))

    def delete(self, project: str, id: str) -> types.Deleted:
        route = Route("DELETE /v1/projects/{id}/invitations/{invitation}", project, id)
        return types.Deleted(self._http.call(route))
