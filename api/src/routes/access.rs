use axum::extract::State;
use tunery_service::{
    Service,
    access::{
        NewProject, Project,
        keys::{ApiKey, NewApiKey},
    },
    audit::Actor,
    quotas::QuotaChanges,
    wire::{Deleted, Page, PageQuery},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{InstanceAdmin, Json, KeyManager, Path, Query, Viewer},
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_project, list_projects))
        .routes(routes!(retrieve_project, change_quota))
        .routes(routes!(create_key, list_keys))
        .routes(routes!(revoke_key))
}

/// Create a project.
#[utoipa::path(post, path = "/v1/projects", responses((status = OK, body = Project)))]
async fn create_project(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Json(new): Json<NewProject>,
) -> Result<Json<Project>> {
    Ok(Json(service.database.create_project(Actor::Caller(&admin), &new.name).await?))
}

/// List the projects that the key or the user can see.
#[utoipa::path(get, path = "/v1/projects", params(PageQuery), responses((status = OK, body = Page<Project>)))]
async fn list_projects(
    State(service): State<Service>,
    caller: Viewer,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Project>>> {
    Ok(Json(service.database.list_projects(&caller, &page).await?))
}

/// Retrieve a project, by id or name, with its limits and this month's GPU-hours.
#[utoipa::path(get, path = "/v1/projects/{id}", responses((status = OK, body = Project)))]
async fn retrieve_project(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
) -> Result<Json<Project>> {
    Ok(Json(service.database.get_project(&caller, &id).await?))
}

/// Set a project's limits.
#[utoipa::path(post, path = "/v1/projects/{id}", responses((status = OK, body = Project)))]
async fn change_quota(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Path(id): Path<String>,
    Json(changes): Json<QuotaChanges>,
) -> Result<Json<Project>> {
    Ok(Json(service.database.change_quota((&*admin).into(), &id, &changes).await?))
}

/// Create an API key. Its `value` is never shown again.
#[utoipa::path(post, path = "/v1/api_keys", responses((status = OK, body = ApiKey)))]
async fn create_key(
    State(service): State<Service>,
    caller: KeyManager,
    Json(new): Json<NewApiKey>,
) -> Result<Json<ApiKey>> {
    Ok(Json(service.database.create_key(&caller, &new).await?))
}

/// List API keys: an owner sees the project's, and other users their own.
#[utoipa::path(get, path = "/v1/api_keys", params(PageQuery), responses((status = OK, body = Page<ApiKey>)))]
async fn list_keys(
    State(service): State<Service>,
    caller: KeyManager,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<ApiKey>>> {
    Ok(Json(service.database.list_keys(&caller, &page).await?))
}

/// Revoke an API key.
#[utoipa::path(delete, path = "/v1/api_keys/{id}", responses((status = OK, body = Deleted)))]
async fn revoke_key(
    State(service): State<Service>,
    caller: KeyManager,
    Path(id): Path<String>,
) -> Result<Json<Deleted>> {
    Ok(Json(service.database.revoke_key(&caller, &id).await?))
}
