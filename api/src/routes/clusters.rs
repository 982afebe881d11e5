use axum::extract::State;
use tunery_service::{
    Service,
    clusters::{ClusterChanges, ClusterToken, ClusterView, NewCluster, Rotation},
    wire::Page,
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{self, InstanceAdmin, Json, Path, RawBody, Viewer},
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list, register))
        .routes(routes!(retrieve, change))
        .routes(routes!(abandon_work))
        .routes(routes!(rotate_token))
}

/// List the clusters that the project may use, the default first. An instance admin sees all.
#[utoipa::path(get, path = "/v1/clusters", responses((status = OK, body = Page<ClusterView>)))]
async fn list(State(service): State<Service>, caller: Viewer) -> Result<Json<Page<ClusterView>>> {
    Ok(Json(service.database.list_clusters(&caller).await?))
}

/// Register a cluster. Its worker's `token` is never shown again.
#[utoipa::path(post, path = "/v1/clusters", responses((status = OK, body = ClusterView)))]
async fn register(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Json(new): Json<NewCluster>,
) -> Result<Json<ClusterView>> {
    Ok(Json(service.database.add_cluster((&*admin).into(), new).await?))
}

/// Retrieve a cluster, by id or name.
#[utoipa::path(get, path = "/v1/clusters/{id}", responses((status = OK, body = ClusterView)))]
async fn retrieve(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
) -> Result<Json<ClusterView>> {
    Ok(Json(service.database.view_cluster(Some(&caller), &id).await?))
}

/// Grant a cluster, price it, begin or end its maintenance, or readmit its nodes.
#[utoipa::path(post, path = "/v1/clusters/{id}", responses((status = OK, body = ClusterView)))]
async fn change(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Path(id): Path<String>,
    Json(changes): Json<ClusterChanges>,
) -> Result<Json<ClusterView>> {
    Ok(Json(service.database.change_cluster((&*admin).into(), &id, changes).await?))
}

/// End the attempts of a cluster whose worker and work folder are gone for good. Its jobs go on from object storage.
#[utoipa::path(post, path = "/v1/clusters/{id}/abandon_work", responses((status = OK, body = ClusterView)))]
async fn abandon_work(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Path(id): Path<String>,
) -> Result<Json<ClusterView>> {
    Ok(Json(service.database.abandon_work((&*admin).into(), &id).await?))
}

/// Give a cluster a new token, which is never shown again. Earlier ones work until the overlap is over.
#[utoipa::path(post, path = "/v1/clusters/{id}/rotate_token", request_body = Option<Rotation>,
    responses((status = OK, body = ClusterToken)))]
async fn rotate_token(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Path(id): Path<String>,
    body: RawBody,
) -> Result<Json<ClusterToken>> {
    let rotation = extract::parse_or_default(&body.0)?;
    Ok(Json(service.database.rotate_cluster_token((&*admin).into(), &id, &rotation).await?))
}
