"""Starting ranks and other programs, logging what the ranks print, and leaving no descendant behind."""

from __future__ import annotations

import ctypes
import os
import selectors
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Callable, NamedTuple

from tunery_runtime.supervision.console import Console
from tunery_runtime.supervision.endings import NodeError
from tunery_runtime.supervision.masking import Secrets
from tunery_runtime.supervision.process_table import family
from tunery_runtime.supervision.shared_files import Log
from tunery_runtime.supervision.waiting import POLL_SECONDS

SUSPEND_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
READ_BYTES = 1 << 16
ANSWER_BYTES = 1 << 24
# A process stuck in a driver or on a dead mount outlives SIGKILL; the exit record must not wait for it.
KILL_SECONDS = 30

_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def adopt_orphans() -> None:
    _prctl(PR_SET_CHILD_SUBREAPER, 1)


def _shield() -> None:
    # Slurm signals every process of a step, and an ignored signal stays ignored after exec.
    for number in SUSPEND_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _keep_group(leader: int) -> subprocess.Popen[bytes]:
    """A process that kills the leader's group once this one is gone: a shell's children outlive the shell."""

    def join() -> None:
        _shield()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.setpgid(0, leader)

    command = ["/bin/sh", "-c", "read -r _; kill -s KILL 0"]
    null = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=null, stderr=null, preexec_fn=join)


def _start(
    command: list[str], env: dict[str, str] | None, cwd: Path | None = None, own_code: bool = False
) -> tuple[subprocess.Popen[bytes], int]:
    """A child that dies with this process, and the pipe that has its output."""
    supervisor = os.getpid()

    def prepare() -> None:
        _shield()
        if own_code:
            os.setpgid(0, 0)
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
                signal.signal(number, signal.SIG_DFL)
        _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != supervisor:
            os._exit(1)

    output, write_end = os.pipe()
    try:
        process = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=write_end,
            stderr=write_end,
            preexec_fn=prepare,
        )
    except OSError:
        os.close(output)
        raise
    finally:
        os.close(write_end)
    return process, output


class Answer(NamedTuple):
    status: int
    text: str

    def summary(self) -> str:
        """Its last line and its status, for a one-line message."""
        last_line = "".join(self.text.strip().splitlines()[-1:]).strip()[:300]
        return f"{last_line} (status {self.status})" if last_line else f"status {self.status}"


def ask(command: list[str], env: dict[str, str] | None = None, heard: bytearray | None = None) -> Answer:
    """Run a program to its end, however long that takes. Its output so far is kept in `heard`."""
    heard = bytearray() if heard is None else heard
    process, output = _start(command, env)
    with os.fdopen(output, "rb", buffering=0) as pipe, selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while True:
            # The pipe alone cannot tell: a daemon that the program started may hold it open.
            ended = process.poll() is not None
            if selector.select(0 if ended else POLL_SECONDS):
                if not (data := pipe.read(READ_BYTES)):
                    break
                heard += data
                del heard[:-ANSWER_BYTES]
            elif ended:
                break
    return Answer(process.wait(), heard.decode(errors="replace").replace("\0", ""))


def kill_descendants(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (descendants := family(os.getpid())[1:]) and time.monotonic() < deadline:
        for process in descendants:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(process.pid, signal.SIGKILL)
        time.sleep(0.005)
        _reap()


def _reap() -> dict[int, int]:
    """The children that have ended, each with its exit status or minus its signal."""
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = child
            ended[pid] = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    return ended


class Launch(NamedTuple):
    number: int
    has_peers: bool
    command: list[str]
    env: dict[str, str]
    cwd: Path
    #: A user's programs signal one another, so they get the usual dispositions and a group of their own.
    own_code: bool = False


class Rank:
    def __init__(self, launch: Launch, console: Console) -> None:
        self.number = launch.number
        self.has_peers = launch.has_peers
        self.console = console
        self.bytes_printed = 0
        try:
            self.process, self.output = _start(launch.command, launch.env, launch.cwd, launch.own_code)
        except OSError as error:
            what = error.filename or launch.command[0]
            raise NodeError(f"This node cannot start {what}: {error.strerror}.") from error
        self._keeper = _keep_group(self.process.pid) if launch.own_code else None

    @property
    def ending_signal(self) -> int | None:
        """The signal that ended it or, as a shell reports with 128 + N, its last program."""
        status = self.process.returncode
        number = -status if status < 0 else status - 128
        return number if 0 < number < signal.SIGRTMIN else None

    def copy_output(self) -> bool:
        """False once the output has ended."""
        data = os.read(self.output, READ_BYTES)
        self.bytes_printed += len(data)
        self.console.feed(data)
        return bool(data)

    def tail(self) -> str:
        return self.console.tail()


class Ranks:
    """This node's ranks. A kill of the supervisor or of its process group ends them all."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._outputs = selectors.DefaultSelector()
        self._started: list[Rank] = []
        self.running: dict[int, Rank] = {}
        self.failed: list[Rank] = []

    def start(
        self, launch: Launch, secrets: Secrets | None = None, listener: Callable[[bytes], None] | None = None
    ) -> None:
        prefix = f"[rank {launch.number}] ".encode() if launch.has_peers else b""
        rank = Rank(launch, Console(self._log.write, prefix, secrets or Secrets(), listener))
        self._started.append(rank)
        self.running[rank.process.pid] = rank
        self._outputs.register(rank.output, selectors.EVENT_READ, rank)

    def poll(self, seconds: float) -> bool:
        """Note the ranks that have ended, after waiting at most this long for output. True if some came."""
        printed = self._copy_output(seconds)
        for pid, status in _reap().items():
            if rank := self.running.pop(pid, None):
                self._copy_output(0)
                rank.process.returncode = status
                if status != 0:
                    self.failed.append(rank)
        for rank in self._started:
            rank.console.show_progress()
        return printed

    def kill_all(self) -> None:
        deadline = time.monotonic() + KILL_SECONDS
        kill_descendants(KILL_SECONDS)
        while self._copy_output(0) and time.monotonic() < deadline:
            pass

    def _copy_output(self, seconds: float) -> bool:
        ready = self._outputs.select(seconds)
        for key, _ in ready:
            if not key.data.copy_output():
                self._outputs.unregister(key.fd)
                os.close(key.fd)
        return bool(ready)
