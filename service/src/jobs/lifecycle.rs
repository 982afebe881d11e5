//! A job's transitions. Each commits with its event, under the job's row lock.
//!
//! ```text
//! validating_files ──► queued ◄──► running ──► succeeded      (any of the first three ──► failed, cancelled)
//! ```

use anyhow::Context;
use sqlx::types::Json;
use tunery_protocol::{
    content::Content,
    fine_tune::{Hyperparameters, Resources},
    run_folder::{Level, Outcome},
    worker::{Ending, Preparation, Work},
};

use super::{JobError, JobRow, JobStatus, TRAINING, VALIDATION, view::Job};
use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    attempts::{self, AttemptKind, NewAttempt, Owner},
    blobs::{Blob, StoredFiles},
    clusters::Cluster,
    text,
};

/// Interruptions in a row, with no new checkpoint between them, after which a job gives up.
const MAX_SETBACKS: i32 = 5;

impl JobRow {
    pub(super) async fn queue_preparation(&self, tx: &mut Transaction) -> Result<()> {
        let work = Work::Prepare(self.preparation(tx).await?);
        self.queue(tx, work, Resources::one_node(0), "Waiting to prepare the data.").await
    }

    async fn queue_training(&self, tx: &mut Transaction) -> Result<()> {
        // The cluster may not have described itself when the job was created. By now it has.
        let resources = match Cluster::load(&mut **tx, &self.cluster_id).await?.fit(self.resources.clone()) {
            Err(Error::Refused(why)) => {
                return self
                    .fail(tx, JobError { code: why.code.into(), message: why.message, param: why.param })
                    .await;
            }
            fitted => fitted?,
        };
        sqlx::query("UPDATE jobs SET status = 'queued', resources = $2 WHERE id = $1")
            .bind(&self.id)
            .bind(Json(&resources))
            .execute(&mut **tx)
            .await?;
        let work = Work::Train {
            preparation: self.preparation(tx).await?,
            seed: self.spec.seed,
            hyperparameters: self.hyperparameters()?.clone(),
            resume_from: self.newest_checkpoint(tx).await?,
        };
        self.queue(tx, work, resources, "Waiting for its turn on the cluster.").await
    }

    async fn queue(
        &self,
        tx: &mut Transaction,
        work: Work,
        resources: Resources,
        detail: &str,
    ) -> Result<()> {
        let (project_id, cluster_id) = (&self.project_id, &self.cluster_id);
        let attempt =
            NewAttempt { owner: Owner::Job(&self.id), project_id, cluster_id, work, resources, detail };
        attempts::queue(tx, attempt).await.map(drop)
    }

    async fn preparation(&self, tx: &mut Transaction) -> Result<Preparation> {
        let input = |name: &'static str| {
            sqlx::query_as::<_, Content>(
                "SELECT bytes, sha256 FROM job_inputs JOIN blobs ON blobs.id = blob_id WHERE job_id = $1 AND name = $2",
            )
            .bind(&self.id)
            .bind(name)
        };
        Ok(Preparation {
            method: self.spec.method,
            base_model: self.spec.base_model.clone(),
            training: input(TRAINING).fetch_one(&mut **tx).await?,
            validation: input(VALIDATION).fetch_optional(&mut **tx).await?,
            max_length: self.hyperparameters()?.max_length,
        })
    }

    fn hyperparameters(&self) -> Result<&Hyperparameters> {
        Ok(self.spec.hyperparameters.as_ref().context("an admitted job has hyperparameters")?)
    }

    pub async fn mark_running(&self, tx: &mut Transaction, nodes: &[String]) -> Result<()> {
        sqlx::query("UPDATE jobs SET status = 'running' WHERE id = $1")
            .bind(&self.id)
            .execute(&mut **tx)
            .await?;
        self.note(tx, Level::Info, &format!("Training started on {}.", nodes.join(", "))).await
    }

    /// What follows the end of the job's current attempt. `results` is the metrics CSV of a completed run.
    pub async fn go_on(
        &self,
        tx: &mut Transaction,
        kind: AttemptKind,
        ending: Ending,
        files: &StoredFiles,
        results: Option<&Blob>,
    ) -> Result<()> {
        let cause = match (ending.outcome, results) {
            (Outcome::Completed, Some(results)) => return self.succeed(tx, files, results).await,
            (Outcome::Completed, None) => return self.accept_preparation(tx, ending.preflight).await,
            (Outcome::Cancelled, _) => {
                return self
                    .finish(tx, JobStatus::Cancelled, "Cancelled on the cluster, outside Tunery.")
                    .await;
            }
            // The same data was prepared before, so the fault is not the user's.
            (Outcome::Error, _)
                if kind == AttemptKind::Prepare && self.status != JobStatus::ValidatingFiles =>
            {
                "could not prepare the data again"
            }
            (Outcome::Error | Outcome::OutOfMemory, _) => return self.fail(tx, failure(kind, ending)).await,
            (Outcome::Suspended, _) => "was suspended",
            (Outcome::Preempted, _) => "was preempted",
            (Outcome::TimeLimit, _) => "reached its time limit",
            (Outcome::NodeFailure, _) => "lost a node",
            (Outcome::Lost, _) => "was lost",
        };
        let said =
            format!("The attempt {cause}.{}", ending.message.map(|m| format!(" {m}")).unwrap_or_default());
        if ending.outcome != Outcome::Suspended {
            if self.setbacks >= MAX_SETBACKS {
                let message =
                    format!("{said} That makes {} interruptions with no new checkpoint.", self.setbacks + 1);
                return self.fail(tx, JobError { code: "no_progress".into(), message, param: None }).await;
            }
            sqlx::query("UPDATE jobs SET setbacks = setbacks + 1 WHERE id = $1")
                .bind(&self.id)
                .execute(&mut **tx)
                .await?;
        }
        self.note(tx, Level::Warn, &format!("{said} The job goes on from its newest checkpoint.")).await?;
        if kind == AttemptKind::Run && ending.outcome != Outcome::Lost {
            return self.queue_training(tx).await;
        }
        // What was lost may include the tokenized data. If it does not, preparing again costs nothing.
        let back_in_line =
            sqlx::query("UPDATE jobs SET status = 'queued' WHERE id = $1 AND status = 'running'");
        back_in_line.bind(&self.id).execute(&mut **tx).await?;
        self.queue_preparation(tx).await
    }

    async fn accept_preparation(
        &self,
        tx: &mut Transaction,
        preflight: Option<serde_json::Value>,
    ) -> Result<()> {
        if self.status == JobStatus::ValidatingFiles {
            let preflight = text::storable_json(preflight.unwrap_or_default());
            for warning in preflight["warnings"].as_array().into_iter().flatten().filter_map(|w| w.as_str()) {
                self.note(tx, Level::Warn, warning).await?;
            }
            let stored =
                sqlx::query("UPDATE jobs SET preflight = $2 WHERE id = $1").bind(&self.id).bind(preflight);
            stored.execute(&mut **tx).await?;
            if self.spec.dry_run {
                return self.finish(tx, JobStatus::Succeeded, "The dry run is done; see `preflight`.").await;
            }
            self.note(tx, Level::Info, "The data is prepared, and the job is in the queue.").await?;
        }
        self.queue_training(tx).await
    }

    pub(super) async fn fail(&self, tx: &mut Transaction, mut error: JobError) -> Result<()> {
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

    pub(super) async fn finish(&self, tx: &mut Transaction, status: JobStatus, detail: &str) -> Result<()> {
        sqlx::query(
            "WITH released AS (DELETE FROM job_inputs WHERE job_id = $1)
             UPDATE jobs SET status = $2, status_detail = $3, finished_at = now() WHERE id = $1",
        )
        .bind(&self.id)
        .bind(status)
        .bind(detail)
        .execute(&mut **tx)
        .await?;
        tracing::info!(job = self.id, ?status, "a job ended");
        self.note(tx, if status == JobStatus::Failed { Level::Error } else { Level::Info }, detail).await
    }
}

fn failure(kind: AttemptKind, ending: Ending) -> JobError {
    let said =
        ending.message.unwrap_or_else(|| "It gave no reason; see the logs among the job's artifacts.".into());
    let (code, message) = match (ending.outcome, kind) {
        (Outcome::OutOfMemory, _) => {
            ("out_of_memory", format!("{said}\nOut of memory. Lower `max_length`, or ask for more memory."))
        }
        (_, AttemptKind::Prepare) => ("preparation_failed", said),
        _ => ("training_failed", said),
    };
    JobError { code: code.into(), message, param: None }
}

impl Service {
    /// The job ends at once; its attempt ends when the worker has freed the allocation.
    pub async fn cancel_job(&self, caller: &Caller, id: &str) -> Result<Job> {
        super::require_visible(self.db(), caller, id).await?;
        let mut tx = self.db().begin().await?;
        let job = JobRow::lock(&mut tx, id).await?;
        if !job.status.is_final() {
            job.finish(&mut tx, JobStatus::Cancelled, "Cancelled on request.").await?;
            attempts::cancel_for_job(&mut tx, id).await?;
        } else if job.status != JobStatus::Cancelled {
            return Err(Error::conflict(
                "job_ended",
                format!("The job {id} has ended, so there is nothing to cancel."),
            ));
        }
        tx.commit().await?;
        self.get_job(caller, id).await
    }
}
