"""How a command ends."""

from __future__ import annotations

OK = 0
FAILED = 1
REFUSED = 2
CANCELLED = 3
UNAVAILABLE = 4
INTERRUPTED = 130
CLOSED_PIPE = 141


class Problem(Exception):
    """Ends the command with one line, which names the cause and the remedy."""

    def __init__(
        self, message: str, status: int = REFUSED, code: str = "invalid_usage", **details: object
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        #: Given beside the error under `--json`.
        self.details = details


def job_status(*statuses: str) -> int:
    """The exit status that stands for jobs which have ended like this."""
    return FAILED if "failed" in statuses else CANCELLED if "cancelled" in statuses else OK
