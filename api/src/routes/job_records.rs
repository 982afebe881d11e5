//! What a job has said and left behind.

use axum::{
    extract::State,
    http::HeaderMap,
    response::{
        IntoResponse,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures::StreamExt;
use tunery_service::{
    Service,
    attempts::Attempt,
    jobs::{
        curves::{CurveQuery, JobCurves},
        events::{JobEvent, MetricFilter, MetricPoint},
        ledger::Ledger,
        logs::{LogFilter, LogLines},
        results::JobArtifact,
        stream::{Item, StreamQuery},
    },
    wire::{Page, PageQuery},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{Json, Path, Query, Viewer},
    openapi::ServerSentEvent,
    transfer::Binary,
};

pub fn openai_routes() -> Routes {
    Routes::new().routes(routes!(events))
}

pub fn own_routes() -> Routes {
    Routes::new()
        .routes(routes!(metrics))
        .routes(routes!(curves))
        .routes(routes!(logs))
        .routes(routes!(stream))
        .routes(routes!(ledger))
        .routes(routes!(attempts))
        .routes(routes!(artifacts))
        .routes(routes!(artifact))
        .routes(routes!(checkpoint_file))
}

/// List a job's messages and metrics, newest first.
#[utoipa::path(get, path = "/{id}/events", params(PageQuery), responses((status = OK, body = Page<JobEvent>)))]
async fn events(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<JobEvent>>> {
    Ok(Json(service.list_events(&caller, &id, &page).await?))
}

/// List a job's metrics, oldest first. Of a step that was repeated, only the surviving values.
#[utoipa::path(get, path = "/{id}/metrics", params(PageQuery, MetricFilter), responses((status = OK, body = Page<MetricPoint>)))]
async fn metrics(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
    Query(filter): Query<MetricFilter>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<MetricPoint>>> {
    Ok(Json(service.list_metrics(&caller, &id, &filter, &page).await?))
}

/// Get a job's metrics as curves of a bounded size, downsampled so that spikes survive.
#[utoipa::path(get, path = "/{id}/curves", params(CurveQuery), responses((status = OK, body = JobCurves)))]
async fn curves(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
    Query(query): Query<CurveQuery>,
) -> Result<Json<JobCurves>> {
    Ok(Json(service.job_curves(&caller, &id, &query).await?))
}

/// List or search a job's logs, oldest first unless `order` is `desc`.
#[utoipa::path(get, path = "/{id}/logs", params(PageQuery, LogFilter), responses((status = OK, body = Page<LogLines>)))]
async fn logs(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
    Query(filter): Query<LogFilter>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<LogLines>>> {
    Ok(Json(service.list_logs(&caller, &id, &filter, &page).await?))
}

/// Follow a job as server-sent events: `message`, `metrics`, `system`, `log`, `rewind`, `status` and `done`.
#[utoipa::path(get, path = "/{id}/stream", params(StreamQuery),
    responses((status = OK, body = inline(ServerSentEvent), content_type = "text/event-stream")))]
async fn stream(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
    Query(mut query): Query<StreamQuery>,
    headers: HeaderMap,
) -> Result<impl IntoResponse> {
    let reconnected_after =
        headers.get("last-event-id").and_then(|id| id.to_str().ok()).filter(|id| !id.is_empty());
    query.after = reconnected_after.map(str::to_owned).or(query.after);
    let events = service.follow_job(&caller, &id, &query).await?.map(|item| {
        let Item { name, id, payload } = item.map_err(axum::Error::new)?;
        id.into_iter().fold(Event::default().event(name), Event::id).json_data(payload)
    });
    // nginx would otherwise hold the events back.
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())))
}

/// Show where a job's time went, and why it was interrupted.
#[utoipa::path(get, path = "/{id}/ledger", responses((status = OK, body = Ledger)))]
async fn ledger(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
) -> Result<Json<Ledger>> {
    Ok(Json(service.ledger(&caller, &id).await?))
}

/// List a job's attempts, in order.
#[utoipa::path(get, path = "/{id}/attempts", responses((status = OK, body = Page<Attempt>)))]
async fn attempts(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
) -> Result<Json<Page<Attempt>>> {
    Ok(Json(service.list_attempts(&caller, &id).await?))
}

/// List a job's artifacts: a fine-tune's `model/`, a command's outputs, and each attempt's logs under `logs/`.
#[utoipa::path(get, path = "/{id}/artifacts", params(PageQuery), responses((status = OK, body = Page<JobArtifact>)))]
async fn artifacts(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<JobArtifact>>> {
    Ok(Json(service.list_artifacts(&caller, &id, &page).await?))
}

/// Download an artifact.
#[utoipa::path(get, path = "/{id}/artifacts/{*path}", params(("id" = String, Path), ("path" = String, Path)),
    responses((status = OK, body = Binary, content_type = "application/octet-stream")))]
async fn artifact(
    State(service): State<Service>,
    caller: Viewer,
    ids: Path<(String, String)>,
) -> Result<Binary> {
    let (id, path) = ids.0;
    Ok(Binary(service.open_artifact(&caller, &id, &path).await?))
}

/// Download a file of a stored checkpoint.
#[utoipa::path(get, path = "/{id}/checkpoints/{checkpoint_id}/files/{*path}",
    params(("id" = String, Path), ("checkpoint_id" = String, Path), ("path" = String, Path)),
    responses((status = OK, body = Binary, content_type = "application/octet-stream")))]
async fn checkpoint_file(
    State(service): State<Service>,
    caller: Viewer,
    ids: Path<(String, String, String)>,
) -> Result<Binary> {
    let (id, checkpoint_id, path) = ids.0;
    Ok(Binary(service.open_checkpoint_file(&caller, &id, &checkpoint_id, &path).await?))
}
