"""Bringing a snapshot into a folder, without losing what was done there."""

from __future__ import annotations

import os
import shutil
import stat
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Callable

from tunery import types
from tunery._local import below, is_plain, measure, partial_name, stamp
from tunery._sync.tree import Entry, Tree, is_executable
from tunery.errors import LocalChanges, TransferFailed, WorkspaceError

# In place of a version.
ABSENT, NOT_A_FILE = "absent", "not a file"


@dataclass(frozen=True)
class Pull:
    snapshot: types.Snapshot
    written: list[str]
    removed: list[str]
    #: Changed here, and left so because the snapshot has no newer content for them.
    kept: list[str]


class Plan:
    """Each path is judged by three versions: the folder's, the snapshot's, and the last that they shared."""

    def __init__(self, root: Path, remote: Tree, shared: dict[str, str], force: bool) -> None:
        for path in remote:
            if not is_plain(path) or ".git" in path.lower().split("/"):
                raise WorkspaceError(
                    f"The snapshot has {path}, which is no place to pull to. Download its archive."
                )
        self._root, self._remote, self._shared, self._force = root, remote, shared, force
        self._seen: dict[str, str] = {}
        self._clear_folders: set[str] = set()
        self.write: list[str] = []
        self.remove: list[str] = []
        self.keep: list[str] = []
        for path in sorted(shared.keys() - remote.keys()):
            self._judge_removed(path)
        self._going = {root / path for path in self.remove}
        self._going_files = {_identity(place.lstat()) for place in self._going}
        conflicts = [path for path in sorted(remote) if not self._judge(path)]
        if conflicts:
            raise LocalChanges(conflicts)

    def _version(self, path: str) -> str:
        place = self._root / path
        self._seen[path] = _stamp(place)
        if place.is_file():
            return Entry(*measure(place), is_executable(place.stat())).version
        return NOT_A_FILE if os.path.lexists(place) else ABSENT

    def _judge_removed(self, path: str) -> None:
        local, place = self._version(path), self._root / path
        if local not in (ABSENT, NOT_A_FILE):
            # Through a link, it would be another path's file that went.
            direct = place.parent.resolve() == place.parent
            (self.remove if direct and (self._force or local == self._shared[path]) else self.keep).append(
                path
            )

    def _judge(self, path: str) -> bool:
        """False for a conflict."""
        local, shared, wanted = self._version(path), self._shared.get(path), self._remote[path].version
        if local == wanted:
            # A link, or a name in another case where that is the same file, would go with the removed path.
            if self._going_files and _identity((self._root / path).stat()) in self._going_files:
                self._require_room(path, below(self._root, path))
                self.write.append(path)
            return True
        folder = path.rpartition("/")[0]
        if local == ABSENT and folder in self._clear_folders:
            self.write.append(path)
            return True
        place = below(self._root, path)
        real = place.resolve() if local != NOT_A_FILE else place
        if real != place and self._root in real.parents:
            alias = self._remote.get(real.relative_to(self._root).as_posix())
            if alias and alias.version == wanted:
                return True  # A link to another file of the snapshot, which it follows.
        self._require_room(path, place)
        self._clear_folders.add(folder)
        emptied = place.is_dir() and not place.is_symlink()
        if local == ABSENT or emptied or self._force or (local == shared and not place.is_symlink()):
            self.write.append(path)
        elif wanted == shared:
            self.keep.append(path)
        else:
            return False
        return True

    def _require_room(self, path: str, place: Path) -> None:
        """Even force replaces only files that the snapshot names."""
        parents = list(place.parents)[: path.count("/")]
        in_the_way = [one for one in parents if one.is_symlink() or (one.exists() and not one.is_dir())]
        if place.is_dir() and not place.is_symlink():
            in_the_way += [one for one in place.rglob("*") if one.is_symlink() or not one.is_dir()]
        for obstacle in in_the_way:
            if obstacle not in self._going:
                raise WorkspaceError(
                    f"{obstacle} is in the way of the snapshot's {path}. Move it, and pull again."
                )

    def carry_out(self, fetch_archive: Callable[[IO[bytes]], None]) -> None:
        """The folder is touched only once everything has arrived and been verified."""
        staging = self._root / partial_name()
        staging.mkdir(parents=True)
        try:
            staged = {path: staging / str(number) for number, path in enumerate(self.write)}
            if staged:
                with tempfile.TemporaryFile(dir=staging) as archive:
                    fetch_archive(archive)
                    archive.seek(0)
                    self._stage(archive, staged)
            if edited := [
                one for one in self.remove + self.write if _stamp(self._root / one) != self._seen[one]
            ]:
                raise LocalChanges(edited)
            for path in self.remove:
                self._remove(self._root / path)
            for path, file in staged.items():
                self._put(file, self._root / path, self._remote[path].executable)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _stage(self, archive: IO[bytes], staged: dict[str, Path]) -> None:
        try:
            with tarfile.open(fileobj=archive, mode="r|", encoding="utf-8") as members:
                for member in members:
                    if member.name in staged and member.isfile() and (content := members.extractfile(member)):
                        with staged[member.name].open("wb") as file:
                            shutil.copyfileobj(content, file)
        except tarfile.TarError as error:
            raise TransferFailed(f"The snapshot's archive arrived damaged: {error}. Pull again.") from error
        for path, copy in staged.items():
            if not copy.exists() or measure(copy)[0] != self._remote[path].sha256:
                raise TransferFailed(f"{path} did not arrive as the snapshot lists it. Pull again.")

    def _remove(self, place: Path) -> None:
        place.unlink()
        for folder in place.parents:
            if folder == self._root or any(folder.iterdir()):
                break
            folder.rmdir()

    @staticmethod
    def _put(file: Path, place: Path, executable: bool) -> None:
        mode = stat.S_IMODE((place if place.is_file() else file).stat().st_mode) & 0o666
        file.chmod(mode | ((mode & 0o444) >> 2 if executable else 0))
        if place.is_dir() and not place.is_symlink():
            for folder, _, _ in os.walk(place, topdown=False):
                Path(folder).rmdir()
        place.parent.mkdir(parents=True, exist_ok=True)
        file.replace(place)


def _identity(found: os.stat_result) -> tuple[int, int]:
    return found.st_dev, found.st_ino


def _stamp(place: Path) -> str:
    return stamp(place.lstat()) if os.path.lexists(place) else ABSENT
