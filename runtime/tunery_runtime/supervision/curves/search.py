"""Finding event files again and again, in folders that may hold a whole dataset."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SKIPPED = (".git", "__pycache__", "node_modules", "site-packages")
# The search rests this many times as long as it took.
REST_FACTOR = 20
# A folder that changed this recently can change again without a new time.
SETTLE_SECONDS = 2


class Listing(NamedTuple):
    changed_at: float | None
    folders: list[str]
    event_files: list[str]


class Search:
    """Lists only the folders that have changed, and follows no link."""

    def __init__(self, roots: list[Path]) -> None:
        self._roots = [str(root) for root in roots]
        self._listings: dict[str, Listing] = {}
        self._next_at = 0.0

    def event_files(self, at_once: bool) -> list[Path]:
        started_at = time.monotonic()
        if at_once or started_at >= self._next_at:
            listings, waiting = {}, list(self._roots)
            while waiting:
                folder = waiting.pop()
                with suppress(OSError):
                    listings[folder] = self._list(folder)
                    waiting += listings[folder].folders
            self._listings = listings
            self._next_at = time.monotonic() + (time.monotonic() - started_at) * REST_FACTOR
        return sorted(Path(path) for listing in self._listings.values() for path in listing.event_files)

    def _list(self, folder: str) -> Listing:
        changed_at = Path(folder).stat().st_ctime
        if (known := self._listings.get(folder)) and known.changed_at == changed_at:
            return known
        listing = Listing(changed_at if time.time() - changed_at > SETTLE_SECONDS else None, [], [])
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if entry.name not in SKIPPED:
                        listing.folders.append(entry.path)
                elif ".tfevents." in entry.name and entry.is_file(follow_symlinks=False):
                    listing.event_files.append(entry.path)
        return listing
