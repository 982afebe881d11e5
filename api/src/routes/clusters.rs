use axum::extract::State;
use tunery_service::{Service, clusters::Cluster, wire::Page};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{Json, Viewer},
};

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list))
}

/// List the clusters that the project may use, the default first.
#[utoipa::path(get, path = "/v1/clusters", responses((status = OK, body = Page<Cluster>)))]
async fn list(State(service): State<Service>, caller: Viewer) -> Result<Json<Page<Cluster>>> {
    Ok(Json(service.database.list_clusters(&caller).await?))
}
