"""Webhook endpoints, and what was delivered to them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tunery import types
from tunery._api import Routes
from tunery._http import Route
from tunery._paging import Pager, Paging

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tunery import params


class WebhookEndpoints(Routes):
    def event_types(self) -> list[str]:
        return types.WebhookEventTypes(self._http.call(Route("GET /v1/webhook_event_types"))).data

    def list(self, **paging: Unpack[Paging]) -> Pager[types.WebhookEndpoint]:
        return Pager(self._http, types.WebhookEndpoint, Route("GET /v1/webhook_endpoints"), **paging)

    def get(self, id: str) -> types.WebhookEndpoint:
        return types.WebhookEndpoint(self._http.call(Route("GET /v1/webhook_endpoints/{id}", id)))

    def create(self, **fields: Unpack[params.NewWebhookEndpoint]) -> types.WebhookEndpoint:
        """Only this answer has the `signing_secret`."""
        return types.WebhookEndpoint(self._http.call(Route("POST /v1/webhook_endpoints"), fields))

    def change(self, id: str, **fields: Unpack[params.WebhookEndpointChanges]) -> types.WebhookEndpoint:
        route = Route("POST /v1/webhook_endpoints/{id}", id)
        return types.WebhookEndpoint(self._http.call(route, fields, repeatable=True))

    def delete(self, id: str) -> types.Deleted:
        return types.Deleted(self._http.call(Route("DELETE /v1/webhook_endpoints/{id}", id)))

    def rotate_secret(self, id: str, **fields: Unpack[params.SecretRotation]) -> types.WebhookEndpoint:
        route = Route("POST /v1/webhook_endpoints/{id}/rotate_secret", id)
        return types.WebhookEndpoint(self._http.call(route, fields))

    def test(self, id: str, **fields: Unpack[params.NewWebhookTest]) -> types.WebhookTest:
        """Sends one made-up event."""
        return types.WebhookTest(self._http.call(Route("POST /v1/webhook_endpoints/{id}/test", id), fields))

    def deliveries(
        self, id: str, status: str | None = None, **paging: Unpack[Paging]
    ) -> Pager[types.WebhookDelivery]:
        route = Route("GET /v1/webhook_endpoints/{id}/deliveries", id)
        return Pager(self._http, types.WebhookDelivery, route, status=status, **paging)

    def redeliver(self, id: str, delivery_id: str) -> types.WebhookDelivery:
        route = Route("POST /v1/webhook_endpoints/{id}/deliveries/{delivery_id}/redeliver", id, delivery_id)
        return types.WebhookDelivery(self._http.call(route))
