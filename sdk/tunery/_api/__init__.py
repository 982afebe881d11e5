"""The routes of /v1, a class for each resource. A method's keywords are the API's own fields."""

from __future__ import annotations

from tunery._http import Http


class Routes:
    def __init__(self, http: Http) -> None:
        self._http = http
