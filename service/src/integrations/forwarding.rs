//! One round of copying: whatever the job has said since the last, up to a batch. The cursor moves only after the
//! server has accepted, so an outage or a restart repeats a batch and loses none.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::Value;
use sqlx::FromRow;

use super::{
    IntegrationStatus, MlflowSettings,
    mlflow::{METRICS_PER_BATCH, Mlflow},
    translation::{self, Metric},
};
use crate::{
    Error, Result, Service,
    jobs::JobStatus,
    outbound::dispatch::{CLAIM, Lane, Outgoing},
    text,
};

/// Between rounds that have caught up, so that steps gather into batches.
const PAUSE: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_mins(5);
/// How long after the job's end a failing server is still tried.
const PATIENCE: TimeDelta = TimeDelta::days(7);
const STEPS_PER_ROUND: i64 = 250;

#[derive(FromRow)]
pub(crate) struct Round {
    id: String,
    #[sqlx(json)]
    settings: MlflowSettings,
    #[sqlx(flatten)]
    progress: Progress,
    failures: i32,
    project_id: String,
    job_id: String,
    job_name: String,
    job_status: JobStatus,
    /// A fine-tune's defaults are resolved only once its data has been read.
    has_settled: bool,
    newest_event: i64,
    created_at: DateTime<Utc>,
    finished_at: Option<DateTime<Utc>>,
}

#[derive(Clone, FromRow)]
struct Progress {
    status: IntegrationStatus,
    experiment_id: Option<String>,
    run_id: Option<String>,
    params_sent: bool,
    last_event: i64,
}

/// Every change to a job is one of its events, its end included.
macro_rules! due {
    () => {
        " FROM job_integrations i JOIN jobs j ON j.id = i.job_id
          WHERE i.due_at <= now() AND (i.last_event < j.last_event OR j.finished_at IS NOT NULL OR i.failures > 0) "
    };
}

impl Outgoing for Round {
    const DUE_LANES: &str = concat!(
        "SELECT j.project_id, i.settings->>'url' AS key",
        due!(),
        "GROUP BY 1, 2 ORDER BY min(i.due_at)"
    );
    const POSTPONE: &str = "UPDATE job_integrations SET due_at = now() + $3 WHERE id = $1 AND claim = $2";

    fn id(&self) -> &str {
        &self.id
    }

    async fn claim(service: &Service, lane: &Lane, claim: &str, most: i64) -> Result<Vec<Self>> {
        Ok(sqlx::query_as(concat!(
            "WITH due AS MATERIALIZED (SELECT i.id",
            due!(),
            "AND j.project_id = $1 AND i.settings->>'url' = $2 ORDER BY i.due_at LIMIT $5 FOR UPDATE OF i SKIP LOCKED)
             UPDATE job_integrations i SET claim = $3, due_at = now() + $4 FROM due, jobs j
             WHERE i.id = due.id AND j.id = i.job_id
             RETURNING i.*, j.project_id, coalesce(j.name, j.id) AS job_name, j.status AS job_status, j.created_at,
                 j.finished_at, j.last_event AS newest_event,
                 j.kind <> 'fine_tune' OR j.preflight IS NOT NULL OR j.finished_at IS NOT NULL AS has_settled"
        ))
        .bind(&lane.project_id)
        .bind(&lane.key)
        .bind(claim)
        .bind(CLAIM)
        .bind(most)
        .fetch_all(service.db())
        .await?)
    }

    async fn send(&self, service: &Service, claim: &str) -> Result<()> {
        let mut progress = self.progress.clone();
        let error = match self.forward(service, &mut progress).await {
            Ok(()) => None,
            Err(Error::Refused(why)) => Some(text::storable(&why.message)),
            Err(ours) => return Err(ours),
        };
        let wait = match error {
            Some(_) => Duration::from_secs(1 << self.failures.min(16)).min(LONGEST_WAIT),
            None if progress.last_event < self.newest_event => Duration::ZERO,
            None => PAUSE,
        };
        if error.is_some() && self.finished_at.is_some_and(|end| Utc::now() - end > PATIENCE) {
            progress.status = IntegrationStatus::Abandoned;
        }
        sqlx::query(
            "UPDATE job_integrations SET claim = NULL, status = $3, experiment_id = $4, run_id = $5, params_sent = $6,
                 last_event = $7, due_at = CASE WHEN $3 = 'forwarding' THEN now() + $8 END, last_error = $9,
                 failures = CASE WHEN $9 IS NULL THEN 0 ELSE failures + 1 END
             WHERE id = $1 AND claim = $2",
        )
        .bind(&self.id)
        .bind(claim)
        .bind(progress.status)
        .bind(progress.experiment_id)
        .bind(progress.run_id)
        .bind(progress.params_sent)
        .bind(progress.last_event)
        .bind(wait)
        .bind(error)
        .execute(service.db())
        .await?;
        Ok(())
    }
}

impl Round {
    async fn forward(&self, service: &Service, progress: &mut Progress) -> Result<()> {
        let settings = &self.settings;
        let secret = service.token_for(&settings.url, &self.project_id, settings.secret.as_deref()).await?;
        let mlflow = Mlflow { client: &service.outbound, settings, secret };
        let run_id = match progress.run_id.clone() {
            Some(id) => id,
            None => {
                let start_time = self.created_at.timestamp_millis();
                let run = mlflow.find_or_create_run(&self.job_id, &self.job_name, start_time).await?;
                (progress.experiment_id, progress.run_id) = (Some(run.experiment_id), Some(run.id.clone()));
                run.id
            }
        };
        if self.has_settled && !progress.params_sent {
            let job = self.job(service).await?;
            mlflow.log_pairs(&run_id, "params", &translation::params(&job)).await?;
            mlflow.log_pairs(&run_id, "tags", &translation::tags(&job)).await?;
            progress.params_sent = true;
        }
        let (metrics, reached) = self.next_metrics(service).await?;
        mlflow.log_metrics(&run_id, &metrics).await?;
        progress.last_event = reached;
        if let Some(end) = self.finished_at.filter(|_| reached == self.newest_event) {
            let status = match self.job_status {
                JobStatus::Succeeded => "FINISHED",
                JobStatus::Cancelled => "KILLED",
                _ => "FAILED",
            };
            mlflow.log_pairs(&run_id, "tags", &translation::tags(&self.job(service).await?)).await?;
            mlflow.end_run(&run_id, status, end.timestamp_millis()).await?;
            progress.status = IntegrationStatus::Finished;
        }
        Ok(())
    }

    async fn job(&self, service: &Service) -> Result<Value> {
        Ok(serde_json::to_value(service.view_job(&self.project_id, &self.job_id).await?)?)
    }

    /// With the number of the event up to which they are all that there is.
    async fn next_metrics(&self, service: &Service) -> Result<(Vec<Metric>, i64)> {
        let steps: Vec<(i64, i64, DateTime<Utc>, Value)> = sqlx::query_as(
            "SELECT number, step, created_at, data FROM job_events
             WHERE job_id = $1 AND number > $2 AND number <= $3 AND kind = 'metrics' AND NOT undone ORDER BY number LIMIT $4",
        )
        .bind(&self.job_id)
        .bind(self.progress.last_event)
        .bind(self.newest_event)
        .bind(STEPS_PER_ROUND)
        .fetch_all(service.db())
        .await?;
        let mut metrics = Vec::new();
        for (count, (number, step, time, values)) in (1..).zip(steps) {
            metrics.extend(translation::metrics(step, time.timestamp_millis(), &values));
            if count == STEPS_PER_ROUND || metrics.len() >= 4 * METRICS_PER_BATCH {
                return Ok((metrics, number));
            }
        }
        Ok((metrics, self.newest_event))
    }
}
