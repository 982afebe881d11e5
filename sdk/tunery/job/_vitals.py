"""What a rank shows its supervisor, in the node's folder. A full disk there must not stop training."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
import threading
from contextlib import contextmanager, suppress
from typing import Iterator

from tunery.job._process import current, local_rank, rank

_pacing = threading.Lock()


def touch(name: str) -> None:
    if node_folder := current().node_folder:
        with suppress(OSError):
            (node_folder / name).touch()


def show_progress() -> None:
    touch(f"progress-{rank()}")


@contextmanager
def saving() -> Iterator[None]:
    """Have the watchdog be patient."""
    show_progress()
    touch(f"saving-{rank()}")
    try:
        yield
    finally:
        show_progress()
        if node_folder := current().node_folder:
            with suppress(OSError):
                (node_folder / f"saving-{rank()}").unlink()


def note_pace(**seconds: float) -> None:
    """Keep the longest times seen, from which the supervisor judges how early to ask for a suspend."""
    process = current()
    with _pacing:
        longer = {name: value for name, value in seconds.items() if value > process.pace[name]}
        process.pace.update(longer)
        if longer and process.node_folder and local_rank() == 0:
            draft = process.node_folder / "pace.draft"
            with suppress(OSError):
                draft.write_text(json.dumps(process.pace))
                draft.replace(process.node_folder / "pace")


def offer_stacks() -> None:
    """Let the supervisor ask a hung rank where it is."""
    if sys.platform != "win32" and current().node_folder:
        # The descriptor, since a script may have put something else in `sys.stderr`.
        faulthandler.register(signal.SIGUSR2, file=2, all_threads=True)
        touch(f"pid-{os.getpid()}")
