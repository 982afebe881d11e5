"""`tunery run --local`: the command on this machine, interrupted as a cluster would interrupt it."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from tunery.cli import errors, terminal, words
from tunery.cli.command_job import CommandJob
from tunery.cli.errors import Problem
from tunery.cli.rehearsal import verdicts
from tunery.cli.rehearsal.attempt import Attempt, Checkpoint
from tunery.cli.rehearsal.stage import Stage, prepare
from tunery.cli.rehearsal.verdicts import Verdict

DEFAULT_GRACE_SECONDS = 180
POLL_SECONDS = 0.05


def rehearse(args: Namespace, job: CommandJob) -> int:
    if os.name != "posix":
        raise Problem("A rehearsal needs Linux or macOS. On Windows, run it under WSL.")
    for flag, given in (
        ("detach", args.detach),
        ("dry-run", job.body.get("dry_run")),
        ("sweep", job.body.get("sweep")),
    ):
        if given:
            raise Problem(
                f"A rehearsal is one run in the foreground, so `--local` cannot go with `--{flag}`."
            )
    # The processes have sessions of their own, so no signal reaches them but through here.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="tunery-rehearsal-") as scratch:
        rehearsal = Rehearsal(args, prepare(args, job, Path(scratch)), Path(scratch))
        verdict = rehearsal.run()
    _tell(verdict.message, "red" if verdict.problem else "green")
    if args.json:
        terminal.say_json({"ok": not verdict.problem, **vars(verdict), "attempts": rehearsal.summaries})
    return errors.FAILED if verdict.problem else errors.OK


class Rehearsal:
    def __init__(self, args: Namespace, stage: Stage, scratch: Path) -> None:
        self.summaries: list[dict[str, Any]] = []
        self._args, self._stage, self._scratch = args, stage, scratch
        self._grace = DEFAULT_GRACE_SECONDS if args.grace_seconds is None else args.grace_seconds
        #: What the latest restart has shown.
        self._restart: Verdict | None = None

    def run(self) -> Verdict:
        before: Attempt | None = None
        while True:
            attempt = Attempt(len(self.summaries) + 1, self._scratch, before.checkpoint() if before else None)
            self._run(attempt, before)
            if verdict := self._judge(attempt):
                return verdict
            if before:
                shutil.rmtree(before.run_folder)
            before = attempt

    def _run(self, attempt: Attempt, before: Attempt | None) -> None:
        suspend_after = self._args.suspend_seconds if before is None else None
        _tell(self._opening(attempt.resume, suspend_after))
        self._restart = None
        try:
            output = sys.stderr if self._args.json else sys.stdout
            attempt.start(self._stage, self._args.life_state, output.fileno())
            while not self._look(attempt, before):
                if attempt.requested_at is not None:
                    if time.time() - attempt.requested_at > self._grace:
                        break
                elif suspend_after is not None and time.time() - attempt.started_at >= suspend_after:
                    _tell("Asking the script to suspend.")
                    attempt.request_suspend()
                time.sleep(POLL_SECONDS)
        finally:
            attempt.stop()
        checkpoint = attempt.checkpoint()
        self.summaries.append(
            {
                "number": attempt.number,
                "suspended": attempt.has("suspended"),
                "resumed_from_step": attempt.resume and attempt.resume.step,
                "first_step": attempt.logged[0][0] if attempt.logged else None,
                "last_step": attempt.logged[-1][0] if attempt.logged else None,
                "saved_step": checkpoint and checkpoint.step,
                "seconds": round(attempt.ended_at - attempt.started_at, 3),
            }
        )

    def _look(self, attempt: Attempt, before: Attempt | None) -> bool:
        """Whether the attempt has ended, or shown that there is no use in waiting for that."""
        ended, messages = attempt.poll()
        for message in messages:
            _tell(f"The script says: {message}", "dim")
        if before and attempt.resume and self._restart is None and attempt.failure is None:
            self._restart = verdicts.of_restart(before, attempt, attempt.resume, ended)
            if self._restart and not self._restart.problem:
                _tell(self._restart.message)
        return ended or bool(self._restart and self._restart.problem)

    def _judge(self, attempt: Attempt) -> Verdict | None:
        """None if the script is to be restarted."""
        if self._restart and self._restart.problem:
            return self._restart
        if failure := verdicts.of_failure(attempt, self._stage.processes):
            return failure
        if attempt.has("suspended"):
            fault = verdicts.of_suspend(attempt)
            if fault is None and (checkpoint := attempt.checkpoint()):
                _tell_of_suspend(attempt, checkpoint)
            return fault
        if attempt.resume:
            return Verdict(
                None, f"Passed: the script suspended, resumed from step {attempt.resume.step} and finished."
            )
        if self._args.suspend_seconds is None:
            return Verdict(None, "The script finished. Add `--suspend-seconds` to rehearse an interruption.")
        return verdicts.of_no_suspend(attempt)

    def _opening(self, resume: Checkpoint | None, suspend_after: float | None) -> str:
        if resume:
            return f"Restarting from the checkpoint of step {resume.step}, in life state {resume.life_state}."
        ranks = f" {self._stage.processes} processes" if self._stage.processes > 1 else ""
        plan = "" if suspend_after is None else f" The request to suspend comes in {suspend_after:g} s."
        return f"Starting{ranks} in life state {self._args.life_state or 0}.{plan}"


def _tell_of_suspend(attempt: Attempt, checkpoint: Checkpoint) -> None:
    asked_at = attempt.requested_at
    when = "by itself" if asked_at is None else f"{attempt.ended_at - asked_at:.1f} s after the request"
    held = f"{words.count(checkpoint.files, 'file')}, {words.size(checkpoint.bytes)}"
    _tell(f"It suspended {when}, with a checkpoint of step {checkpoint.step} ({held}).")
    if asked_at is not None and all(at < asked_at for _, at in attempt.saved):
        _tell("That checkpoint is older than the request, so the work since then will be repeated.", "yellow")


def _tell(sentence: str, style: str = "cyan") -> None:
    terminal.note(f"[rehearsal] {terminal.one_line(sentence)}", style)
