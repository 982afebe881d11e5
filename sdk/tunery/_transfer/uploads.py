"""Uploads in parts, which go on where they stopped, also in another process."""

from __future__ import annotations

import hashlib
import sys
import threading
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from tunery import types
from tunery._http import Http, Route
from tunery._local import Note
from tunery._transfer.progress import Progress
from tunery._transfer.sources import Source
from tunery.errors import Conflict, NotFound

if TYPE_CHECKING:
    from tunery import params
    from tunery._api.uploads import Uploads

PART_BYTES = 16 << 20
MOST_PARTS = 10_000
PARTS_AT_ONCE = 4
# Where FIPS rules are enforced, MD5 must be declared a mere checksum.
MD5_OPTIONS: dict[str, Any] = {"usedforsecurity": False} if sys.version_info >= (3, 9) else {}


class SentPart(NamedTuple):
    number: int
    size: int
    sha256: str
    id: str


class ResumableUpload:
    """Its journal has each sent part's hash and id. A part is sent again unless its bytes are the same."""

    def __init__(self, http: Http, uploads: Uploads, source: Source, request: params.NewUpload) -> None:
        self._http, self._uploads, self._source, self._request = http, uploads, source, request
        self._part_bytes = max(PART_BYTES, -(-source.size // MOST_PARTS))
        if request.get("direct"):
            request["part_bytes"] = self._part_bytes
        self._journal = Note("uploads", http.identity, source.path, request, self._part_bytes)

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
        md5, under_way = hashlib.md5(**MD5_OPTIONS), 0
        finished: SimpleQueue[SentPart | Exception] = SimpleQueue()

        def send(number: int, part: bytes, sha256: str) -> None:
            try:
                finished.put(SentPart(number, len(part), sha256, self._send(upload, number, part)))
            except Exception as error:
                finished.put(error)

        def settle_one() -> None:
            part = finished.get()
            if isinstance(part, Exception):
                raise part
            sent[str(part.number)] = [part.sha256, part.id]
            self._journal.write({"upload": upload.id, "parts": sent})
            progress.add(part.size)

        with Progress(upload.filename, self._source.size, self._http.progress) as progress:
            for number, part in enumerate(self._source.parts(self._part_bytes)):
                md5.update(part)
                sha256 = hashlib.sha256(part).hexdigest()
                if sent.get(str(number), [None])[0] == sha256:
                    progress.add(len(part))
                    continue
                # Not a thread pool, which would keep the process alive after Ctrl-C.
                threading.Thread(target=send, args=(number, part, sha256), daemon=True).start()
                under_way += 1
                if under_way == PARTS_AT_ONCE:
                    settle_one()
                    under_way -= 1
            for _ in range(under_way):
                settle_one()
        part_ids = [sent[str(number)][1] for number in range(len(sent))]
        file = self._uploads.complete(upload.id, part_ids=part_ids, md5=md5.hexdigest()).file
        self._journal.remove()
        assert file is not None, "a completed upload has its file"
        return file

    def _send(self, upload: types.Upload, number: int, part: bytes) -> str:
        if not upload.get("direct_parts"):
            return self._uploads.add_part(upload.id, part).id
        route = Route(f"PUT {upload['direct_parts'][number]['url']}")
        return self._http.exchange(
            route, lambda answer: answer.headers["etag"], content=lambda: part, repeatable=True
        )
