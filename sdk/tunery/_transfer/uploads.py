"""Uploads in parts, which go on where they stopped, also in another process."""

from __future__ import annotations

import hashlib
import sys
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any

from tunery import types
from tunery._http import Http, Route
from tunery._local import Note
from tunery._transfer.progress import Progress
from tunery._transfer.sources import Source
from tunery.errors import Conflict, NotFound

if TYPE_CHECKING:
    from tunery import params
    from tunery._api.files import Uploads

PART_BYTES = 16 << 20
MOST_PARTS = 10_000
PARTS_AT_ONCE = 4


class ResumableUpload:
    """Its journal has each sent part's hash and id. A part is sent again unless its bytes are the same."""

    def __init__(self, http: Http, uploads: Uploads, source: Source, request: params.NewUpload) -> None:
        self._http, self._uploads, self._source, self._request = http, uploads, source, request
        self._part_bytes = max(PART_BYTES, -(-source.size // MOST_PARTS))
        if request.get("direct"):
            request["part_bytes"] = self._part_bytes
        self._journal = Note("uploads", http.login, source.path, request, self._part_bytes)

    def run(self) -> types.File:
        earlier = self._journal.read()
        try:
            if "upload" in earlier:
                return self._finish(self._uploads.get(earlier["upload"]), earlier["parts"])
            return self._finish(self._uploads.create(**self._request), {})
        except (Conflict, NotFound):
            # It expired, or another process that was sending the same file has completed it.
            return self._finish(self._uploads.create(**self._request), {})

    def _finish(self, upload: types.Upload, sent: dict[str, Any]) -> types.File:
        if upload.status not in ("pending", "completed"):
            raise Conflict(f"The upload {upload.id} is {upload.status}.", 409, "upload_closed")
        md5 = hashlib.md5(**({"usedforsecurity": False} if sys.version_info >= (3, 9) else {}))  # type: ignore[arg-type, unused-ignore]
        under_way: dict[Future[str], tuple[str, str, int]] = {}
        progress = Progress(upload.filename, self._source.size, self._http.progress)

        def settle(most: int) -> None:
            while len(under_way) > most:
                for future in sorted(wait(under_way, None, FIRST_COMPLETED).done, key=_failed):
                    number, sha256, size = under_way.pop(future)
                    sent[number] = [sha256, future.result()]
                    self._journal.write({"upload": upload.id, "parts": sent})
                    progress.add(size)

        pool = ThreadPoolExecutor(PARTS_AT_ONCE)
        try:
            with progress:
                for index, part in enumerate(self._source.parts(self._part_bytes)):
                    md5.update(part)
                    sha256 = hashlib.sha256(part).hexdigest()
                    if sent.get(str(index), [None])[0] == sha256:
                        progress.add(len(part))
                        continue
                    under_way[pool.submit(self._send, upload, index, part)] = (str(index), sha256, len(part))
                    settle(PARTS_AT_ONCE - 1)
                settle(0)
        finally:
            pool.shutdown(wait=False)
        part_ids = [sent[str(index)][1] for index in range(len(sent))]
        file = self._uploads.complete(upload.id, part_ids=part_ids, md5=md5.hexdigest()).file
        self._journal.remove()
        assert file is not None, "a completed upload has its file"
        return file

    def _send(self, upload: types.Upload, index: int, part: bytes) -> str:
        if not upload.get("direct_parts"):
            return self._uploads.add_part(upload.id, part).id
        route = Route(f"PUT {upload['direct_parts'][index]['url']}")
        return self._http.exchange(
            route, lambda answer: answer.headers["etag"], content=lambda: part, repeatable=True
        )


def _failed(future: Future[str]) -> bool:
    return future.exception() is not None
