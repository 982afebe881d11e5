"""The `tunery` command as a real process, on pipes or on a pseudo-terminal."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
from contextlib import contextmanager
from pathlib import Path

from harness.waiting import until

SDK = Path(__file__).parents[2] / "sdk"
COMMAND = [sys.executable, "-m", "tunery"]


class Shell:
    """A user in `folder/project`, with a home of their own. Without a client, they have no key."""

    def __init__(self, folder, client=None):
        self.folder = folder / "project"
        self.folder.mkdir()
        foreign = re.compile("TUNERY_|NO_COLOR|.*_PROXY$", re.IGNORECASE)
        self.env = {name: value for name, value in os.environ.items() if not foreign.match(name)} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(SDK),
            "PYTHONUTF8": "1",
            "TERM": "xterm",
            "XDG_CACHE_HOME": str(folder / "cache"),
            "XDG_CONFIG_HOME": str(folder / "config"),
        }
        if client:
            self.env |= {"TUNERY_URL": client.url, "TUNERY_API_KEY": client.key}

    def write(self, files):
        for path, content in files.items():
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_bytes(content.encode() if isinstance(content, str) else content)

    def start(self, *arguments, program=COMMAND, **options):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.Popen([*program, *map(str, arguments)], cwd=self.folder, env=self.env, **options)

    def run(self, *arguments, status=0, stdin="", **options):
        with self.start(*arguments, encoding="utf-8", **options) as process:
            try:
                out, err = process.communicate(stdin, timeout=600)
            finally:
                process.terminate()
        assert process.returncode == status, out + err
        return subprocess.CompletedProcess(arguments, status, out, err)

    def json(self, *arguments, **options):
        return json.loads(self.run("--json", *arguments, **options).stdout)

    def error(self, *arguments, status=2, **options):
        """The one line that is all that a failing command prints."""
        result = self.run(*arguments, status=status, **options)
        assert result.stdout == "" and re.fullmatch(r"error: .+\n", result.stderr), result
        return result.stderr

    @contextmanager
    def on_terminal(self, *arguments, columns=100, rows=30):
        master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

        def control():
            # A suite that runs in the background has inherited an ignored SIGINT.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        with self.start(*arguments, **streams, start_new_session=True, preexec_fn=control) as process:
            os.close(slave)
            try:
                yield Terminal(process, master)
            finally:
                process.terminate()
                os.close(master)


class Terminal:
    def __init__(self, process, master):
        self._process, self._master, self._received = process, master, b""

    @property
    def raw(self):
        while select.select([self._master], [], [], 0)[0]:
            try:
                self._received += os.read(self._master, 1 << 16)
            except OSError:
                break
        return self._received.decode(errors="replace")

    def screen(self):
        """What a user sees, scrollback included. Any escape that this does not know stays in it."""
        lines, row, column = [""], 0, 0
        for token in re.findall(r"\x1b\[[0-9;]*[AJm]|\x1b\[\?[0-9]+[hl]|[\r\n]|\x1b|[^\x1b\r\n]+", self.raw):
            if token == "\r":
                column = 0
            elif token == "\n":
                row += 1
                lines += [""] * (row + 1 - len(lines))
            elif not token.startswith("\x1b["):
                lines[row] = lines[row][:column].ljust(column) + token + lines[row][column + len(token) :]
                column += len(token)
            elif token.endswith("A"):
                row = max(0, row - int(token[2:-1] or 1))
            elif token.endswith("J"):
                lines[row:] = [lines[row][:column]]
        return "\n".join(line.rstrip() for line in lines)

    def shows(self, pattern):
        def ended_or_screen():
            return self._process.poll() is not None, self.screen()

        _, screen = until(ended_or_screen, lambda seen: seen[0] or re.search(pattern, seen[1]), 400)
        assert re.search(pattern, screen), screen
        return screen

    def type(self, keys):
        os.write(self._master, keys.encode())

    def send(self, number):
        self._process.send_signal(number)

    def status(self):
        return until(lambda: (self.raw, self._process.poll())[1], lambda status: status is not None, 400)
