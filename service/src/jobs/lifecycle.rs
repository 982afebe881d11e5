//! A job's transitions. Each commits with its event, under the job's row lock.
//!
//! ```text
//! validating_files ──► queued ◄──► running ──► succeeded      (any of these ◄──► paused; ──► failed, cancelled)
//! ```

use std::time::Duration;

use sqlx::types::Json;
use tunery_protocol::{
    run_folder::{Cause, Level, Outcome},
    site::Resources,
    worker::Ending,
};
use tunery_queue::Suspension;

use super::{
    JobError, JobRow, JobStatus, Spec, has_begun,
    retry::{self, Record, Sequel},
};
use crate::{
    Error, Result, Transaction,
    attempts::{self, AttemptKind, NewAttempt, Owner},
    blobs::{Blob, StoredFiles},
    chores,
    clusters::Cluster,
    quotas::Quota,
    text,
    webhooks::events::{self, JobNews},
};

pub(crate) struct Ended {
    pub kind: AttemptKind,
    pub ending: Ending,
    /// Whether it made a checkpoint.
    pub saved: bool,
    /// Whether it showed a node to be unhealthy that was not yet known to be.
    pub found_bad_node: bool,
}

impl JobRow {
    /// A run, if the job's cluster is known to have its tokenized data or its environment, and otherwise preparation.
    pub(super) async fn queue_next(&mut self, tx: &mut Transaction, delay: Duration) -> Result<()> {
        if self.paused_by == Some(Cause::Pause) && self.is_prepared {
            return Ok(());
        }
        let has_data: Option<bool> = sqlx::query_scalar(
            "SELECT cluster_id = $2 AND outcome = 'completed' FROM attempts
             WHERE job_id = $1 AND (kind = 'prepare' OR cause = 'purged') ORDER BY number DESC LIMIT 1",
        )
        .bind(&self.id)
        .bind(&self.cluster_id)
        .fetch_optional(&mut **tx)
        .await?;
        let (work, resources, detail) = if has_data == Some(true) {
            match self.fit(tx).await {
                Err(Error::Refused(why)) => return self.fail(tx, why.into()).await,
                fitted => fitted?,
            }
            (self.work_to_run(tx).await?, self.resources.clone(), "Waiting for its turn on the cluster.")
        } else {
            let (work, detail) = self.work_to_prepare(tx).await?;
            (work, Resources::one_node(0), detail)
        };
        if self.is_prepared && self.status != JobStatus::Paused {
            self.set_status(tx, JobStatus::Queued, None).await?;
        }
        let (owner, project_id, cluster_id) = (Owner::Job(&self.id), &self.project_id, &self.cluster_id);
        let attempt = NewAttempt {
            owner,
            project_id,
            cluster_id,
            work,
            resources,
            priority: self.priority,
            delay,
            detail,
        };
        attempts::queue(tx, attempt).await.map(drop)
    }

    /// The cluster may not have described itself when the job was created. By now it has.
    async fn fit(&mut self, tx: &mut Transaction) -> Result<()> {
        // A job that has begun is not failed for limits that were lowered since: it waits, and says why.
        if has_begun(&mut **tx, &self.id).await? && self.resources.gpus_per_node.is_some() {
            return Ok(());
        }
        self.resources =
            Cluster::load(&mut **tx, &self.cluster_id).await?.fit(self.resources.clone(), self.priority)?;
        Quota::load(&mut **tx, &self.project_id).await?.admit_size(&self.resources)?;
        let update = sqlx::query("UPDATE jobs SET resources = $2 WHERE id = $1");
        update.bind(&self.id).bind(Json(&self.resources)).execute(&mut **tx).await?;
        Ok(())
    }

    pub(super) async fn set_status(
        &mut self,
        tx: &mut Transaction,
        status: JobStatus,
        paused_by: Option<Cause>,
    ) -> Result<()> {
        let is_new_pause = paused_by.is_some() && paused_by != self.paused_by;
        (self.status, self.paused_by) = (status, paused_by);
        let detail = match paused_by {
            Some(Cause::Budget) => {
                "Paused: the project's GPU-hour budget for this month is spent. An instance admin can raise it."
            }
            Some(_) => "Paused. Resuming it goes on from its newest checkpoint.",
            None => status.detail(),
        };
        let update =
            sqlx::query("UPDATE jobs SET status = $2, paused_by = $3, status_detail = $4 WHERE id = $1");
        update.bind(&self.id).bind(status).bind(paused_by).bind(detail).execute(&mut **tx).await?;
        if is_new_pause {
            events::about_job(tx, &self.id, JobNews::Paused).await?;
        }
        Ok(())
    }

    /// Hands a waiting attempt to the worker.
    pub async fn take_turn(&mut self, tx: &mut Transaction, attempt_id: &str) -> Result<()> {
        let assign = sqlx::query(
            "UPDATE attempts SET state = 'assigned', detail = 'Starting.' WHERE id = $1 AND state = 'waiting'",
        );
        if assign.bind(attempt_id).execute(&mut **tx).await?.rows_affected() == 1
            && self.paused_by == Some(Cause::Budget)
        {
            self.set_status(tx, JobStatus::Queued, None).await?;
            self.note(tx, Level::Info, "The project has GPU-hours again, and the job goes on.").await?;
        }
        Ok(())
    }

    /// Asks an attempt to save and stop.
    pub async fn give_way(&mut self, tx: &mut Transaction, attempt_id: &str, why: Suspension) -> Result<()> {
        let asked = sqlx::query(
            "UPDATE attempts SET stop = 'suspend', cause = $2
             WHERE id = $1 AND state IN ('assigned', 'submitted', 'running') AND stop IS NULL",
        )
        .bind(attempt_id)
        .bind(if why == Suspension::Budget { Cause::Budget } else { Cause::Priority })
        .execute(&mut **tx)
        .await?;
        if asked.rows_affected() == 1 && why == Suspension::Budget {
            self.set_status(tx, JobStatus::Paused, Some(Cause::Budget)).await?;
            let said = "The project's GPU-hour budget is spent. The job pauses until that is raised, or until next month.";
            self.note(tx, Level::Warn, said).await?;
        }
        Ok(())
    }

    pub async fn mark_running(&mut self, tx: &mut Transaction, nodes: &[String]) -> Result<()> {
        if self.status == JobStatus::Queued {
            self.set_status(tx, JobStatus::Running, None).await?;
        }
        if self.status == JobStatus::Running {
            events::about_job(tx, &self.id, JobNews::Started { nodes }).await?;
        }
        let what = if self.spec.is_command() { "The command" } else { "Training" };
        self.note(tx, Level::Info, &format!("{what} started on {}.", nodes.join(", "))).await
    }

    /// What follows the end of the job's current attempt. `results` is the metrics CSV of a fine-tune that completed.
    pub async fn go_on(
        &mut self,
        tx: &mut Transaction,
        mut ended: Ended,
        files: &StoredFiles,
        results: Option<&Blob>,
        first_wait: Duration,
    ) -> Result<()> {
        for node in &ended.ending.unhealthy_nodes {
            let (name, minutes) = (&node.name, node.exclude_seconds.div_ceil(60));
            let drained = if node.drained { " It has been drained." } else { "" };
            let said = format!(
                "The node {name} failed its health check, and is avoided for {minutes} minutes.{drained} {}",
                node.reason
            );
            self.note(tx, Level::Warn, &said).await?;
        }
        if let (Spec::Command(spec), AttemptKind::Prepare) = (&self.spec, ended.kind) {
            spec.note_build(tx, &self.id, &ended.ending).await?;
        }
        if let Some(preflight) = ended.ending.preflight.take().filter(|_| !self.is_prepared) {
            let refusal = self.accept_preflight(tx, preflight, ended.ending.base_revision.take()).await?;
            if let Some(error) = refusal {
                return self.fail(tx, error).await;
            }
        }
        match (ended.ending.outcome, results) {
            (Outcome::Completed, Some(results)) => {
                return self.succeed(tx, files, results, &ended.ending.samples).await;
            }
            (Outcome::Completed, None) if ended.kind == AttemptKind::Run => {
                return self.finish(tx, JobStatus::Succeeded, "The job succeeded.").await;
            }
            (Outcome::Completed, None) if self.spec.is_dry_run() => {
                return self.finish(tx, JobStatus::Succeeded, "The dry run is done; see `preflight`.").await;
            }
            (Outcome::Completed, None) => return self.queue_next(tx, Duration::ZERO).await,
            (Outcome::Cancelled, _) => {
                return self
                    .finish(tx, JobStatus::Cancelled, "Cancelled on the cluster, outside Tunery.")
                    .await;
            }
            _ => {}
        }
        let record = Record {
            setbacks: self.setbacks,
            memory_level: self.memory_level,
            is_prepared: self.is_prepared,
            has_trained: has_begun(&mut **tx, &self.id).await?,
            is_command: self.spec.is_command(),
        };
        let (record, wait, said) = match retry::judge(&ended, record, first_wait) {
            Sequel::Again { record, wait, said } => (record, wait, said),
            Sequel::Fail(error) => return self.fail(tx, error).await,
        };
        (self.setbacks, self.memory_level) = (record.setbacks, record.memory_level);
        let update = sqlx::query("UPDATE jobs SET setbacks = $2, memory_level = $3 WHERE id = $1");
        update.bind(&self.id).bind(self.setbacks).bind(self.memory_level).execute(&mut **tx).await?;
        let (level, next) = match wait.as_secs() {
            _ if self.status == JobStatus::Paused => (Level::Info, "The job is paused.".to_owned()),
            0 => (Level::Warn, "The job goes on from its newest checkpoint.".to_owned()),
            seconds => {
                (Level::Warn, format!("The job goes on from its newest checkpoint in {seconds} seconds."))
            }
        };
        let said = format!("{said} {next}");
        self.note(tx, level, &said).await?;
        let Ending { outcome, cause, .. } = ended.ending;
        // A stop that was asked for has been announced as a pause, even if the job is resumed by now.
        if !matches!(cause, Some(Cause::Pause | Cause::Budget)) && self.status != JobStatus::Paused {
            events::about_job(tx, &self.id, JobNews::Interrupted { outcome, cause, said: &said }).await?;
        }
        self.queue_next(tx, wait).await
    }

    pub(super) async fn fail(&mut self, tx: &mut Transaction, mut error: JobError) -> Result<()> {
        error.message = text::storable(&error.message);
        sqlx::query("UPDATE jobs SET error = $2 WHERE id = $1")
            .bind(&self.id)
            .bind(Json(&error))
            .execute(&mut **tx)
            .await?;
        // The last line of a traceback is the one that says what happened.
        let gist = error.message.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default();
        self.finish(tx, JobStatus::Failed, &format!("The job failed: {gist}")).await
    }

    pub(super) async fn finish(
        &mut self,
        tx: &mut Transaction,
        status: JobStatus,
        detail: &str,
    ) -> Result<()> {
        (self.status, self.paused_by) = (status, None);
        sqlx::query(
            "WITH released AS (DELETE FROM job_inputs WHERE job_id = $1)
             UPDATE jobs SET status = $2, status_detail = $3, paused_by = NULL, finished_at = now() WHERE id = $1",
        )
        .bind(&self.id)
        .bind(status)
        .bind(detail)
        .execute(&mut **tx)
        .await?;
        self.review_checkpoints(tx).await?;
        let awaiting = sqlx::query_scalar("SELECT DISTINCT job_id FROM job_inputs WHERE source_job_id = $1");
        let awaiting: Vec<String> = awaiting.bind(&self.id).fetch_all(&mut **tx).await?;
        chores::wake(tx, chores::Kind::AdmitJob, &awaiting).await?;
        events::about_job(tx, &self.id, JobNews::Ended).await?;
        tracing::info!(job = self.id, ?status, "a job ended");
        self.note(tx, if status == JobStatus::Failed { Level::Error } else { Level::Info }, detail).await
    }
}
