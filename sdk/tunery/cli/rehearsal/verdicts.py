"""What an attempt shows about the script, in plain words."""

from __future__ import annotations

from dataclasses import dataclass

from tunery.cli import words
from tunery.cli.rehearsal.attempt import Attempt, Checkpoint

_HOW_TO_SUSPEND = (
    "Call job.should_suspend() at every step; when it is true, save inside "
    "`with job.checkpoint(step) as folder` and call job.suspend()."
)


@dataclass
class Verdict:
    #: None if all went well.
    problem: str | None
    message: str


def of_failure(attempt: Attempt, ranks: int) -> Verdict | None:
    if attempt.failure is None:
        return None
    rank, status = attempt.failure
    who = f"Rank {rank}" if ranks > 1 else "The script"
    how = f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
    when = (
        " after the request to suspend"
        if attempt.requested_at
        else " after the restart"
        if attempt.resume
        else ""
    )
    reason = attempt.reason()
    return Verdict("failed", f"{who} {how}{when}" + (f": {reason}" if reason else "."))


def of_no_suspend(attempt: Attempt) -> Verdict:
    """Of a first attempt that was to be interrupted, and neither suspended nor failed."""
    if attempt.requested_at is None:
        return Verdict(
            "too_short",
            f"The script ended after {attempt.ended_at - attempt.started_at:.1f} s, before it was asked to "
            "suspend, so nothing was rehearsed. Lower `--suspend-seconds`.",
        )
    waited = words.duration(attempt.ended_at - attempt.requested_at)
    if not attempt.exited and attempt.has("saving-*"):
        return Verdict(
            "too_slow",
            f"The script was still saving {waited} after the request, and was stopped. Save less, or raise "
            "`--grace-seconds` to what your cluster allows.",
        )
    if attempt.exited and attempt.saved:
        step, saved_at = attempt.saved[-1]
        if saved_at >= max([attempt.requested_at, *(at for _, at in attempt.logged)]):
            return Verdict(
                "ignored",
                f"After the request the script saved step {step} and exited without calling job.suspend(), "
                f"which on a cluster means that the job is finished. {_HOW_TO_SUSPEND}",
            )
    fate = f"ran on for {waited}, to its end" if attempt.exited else f"was stopped {waited} later"
    never = "" if attempt.has("stepping-*") else " It had not called job.should_suspend() once."
    message = f"The script ignored the request to suspend, and {fate}.{never} {_HOW_TO_SUSPEND}"
    return Verdict("ignored", message)


def of_suspend(attempt: Attempt) -> Verdict | None:
    """What is wrong with what a suspended attempt has left, if anything."""
    checkpoint = attempt.checkpoint()
    if checkpoint is None:
        return Verdict(
            "saved_nothing",
            "The script suspended but saved nothing, so the work since its start would be lost. Before "
            "job.suspend(), save inside `with job.checkpoint(step) as folder`.",
        )
    if checkpoint.bytes == 0:
        return Verdict(
            "saved_nothing",
            f"The script's checkpoint of step {checkpoint.step} is empty. Write into the folder that "
            "job.checkpoint(step) gives.",
        )
    if attempt.resume and checkpoint.step <= attempt.resume.step:
        return Verdict(
            "no_progress",
            f"The script suspended by itself at step {checkpoint.step}, no further than where it started, "
            "so it would never end. Give each checkpoint a higher step than the last.",
        )
    return None


def of_restart(before: Attempt, attempt: Attempt, checkpoint: Checkpoint, ended: bool) -> Verdict | None:
    """Whether the restarted script went on from its checkpoint. None while it is too early to tell.

    Logged steps are compared with logged steps, since a script may number its checkpoints by epoch.
    """
    asked = attempt.has("resumed-*")
    saved_at = dict(before.saved).get(checkpoint.step, before.ended_at)
    done = sorted({step for step, at in before.logged if at <= saved_at})
    # A script may log a baseline at every start, so one early step proves nothing: two do.
    steps = list(dict.fromkeys(step for step, _ in attempt.logged))[:2]
    if done and (len(steps) == 2 or (steps and ended)):
        repeats_the_start = len(steps) == 2 and steps[1] <= done[:2][-1]
        if repeats_the_start or (not asked and steps[0] <= done[0]):
            return _began_again(checkpoint, asked, f"it logged step {steps[0]} again")
        message = f"It went on at step {steps[0] if steps[0] > done[0] else steps[-1]}."
        if not asked:
            message += " It never called job.resume_dir(), though: a cluster keeps only that and the outputs."
        return Verdict(None, message)
    if attempt.saved and attempt.saved[0][0] < checkpoint.step:
        return _began_again(checkpoint, asked, f"it saved step {attempt.saved[0][0]} again")
    if not ended:
        return None
    if not asked:
        return _began_again(checkpoint, asked, "it never asked for its checkpoint")
    if steps:
        return Verdict(
            None, f"It asked for its checkpoint, and the first step that it logged was {steps[0]}."
        )
    return Verdict(None, "It asked for its checkpoint, but gave job.log() no steps to show where it went on.")


def _began_again(checkpoint: Checkpoint, asked: bool, sign: str) -> Verdict:
    remedy = "Load from job.resume_dir() when that gives a folder."
    if asked:
        remedy = "It calls job.resume_dir(), so check that it also restores its step from there."
    message = f"The script began again from the start: {sign}, though it had saved step {checkpoint.step}."
    return Verdict("began_again", f"{message} {remedy}")
