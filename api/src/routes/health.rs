use axum::{extract::State, http::header::CONTENT_TYPE, response::IntoResponse};
use tunery_service::Service;
use utoipa_axum::routes;

use super::Routes;
use crate::{callers::Monitor, error::Result};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(alive)).routes(routes!(ready)).routes(routes!(metrics))
}

/// Whether the process is up.
#[utoipa::path(get, path = "/healthz", responses((status = OK, body = str)))]
async fn alive() -> &'static str {
    "ok\n"
}

/// Whether it can reach its database.
#[utoipa::path(get, path = "/readyz", responses((status = OK, body = str)))]
async fn ready(State(service): State<Service>) -> Result<&'static str> {
    service.check_ready().await?;
    Ok("ok\n")
}

/// What Prometheus scrapes. It takes the service's `TUNERY_METRICS_TOKEN`, or an instance admin's key.
#[utoipa::path(get, path = "/metrics", security(("bearer" = []), ("cookie" = [])),
    responses((status = OK, body = str, content_type = "application/openmetrics-text")))]
async fn metrics(_: Monitor, State(service): State<Service>) -> Result<impl IntoResponse> {
    Ok((
        [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")],
        service.scrape().await?,
    ))
}
