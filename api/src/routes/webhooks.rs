//! For members and not for viewers: an endpoint's address can be a credential.

use axum::extract::State;
use tunery_service::{
    Service,
    webhooks::{
        deliveries::{DeliveryFilter, NewWebhookTest, WebhookDelivery, WebhookTest},
        endpoints::{NewWebhookEndpoint, SecretRotation, WebhookEndpoint, WebhookEndpointChanges},
        events::{self, WebhookEventTypes},
    },
    wire::{Deleted, Page, PageQuery},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{self, Json, Member, Path, Query, RawBody, Viewer},
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(event_types))
        .routes(routes!(create, list))
        .routes(routes!(retrieve, change, delete))
        .routes(routes!(rotate_secret))
        .routes(routes!(test))
        .routes(routes!(deliveries))
        .routes(routes!(redeliver))
}

/// List the types of event that an endpoint can ask for.
#[utoipa::path(get, path = "/v1/webhook_event_types", responses((status = OK, body = WebhookEventTypes)))]
async fn event_types(_: Viewer) -> Json<WebhookEventTypes> {
    Json(events::types())
}

/// Add an endpoint. Only this answer has its `signing_secret`.
#[utoipa::path(post, path = "/v1/webhook_endpoints", responses((status = OK, body = WebhookEndpoint)))]
async fn create(
    State(service): State<Service>,
    caller: Member,
    Json(new): Json<NewWebhookEndpoint>,
) -> Result<Json<WebhookEndpoint>> {
    Ok(Json(service.create_webhook_endpoint(&caller, new).await?))
}

/// List the project's endpoints, newest first.
#[utoipa::path(get, path = "/v1/webhook_endpoints", params(PageQuery), responses((status = OK, body = Page<WebhookEndpoint>)))]
async fn list(
    State(service): State<Service>,
    caller: Member,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<WebhookEndpoint>>> {
    Ok(Json(service.list_webhook_endpoints(&caller, &page).await?))
}

/// Get an endpoint.
#[utoipa::path(get, path = "/v1/webhook_endpoints/{id}", responses((status = OK, body = WebhookEndpoint)))]
async fn retrieve(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
) -> Result<Json<WebhookEndpoint>> {
    Ok(Json(service.get_webhook_endpoint(&caller, &id).await?))
}

/// Change an endpoint, or turn it off or on.
#[utoipa::path(post, path = "/v1/webhook_endpoints/{id}", responses((status = OK, body = WebhookEndpoint)))]
async fn change(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
    Json(changes): Json<WebhookEndpointChanges>,
) -> Result<Json<WebhookEndpoint>> {
    Ok(Json(service.change_webhook_endpoint(&caller, &id, changes).await?))
}

/// Delete an endpoint, with its log and its pending deliveries.
#[utoipa::path(delete, path = "/v1/webhook_endpoints/{id}", responses((status = OK, body = Deleted)))]
async fn delete(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
) -> Result<Json<Deleted>> {
    Ok(Json(service.delete_webhook_endpoint(&caller, &id).await?))
}

/// Give an endpoint a new `signing_secret`. The body is optional.
#[utoipa::path(post, path = "/v1/webhook_endpoints/{id}/rotate_secret", request_body = Option<SecretRotation>, responses((status = OK, body = WebhookEndpoint)))]
async fn rotate_secret(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
    body: RawBody,
) -> Result<Json<WebhookEndpoint>> {
    let rotation = if body.0.trim_ascii().is_empty() {
        None
    } else {
        extract::parse::<Option<SecretRotation>>(&body.0)?
    };
    Ok(Json(service.rotate_webhook_secret(&caller, &id, rotation.unwrap_or_default()).await?))
}

/// Send a made-up event, once, and say what the receiver answered.
#[utoipa::path(post, path = "/v1/webhook_endpoints/{id}/test", responses((status = OK, body = WebhookTest)))]
async fn test(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
    Json(test): Json<NewWebhookTest>,
) -> Result<Json<WebhookTest>> {
    Ok(Json(service.test_webhook_endpoint(&caller, &id, test).await?))
}

/// List an endpoint's deliveries of the last 30 days, newest first.
#[utoipa::path(get, path = "/v1/webhook_endpoints/{id}/deliveries", params(DeliveryFilter, PageQuery), responses((status = OK, body = Page<WebhookDelivery>)))]
async fn deliveries(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
    Query(filter): Query<DeliveryFilter>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<WebhookDelivery>>> {
    Ok(Json(service.list_webhook_deliveries(&caller, &id, &filter, &page).await?))
}

/// Send a delivery again, under the same `webhook-id`.
#[utoipa::path(post, path = "/v1/webhook_endpoints/{id}/deliveries/{delivery_id}/redeliver", responses((status = OK, body = WebhookDelivery)))]
async fn redeliver(
    State(service): State<Service>,
    caller: Member,
    Path((id, delivery_id)): Path<(String, String)>,
) -> Result<Json<WebhookDelivery>> {
    Ok(Json(service.redeliver_webhook(&caller, &id, &delivery_id).await?))
}
