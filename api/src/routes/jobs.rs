//! Creating and steering jobs.

use axum::{extract::State, http::HeaderMap};
use tunery_service::{
    Service,
    jobs::{
        JobKind,
        checkpoints::{Checkpoint, CheckpointChanges, CheckpointFilter},
        commands::request::NewCommand,
        control::{JobChanges, Resumption},
        request::NewFineTune,
        submission::Repetition,
        view::{Job, JobFilter},
    },
    wire::{Deleted, Page, PageQuery},
};
use utoipa_axum::routes;

use super::{Routes, job_records};
use crate::{
    error::Result,
    extract::{self, Json, Member, Path, Query, RawBody, Viewer},
};

pub fn routes() -> Routes {
    let shared = || {
        Routes::new()
            .routes(routes!(retrieve))
            .routes(routes!(cancel))
            .routes(routes!(pause))
            .routes(routes!(resume))
            .routes(routes!(checkpoints))
            .merge(job_records::openai_routes())
    };
    let ours = shared()
        .routes(routes!(run, list))
        .routes(routes!(change, delete))
        .routes(routes!(save))
        .routes(routes!(pin))
        .merge(job_records::own_routes());
    Routes::new()
        .nest("/v1/fine_tuning/jobs", shared().routes(routes!(create, list_fine_tunes)))
        .nest("/v1/jobs", ours)
}

/// Create a fine-tune. Sending the request again with the same `Idempotency-Key` gives the same job.
#[utoipa::path(post, path = "/", params(("Idempotency-Key" = Option<String>, Header)), responses((status = OK, body = Job)))]
async fn create(
    State(service): State<Service>,
    caller: Member,
    headers: HeaderMap,
    Json(new): Json<NewFineTune>,
) -> Result<Json<Job>> {
    Ok(Json(service.create_fine_tune(&caller, new, &repetition(&headers)).await?))
}

/// Run a command. Sending the request again with the same `Idempotency-Key` gives the same job.
#[utoipa::path(post, path = "/", params(("Idempotency-Key" = Option<String>, Header)), responses((status = OK, body = Job)))]
async fn run(
    State(service): State<Service>,
    caller: Member,
    headers: HeaderMap,
    Json(new): Json<NewCommand>,
) -> Result<Json<Job>> {
    Ok(Json(service.create_command(&caller, new, &repetition(&headers)).await?))
}

fn repetition(headers: &HeaderMap) -> Repetition {
    Repetition {
        idempotency_key: headers.get("idempotency-key").map(|key| key.as_bytes().escape_ascii().to_string()),
        is_client_retry: headers.get("x-stainless-retry-count").is_some_and(|count| count != "0"),
    }
}

/// List jobs of every kind, newest first. `metadata[key]=value` keeps those with that pair.
#[utoipa::path(get, path = "/", params(PageQuery, JobFilter), responses((status = OK, body = Page<Job>)))]
async fn list(
    State(service): State<Service>,
    caller: Viewer,
    Query(page): Query<PageQuery>,
    Query(mut filter): Query<JobFilter>,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Result<Json<Page<Job>>> {
    for (name, value) in pairs {
        if let Some(key) = name.strip_prefix("metadata[").and_then(|rest| rest.strip_suffix(']')) {
            filter.metadata.insert(key.to_owned(), value);
        } else if name == "metadata" {
            filter.without_metadata = value == "null";
        }
    }
    Ok(Json(service.list_jobs(&caller, &filter, &page).await?))
}

/// List fine-tunes, newest first. `metadata[key]=value` keeps those with that pair.
#[utoipa::path(get, path = "/", params(PageQuery, ("experiment" = Option<String>, Query)), responses((status = OK, body = Page<Job>)))]
async fn list_fine_tunes(
    service: State<Service>,
    caller: Viewer,
    page: Query<PageQuery>,
    filter: Query<JobFilter>,
    pairs: Query<Vec<(String, String)>>,
) -> Result<Json<Page<Job>>> {
    list(service, caller, page, Query(JobFilter { kind: Some(JobKind::FineTune), ..filter.0 }), pairs).await
}

/// Retrieve a job.
#[utoipa::path(get, path = "/{id}", responses((status = OK, body = Job)))]
async fn retrieve(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
) -> Result<Json<Job>> {
    Ok(Json(service.get_job(&caller, &id).await?))
}

/// Cancel a job and free its allocation.
#[utoipa::path(post, path = "/{id}/cancel", responses((status = OK, body = Job)))]
async fn cancel(State(service): State<Service>, caller: Member, Path(id): Path<String>) -> Result<Json<Job>> {
    Ok(Json(service.cancel_job(&caller, &id).await?))
}

/// Save a checkpoint and stop. The answer waits up to ten seconds for that.
#[utoipa::path(post, path = "/{id}/pause", responses((status = OK, body = Job)))]
async fn pause(State(service): State<Service>, caller: Member, Path(id): Path<String>) -> Result<Json<Job>> {
    Ok(Json(service.pause_job(&caller, &id).await?))
}

/// Go on from the newest checkpoint. The body is optional, and can name another cluster or number of nodes.
#[utoipa::path(post, path = "/{id}/resume", request_body = Option<Resumption>, responses((status = OK, body = Job)))]
async fn resume(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
    body: RawBody,
) -> Result<Json<Job>> {
    let resumption =
        if body.0.trim_ascii().is_empty() { None } else { extract::parse::<Option<Resumption>>(&body.0)? };
    Ok(Json(service.resume_job(&caller, &id, resumption.unwrap_or_default()).await?))
}

/// Rename a job, or give it another priority.
#[utoipa::path(method(post, patch), path = "/{id}", responses((status = OK, body = Job)))]
async fn change(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
    Json(changes): Json<JobChanges>,
) -> Result<Json<Job>> {
    Ok(Json(service.change_job(&caller, &id, changes).await?))
}

/// Delete a job that has ended, with its events, checkpoints and artifacts. Its tuned model stays.
#[utoipa::path(delete, path = "/{id}", responses((status = OK, body = Deleted)))]
async fn delete(
    State(service): State<Service>,
    caller: Member,
    Path(id): Path<String>,
) -> Result<Json<Deleted>> {
    Ok(Json(service.delete_job(&caller, &id).await?))
}

/// List a job's checkpoints, highest step first.
#[utoipa::path(get, path = "/{id}/checkpoints", params(PageQuery, CheckpointFilter), responses((status = OK, body = Page<Checkpoint>)))]
async fn checkpoints(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
    Query(filter): Query<CheckpointFilter>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Checkpoint>>> {
    Ok(Json(service.list_checkpoints(&caller, &id, &filter, &page).await?))
}

/// Ask a running job for a checkpoint now.
#[utoipa::path(post, path = "/{id}/checkpoints", responses((status = OK, body = Job)))]
async fn save(State(service): State<Service>, caller: Member, Path(id): Path<String>) -> Result<Json<Job>> {
    Ok(Json(service.request_checkpoint(&caller, &id).await?))
}

/// Pin a checkpoint, or unpin it.
#[utoipa::path(post, path = "/{id}/checkpoints/{checkpoint_id}", params(("id" = String, Path), ("checkpoint_id" = String, Path)),
    responses((status = OK, body = Checkpoint)))]
async fn pin(
    State(service): State<Service>,
    caller: Member,
    ids: Path<(String, String)>,
    Json(changes): Json<CheckpointChanges>,
) -> Result<Json<Checkpoint>> {
    let (id, checkpoint_id) = ids.0;
    Ok(Json(service.change_checkpoint(&caller, &id, &checkpoint_id, changes).await?))
}
