//! The routes that a worker dials, with its cluster's token.

use axum::{
    body::Body,
    extract::{DefaultBodyLimit, State},
};
use tunery_protocol::{
    content::{Content, Sha256},
    run_folder::Manifest,
    worker::{Ending, EventBatch, EventOffset, Progress, SyncRequest, SyncResponse},
};
use tunery_service::Service;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{ClusterWorker, Json, Path},
    transfer::{self, Binary},
};

const REPORT_BYTES: usize = 32 << 20;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(sync))
        .routes(routes!(progress))
        .routes(routes!(events))
        .routes(routes!(checkpoint))
        .routes(routes!(ending))
        .routes(routes!(upload))
        .routes(routes!(download))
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

/// Deliver a stretch of an attempt's event file.
#[utoipa::path(post, path = "/attempts/{id}/events", responses((status = OK, body = EventOffset)))]
async fn events(
    State(service): State<Service>,
    worker: ClusterWorker,
    Path(id): Path<String>,
    Json(batch): Json<EventBatch>,
) -> Result<Json<EventOffset>> {
    Ok(Json(service.report_events(&worker.0, &id, batch).await?))
}

/// Publish a checkpoint whose files are uploaded.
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
) -> Result<Binary> {
    let (id, sha256) = ids.0;
    Ok(Binary(service.open_attempt_input(&worker.0, &id, &sha256).await?))
}
