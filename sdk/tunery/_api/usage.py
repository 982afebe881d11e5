"""What was used, and who did what."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunery import types
from tunery._api import Routes
from tunery._http import Route
from tunery._paging import Pager

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params


class Usage(Routes):
    def list(self, **filters: Unpack[params.UsageFilter]) -> Pager[types.Usage]:
        """Sums for each group: by day, and for this month, unless the filters say otherwise."""
        return Pager(self._http, types.Usage, Route("GET /v1/usage"), **filters)

    def csv(self, **filters: Unpack[params.UsageFilter]) -> str:
        query = {**filters, "format": "csv"}
        return self._http.exchange(Route("GET /v1/usage"), lambda answer: answer.read().decode(), query=query)


class AuditEvents(Routes):
    def list(self, **filters: Unpack[params.AuditFilter]) -> Pager[types.AuditEvent]:
        return Pager(self._http, types.AuditEvent, Route("GET /v1/audit_events"), **filters)
