"""Downloads, which are checked against their SHA-256 and then appear whole."""

from __future__ import annotations

import hashlib
import io
import re
from pathlib import Path
from typing import IO, Any, Callable, Mapping, Sequence

import httpx

from tunery._http import Http, Route
from tunery._local import below, measure, replacing
from tunery._transfer.progress import Progress
from tunery.errors import NotFound, TransferFailed


def fetch(http: Http, route: Route, file: IO[bytes], progress: Progress, sha256: str | None = None) -> None:
    """Without `sha256`, the answer's ETag is taken for it."""
    before = progress.done

    def receive(response: httpx.Response) -> None:
        file.seek(0)
        file.truncate()
        progress.back_to(before)
        digest = hashlib.sha256()
        for chunk in response.iter_bytes():
            file.write(chunk)
            digest.update(chunk)
            progress.add(len(chunk))
        tag = re.search("[0-9a-f]{64}", response.headers.get("etag", ""))
        expected = sha256 or (tag[0] if tag else None)
        if expected not in (None, digest.hexdigest()):
            raise TransferFailed(
                f"{route.url} arrived with the SHA-256 {digest.hexdigest()}, not {expected}. Try again; "
                "if it persists, tell the operator."
            )

    http.exchange(route, receive)


def read(http: Http, route: Route) -> bytes:
    content = io.BytesIO()
    fetch(http, route, content, Progress("", None, shown=False))
    return content.getvalue()


def save(http: Http, route: Route, target: Path, progress: Progress, content: Mapping[str, Any]) -> None:
    """`content` has the `sha256` and `bytes` that are expected."""
    size, sha256 = content["bytes"], content.get("sha256")
    if target.is_file() and target.stat().st_size == size and measure(target)[0] == sha256:
        progress.add(size)
        return
    with replacing(target) as file:
        fetch(http, route, file, progress, sha256)


def file_target(target: Path, name: str) -> Path:
    """The target itself, or a file of that name in it if it is a folder."""
    return below(target, re.split(r"[/\\]", name)[-1]) if target.is_dir() else target


def save_tree(
    http: Http, route: Callable[[str], Route], files: Sequence[Mapping[str, Any]], path: str, target: Path
) -> list[Path]:
    """Of `files`, the one at `path` or else all below it."""
    path = path.strip("/")
    prefix = f"{path}/" if path else ""
    places = [(file, file_target(target, path)) for file in files if file["path"] == path] or [
        (file, below(target, file["path"][len(prefix) :]))
        for file in files
        if file["path"].startswith(prefix)
    ]
    if path and not places:
        there = ", ".join(sorted({file["path"].split("/")[0] for file in files})) or "nothing yet"
        raise NotFound(f"There is no file or folder {path!r}. There is: {there}.", 404, "artifact_not_found")
    with Progress(path or target.name, sum(file["bytes"] for file, _ in places), http.progress) as progress:
        for file, place in places:
            save(http, route(file["path"]), place, progress, file)
    return [place for _, place in places]
