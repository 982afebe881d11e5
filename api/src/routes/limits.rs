use axum::extract::State;
use tunery_service::{
    Service,
    limits::rates::{KeyLimits, RateChanges},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{InstanceAdmin, Json, Owner, Path},
};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(retrieve_key_limits, change_key_limits))
}

/// Retrieve the rate limits that are set for one key.
#[utoipa::path(get, path = "/v1/api_keys/{id}/limits", responses((status = OK, body = KeyLimits)))]
async fn retrieve_key_limits(
    State(service): State<Service>,
    caller: Owner,
    Path(id): Path<String>,
) -> Result<Json<KeyLimits>> {
    Ok(Json(service.database.key_limits(&caller, &id).await?))
}

/// Give one key other rate limits than its project's.
#[utoipa::path(post, path = "/v1/api_keys/{id}/limits", responses((status = OK, body = KeyLimits)))]
async fn change_key_limits(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Path(id): Path<String>,
    Json(changes): Json<RateChanges>,
) -> Result<Json<KeyLimits>> {
    Ok(Json(service.change_key_limits(&admin, &id, &changes).await?))
}
