use axum::extract::State;
use tunery_service::{
    Service,
    secrets::{NewSecret, ProjectSecret},
    wire::{Deleted, Page, PageQuery},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{Json, Member, Path, Query},
};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(put, list)).routes(routes!(delete))
}

/// Store a secret, replacing the value of one with the same name.
#[utoipa::path(post, path = "/v1/secrets", responses((status = OK, body = ProjectSecret)))]
async fn put(
    State(service): State<Service>,
    caller: Member,
    Json(new): Json<NewSecret>,
) -> Result<Json<ProjectSecret>> {
    Ok(Json(service.put_secret(&caller, &new).await?))
}

/// List the secrets' names. Values are never returned.
#[utoipa::path(get, path = "/v1/secrets", params(PageQuery), responses((status = OK, body = Page<ProjectSecret>)))]
async fn list(
    State(service): State<Service>,
    caller: Member,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<ProjectSecret>>> {
    Ok(Json(service.list_secrets(&caller, &page).await?))
}

/// Delete a secret, by id or by name.
#[utoipa::path(delete, path = "/v1/secrets/{id}", responses((status = OK, body = Deleted)))]
async fn delete(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
) -> Result<Json<Deleted>> {
    Ok(Json(service.delete_secret(&caller, &id).await?))
}
