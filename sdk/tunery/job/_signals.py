"""Surviving the scheduler's warning inside a user's command, and leaving through the shells around it.

Slurm warns by sending TERM to every process. A command's processes cannot simply ignore TERM, as the
built-in tasks do, since `timeout`, `Popen.terminate` and process pools count on it.
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from tunery.job import _vitals
from tunery.job._process import current

# How long after this process the supervisor may get the same warning.
WARNING_SECONDS = 1.0


def absorb_warnings() -> None:
    """A script's own handler, set before or after, has the last word."""
    if _supervisor() and threading.current_thread() is threading.main_thread():
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _on_term)
        _protect_data_workers()
        os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def stop_shells() -> None:
    """Keep whatever started this process from going on to its next step, as in `train && export`."""
    supervisor, ancestors = _supervisor(), [os.getppid()]
    with suppress(OSError):
        while supervisor and ancestors[-1] > 1 and ancestors[-1] != supervisor:
            stat = Path(f"/proc/{ancestors[-1]}/stat").read_bytes()
            ancestors.append(int(stat.rpartition(b")")[2].split()[1]))
    if ancestors[-1] == supervisor:
        for pid in ancestors[:-1]:
            with suppress(OSError):
                os.kill(pid, signal.SIGSTOP)


def _supervisor() -> int | None:
    pid = os.environ.get("TUNERY_SUPERVISOR_PID")
    return int(pid) if pid else None


def _is_warning() -> bool:
    node_folder, deadline = current().node_folder, time.monotonic() + WARNING_SECONDS
    while node_folder and not (node_folder / "warned").exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return node_folder is not None


def _on_term(*_: object) -> None:
    if _is_warning():
        _vitals.touch("warning-absorbed")
    else:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)


def _after_fork() -> None:
    if signal.getsignal(signal.SIGTERM) is _on_term:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _protect_data_workers()


def _protect_data_workers() -> None:
    """A DataLoader's worker would die of the warning, and fail the script before it has saved."""
    handling = sys.modules.get("torch.utils.data._utils.signal_handling")
    set_handlers = getattr(handling, "_set_worker_signal_handlers", None)
    if set_handlers is None:
        return

    def on_term(*_: object) -> None:
        # Python ends the workers that remain at its exit with TERM, and waits for them.
        if _script_is_leaving() or not _is_warning():
            os._exit(0)

    def set_handlers_and_ours() -> None:
        set_handlers()
        signal.signal(signal.SIGTERM, on_term)

    vars(handling)["_set_worker_signal_handlers"] = set_handlers_and_ours


def _script_is_leaving() -> bool:
    node_folder = current().node_folder
    return node_folder is not None and (node_folder / f"leaving-{os.getppid()}").exists()


def _note_leaving() -> None:
    _vitals.touch(f"leaving-{os.getpid()}")


def _before_fork() -> None:
    # Exit handlers run last to first, and this one must come before that of multiprocessing.
    atexit.unregister(_note_leaving)
    atexit.register(_note_leaving)
