//! Attempts: one Slurm job or one local process tree each, for a job or for a deployment.
//!
//! ```text
//! waiting ──► assigned ──► submitted ──► running ──► collecting ──► ended      (any ──► ended)
//! ```

mod assignments;
mod endings;
mod feeds;
mod inputs;
mod live;
mod reports;
mod schedule;

use std::time::Duration;

use serde::Serialize;
use sqlx::{FromRow, types::Json};
use tunery_protocol::{
    run_folder::{Cause, Outcome, StopRequest},
    site::{Priority, Resources},
    worker::Work,
};
use utoipa::ToSchema;

pub(crate) use self::assignments::Rests;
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

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, serde::Deserialize, ToSchema, sqlx::Type,
)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum AttemptState {
    Waiting,
    Assigned,
    Submitted,
    Running,
    /// It has freed its nodes, and its results are being uploaded.
    Collecting,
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
    pub cause: Option<Cause>,
    pub message: Option<String>,
    pub resumed_from_step: Option<i64>,
    pub last_step: Option<i64>,
    pub gpus: i32,
    pub gpu_hours: f64,
    pub created_at: Timestamp,
    pub submitted_at: Option<Timestamp>,
    /// When its nodes were allocated and up.
    pub started_at: Option<Timestamp>,
    /// When it freed them.
    pub released_at: Option<Timestamp>,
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
    pub priority: Priority,
    pub delay: Duration,
    pub detail: &'a str,
}

/// The caller holds the owner's row lock. Only training, what holds a GPU and what is delayed waits in the queue.
pub(crate) async fn queue(tx: &mut Transaction, new: NewAttempt<'_>) -> Result<String> {
    let kind = match new.work {
        Work::Prepare { .. } | Work::Build { .. } => AttemptKind::Prepare,
        Work::Train { .. } | Work::Command { .. } => AttemptKind::Run,
        Work::Serve { .. } => AttemptKind::Serve,
    };
    let waits = kind == AttemptKind::Run || new.resources.gpus() > 0 || !new.delay.is_zero();
    let (job_id, deployment_id) = match new.owner {
        Owner::Job(id) => (Some(id), None),
        Owner::Deployment(id) => (None, Some(id)),
    };
    let id = new_id("attempt-");
    sqlx::query(
        "INSERT INTO attempts (id, project_id, cluster_id, job_id, deployment_id, kind, state, work, resources, detail,
                               gpus, priority, not_before, number, user_id)
         SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, now() + $13, coalesce(max(number), 0) + 1,
             (SELECT user_id FROM jobs WHERE id = $4)
         FROM attempts WHERE job_id = $4 OR deployment_id = $5",
    )
    .bind(&id)
    .bind(new.project_id)
    .bind(new.cluster_id)
    .bind(job_id)
    .bind(deployment_id)
    .bind(kind)
    .bind(if waits { AttemptState::Waiting } else { AttemptState::Assigned })
    .bind(Json(new.work))
    .bind(Json(&new.resources))
    .bind(new.detail)
    .bind(new.resources.gpus() as i32)
    .bind(new.priority)
    .bind(Duration::from_millis(new.delay.as_millis() as u64))
    .execute(&mut **tx)
    .await?;
    changes::announce(&mut **tx, Topic::Attempts).await?;
    Ok(id)
}

/// An attempt that no worker has been told of ends here. Any other ends when its worker says so.
/// Preparation is never suspended: it has nothing to save, and holds no GPU.
pub(crate) async fn stop_for_job(
    tx: &mut Transaction,
    job_id: &str,
    stop: StopRequest,
    cause: Option<Cause>,
) -> Result<()> {
    for statement in [
        "UPDATE attempts SET state = 'ended', ended_at = now(), work = NULL, cause = $3,
             outcome = CASE $2 WHEN 'cancel' THEN 'cancelled' ELSE 'suspended' END
         WHERE job_id = $1 AND state = 'waiting'",
        "UPDATE attempts SET stop = $2, cause = $3 WHERE job_id = $1 AND state <> 'ended' AND ($2 = 'cancel' OR kind = 'run')",
    ] {
        sqlx::query(statement).bind(job_id).bind(stop).bind(cause).execute(&mut **tx).await?;
    }
    Ok(changes::announce(&mut **tx, Topic::Attempts).await?)
}

impl Service {
    pub async fn list_attempts(&self, caller: &Caller, job_id: &str) -> Result<Page<Attempt>> {
        jobs::require_visible(self.db(), caller, job_id).await?;
        let attempts = sqlx::query_as(
            "SELECT a.*, gpu_hours(a, '-infinity'), c.name AS cluster
             FROM attempts a JOIN clusters c ON c.id = a.cluster_id WHERE job_id = $1 ORDER BY number",
        )
        .bind(job_id)
        .fetch_all(self.db())
        .await?;
        Ok(Page::whole(attempts, |attempt: &Attempt| attempt.id.clone()))
    }
}
