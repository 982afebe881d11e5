use axum::extract::State;
use tunery_service::Service;
use utoipa_axum::routes;

use super::Routes;
use crate::error::Result;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(alive)).routes(routes!(ready))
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
