//! The routes that a worker dials, with its cluster's token.

use std::collections::BTreeMap;

use axum::{
    Extension,
    body::Body,
    extract::{DefaultBodyLimit, Request, State},
    response::Response,
};
use tunery_protocol::{
    content::{Content, Sha256},
    run_folder::Manifest,
    secret::Secret,
    site::Inventory,
    worker::{Brief, Delivery, Ending, Identity, Progress, Receipt, SyncRequest, SyncResponse, UploadResult},
};
use tunery_service::Service;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{ClusterWorker, Json, Path},
    gateway::Gateway,
    transfer::{self, Binary},
};

/// Enough for an ending that lists as many outputs as a worker collects.
const REPORT_BYTES: usize = 128 << 20;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(sync))
        .routes(routes!(identity))
        .routes(routes!(inventory))
        .routes(routes!(feeds))
        .routes(routes!(brief))
        .routes(routes!(progress))
        .routes(routes!(checkpoint))
        .routes(routes!(ending))
        .routes(routes!(upload))
        .routes(routes!(download))
        .routes(routes!(download_base_model))
        .routes(routes!(download_snapshot))
        .routes(routes!(secrets))
        .routes(routes!(tunnel))
        .routes(routes!(begin_checkpoint_upload))
        .routes(routes!(upload_checkpoint_file))
        .routes(routes!(end_checkpoint_upload))
        .layer(DefaultBodyLimit::max(REPORT_BYTES))
}

/// Renew the cluster's lease, and wait for a change in what should be running.
#[utoipa::path(post, path = "/sync", responses((status = OK, body = SyncResponse)))]
async fn sync(
    State(service): State<Service>,
    worker: ClusterWorker,
    Json(request): Json<SyncRequest>,
) -> Result<Json<SyncResponse>> {
    Ok(Json(service.sync(&worker.0, &request).await?))
}

/// Say how far an attempt has come.
#[utoipa::path(post, path = "/attempts/{id}/progress", responses((status = OK)))]
async fn progress(
    State(service): State<Service>,
    worker: ClusterWorker,
    Path(id): Path<String>,
    Json(progress): Json<Progress>,
) -> Result<()> {
    Ok(service.report_progress(&worker.0, &id, progress).await?)
}

/// Say which cluster this token belongs to.
#[utoipa::path(get, path = "/identity", responses((status = OK, body = Identity)))]
async fn identity(worker: ClusterWorker) -> Json<Identity> {
    Json(Identity { cluster: worker.0.cluster })
}

/// Report the cluster's partitions and nodes.
#[utoipa::path(post, path = "/inventory", responses((status = OK)))]
async fn inventory(
    State(service): State<Service>,
    worker: ClusterWorker,
    Json(inventory): Json<Inventory>,
) -> Result<()> {
    Ok(service.database.report_inventory(&worker.0, &inventory).await?)
}

/// Deliver what attempts have appended to their events, logs and telemetry.
#[utoipa::path(post, path = "/feeds", responses((status = OK, body = Vec<Receipt>)))]
async fn feeds(
    State(service): State<Service>,
    worker: ClusterWorker,
    Json(deliveries): Json<Vec<Delivery>>,
) -> Result<Json<Vec<Receipt>>> {
    Ok(Json(service.receive_feeds(&worker.0, deliveries).await?))
}

/// Learn what an attempt is to do.
#[utoipa::path(get, path = "/attempts/{id}", responses((status = OK, body = Brief)))]
async fn brief(
    State(service): State<Service>,
    worker: ClusterWorker,
    Path(id): Path<String>,
) -> Result<Json<Brief>> {
    Ok(Json(service.brief(&worker.0, &id).await?))
}

/// Record a checkpoint that is in the cluster's own store.
#[utoipa::path(post, path = "/attempts/{id}/checkpoints", responses((status = OK)))]
async fn checkpoint(
    State(service): State<Service>,
    worker: ClusterWorker,
    Path(id): Path<String>,
    Json(manifest): Json<Manifest>,
) -> Result<()> {
    Ok(service.report_checkpoint(&worker.0, &id, manifest).await?)
}

/// End an attempt.
#[utoipa::path(post, path = "/attempts/{id}/ending", responses((status = OK)))]
async fn ending(
    State(service): State<Service>,
    worker: ClusterWorker,
    Path(id): Path<String>,
    Json(ending): Json<Ending>,
) -> Result<()> {
    Ok(service.report_ending(&worker.0, &id, ending).await?)
}

/// Store a file that an attempt wrote.
#[utoipa::path(post, path = "/attempts/{id}/blobs",
    request_body(content = Binary, content_type = "application/octet-stream"), responses((status = OK, body = Content)))]
async fn upload(
    State(service): State<Service>,
    worker: ClusterWorker,
    Path(id): Path<String>,
    body: Body,
) -> Result<Json<Content>> {
    Ok(Json(service.receive_attempt_output(&worker.0, &id, transfer::chunks(body.into_data_stream())).await?))
}

/// Download one of an attempt's inputs.
#[utoipa::path(get, path = "/attempts/{id}/blobs/{sha256}", params(("id" = String, Path), ("sha256" = String, Path)),
    responses((status = OK, body = Binary, content_type = "application/octet-stream")))]
async fn download(
    State(service): State<Service>,
    worker: ClusterWorker,
    ids: Path<(String, Sha256)>,
) -> Result<Response> {
    let (id, sha256) = ids.0;
    Ok(transfer::opaque(service.open_attempt_input(&worker.0, &id, &sha256).await?))
}

/// Download a file of one of an attempt's base models, where only the service may read that.
#[utoipa::path(get, path = "/attempts/{id}/base_models/{index}/{*path}",
    params(("id" = String, Path), ("index" = u32, Path), ("path" = String, Path)),
    responses((status = OK, body = Binary, content_type = "application/octet-stream")))]
async fn download_base_model(
    State(service): State<Service>,
    worker: ClusterWorker,
    ids: Path<(String, usize, String)>,
) -> Result<Response> {
    let (id, index, path) = ids.0;
    Ok(transfer::opaque(service.open_attempt_base_file(&worker.0, &id, index, &path).await?))
}

/// Download the snapshot that a command runs, as a tar archive.
#[utoipa::path(get, path = "/attempts/{id}/snapshot", responses((status = OK, body = Binary, content_type = "application/octet-stream")))]
async fn download_snapshot(
    State(service): State<Service>,
    worker: ClusterWorker,
    Path(id): Path<String>,
) -> Result<Response> {
    Ok(transfer::opaque(service.open_attempt_snapshot(&worker.0, &id).await?))
}

/// Learn the values of a command's secret variables.
#[utoipa::path(get, path = "/attempts/{id}/secrets", responses((status = OK, body = BTreeMap<String, String>)))]
async fn secrets(
    State(service): State<Service>,
    worker: ClusterWorker,
    Path(id): Path<String>,
) -> Result<Json<BTreeMap<String, Secret>>> {
    Ok(Json(service.attempt_secrets(&worker.0, &id).await?))
}

/// Turn this connection into a tunnel, through which the gateway reaches the cluster's replicas.
#[utoipa::path(get, path = "/tunnel", responses((status = SWITCHING_PROTOCOLS)))]
async fn tunnel(
    Extension(gateway): Extension<Gateway>,
    worker: ClusterWorker,
    request: Request,
) -> Result<Response> {
    gateway.accept_tunnel(worker.0, request).await
}

/// Begin to upload a checkpoint.
#[utoipa::path(post, path = "/checkpoints/{id}/upload", responses((status = OK, body = Manifest)))]
async fn begin_checkpoint_upload(
    State(service): State<Service>,
    worker: ClusterWorker,
    Path(id): Path<String>,
) -> Result<Json<Manifest>> {
    Ok(Json(service.begin_checkpoint_upload(&worker.0, &id).await?))
}

/// Store one of a checkpoint's files.
#[utoipa::path(post, path = "/checkpoints/{id}/blobs",
    request_body(content = Binary, content_type = "application/octet-stream"), responses((status = OK, body = Content)))]
async fn upload_checkpoint_file(
    State(service): State<Service>,
    worker: ClusterWorker,
    Path(id): Path<String>,
    body: Body,
) -> Result<Json<Content>> {
    Ok(Json(
        service.receive_checkpoint_file(&worker.0, &id, transfer::chunks(body.into_data_stream())).await?,
    ))
}

/// Say how a checkpoint's upload ended.
#[utoipa::path(post, path = "/checkpoints/{id}/result", responses((status = OK)))]
async fn end_checkpoint_upload(
    State(service): State<Service>,
    worker: ClusterWorker,
    Path(id): Path<String>,
    Json(result): Json<UploadResult>,
) -> Result<()> {
    Ok(service.end_checkpoint_upload(&worker.0, &id, result).await?)
}
