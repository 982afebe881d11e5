"""The shell that runs a command, and what its exit status means."""

from __future__ import annotations

import re
import shutil
import signal

from tunery_runtime.supervision.processes import Rank

# After the scheduler's TERM, the shell waits for its program. It goes on only if that has succeeded and
# `tunery.job` hid the signal from it: any other may have stopped early, whatever its status.
ON_TERM = """trap '[ $? = 0 ] && [ -e "$TUNERY_NODE_FOLDER/warning-absorbed" ] || exit 143' TERM; """
# The scheduler's TERM can end a program before it reaches the shell, which would go on to the next.
ON_ERROR = """trap '[ $? != 143 ] || { sleep 1; [ ! -e "$TUNERY_NODE_FOLDER/warned" ] || exit 143; }' ERR; """
LAUNCHER_MODULE = re.compile(r"^\s*python[\d.]*(?: +-u)? +-m +torch\.distributed\.(run|launch)(?=\s)")
STATUSES = {
    126: "a program could not be run; make it executable, or name its interpreter",
    127: "a program was not found; check its name, and that the job's environment has it",
}


def command_line(command: list[str], env: dict[str, str], distributed: bool) -> list[str]:
    program, option, text = command
    if distributed:
        text = LAUNCHER_MODULE.sub(r"torch.distributed.\1", text)
    # Slurm's PATH may lack the system's folders, and an image may lack bash.
    found = shutil.which(program, path=f"{env['PATH']}:/usr/bin:/bin")
    return [found, option, ON_TERM + ON_ERROR + text] if found else ["/bin/sh", option, ON_TERM + text]


def explain(rank: Rank) -> str:
    """The end of a failed rank's output, and then how it ended."""
    status = rank.process.returncode
    how = f"exited with status {status}"
    if number := rank.ending_signal:
        how = f"was ended by signal {number} ({signal.strsignal(number)})"
    elif status in STATUSES:
        how += f": {STATUSES[status]}"
    who = f"On rank {rank.number}, the command" if rank.has_peers else "The command"
    return f"{rank.tail().replace(ON_TERM, '').replace(ON_ERROR, '')}\n{who} {how}.".strip()
