"""Environments for command jobs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery import types
from tunery._api import Routes
from tunery._http import Route
from tunery._local import AnyPath
from tunery._paging import Pager, Paging
from tunery.errors import InvalidRequest

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params

FIELD_BY_SUFFIX = {".toml": "pyproject", ".yml": "conda", ".yaml": "conda"}


class Environments(Routes):
    """A `reference` is a name, `name@version` or an id."""

    def create(self, **fields: Unpack[params.NewEnvironment]) -> types.Environment:
        """The same definition as the newest version gives that version; another gives the next."""
        return types.Environment(self._http.call(Route("POST /v1/environments"), fields, repeatable=True))

    def create_from_file(self, name: str, path: AnyPath, python: str | None = None) -> types.Environment:
        """From a pyproject.toml, a conda environment.yml, or else a list of requirements."""
        content = Path(path).read_bytes()
        try:
            # PowerShell's `pip freeze > requirements.txt` writes UTF-16.
            text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidRequest(f"{path} is not text. Save it as UTF-8.", 400, "invalid_value") from None
        fields: Any = {FIELD_BY_SUFFIX.get(Path(path).suffix.lower(), "requirements"): text}
        return self.create(name=name, python=python, **fields)

    def list(self, name: str | None = None, **paging: Unpack[Paging]) -> Pager[types.Environment]:
        """Every version, newest first."""
        return Pager(self._http, types.Environment, Route("GET /v1/environments"), name=name, **paging)

    def get(self, reference: str) -> types.Environment:
        return types.Environment(self._http.call(Route("GET /v1/environments/{reference}", reference)))

    def delete(self, reference: str) -> types.Deleted:
        """A bare name deletes all its versions."""
        return types.Deleted(self._http.call(Route("DELETE /v1/environments/{reference}", reference)))

    def builds(self, reference: str) -> Pager[types.EnvironmentBuild]:
        """Each with its `log`."""
        return Pager(
            self._http, types.EnvironmentBuild, Route("GET /v1/environments/{reference}/builds", reference)
        )
