"""What the client raises. Trouble with local files stays an `OSError`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunery import types

__all__ = [
    "ApiError",
    "AuthenticationFailed",
    "Conflict",
    "ConnectionFailed",
    "FileFailed",
    "InvalidRequest",
    "JobFailed",
    "LocalChanges",
    "NotConfigured",
    "NotFound",
    "PermissionDenied",
    "RateLimited",
    "ServerError",
    "TransferFailed",
    "TuneryError",
    "WaitTimedOut",
    "WorkspaceError",
]


class TuneryError(Exception):
    """The base of all. `str()` gives the cause and the remedy."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle would call `__init__` with the message, which a process pool turns into a hang.
        return type(self).__new__, (type(self), *self.args), vars(self)


class NotConfigured(TuneryError):
    """The address or the key is missing or unusable."""


class ConnectionFailed(TuneryError):
    """No whole answer arrived."""


class TransferFailed(TuneryError):
    """The bytes were not those expected, or had nowhere safe to go."""


class WaitTimedOut(TuneryError, TimeoutError):
    """The wait ended. What was waited for goes on."""


class ApiError(TuneryError):
    """The service refused, or failed. `code` is stable, and `param` names the field at fault."""

    def __init__(
        self,
        message: str,
        status: int,
        code: str | None = None,
        param: str | None = None,
        request_id: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        for_operator = f" (request {request_id})" if request_id and status >= 500 else ""
        super().__init__(message + for_operator)
        self.message, self.status, self.code, self.param = message, status, code, param
        self.request_id, self.retry_after = request_id, retry_after


class InvalidRequest(ApiError):
    """400, 413 or 422."""


class AuthenticationFailed(ApiError):
    """401."""


class PermissionDenied(ApiError):
    """403."""


class NotFound(ApiError):
    """404, which is also the answer for what belongs to another project."""


class Conflict(ApiError):
    """409."""


class RateLimited(ApiError):
    """429: too many requests, or a quota is spent."""


class ServerError(ApiError):
    """5xx, or a failure in the middle of a stream."""


class JobFailed(TuneryError):
    """The job failed, or was cancelled."""

    def __init__(self, job: types.Job) -> None:
        how = "was cancelled." if job.status == "cancelled" else "failed: "
        why = "" if job.status == "cancelled" else job.error.message if job.error else job.status_detail
        super().__init__(f"The job {job.id} {how}{why}")
        self.job = job


class FileFailed(TuneryError):
    """The service could not fetch or read the file."""

    def __init__(self, file: types.File) -> None:
        super().__init__(f"{file.filename} ({file.id}) cannot be used: {file.status_details}")
        self.file = file


class WorkspaceError(TuneryError):
    """The folder cannot be pushed, or the snapshot pulled."""


class LocalChanges(WorkspaceError):
    """A pull would overwrite what was never pushed."""

    def __init__(self, paths: list[str]) -> None:
        named = ", ".join(paths[:5]) + (f" and {len(paths) - 5} more" if len(paths) > 5 else "")
        super().__init__(f"Pulling would overwrite local changes to {named}. Push or move them, or force it.")
        self.paths = paths
