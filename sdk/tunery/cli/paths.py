"""Words that are either a local path or the id of something already uploaded."""

from __future__ import annotations

import re
from pathlib import Path

from tunery.cli.errors import Problem


def is_id(word: str, kinds: tuple[str, ...] = ("file",)) -> bool:
    return bool(re.fullmatch(rf"({'|'.join(kinds)})-[0-9A-Za-z]+", word))


def local(word: str, folder: Path) -> Path:
    path = folder / Path(word).expanduser()
    # An unset shell variable must not upload the current folder.
    if not word or not path.exists():
        raise Problem(f"There is no file or folder `{word and path}`.", code="local_file")
    return path


def id_or_path(word: str, folder: Path, kinds: tuple[str, ...] = ("file",)) -> str | Path:
    return word if is_id(word, kinds) and not (folder / word).exists() else local(word, folder)
