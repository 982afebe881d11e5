//! What commands run in.

use axum::extract::State;
use tunery_service::{
    Service,
    environments::{Environment, EnvironmentBuild, EnvironmentFilter, NewEnvironment},
    wire::{Deleted, Page, PageQuery},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{Json, Member, Path, Query, Viewer},
};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(create, list)).routes(routes!(retrieve, delete)).routes(routes!(builds))
}

/// Define an environment, or its next version. A cluster builds it when a job first needs it.
#[utoipa::path(post, path = "/v1/environments", responses((status = OK, body = Environment)))]
async fn create(
    State(service): State<Service>,
    caller: Member,
    Json(new): Json<NewEnvironment>,
) -> Result<Json<Environment>> {
    Ok(Json(service.create_environment(&caller, new).await?))
}

/// List every version, newest first.
#[utoipa::path(get, path = "/v1/environments", params(PageQuery, EnvironmentFilter), responses((status = OK, body = Page<Environment>)))]
async fn list(
    State(service): State<Service>,
    caller: Viewer,
    Query(filter): Query<EnvironmentFilter>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Environment>>> {
    Ok(Json(service.list_environments(&caller, &filter, &page).await?))
}

/// Retrieve an environment by id, by `name@version`, or by name for the newest.
#[utoipa::path(get, path = "/v1/environments/{id}", responses((status = OK, body = Environment)))]
async fn retrieve(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
) -> Result<Json<Environment>> {
    Ok(Json(service.get_environment(&caller, &id).await?))
}

/// Delete a version, or by a bare name all of them. Jobs that use it are not affected.
#[utoipa::path(delete, path = "/v1/environments/{id}", responses((status = OK, body = Deleted)))]
async fn delete(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
) -> Result<Json<Deleted>> {
    Ok(Json(service.delete_environment(&caller, &id).await?))
}

/// List its last build on each cluster, with the log.
#[utoipa::path(get, path = "/v1/environments/{id}/builds", responses((status = OK, body = Page<EnvironmentBuild>)))]
async fn builds(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
) -> Result<Json<Page<EnvironmentBuild>>> {
    Ok(Json(service.list_builds(&caller, &id).await?))
}
