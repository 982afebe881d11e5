"""What was used, and who did what."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunery import types
from tunery._api import Routes
from tunery._http import Route
from tunery._paging import Pager, Paging

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Usage(Routes):
    def models(self, model: str | None = None, **paging: Unpack[Paging]) -> Pager[types.ModelUsage]:
        """Requests, tokens and images for each day and model."""
        return Pager(self._http, types.ModelUsage, Route("GET /v1/usage/models"), model=model, **paging)
