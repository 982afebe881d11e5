"""Creating and finding jobs. The rest is on `Job`."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any, Mapping

from tunery._api import Routes
from tunery._http import Http, Route
from tunery._job_handle import Job
from tunery._paging import Pager, Paging

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params


def _create(http: Http, route: Route, fields: Mapping[str, Any], idempotency_key: str | None) -> Job:
    return Job(http, http.call(route, fields, idempotency_key=idempotency_key or os.urandom(16).hex()))


class Jobs(Routes):
    def create(self, *, idempotency_key: str | None = None, **fields: Unpack[params.NewCommand]) -> Job:
        """Runs a command. Retries make one job; so do calls with the same `idempotency_key`."""
        return _create(self._http, Route("POST /v1/jobs"), fields, idempotency_key)

    def get(self, id: str) -> Job:
        return Job(self._http, self._http.call(Route("GET /v1/jobs/{id}", id)))

    def list(
        self,
        *,
        experiment: str | None = None,
        metadata: Mapping[str, str] | None = None,
        kind: str | None = None,
        status: str | None = None,
        user_id: str | None = None,
        cluster: str | None = None,
        **paging: Unpack[Paging],
    ) -> Pager[Job]:
        """Jobs of every kind, newest first."""
        return Pager(
            self._http,
            partial(Job, self._http),
            Route("GET /v1/jobs"),
            experiment=experiment,
            metadata=metadata,
            kind=kind,
            status=status,
            user_id=user_id,
            cluster=cluster,
            **paging,
        )


class FineTuning(Routes):
    def create(self, *, idempotency_key: str | None = None, **fields: Unpack[params.NewFineTune]) -> Job:
        """Retries make one job; so do calls with the same `idempotency_key`."""
        return _create(self._http, Route("POST /v1/fine_tuning/jobs"), fields, idempotency_key)

    def list(
        self,
        *,
        experiment: str | None = None,
        metadata: Mapping[str, str] | None = None,
        **paging: Unpack[Paging],
    ) -> Pager[Job]:
        route = Route("GET /v1/fine_tuning/jobs")
        return Pager(
            self._http, partial(Job, self._http), route, experiment=experiment, metadata=metadata, **paging
        )
