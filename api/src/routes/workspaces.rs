//! Snapshots of users' code. A push asks what is `missing`, sends those `contents`, and creates a snapshot.

use axum::{
    body::Body,
    extract::{DefaultBodyLimit, State},
    response::Response,
};
use tunery_service::{
    Service,
    wire::{Deleted, Page, PageQuery},
    workspaces::{
        Workspace,
        contents::{Hashes, ReceivedContents},
        snapshots::{Snapshot, SnapshotFiles},
    },
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{Json, Member, Path, Query, Viewer},
    transfer::{self, Binary},
};

const FILE_LIST_BYTES: usize = 64 << 20;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list))
        .routes(routes!(retrieve, delete))
        .routes(routes!(missing))
        .routes(routes!(contents))
        .routes(routes!(create_snapshot, snapshots))
        .routes(routes!(snapshot, delete_snapshot))
        .routes(routes!(files))
        .routes(routes!(archive))
        .layer(DefaultBodyLimit::max(FILE_LIST_BYTES))
}

/// List workspaces. One comes to exist with its first snapshot.
#[utoipa::path(get, path = "/v1/workspaces", params(PageQuery), responses((status = OK, body = Page<Workspace>)))]
async fn list(
    State(service): State<Service>,
    caller: Viewer,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Workspace>>> {
    Ok(Json(service.list_workspaces(&caller, &page).await?))
}

/// Retrieve a workspace.
#[utoipa::path(get, path = "/v1/workspaces/{name}", responses((status = OK, body = Workspace)))]
async fn retrieve(
    State(service): State<Service>,
    caller: Viewer,
    Path(name): Path<String>,
) -> Result<Json<Workspace>> {
    Ok(Json(service.get_workspace(&caller, &name).await?))
}

/// Delete a workspace with its snapshots. Jobs that run one are not affected.
#[utoipa::path(delete, path = "/v1/workspaces/{name}", responses((status = OK, body = Deleted)))]
async fn delete(
    State(service): State<Service>,
    caller: Member,
    Path(name): Path<String>,
) -> Result<Json<Deleted>> {
    Ok(Json(service.delete_workspace(&caller, &name).await?))
}

/// Learn which of these contents the project lacks.
#[utoipa::path(post, path = "/v1/workspaces/{name}/missing", responses((status = OK, body = Hashes)))]
async fn missing(
    State(service): State<Service>,
    caller: Member,
    Path(name): Path<String>,
    Json(asked): Json<Hashes>,
) -> Result<Json<Hashes>> {
    Ok(Json(service.missing_contents(&caller, &name, &asked).await?))
}

/// Send contents: for each, its SHA-256, a space, its length, a line feed, and then its bytes.
#[utoipa::path(post, path = "/v1/workspaces/{name}/contents",
    request_body(content = Binary, content_type = "application/octet-stream"), responses((status = OK, body = ReceivedContents)))]
async fn contents(
    State(service): State<Service>,
    caller: Member,
    Path(name): Path<String>,
    body: Body,
) -> Result<Json<ReceivedContents>> {
    Ok(Json(service.receive_contents(&caller, &name, transfer::chunks(body.into_data_stream())).await?))
}

/// Create a snapshot of contents that were sent. The same files as the newest has give that one again.
#[utoipa::path(post, path = "/v1/workspaces/{name}/snapshots", responses((status = OK, body = Snapshot)))]
async fn create_snapshot(
    State(service): State<Service>,
    caller: Member,
    Path(name): Path<String>,
    Json(new): Json<SnapshotFiles>,
) -> Result<Json<Snapshot>> {
    Ok(Json(service.create_snapshot(&caller, &name, new).await?))
}

/// List a workspace's snapshots, newest first.
#[utoipa::path(get, path = "/v1/workspaces/{name}/snapshots", params(PageQuery), responses((status = OK, body = Page<Snapshot>)))]
async fn snapshots(
    State(service): State<Service>,
    caller: Viewer,
    Path(name): Path<String>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Snapshot>>> {
    Ok(Json(service.list_snapshots(&caller, &name, &page).await?))
}

/// Retrieve a snapshot. Here and below, `id` may be `latest`.
#[utoipa::path(get, path = "/v1/workspaces/{name}/snapshots/{id}", params(("name" = String, Path), ("id" = String, Path)),
    responses((status = OK, body = Snapshot)))]
async fn snapshot(
    State(service): State<Service>,
    caller: Viewer,
    ids: Path<(String, String)>,
) -> Result<Json<Snapshot>> {
    let (name, id) = ids.0;
    Ok(Json(service.get_snapshot(&caller, &name, &id).await?))
}

/// Delete a snapshot.
#[utoipa::path(delete, path = "/v1/workspaces/{name}/snapshots/{id}", params(("name" = String, Path), ("id" = String, Path)),
    responses((status = OK, body = Deleted)))]
async fn delete_snapshot(
    State(service): State<Service>,
    caller: Member,
    ids: Path<(String, String)>,
) -> Result<Json<Deleted>> {
    let (name, id) = ids.0;
    Ok(Json(service.delete_snapshot(&caller, &name, &id).await?))
}

/// List all of a snapshot's files.
#[utoipa::path(get, path = "/v1/workspaces/{name}/snapshots/{id}/files", params(("name" = String, Path), ("id" = String, Path)),
    responses((status = OK, body = SnapshotFiles)))]
async fn files(
    State(service): State<Service>,
    caller: Viewer,
    ids: Path<(String, String)>,
) -> Result<Json<SnapshotFiles>> {
    let (name, id) = ids.0;
    Ok(Json(service.list_snapshot_files(&caller, &name, &id).await?))
}

/// Download a snapshot as a tar archive.
#[utoipa::path(get, path = "/v1/workspaces/{name}/snapshots/{id}/archive", params(("name" = String, Path), ("id" = String, Path)),
    responses((status = OK, body = Binary, content_type = "application/octet-stream")))]
async fn archive(
    State(service): State<Service>,
    caller: Viewer,
    ids: Path<(String, String)>,
) -> Result<Response> {
    let (name, id) = ids.0;
    Ok(transfer::opaque(service.open_snapshot(&caller, &name, &id).await?))
}
