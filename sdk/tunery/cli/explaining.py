"""Any exception as one line."""

from __future__ import annotations

import re
import sys

import tunery
from tunery.cli import errors, terminal
from tunery.cli.errors import Problem

#: The service's remedies name its routes. These have a command.
_COMMANDS = {
    "GET /v1/clusters": "tunery clusters",
    "GET /v1/environments": "tunery env list",
    "GET /v1/jobs": "tunery jobs",
    "GET /v1/models": "tunery models",
    "GET /v1/secrets": "tunery secrets list",
    "GET /v1/workspaces": "tunery workspace list",
    r"GET /v1/workspaces/\S+/snapshots": "tunery workspace list NAME",
    r"GET /v1/files/(file-\w+)/report": r"tunery data report \1",
    r"POST /v1/files/(file-\w+)/mapping": r"tunery data map \1",
    "POST /v1/files": "tunery data upload",
    "POST /v1/secrets": "tunery secrets set",
}
#: Fields whose flag has another name.
_FLAGS = {"start_date": "--since", "end_date": "--until", "group_by": "--by", "hosts": "--host"}


def explain(error: BaseException, as_json: bool) -> int:
    problem = _problem(error)
    message = terminal.one_line(problem)
    if problem.status == errors.INTERRUPTED:
        # The terminal has echoed ^C on this line.
        print("\r" * sys.stderr.isatty() + message, file=sys.stderr, flush=True)
    else:
        print(terminal.styled("error:", "red", sys.stderr), message, file=sys.stderr, flush=True)
    if as_json:
        body = {"error": {"code": problem.code, "message": message}, **problem.details}
        terminal.say_json(body, compact=True)
    return problem.status


def _problem(error: BaseException) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Problem("Interrupted.", errors.INTERRUPTED, "interrupted")
    if isinstance(error, tunery.ApiError):
        passing = isinstance(error, tunery.ServerError) or error.code == "rate_limit_exceeded"
        message = str(error).replace(", and POST makes one", "")
        for route, command in _COMMANDS.items():
            message = re.sub(rf"{route}(?![\w/?])", f"`{command}`", message)
        for field, flag in _FLAGS.items():
            message = message.replace(f"`{field}`", f"`{flag}`")
        remedy = " Run `tunery login`." if isinstance(error, tunery.AuthenticationFailed) else ""
        return Problem(
            f"{message}{remedy}", errors.UNAVAILABLE if passing else errors.REFUSED, error.code or "refused"
        )
    if isinstance(error, (tunery.ConnectionFailed, tunery.TransferFailed)):
        return Problem(str(error), errors.UNAVAILABLE, "unavailable")
    if isinstance(error, tunery.TuneryError):
        return Problem(str(error))
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return Problem(f"{place}{error.strerror or error}.", code="local_file")
    if isinstance(error, UnicodeError):
        return Problem("Some of the text given is not valid UTF-8. Convert or rename it.")
    return Problem(
        f"Unexpected {type(error).__name__}: {error}. Set TUNERY_DEBUG=1 for a traceback to report.",
        errors.UNAVAILABLE,
        "internal_error",
    )
