//! What a worker tells the service about an attempt: its progress, checkpoints and files.

use bytes::Bytes;
use chrono::{DateTime, TimeDelta, Utc};
use futures::Stream;
use tunery_protocol::{
    content::Content,
    run_folder::{Level, Manifest},
    worker::Progress,
};

use super::{
    AttemptKind, AttemptState, endings,
    live::{LiveAttempt, Locked},
};
use crate::{
    Result, Service, Transaction,
    changes::{self, Topic},
    clusters::Worker,
    text,
    wire::Timestamp,
};

/// Slurm puts a job that waits for one without a time limit a year ahead.
const CREDIBLE_WAIT: TimeDelta = TimeDelta::days(60);

impl Service {
    pub async fn report_progress(&self, worker: &Worker, id: &str, progress: Progress) -> Result<()> {
        let Locked { mut tx, attempt, job } = self.database.lock_attempt(worker, id).await?;
        let is_command = job.as_ref().is_some_and(|job| job.spec.is_command());
        let training = job.filter(|job| !job.status.is_final() && attempt.kind == AttemptKind::Run);
        let mut waited_seconds = None;
        // A restarted worker repeats itself, so a report of an earlier phase changes nothing.
        match (progress, attempt.state) {
            (Progress::Staging { detail }, AttemptState::Assigned) => {
                describe(&mut tx, id, &detail, false).await?
            }
            (Progress::Pending { mut detail, expected_start, blocked }, AttemptState::Submitted) => {
                let start = expected_start.and_then(|seconds| DateTime::from_timestamp(seconds as i64, 0));
                if let Some(start) = start.filter(|&start| start - Utc::now() < CREDIBLE_WAIT) {
                    detail +=
                        &format!(" Slurm expects it to start by {}.", start.format("%Y-%m-%d %H:%M UTC"));
                }
                describe(&mut tx, id, &detail, blocked).await?;
            }
            (Progress::Submitted { slurm_job_id, script, resumed_from_step }, AttemptState::Assigned) => {
                sqlx::query(
                    "UPDATE attempts SET state = 'submitted', slurm_job_id = $2, script = $3, resumed_from_step = $4,
                         submitted_at = now(), detail = 'Submitted, and about to start.' WHERE id = $1",
                )
                .bind(id)
                .bind(&slurm_job_id)
                .bind(script)
                .bind(resumed_from_step.map(i64::from))
                .execute(&mut *tx)
                .await?;
                if let Some(job) = training {
                    job.drop_checkpoints_after(&mut tx, resumed_from_step).await?;
                    if !is_command || resumed_from_step.is_some() {
                        job.rewind(&mut tx, attempt.number, resumed_from_step).await?;
                    }
                    if let Some(slurm_job_id) = slurm_job_id {
                        job.note(&mut tx, Level::Info, &format!("Submitted to Slurm as job {slurm_job_id}."))
                            .await?;
                    }
                }
            }
            (Progress::Running { nodes, gpus, allocated_at }, AttemptState::Submitted) => {
                let nodes: Vec<_> = nodes.iter().map(|name| text::storable(name)).collect();
                waited_seconds = sqlx::query_scalar(
                    "UPDATE attempts SET state = 'running', nodes = $2, started_at = $3,
                         gpus = CASE WHEN gpus > 0 THEN greatest(gpus, $4) ELSE 0 END WHERE id = $1
                     RETURNING extract(epoch FROM least(started_at, now()) - not_before)::float8",
                )
                .bind(id)
                .bind(&nodes)
                .bind(Timestamp::reported(allocated_at))
                .bind(gpus.and_then(|gpus| i32::try_from(gpus).ok()))
                .fetch_optional(&mut *tx)
                .await?;
                let detail = match (attempt.kind == AttemptKind::Prepare, is_command) {
                    (true, false) => "Preparing the data.",
                    (true, true) => "Building its environment.",
                    (false, false) => "Loading the model.",
                    (false, true) => "Running.",
                };
                describe(&mut tx, id, detail, false).await?;
                if let Some(mut job) = training {
                    job.mark_running(&mut tx, &nodes).await?;
                }
            }
            (Progress::Deadline { at }, _) => {
                let deadline = DateTime::from_timestamp(at as i64, 0)
                    .filter(|&at| (at - Utc::now()).abs() < TimeDelta::days(366));
                sqlx::query("UPDATE attempts SET deadline = $2 WHERE id = $1")
                    .bind(id)
                    .bind(deadline)
                    .execute(&mut *tx)
                    .await?;
            }
            (Progress::Collecting { allocation }, AttemptState::Running) => {
                endings::release(&mut tx, id, allocation).await?;
                sqlx::query("UPDATE attempts SET state = 'collecting' WHERE id = $1")
                    .bind(id)
                    .execute(&mut *tx)
                    .await?;
                describe(&mut tx, id, "Its results are being uploaded.", false).await?;
                changes::announce(&mut *tx, Topic::Attempts).await?;
            }
            _ => {}
        }
        tx.commit().await?;
        if let Some(seconds) = waited_seconds {
            self.counters.note_start(&worker.cluster, attempt.kind, seconds);
        }
        Ok(())
    }

    /// Reporting the same step again changes nothing, so a worker may repeat it.
    pub async fn report_checkpoint(&self, worker: &Worker, id: &str, manifest: Manifest) -> Result<()> {
        let Locked { mut tx, attempt, job } = self.database.lock_attempt(worker, id).await?;
        if attempt.saved_step >= Some(manifest.step.into()) {
            return Ok(());
        }
        let update = sqlx::query("UPDATE attempts SET saved_step = $2 WHERE id = $1");
        update.bind(id).bind(i64::from(manifest.step)).execute(&mut *tx).await?;
        if let Some(job) = job.filter(|job| !job.status.is_final()) {
            job.add_checkpoint(&mut tx, &worker.cluster_id, id, attempt.number, manifest).await?;
            self.bound_volumes(&mut tx, &[&job]).await?;
        }
        changes::announce(&mut *tx, Topic::Attempts).await?;
        Ok(tx.commit().await?)
    }

    /// Gives the hash of what was really stored, for the worker to compare with its own.
    pub async fn receive_attempt_output(
        &self,
        worker: &Worker,
        id: &str,
        body: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Content> {
        let attempt = LiveAttempt::load(self.db(), worker, id).await?;
        Ok(self.store_blob(&attempt.project_id, body).await?.content)
    }
}

async fn describe(tx: &mut Transaction, id: &str, detail: &str, blocked: bool) -> Result<()> {
    let update = sqlx::query("UPDATE attempts SET detail = $2, blocked = $3 WHERE id = $1");
    update.bind(id).bind(text::storable(detail)).bind(blocked).execute(&mut **tx).await?;
    Ok(())
}
