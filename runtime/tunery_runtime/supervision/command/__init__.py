"""A user's command: a shell around programs that may never have heard of Tunery."""

from __future__ import annotations

import json
import os
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tunery_runtime.supervision import outputs, scratch
from tunery_runtime.supervision.command import shell, variables
from tunery_runtime.supervision.command.activity import Activity
from tunery_runtime.supervision.curves import Curves
from tunery_runtime.supervision.endings import Ending
from tunery_runtime.supervision.masking import Secrets
from tunery_runtime.supervision.process_table import family, job_pids
from tunery_runtime.supervision.processes import Launch, Rank
from tunery_runtime.supervision.program import Program
from tunery_runtime.supervision.run_folder import RunFolder
from tunery_runtime.supervision.shared_files import patiently
from tunery_runtime.supervision.suspension import Suspension
from tunery_runtime.supervision.waiting import Stopwatch

# Slurm signals one process after another, so a rank may fail before the supervisor hears why.
WARNING_SECONDS = 1
# The same for a shell that exits with 0 after the signal has ended its program. All commands wait this long.
SETTLING_SECONDS = 0.3
# How long scripts that have called `job.suspend()` get for their `finally` blocks and exit handlers.
LEAVING_SECONDS = 60
NAMED_OMISSIONS = 20
ENDED_BY_SIGNAL = "The command was ended by the scheduler's signal before it had saved."


class Command(Program):
    def __init__(
        self, spec: dict[str, Any], folder: RunFolder, node_folder: Path, suspension: Suspension
    ) -> None:
        super().__init__(spec, folder, node_folder, suspension)
        self._task = spec["task"]
        self._secret_variables: dict[str, str] = {}
        if path := self._task["secrets_file"]:
            self._secret_variables = json.loads(patiently(Path(path).read_bytes))
        self._secrets = folder.secrets = Secrets(self._secret_variables.values())
        stall_seconds = spec["watchdog"]["stall_seconds"] if spec["watchdog"] else 0
        self._activity = Activity(self.ranks, node_folder, folder.path, stall_seconds)
        self._since_failure: Stopwatch | None = None
        self._since_suspend: Stopwatch | None = None
        self._since_end: Stopwatch | None = None

    def start(self, environments: list[dict[str, str]], cleanup: ExitStack) -> None:
        folder, working_dir = self._folder, Path(self._task["working_dir"])
        curves = None
        if folder.node == 0:
            cleanup.callback(self._warn_of_omissions)
            curves = Curves(folder, [working_dir, folder.path / "outputs"], self._task["distributed"])
            cleanup.callback(curves.finish)
        tmpdir = cleanup.enter_context(scratch.short_name(Path(environments[0]["TMPDIR"])))
        environments = [{**env, "TMPDIR": str(tmpdir)} for env in environments]
        cleanup.callback(self.ranks.kill_all)
        own = variables.for_command(self._spec, environments, self._secret_variables, self._node_folder)
        for given, env in zip(environments, own):
            number, has_peers = int(given["RANK"]), given["WORLD_SIZE"] != "1"
            command = shell.command_line(self._spec["command"], env, self._task["distributed"])
            listener = curves.printed.feed if curves and number == 0 else None
            launch = Launch(number, has_peers, command, env, working_dir, own_code=True)
            self.ranks.start(launch, self._secrets, listener)
        if curves:
            curves.start()

    def busy(self) -> bool:
        if self.ranks.failed:
            if self._suspension.warned:
                # The warning has ended a shell, and the script below it is still saving.
                return self._scripts_remain()
            self._since_failure = self._since_failure or Stopwatch()
            warnings = (signal.SIGTERM, signal.SIGINT)
            signalled = any(rank.ending_signal in warnings for rank in self.ranks.failed)
            return signalled and self._since_failure.seconds() < WARNING_SECONDS
        if not self._suspended():
            return bool(self.ranks.running) or self._is_settling()
        # `job.suspend()` has stopped the shells around it, so that the rest of the line does not run.
        if not all(process.stopped for pid in self.ranks.running for process in family(pid)[:1]):
            return True
        self._since_suspend = self._since_suspend or Stopwatch()
        return self._since_suspend.seconds() < LEAVING_SECONDS and self._scripts_remain()

    def activity(self) -> object:
        return self._activity.signs()

    def diagnose(self, rank: Rank) -> Ending:
        ending = super().diagnose(rank)
        if self._diagnosis.sentence(rank) or ending.cause == "disk_full":
            return ending
        if self._suspended():
            return Ending("suspended")
        if self._suspension.warned:
            # The warning reaches every process, and a script can fail of that in any number of ways.
            return Ending("suspended", ENDED_BY_SIGNAL)
        if ending.outcome == "error":
            return ending._replace(message=shell.explain(rank))
        return ending

    def ending(self) -> Ending:
        # A shell goes on after a failure, and its status is that of the last program.
        sentence = self._diagnosis.sentence(None)
        if sentence:
            return Ending("error", sentence)
        absorbed = (self._node_folder / "warning-absorbed").exists()
        if self._suspension.terminated and not absorbed and not self._suspended():
            return self._suspension.ending(ENDED_BY_SIGNAL)
        return super().ending()

    def _is_settling(self) -> bool:
        if self._suspension.terminated:
            return self._scripts_remain()
        self._since_end = self._since_end or Stopwatch()
        return self._since_end.seconds() < SETTLING_SECONDS

    def _scripts_remain(self) -> bool:
        pids = job_pids(self._node_folder)
        return any(each.pid in pids and each.runs for each in family(os.getpid()))

    def _warn_of_omissions(self) -> None:
        folder = self._folder
        found = outputs.survey(folder.path, folder.output_folders)
        omissions = [f"{name!r} will not be collected: {flaw}." for name, flaw in found if flaw]
        for sentence in omissions[:NAMED_OMISSIONS]:
            folder.log.say(self._secrets.mask(sentence))
        if more := omissions[NAMED_OMISSIONS:]:
            folder.log.say(f"Another {len(more)} outputs will not be collected either.")
