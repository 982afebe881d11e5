"""What is uploaded: a file, or a folder as a tar that is never written to disk."""

from __future__ import annotations

import errno
import stat
import tarfile
from pathlib import Path
from typing import Iterator, NamedTuple

from tunery._local import CHUNK_BYTES, stamp
from tunery.errors import TransferFailed


class Member(NamedTuple):
    path: Path
    size: int
    stamp: str
    before: bytes = b""
    after: bytes = b""


class Source:
    """The same files give the same bytes, which lets a folder's upload go on too."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        if path.is_dir():
            self.name, self._end = f"{self.path.name}.tar", bytes(2 * tarfile.BLOCKSIZE)
            self._members = [_archived(file, path) for file in _files_in(path, ())]
            if not self._members:
                raise TransferFailed(f"The folder {path} has no files in it.")
        else:
            self.name, self._end, self._members = path.name, b"", [_plain(path)]
        self.size = len(self._end) + sum(len(one.before) + one.size + len(one.after) for one in self._members)

    def parts(self, part_bytes: int) -> Iterator[bytes]:
        held = bytearray()
        for chunk in self._chunks():
            held += chunk
            while len(held) >= part_bytes:
                yield bytes(held[:part_bytes])
                del held[:part_bytes]
        if held:
            yield bytes(held)

    def _chunks(self) -> Iterator[bytes]:
        for member in self._members:
            yield member.before
            left = member.size
            with member.path.open("rb") as file:
                while left and (chunk := file.read(min(left, CHUNK_BYTES))):
                    left -= len(chunk)
                    yield chunk
            if left or stamp(member.path.stat()) != member.stamp:
                raise TransferFailed(
                    f"{member.path} changed during its upload. Send it again once it is written."
                )
            yield member.after
        yield self._end


def _plain(path: Path) -> Member:
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        raise TransferFailed(f"{path} is a pipe or a device. Save its content to a file, and upload that.")
    return Member(path, found.st_size, stamp(found))


def _archived(path: Path, root: Path) -> Member:
    member, header = _plain(path), tarfile.TarInfo(path.relative_to(root).as_posix())
    header.size, header.mode = member.size, 0o755 if path.stat().st_mode & stat.S_IXUSR else 0o644
    return member._replace(before=header.tobuf(), after=bytes(-member.size % tarfile.BLOCKSIZE))


def _files_in(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Links are followed and nothing but `.git` is ignored: a dataset must not lose records unnoticed."""
    real = folder.resolve()
    if real in above:
        raise OSError(errno.ELOOP, "This link leads to a folder that holds it", str(folder))
    for path in sorted(folder.iterdir()):
        if path.name != ".git":
            yield from _files_in(path, (*above, real)) if path.is_dir() else [path]
