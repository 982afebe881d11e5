"""Uploads in parts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunery import types
from tunery._api import Routes
from tunery._http import Route

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params

# Joining the parts of a direct upload can take S3 minutes.
COMPLETION_SECONDS = 600


class Uploads(Routes):
    """The steps of `files.upload`. Each may be repeated: spare uploads and parts expire unused."""

    def create(self, **fields: Unpack[params.NewUpload]) -> types.Upload:
        return types.Upload(self._http.call(Route("POST /v1/uploads"), fields, repeatable=True))

    def get(self, id: str) -> types.Upload:
        return types.Upload(self._http.call(Route("GET /v1/uploads/{id}", id)))

    def add_part(self, id: str, data: bytes) -> types.UploadPart:
        route = Route("POST /v1/uploads/{id}/parts", id)
        return types.UploadPart(self._http.call(route, files={"data": data}, repeatable=True))

    def complete(self, id: str, **fields: Unpack[params.UploadCompletion]) -> types.Upload:
        route = Route("POST /v1/uploads/{id}/complete", id)
        return types.Upload(self._http.call(route, fields, repeatable=True, read_timeout=COMPLETION_SECONDS))

    def cancel(self, id: str) -> types.Upload:
        return types.Upload(self._http.call(Route("POST /v1/uploads/{id}/cancel", id), repeatable=True))
