//! The fence around what a worker says: only a live attempt of its own cluster gets through.

use std::collections::HashMap;

use sqlx::{FromRow, PgExecutor};
use tunery_protocol::{run_folder::Cause, worker::codes};

use super::{AttemptKind, AttemptState};
use crate::{
    Database, Error, Result, Transaction,
    clusters::Worker,
    jobs::{JobRow, job_columns},
};

#[derive(FromRow)]
pub(super) struct LiveAttempt {
    pub id: String,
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
        let found = Self::load_all(db, worker, &[id]).await?.pop();
        found.ok_or_else(|| {
            Error::not_found(codes::NOT_WANTED, format!("This cluster has no live attempt {id}."))
        })
    }

    async fn load_all(db: impl PgExecutor<'_>, worker: &Worker, ids: &[&str]) -> Result<Vec<Self>> {
        worker.require_lease()?;
        // Naming `ended_at` keeps it to a look-up by id, however few live attempts the statistics show.
        Ok(sqlx::query_as(
            "SELECT a.* FROM unnest((SELECT $1::text[])) AS wanted, LATERAL (
                 SELECT id, project_id, job_id, deployment_id, number, kind, state, cause, resumed_from_step, last_step,
                        saved_step, offsets FROM attempts
                 WHERE id = wanted AND cluster_id = $2 AND state <> 'waiting' AND ended_at IS NULL FOR NO KEY UPDATE) a",
        )
        .bind(ids)
        .bind(&worker.cluster_id)
        .fetch_all(db)
        .await?)
    }

    /// Locks those of the attempts that have a job which nobody else has locked, and gives them with their jobs.
    /// It waits for no job while it holds another, so it cannot deadlock with the queue.
    pub async fn lock_free(
        tx: &mut Transaction,
        worker: &Worker,
        ids: &[&str],
    ) -> Result<Vec<(Self, JobRow)>> {
        #[derive(FromRow)]
        struct Owner {
            attempt_id: String,
            #[sqlx(flatten)]
            job: JobRow,
        }
        let owners: Vec<Owner> = sqlx::query_as(concat!(
            "SELECT attempt_id, j.* FROM unnest((SELECT $1::text[])) AS attempt_id, LATERAL (SELECT ",
            job_columns!(),
            " FROM jobs
                 WHERE id = (SELECT job_id FROM attempts WHERE id = attempt_id AND cluster_id = $2 AND ended_at IS NULL)
                 FOR NO KEY UPDATE SKIP LOCKED) j",
        ))
        .bind(ids)
        .bind(&worker.cluster_id)
        .fetch_all(&mut **tx)
        .await?;
        let mut jobs: HashMap<_, _> = owners.into_iter().map(|owner| (owner.attempt_id, owner.job)).collect();
        let held: Vec<_> = jobs.keys().map(String::as_str).collect();
        let attempts = Self::load_all(&mut **tx, worker, &held).await?;
        Ok(attempts
            .into_iter()
            .filter_map(|attempt| jobs.remove(&attempt.id).map(|job| (attempt, job)))
            .collect())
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
        let job: Option<JobRow> = sqlx::query_as(concat!(
            "SELECT ",
            job_columns!(),
            " FROM jobs WHERE id = (SELECT job_id FROM attempts WHERE id = $1 AND cluster_id = $2) FOR NO KEY UPDATE",
        ))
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
