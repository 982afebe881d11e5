use axum::{extract::State, http::HeaderMap};
use tunery_service::{
    Service,
    attempts::Attempt,
    jobs::{
        checkpoints::Checkpoint,
        create::Repetition,
        events::JobEvent,
        request::NewFineTune,
        results::JobArtifact,
        view::{Job, JobFilter},
    },
    wire::{Page, PageQuery},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{Json, Member, Path, Query, Viewer},
    transfer::Binary,
};

pub fn routes() -> Routes {
    let shared = || {
        Routes::new()
            .routes(routes!(list))
            .routes(routes!(retrieve))
            .routes(routes!(cancel))
            .routes(routes!(events))
            .routes(routes!(checkpoints))
    };
    let ours = shared().routes(routes!(attempts)).routes(routes!(artifacts)).routes(routes!(artifact));
    Routes::new().nest("/v1/fine_tuning/jobs", shared().routes(routes!(create))).nest("/v1/jobs", ours)
}

/// Create a fine-tune. Sending the request again with the same `Idempotency-Key` gives the same job.
#[utoipa::path(post, path = "/", params(("Idempotency-Key" = Option<String>, Header)), responses((status = OK, body = Job)))]
async fn create(
    State(service): State<Service>,
    caller: Member,
    headers: HeaderMap,
    Json(new): Json<NewFineTune>,
) -> Result<Json<Job>> {
    let repetition = Repetition {
        idempotency_key: headers.get("idempotency-key").map(|key| key.as_bytes().escape_ascii().to_string()),
        is_client_retry: headers.get("x-stainless-retry-count").is_some_and(|count| count != "0"),
    };
    Ok(Json(service.create_fine_tune(&caller, new, &repetition).await?))
}

/// List jobs, newest first. `metadata[key]=value` keeps those with that pair.
#[utoipa::path(get, path = "/", params(PageQuery, ("experiment" = Option<String>, Query)),
    responses((status = OK, body = Page<Job>)))]
async fn list(
    State(service): State<Service>,
    caller: Viewer,
    Query(page): Query<PageQuery>,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Result<Json<Page<Job>>> {
    let mut filter = JobFilter::default();
    for (name, value) in pairs {
        if let Some(key) = name.strip_prefix("metadata[").and_then(|rest| rest.strip_suffix(']')) {
            filter.metadata.insert(key.to_owned(), value);
        } else if name == "metadata" {
            filter.without_metadata = value == "null";
        } else if name == "experiment" {
            filter.experiment = Some(value);
        }
    }
    Ok(Json(service.list_jobs(&caller, &filter, &page).await?))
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

/// List a job's checkpoints, highest step first.
#[utoipa::path(get, path = "/{id}/checkpoints", params(PageQuery), responses((status = OK, body = Page<Checkpoint>)))]
async fn checkpoints(
    State(service): State<Service>,
    caller: Viewer,
    Path(id): Path<String>,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Checkpoint>>> {
    Ok(Json(service.list_checkpoints(&caller, &id, &page).await?))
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

/// List a job's artifacts: the model under `model/`, and each attempt's logs under `logs/`.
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
