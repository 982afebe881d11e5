"""Sending the content of files, which may be changing meanwhile."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO, Callable, Iterator

from tunery._http import Http, Route
from tunery._local import CHUNK_BYTES, chunks_of, stamp
from tunery._sync.tree import Entry, Tree
from tunery._transfer.progress import Progress

BATCH_BYTES = 32 << 20
BATCH_FILES = 2000
# The service stores every file of a batch before it answers.
STORING_SECONDS = 600
READS = 3


class Changed(Exception):
    """The file no longer has the bytes that were announced."""


class Sender:
    """The tree is corrected to what was really sent, so a snapshot never names bytes that are not there."""

    def __init__(self, http: Http, name: str, root: Path, tree: Tree) -> None:
        self._http, self._root, self._tree = http, root, tree
        self._route = Route("POST /v1/workspaces/{name}/contents", name)
        self._batch: list[bytes] = []
        self._batch_bytes = 0
        self.files = self.bytes = 0
        self.warnings: list[str] = []

    def send(self, missing: set[str]) -> None:
        wanted = {path: entry for path, entry in self._tree.items() if entry.sha256 in missing}
        total, sent = sum({entry.sha256: entry.bytes for entry in wanted.values()}.values()), set()
        with Progress("sending", total, self._http.progress) as self._progress:
            for path, entry in wanted.items():
                if entry.sha256 in sent:
                    continue
                try:
                    self._tree[path] = entry = self._send_file(path, entry)
                except FileNotFoundError:
                    del self._tree[path]
                    continue
                sent.add(entry.sha256)
                self.files, self.bytes = self.files + 1, self.bytes + entry.bytes
            self._flush()

    def _send_file(self, path: str, entry: Entry) -> Entry:
        if entry.bytes > BATCH_BYTES:
            try:
                with (self._root / path).open("rb") as file:
                    self._post(lambda: _announced(file, entry))
                return entry
            except Changed:
                pass
        with tempfile.SpooledTemporaryFile(BATCH_BYTES) as copy:
            entry = self._copy(path, entry, copy)
            if entry.bytes > BATCH_BYTES:
                self._post(lambda: _announced(copy, entry))
                return entry
            if self._batch_bytes + entry.bytes > BATCH_BYTES or len(self._batch) >= BATCH_FILES:
                self._flush()
            copy.seek(0)
            self._batch.append(_header(entry) + copy.read())
            self._batch_bytes += entry.bytes
        return entry

    def _copy(self, path: str, entry: Entry, copy: IO[bytes]) -> Entry:
        for _ in range(READS):
            copy.seek(0)
            copy.truncate()
            with (self._root / path).open("rb") as file:
                before = stamp(os.fstat(file.fileno()))
                shutil.copyfileobj(file, copy, CHUNK_BYTES)
                if stamp(os.fstat(file.fileno())) == before:
                    break
        else:
            self.warnings.append(f"{path} keeps changing, and was sent as it was last read.")
        copy.seek(0)
        digest = hashlib.sha256()
        for chunk in chunks_of(copy):
            digest.update(chunk)
        return entry._replace(sha256=digest.hexdigest(), bytes=copy.tell())

    def _flush(self) -> None:
        if self._batch:
            body = b"".join(self._batch)
            self._batch, self._batch_bytes = [], 0
            self._post(lambda: (body[at : at + CHUNK_BYTES] for at in range(0, len(body), CHUNK_BYTES)))

    def _post(self, body: Callable[[], Iterator[bytes]]) -> None:
        before = self._progress.done

        def counted() -> Iterator[bytes]:
            self._progress.back_to(before)
            for chunk in body():
                yield chunk
                self._progress.add(len(chunk))

        headers = {"Content-Type": "application/octet-stream"}
        self._http.call(
            self._route, content=counted, headers=headers, repeatable=True, read_timeout=STORING_SECONDS
        )


def _header(entry: Entry) -> bytes:
    return f"{entry.sha256} {entry.bytes}\n".encode()


def _announced(file: IO[bytes], entry: Entry) -> Iterator[bytes]:
    """The last chunk is held back until the hash is known, so that wrong bytes are never a whole file."""
    file.seek(0)
    digest, left, held = hashlib.sha256(), entry.bytes, _header(entry)
    while left and (chunk := file.read(min(left, CHUNK_BYTES))):
        yield held
        digest.update(chunk)
        left, held = left - len(chunk), chunk
    if digest.hexdigest() != entry.sha256:
        raise Changed
    yield held
