"""How a script ends its attempt."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from tunery.job import _events, _signals, _vitals
from tunery.job._background import wait_for_checkpoint
from tunery.job._process import current, rank


def suspend() -> NoReturn:
    """End this attempt. The command is run again later, from its newest checkpoint."""
    wait_for_checkpoint()
    if node_folder := current().node_folder:
        _vitals.touch(f"pid-{os.getpid()}")
        (node_folder / "suspended").touch()
        _signals.stop_shells()
    sys.exit(0)


def fail(reason: str) -> NoReturn:
    """Fail the job with a sentence for its owner, shown in place of a traceback."""
    if node_folder := current().node_folder:
        (node_folder / f"failure-{rank()}").write_text(_events.storable(reason), encoding="utf-8")
    print(reason, file=sys.stderr)
    sys.exit(1)


def report_disk_full() -> None:
    """Say that this process is about to fail for lack of disk space, so that the job is tried again."""
    _vitals.touch("disk-full")
