"""Users, and how they sign in."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunery import types
from tunery._api import Routes
from tunery._http import Route
from tunery._paging import Pager, Paging

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params


class Users(Routes):
    """An `id` may also be an email address."""

    def list(self, **paging: Unpack[Paging]) -> Pager[types.User]:
        return Pager(self._http, types.User, Route("GET /v1/users"), **paging)

    def get(self, id: str) -> types.User:
        return types.User(self._http.call(Route("GET /v1/users/{id}", id)))

    def create(self, **fields: Unpack[params.NewUser]) -> types.User:
        """Only this answer has the `link` that sets their password."""
        return types.User(self._http.call(Route("POST /v1/users"), fields))

    def change(self, id: str, **fields: Unpack[params.UserChanges]) -> types.User:
        return types.User(self._http.call(Route("POST /v1/users/{id}", id), fields, repeatable=True))

    def password_link(self, id: str) -> types.Link:
        return types.Link(self._http.call(Route("POST /v1/users/{id}/password_link", id)))

    def sign_in_link(self, id: str) -> types.Link:
        return types.Link(self._http.call(Route("POST /v1/users/{id}/sign_in_link", id)))

    def me(self) -> types.User:
        """The user who is signed in, or whose key this is."""
        return types.User(self._http.call(Route("GET /v1/users/me")))

    def change_me(self, **fields: Unpack[params.Profile]) -> types.User:
        return types.User(self._http.call(Route("POST /v1/users/me"), fields, repeatable=True))

    def change_password(self, **fields: Unpack[params.PasswordChange]) -> types.User:
        return types.User(self._http.call(Route("POST /v1/users/me/password"), fields))


class Auth(Routes):
    """All but `sign_out` work on a client that is `anonymous`."""

    def methods(self) -> types.SignInMethods:
        return types.SignInMethods(self._http.call(Route("GET /v1/auth/methods")))

    def sign_in(self, **fields: Unpack[params.PasswordSignIn]) -> types.SignedIn:
        """The session's `access_token` serves as another client's key."""
        return types.SignedIn(self._http.call(Route("POST /v1/auth/sign_in"), fields))

    def refresh(self, **fields: Unpack[params.Refresh]) -> types.Refreshed:
        return types.Refreshed(self._http.call(Route("POST /v1/auth/refresh"), fields, repeatable=True))

    def sign_out(self) -> types.Deleted:
        return types.Deleted(self._http.call(Route("POST /v1/auth/sign_out")))

    def preview_link(self, token: str) -> types.LinkPreview:
        """What a one-time link is for, without spending it."""
        return types.LinkPreview(self._http.call(Route("GET /v1/auth/link"), query={"token": token}))

    def use_link(self, token: str, **fields: Unpack[params.LinkUse]) -> types.SignedIn:
        return types.SignedIn(self._http.call(Route("POST /v1/auth/link"), fields, query={"token": token}))


class Sessions(Routes):
    def list(self) -> Pager[types.Session]:
        return Pager(self._http, types.Session, Route("GET /v1/sessions"))

    def delete(self, id: str) -> types.Deleted:
        return types.Deleted(self._http.call(Route("DELETE /v1/sessions/{id}", id)))
