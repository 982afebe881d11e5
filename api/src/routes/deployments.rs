use axum::extract::State;
use tunery_service::{
    Service,
    serving::deployments::{Deployment, DeploymentSettings, ReplicaLog},
    wire::{Deleted, Page, PageQuery},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{Json, Member, Path, Query, Viewer},
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list, create))
        .routes(routes!(retrieve, change, delete))
        .routes(routes!(logs))
}

/// List the deployments, with their replicas.
#[utoipa::path(get, path = "/v1/deployments", params(PageQuery), responses((status = OK, body = Page<Deployment>)))]
async fn list(
    State(service): State<Service>,
    caller: Viewer,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Deployment>>> {
    Ok(Json(service.list_deployments(&caller, &page).await?))
}

/// Set up a model's deployment: pin replicas, let it grow, or put it on another cluster.
#[utoipa::path(post, path = "/v1/deployments", responses((status = OK, body = Deployment)))]
async fn create(
    State(service): State<Service>,
    caller: Member,
    Json(settings): Json<DeploymentSettings>,
) -> Result<Json<Deployment>> {
    Ok(Json(service.create_deployment(&caller, settings).await?))
}

/// Retrieve a deployment.
#[utoipa::path(get, path = "/v1/deployments/{id}", responses((status = OK, body = Deployment)))]
async fn retrieve(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
) -> Result<Json<Deployment>> {
    Ok(Json(service.get_deployment(&caller, &id).await?))
}

/// Change a deployment.
#[utoipa::path(post, path = "/v1/deployments/{id}", responses((status = OK, body = Deployment)))]
async fn change(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
    Json(settings): Json<DeploymentSettings>,
) -> Result<Json<Deployment>> {
    Ok(Json(service.change_deployment(&caller, &id, settings).await?))
}

/// Stop a deployment's replicas, and forget its settings.
#[utoipa::path(delete, path = "/v1/deployments/{id}", responses((status = OK, body = Deleted)))]
async fn delete(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
) -> Result<Json<Deleted>> {
    Ok(Json(service.delete_deployment(&caller, &id).await?))
}

/// Show how a deployment's replicas ended, and the end of each one's output.
#[utoipa::path(get, path = "/v1/deployments/{id}/logs", params(PageQuery), responses((status = OK, body = Page<ReplicaLog>)))]
async fn logs(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<ReplicaLog>>> {
    Ok(Json(service.list_replica_logs(&caller, &id, &page).await?))
}
