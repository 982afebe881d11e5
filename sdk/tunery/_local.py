"""Files that the client writes on this machine."""

from __future__ import annotations

import hashlib
import json
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Iterator, Union

from tunery.errors import TransferFailed

AnyPath = Union[str, "os.PathLike[str]"]
CHUNK_BYTES = 1 << 20
PARTIAL_PREFIX = ".tunery-partial-"


def partial_name() -> str:
    return PARTIAL_PREFIX + os.urandom(8).hex()


@contextmanager
def replacing(target: Path, mode: int = 0o666, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the target's place once the block has ended well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(partial_name())
    try:
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def measure(path: AnyPath) -> tuple[str, int]:
    """A file's SHA-256, and the number of bytes that went into it."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        for chunk in chunks_of(file):
            digest.update(chunk)
        return digest.hexdigest(), file.tell()


def stamp(stat: os.stat_result) -> str:
    """Changes when the file does. No program can set ctime back."""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def is_plain(relative: str) -> bool:
    """Whether a path's text stays below where it starts. Windows has more ways out."""
    forbidden = "\0\\:" if os.name == "nt" else "\0"
    return {"", ".", ".."}.isdisjoint(relative.split("/")) and set(forbidden).isdisjoint(relative)


def below(folder: Path, relative: str) -> Path:
    """Where a path from the service goes. Neither its text nor a link on the way may lead out."""
    root, parts = folder.resolve(), relative.split("/")
    if is_plain(relative):
        parent = root.joinpath(*parts).parent.resolve()
        if parent == root or root in parent.parents:
            return folder.joinpath(*parts)
    raise TransferFailed(f"{relative!r} would land outside {folder}. Choose a folder without such links.")


class Note:
    """JSON in the user's cache. Everything works without it, so it may be lost, damaged or unwritable."""

    def __init__(self, kind: str, *key: object) -> None:
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        name = hashlib.sha256(json.dumps(key, default=str).encode()).hexdigest()[:32]
        self._path = Path(cache, "tunery-client", kind, f"{name}.json")

    def read(self) -> dict[str, Any]:
        try:
            found = json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            return {}
        return found if isinstance(found, dict) else {}

    def write(self, content: dict[str, Any]) -> None:
        with suppress(OSError), replacing(self._path, 0o600, durable=False) as file:
            file.write(json.dumps(content).encode())

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
