//! The fence around what a worker says: only a live attempt of its own cluster gets through.

use std::collections::HashMap;

use sqlx::{FromRow, PgExecutor};
use tunery_protocol::{run_folder::Cause, worker::codes};

use super::{AttemptKind, AttemptState};
use crate::{Database, Error, Result, Transaction, clusters::Worker, jobs::JobRow};

#[derive(FromRow)]
pub(super) struct LiveAttempt {
    pub project_id: String,
    pub job_id: Option<String>,
    pub deployment_id: Option<String>,
    pub number: i32,
    pub kind: AttemptKind,
    pub state: AttemptState,
    /// Why it was asked to stop.
    pub cause: Option<Cause>,
    pub resumed_from_step: Option<i64>,
    pub last_step: Option<i64>,
    pub saved_step: Option<i64>,
    #[sqlx(json)]
    pub offsets: HashMap<String, u64>,
}

impl LiveAttempt {
    pub async fn load(db: impl PgExecutor<'_>, worker: &Worker, id: &str) -> Result<Self> {
        worker.require_lease()?;
        sqlx::query_as(
            "SELECT project_id, job_id, deployment_id, number, kind, state, cause, resumed_from_step, last_step,
                    saved_step, offsets FROM attempts
             WHERE id = $1 AND cluster_id = $2 AND state NOT IN ('waiting', 'ended') FOR NO KEY UPDATE",
        )
        .bind(id)
        .bind(&worker.cluster_id)
        .fetch_optional(db)
        .await?
        .ok_or_else(|| Error::not_found(codes::NOT_WANTED, format!("This cluster has no live attempt {id}.")))
    }
}

/// An attempt and its job or deployment, both locked.
pub(super) struct Locked {
    pub tx: Transaction,
    pub attempt: LiveAttempt,
    pub job: Option<JobRow>,
}

impl Database {
    pub(super) async fn lock_attempt(&self, worker: &Worker, id: &str) -> Result<Locked> {
        let mut tx = self.0.begin().await?;
        let job: Option<JobRow> = sqlx::query_as(
            "SELECT *, preflight IS NOT NULL AS is_prepared FROM jobs
             WHERE id = (SELECT job_id FROM attempts WHERE id = $1 AND cluster_id = $2) FOR NO KEY UPDATE",
        )
        .bind(id)
        .bind(&worker.cluster_id)
        .fetch_optional(&mut *tx)
        .await?;
        if job.is_none() {
            sqlx::query(
                "SELECT FROM deployments WHERE id = (SELECT deployment_id FROM attempts WHERE id = $1 AND cluster_id = $2)
                 FOR NO KEY UPDATE",
            )
            .bind(id)
            .bind(&worker.cluster_id)
            .execute(&mut *tx)
            .await?;
        }
        let attempt = LiveAttempt::load(&mut *tx, worker, id).await?;
        Ok(Locked { tx, attempt, job })
    }
}
