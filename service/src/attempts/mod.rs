//! Attempts: one Slurm job or one local process tree each, for a job or for a deployment.
//!
//! ```text
//! waiting ──► assigned ──► submitted ──► running ──► ended      (any ──► ended)
//! ```

mod assignments;
mod reports;

use serde::Serialize;
use sqlx::{FromRow, types::Json};
use tunery_protocol::{fine_tune::Resources, run_folder::Outcome, worker::Work};
use utoipa::ToSchema;

use crate::{
    Result, Service, Transaction,
    access::Caller,
    changes::{self, Topic},
    jobs,
    wire::{Page, Timestamp, new_id, object_tag},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum AttemptKind {
    Prepare,
    Run,
    Serve,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum AttemptState {
    Waiting,
    Assigned,
    Submitted,
    Running,
    Ended,
}

object_tag!(AttemptTag = "job.attempt");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Attempt {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: AttemptTag,
    pub number: i32,
    pub kind: AttemptKind,
    pub state: AttemptState,
    pub cluster: String,
    pub slurm_job_id: Option<String>,
    pub nodes: Vec<String>,
    pub script: Option<String>,
    pub outcome: Option<Outcome>,
    pub message: Option<String>,
    pub created_at: Timestamp,
    pub submitted_at: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
}

#[derive(Clone, Copy)]
pub(crate) enum Owner<'a> {
    Job(&'a str),
    Deployment(&'a str),
}

pub(crate) struct NewAttempt<'a> {
    pub owner: Owner<'a>,
    pub project_id: &'a str,
    pub cluster_id: &'a str,
    pub work: Work,
    pub resources: Resources,
    pub detail: &'a str,
}

/// The caller holds the owner's row lock. Only training waits for a slot.
pub(crate) async fn queue(tx: &mut Transaction, new: NewAttempt<'_>) -> Result<String> {
    let (kind, state) = match new.work {
        Work::Prepare(_) => (AttemptKind::Prepare, AttemptState::Assigned),
        Work::Train { .. } => (AttemptKind::Run, AttemptState::Waiting),
        Work::Serve { .. } => (AttemptKind::Serve, AttemptState::Assigned),
    };
    let (job_id, deployment_id) = match new.owner {
        Owner::Job(id) => (Some(id), None),
        Owner::Deployment(id) => (None, Some(id)),
    };
    let id = new_id("attempt-");
    sqlx::query(
        "INSERT INTO attempts (id, project_id, cluster_id, job_id, deployment_id, kind, state, work, resources, detail, number)
         SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, coalesce(max(number), 0) + 1
         FROM attempts WHERE job_id = $4 OR deployment_id = $5",
    )
    .bind(&id)
    .bind(new.project_id)
    .bind(new.cluster_id)
    .bind(job_id)
    .bind(deployment_id)
    .bind(kind)
    .bind(state)
    .bind(Json(new.work))
    .bind(Json(new.resources))
    .bind(new.detail)
    .execute(&mut **tx)
    .await?;
    changes::announce(&mut **tx, Topic::Attempts).await?;
    Ok(id)
}

/// An attempt that no worker has been told of ends here. Any other ends when its worker says so.
pub(crate) async fn cancel_for_job(tx: &mut Transaction, job_id: &str) -> Result<()> {
    for statement in [
        "UPDATE attempts SET state = 'ended', outcome = 'cancelled', ended_at = now(), work = NULL
         WHERE job_id = $1 AND state = 'waiting'",
        "UPDATE attempts SET stop = 'cancel' WHERE job_id = $1 AND state <> 'ended'",
    ] {
        sqlx::query(statement).bind(job_id).execute(&mut **tx).await?;
    }
    Ok(changes::announce(&mut **tx, Topic::Attempts).await?)
}

impl Service {
    pub async fn list_attempts(&self, caller: &Caller, job_id: &str) -> Result<Page<Attempt>> {
        jobs::require_visible(self.db(), caller, job_id).await?;
        let attempts = sqlx::query_as(
            "SELECT a.*, c.name AS cluster FROM attempts a JOIN clusters c ON c.id = a.cluster_id
             WHERE job_id = $1 ORDER BY number",
        )
        .bind(job_id)
        .fetch_all(self.db())
        .await?;
        Ok(Page::whole(attempts, |attempt: &Attempt| attempt.id.clone()))
    }
}
