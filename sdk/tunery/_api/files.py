"""Files, their reports and their records."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery import types
from tunery._api import Routes
from tunery._api.uploads import Uploads
from tunery._http import Route
from tunery._local import AnyPath
from tunery._paging import Pager, Paging
from tunery._polling import poll
from tunery._retries import Deadline
from tunery._transfer import downloads
from tunery._transfer.progress import Progress
from tunery._transfer.sources import Source
from tunery._transfer.uploads import ResumableUpload
from tunery.errors import FileFailed

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params


class Files(Routes):
    def upload(
        self,
        path: AnyPath,
        *,
        purpose: str = "fine-tune",
        filename: str | None = None,
        expires_after_seconds: int | None = None,
        wait: bool = True,
        direct: bool = False,
    ) -> types.File:
        """Sends a file, or a folder as a tar. After an interruption, the same call goes on from there.

        With `wait`, the result is `processed` or `error`. `direct` sends the bytes straight to S3.
        """
        source = Source(Path(path))
        filename = (filename or source.name).encode(errors="replace").decode()
        if source.size == 0:
            file = self.create(b"", filename, purpose=purpose, expires_after_seconds=expires_after_seconds)
        else:
            request: params.NewUpload = {
                "bytes": source.size,
                "filename": filename,
                "purpose": purpose,
                "direct": direct,
            }
            if expires_after_seconds is not None:
                request["expires_after"] = {"anchor": "created_at", "seconds": expires_after_seconds}
            file = ResumableUpload(self._http, Uploads(self._http), source, request).run()
        return self.wait(file.id) if wait and file.status == "uploaded" else file

    def create(
        self,
        content: bytes,
        filename: str,
        *,
        purpose: str = "fine-tune",
        expires_after_seconds: int | None = None,
    ) -> types.File:
        """Sends bytes in one request."""
        form = {"purpose": purpose}
        if expires_after_seconds is not None:
            form["expires_after[seconds]"] = str(expires_after_seconds)
        return types.File(
            self._http.call(Route("POST /v1/files"), data=form, files={"file": (filename, content)})
        )

    def import_from(self, **fields: Unpack[params.NewImport]) -> types.File:
        """Has the service fetch a URL, a bucket's prefix or a Hugging Face dataset."""
        return types.File(self._http.call(Route("POST /v1/files/imports"), fields))

    def wait(self, id: str, timeout: float | None = None, check: bool = False) -> types.File:
        """Until the file has been read. With `check`, the status `error` raises `FileFailed`."""
        route, deadline = Route("GET /v1/files/{id}", id), Deadline(timeout, f"the file {id}")
        file = types.File(poll(self._http, route, lambda file: file["status"] != "uploaded", deadline))
        if check and file.status == "error":
            raise FileFailed(file)
        return file

    def list(
        self, purpose: str | None = None, order: str | None = None, **paging: Unpack[Paging]
    ) -> Pager[types.File]:
        return Pager(self._http, types.File, Route("GET /v1/files"), purpose=purpose, order=order, **paging)

    def get(self, id: str) -> types.File:
        return types.File(self._http.call(Route("GET /v1/files/{id}", id)))

    def delete(self, id: str) -> types.Deleted:
        return types.Deleted(self._http.call(Route("DELETE /v1/files/{id}", id)))

    def report(self, id: str, validation_file: str | None = None) -> types.FileReport:
        query = {"validation_file": validation_file}
        return types.FileReport(self._http.call(Route("GET /v1/files/{id}/report", id), query=query))

    def records(self, id: str, **paging: Unpack[Paging]) -> Pager[dict[str, Any]]:
        """What a job would train on, in canonical form."""
        return Pager(self._http, dict, Route("GET /v1/files/{id}/records", id), **paging)

    def image(self, id: str, image_hash: str) -> bytes:
        """The picture of the record that has this `image_hash`."""
        return downloads.read(self._http, Route("GET /v1/files/{id}/images/{image_hash}", id, image_hash))

    def map(self, id: str, **fields: Unpack[params.Mapping]) -> types.File:
        """A new file over the same bytes, read as the fields say."""
        return types.File(self._http.call(Route("POST /v1/files/{id}/mapping", id), fields))

    def content(self, id: str) -> bytes:
        return downloads.read(self._http, Route("GET /v1/files/{id}/content", id))

    def download(self, id: str, target: AnyPath) -> Path:
        """To the target, or into it if it is a folder."""
        file = self.get(id)
        place = downloads.file_target(Path(target), file.filename)
        with Progress(place.name, file.bytes, self._http.progress) as progress:
            downloads.save(self._http, Route("GET /v1/files/{id}/content", id), place, progress, file)
        return place
