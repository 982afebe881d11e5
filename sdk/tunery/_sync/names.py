"""A workspace's default name."""

from __future__ import annotations

import re
from pathlib import Path

from tunery._local import AnyPath


def workspace_name(folder: AnyPath = ".") -> str:
    """The folder's own name, as far as a workspace's can hold it."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(folder).resolve().name).strip("_.-")[:64] or "workspace"
