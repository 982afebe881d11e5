"""Starting ranks, copying their output to the log, and leaving no descendant behind."""

from __future__ import annotations

import ctypes
import os
import selectors
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tunery_runtime.supervision.run_folder import NodeError

SUSPEND_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
TAIL_BYTES = 4000
READ_BYTES = 1 << 16
# A process stuck in a driver or on a dead mount outlives SIGKILL; the exit record must not wait for it.
KILL_SECONDS = 30

_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


class Rank:
    def __init__(self, command: list[str], env: dict[str, str], cwd: Path) -> None:
        self.number = int(env["RANK"])
        self._prefix = f"[rank {self.number}] ".encode() if env["WORLD_SIZE"] != "1" else b""
        self._tail = self._unfinished_line = b""
        supervisor = os.getpid()

        def shield() -> None:
            # Slurm signals every process of a step, and an ignored signal stays ignored after exec.
            for number in SUSPEND_SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != supervisor:
                os._exit(1)

        self.output, write_end = os.pipe()
        try:
            self.process = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=write_end,
                stderr=write_end,
                preexec_fn=shield,
            )
        except OSError as error:
            raise NodeError(f"This node cannot start {command[0]}: {error.strerror}.") from error
        finally:
            os.close(write_end)

    def copy_output(self, log: BinaryIO) -> bool:
        """Log the whole lines that are waiting. False once the output has ended."""
        data = os.read(self.output, READ_BYTES)
        self._tail = (self._tail + data)[-TAIL_BYTES:]
        lines = (self._unfinished_line + data).splitlines(keepends=True)
        unfinished = data and not data.endswith((b"\n", b"\r")) and len(lines[-1]) < READ_BYTES
        self._unfinished_line = lines.pop() if unfinished else b""
        log.writelines(self._prefix + line.rstrip(b"\r\n") + b"\n" for line in lines)
        log.flush()
        return bool(data)

    def tail(self) -> str:
        text = self._tail.decode(errors="replace").replace("\0", "").strip()
        return (text.partition("\n")[2] or text) if len(self._tail) == TAIL_BYTES else text


class Ranks:
    """This node's ranks. They stay in the supervisor's process group, so a group kill gets them all."""

    def __init__(self, log: BinaryIO) -> None:
        self._log = log
        self._outputs = selectors.DefaultSelector()
        self.running: dict[int, Rank] = {}
        self.failed: list[Rank] = []
        _prctl(PR_SET_CHILD_SUBREAPER, 1)

    def start(self, command: list[str], env: dict[str, str], cwd: Path) -> None:
        rank = Rank(command, env, cwd)
        self.running[rank.process.pid] = rank
        self._outputs.register(rank.output, selectors.EVENT_READ, rank)

    def poll(self, seconds: float) -> None:
        """Wait for output for at most this long, and note the ranks that have ended."""
        self._copy_output(seconds)
        ended = self._reap()
        if ended:
            self._copy_output(0)
        self.failed += [rank for rank in ended if rank.process.returncode != 0]

    def kill_all(self) -> None:
        """End every descendant. Each round of kills makes the next generation our children."""
        deadline = time.monotonic() + KILL_SECONDS
        while (children := _children()) and time.monotonic() < deadline:
            for pid in children:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)
            self._reap()
        while self._copy_output(0) and time.monotonic() < deadline:
            pass

    def _copy_output(self, seconds: float) -> bool:
        ready = self._outputs.select(seconds)
        for key, _ in ready:
            if not key.data.copy_output(self._log):
                self._outputs.unregister(key.fd)
                os.close(key.fd)
        return bool(ready)

    def _reap(self) -> list[Rank]:
        ended = []
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child
                if rank := self.running.pop(pid, None):
                    killed = os.WIFSIGNALED(status)
                    rank.process.returncode = -os.WTERMSIG(status) if killed else os.WEXITSTATUS(status)
                    ended.append(rank)
        return ended


def _children() -> list[int]:
    children = []
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit():
            with suppress(OSError, IndexError):
                if int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                    children.append(int(entry.name))
    return children
