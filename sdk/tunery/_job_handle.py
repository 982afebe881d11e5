"""A job, with what can be asked of it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator

from tunery import types
from tunery._http import Http, Route
from tunery._local import AnyPath
from tunery._paging import Pager, Paging
from tunery._polling import poll
from tunery._retries import Deadline
from tunery._stream import StreamEvent, follow
from tunery._transfer import downloads
from tunery.errors import JobFailed, NotFound

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params

ENDED = ("succeeded", "failed", "cancelled")


class Job(types.Job):
    """A fine-tune or a command job, as last seen. Methods that return the job bring it up to date."""

    def __init__(self, http: Http, fields: dict[str, Any]) -> None:
        super().__init__(fields)
        self._http = http

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has the fields alone, so that no pickle holds the key.
        return types.Job, (dict(self),)

    def __repr__(self) -> str:
        return f"Job(id={self.id!r}, name={self.name!r}, status={self.status!r})"

    def _become(self, fields: dict[str, Any]) -> Job:
        self.clear()
        self.update(fields)
        return self

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    def refresh(self) -> Job:
        return self._become(self._http.call(Route("GET /v1/jobs/{id}", self.id)))

    def wait(
        self,
        timeout: float | None = None,
        *,
        check: bool = True,
        until: Callable[[Job], object] | None = None,
    ) -> Job:
        """Until the job has ended, or `until(job)` holds. With `check`, a bad end raises `JobFailed`."""
        reached = False

        def over(fields: dict[str, Any]) -> bool:
            nonlocal reached
            self._become(fields)
            reached = bool(until and until(self))
            return reached or self.has_ended

        poll(self._http, Route("GET /v1/jobs/{id}", self.id), over, Deadline(timeout, f"the job {self.id}"))
        if check and not reached and self.status != "succeeded":
            raise JobFailed(self)
        return self

    def stream(
        self, *, after: str | None = None, logs: bool = True, timeout: float | None = None
    ) -> Iterator[StreamEvent]:
        """Every event once, from the job's beginning or `after` an event's id, until `done`."""
        for event in follow(self._http, self.id, after, logs, Deadline(timeout, f"the job {self.id}")):
            if event.type == "status":
                self.update(event.data)
            yield event._replace(data=self._become(event.data)) if event.type == "done" else event

    def cancel(self) -> Job:
        return self._become(self._http.call(Route("POST /v1/jobs/{id}/cancel", self.id), repeatable=True))

    def pause(self) -> Job:
        return self._become(self._http.call(Route("POST /v1/jobs/{id}/pause", self.id)))

    def resume(self, **fields: Unpack[params.Resumption]) -> Job:
        """`compute` can name another cluster, or another number of nodes."""
        return self._become(self._http.call(Route("POST /v1/jobs/{id}/resume", self.id), fields))

    def change(self, **fields: Unpack[params.JobChanges]) -> Job:
        return self._become(self._http.call(Route("POST /v1/jobs/{id}", self.id), fields, repeatable=True))

    def save_checkpoint(self) -> Job:
        """Asks for one after the current step."""
        return self._become(self._http.call(Route("POST /v1/jobs/{id}/checkpoints", self.id)))

    def delete(self) -> types.Deleted:
        return types.Deleted(self._http.call(Route("DELETE /v1/jobs/{id}", self.id)))

    def events(self, **paging: Unpack[Paging]) -> Pager[types.JobEvent]:
        """Messages and metrics, newest first."""
        return Pager(self._http, types.JobEvent, Route("GET /v1/jobs/{id}/events", self.id), **paging)

    def metrics(self, type: str | None = None, **paging: Unpack[Paging]) -> Pager[types.MetricPoint]:
        """One point a step, oldest first; or with `type="system"`, the nodes' telemetry."""
        route = Route("GET /v1/jobs/{id}/metrics", self.id)
        return Pager(self._http, types.MetricPoint, route, type=type, **paging)

    def curves(
        self,
        *names: str,
        type: str | None = None,
        node: int | None = None,
        start: float | None = None,
        end: float | None = None,
        points: int | None = None,
        after: str | None = None,
    ) -> types.JobCurves:
        """Each metric, or those named, from step `start` to `end`, downsampled so that spikes survive."""
        asked = {"names": ",".join(names) or None, "type": type, "node": node, "points": points}
        route = Route("GET /v1/jobs/{id}/curves", self.id)
        return types.JobCurves(
            self._http.call(route, query={**asked, "from": start, "to": end, "after": after})
        )

    def logs(
        self,
        attempt: int | None = None,
        node: int | None = None,
        *,
        search: str | None = None,
        order: str | None = None,
        page_bytes: int | None = None,
        **paging: Unpack[Paging],
    ) -> Pager[types.LogLines]:
        """Stretches of text, oldest first unless `order="desc"`. `search` keeps the lines that hold it."""
        route = Route("GET /v1/jobs/{id}/logs", self.id)
        return Pager(
            self._http,
            types.LogLines,
            route,
            attempt=attempt,
            node=node,
            search=search,
            order=order,
            page_bytes=page_bytes,
            **paging,
        )

    def attempts(self) -> Pager[types.Attempt]:
        return Pager(self._http, types.Attempt, Route("GET /v1/jobs/{id}/attempts", self.id))

    def ledger(self) -> types.Ledger:
        return types.Ledger(self._http.call(Route("GET /v1/jobs/{id}/ledger", self.id)))

    def checkpoints(self, all: bool = False, **paging: Unpack[Paging]) -> Pager[types.Checkpoint]:
        """Highest step first. `all` adds those that are only on the cluster."""
        route = Route("GET /v1/jobs/{id}/checkpoints", self.id)
        return Pager(self._http, types.Checkpoint, route, all=all, **paging)

    def pin(self, checkpoint_id: str, pinned: bool = True) -> types.Checkpoint:
        route = Route("POST /v1/jobs/{id}/checkpoints/{checkpoint_id}", self.id, checkpoint_id)
        return types.Checkpoint(self._http.call(route, {"pinned": pinned}, repeatable=True))

    def artifacts(self, **paging: Unpack[Paging]) -> Pager[types.JobArtifact]:
        return Pager(self._http, types.JobArtifact, Route("GET /v1/jobs/{id}/artifacts", self.id), **paging)

    def _artifact(self, path: str) -> Route:
        return Route("GET /v1/jobs/{id}/artifacts/{path}", self.id, path)

    def read(self, path: str) -> bytes:
        """An artifact's bytes, verified."""
        return downloads.read(self._http, self._artifact(path))

    def download(self, target: AnyPath, path: str = "") -> list[Path]:
        """Every artifact, those in the folder `path`, or the one file. Files that differ are replaced."""
        return downloads.save_tree(self._http, self._artifact, list(self.artifacts()), path, Path(target))

    def download_checkpoint(self, checkpoint_id: str, target: AnyPath, path: str = "") -> list[Path]:
        """The same, of a stored checkpoint's files."""

        def route(path: str) -> Route:
            return Route(
                "GET /v1/jobs/{id}/checkpoints/{checkpoint_id}/files/{path}", self.id, checkpoint_id, path
            )

        for checkpoint in self.checkpoints():
            if checkpoint.id == checkpoint_id:
                return downloads.save_tree(self._http, route, checkpoint.files, path, Path(target))
        message = f"The job {self.id} has no stored checkpoint {checkpoint_id}. Pin one to have it stored."
        raise NotFound(message, 404, "checkpoint_not_found")
