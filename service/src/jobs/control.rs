//! What users can do to a job: cancel, pause, resume, change and delete it.

use serde_json::json;
use std::time::Duration;

use serde::Deserialize;
use sqlx::types::Json;
use tunery_protocol::{
    run_folder::{Cause, Level, StopRequest},
    site::{Priority, Resources},
};
use utoipa::ToSchema;

use super::{JobRow, JobStatus, Spec, request::Compute, view::Job};
use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    attempts,
    changes::{self, Topic},
    chores,
    clusters::Cluster,
    error::on_constraint,
    quotas::Quota,
    text,
    wire::Deleted,
};

/// How long a pause waits, before it answers, for the job to have stopped and its checkpoint to be stored.
const PAUSE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Resumption {
    /// What is given replaces the job's own. On another cluster, only `nodes` and `gpus_per_node` carry over.
    pub compute: Option<Compute>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JobChanges {
    pub name: Option<String>,
    /// Counts at once in Tunery's queue, and in Slurm from the next attempt.
    pub priority: Option<Priority>,
}

impl JobRow {
    pub(super) fn require_live(&self, action: &str) -> Result<()> {
        if self.status.is_final() {
            return Err(Error::conflict(
                "job_ended",
                format!("The job {} has ended, so there is nothing to {action}.", self.id),
            ));
        }
        Ok(())
    }

    pub(crate) async fn cancel(&mut self, tx: &mut Transaction, detail: &str) -> Result<()> {
        self.finish(tx, JobStatus::Cancelled, detail).await?;
        attempts::stop_for_job(tx, &self.id, StopRequest::Cancel, None).await
    }

    pub(super) async fn delete(&self, tx: &mut Transaction) -> Result<()> {
        for statement in [
            "UPDATE attempts SET script = NULL, message = NULL, detail = NULL WHERE job_id = $1",
            "DELETE FROM chores WHERE subject_id = $1",
            "DELETE FROM jobs WHERE id = $1",
        ] {
            let awaited = Error::conflict(
                "job_in_use",
                "Another job has yet to take this one's output. Wait for that one, or cancel it.",
            );
            sqlx::query(statement)
                .bind(&self.id)
                .execute(&mut **tx)
                .await
                .map_err(on_constraint("job_is_awaited", awaited))?;
        }
        Ok(())
    }

    async fn has_live_attempt(&self, tx: &mut Transaction) -> Result<bool> {
        let live = sqlx::query("SELECT FROM attempts WHERE job_id = $1 AND state <> 'ended'").bind(&self.id);
        Ok(live.fetch_optional(&mut **tx).await?.is_some())
    }

    async fn place(
        &mut self,
        tx: &mut Transaction,
        cluster: &Cluster,
        resources: Resources,
        priority: Priority,
    ) -> Result<()> {
        (self.cluster_id, self.resources, self.priority) =
            (cluster.id.clone(), cluster.fit(resources, priority)?, priority);
        sqlx::query(
            "WITH queued AS (UPDATE attempts SET priority = $4 WHERE job_id = $1 AND state <> 'ended')
             UPDATE jobs SET cluster_id = $2, resources = $3, priority = $4 WHERE id = $1",
        )
        .bind(&self.id)
        .bind(&self.cluster_id)
        .bind(Json(&self.resources))
        .bind(priority)
        .execute(&mut **tx)
        .await?;
        Ok(changes::announce(&mut **tx, Topic::Attempts).await?)
    }
}

impl Service {
    pub(super) async fn lock_job(&self, caller: &Caller, id: &str) -> Result<(Transaction, JobRow)> {
        super::require_visible(self.db(), caller, id).await?;
        let mut tx = self.db().begin().await?;
        let job = JobRow::lock(&mut tx, id).await?;
        Ok((tx, job))
    }

    /// The job ends at once; its attempt ends when the worker has freed the allocation.
    pub async fn cancel_job(&self, caller: &Caller, id: &str) -> Result<Job> {
        let (mut tx, mut job) = self.lock_job(caller, id).await?;
        if job.status != JobStatus::Cancelled {
            job.require_live("cancel")?;
            job.cancel(&mut tx, "Cancelled on request.").await?;
            caller.audit(&mut tx, "job.cancelled", id, json!({})).await?;
        }
        tx.commit().await?;
        self.get_job(caller, id).await
    }

    /// The job is paused at once; its attempt ends when it has saved.
    pub async fn pause_job(&self, caller: &Caller, id: &str) -> Result<Job> {
        let mut changes = self.changes.subscribe(Topic::Attempts);
        let (mut tx, mut job) = self.lock_job(caller, id).await?;
        job.require_live("pause")?;
        if job.paused_by != Some(Cause::Pause) {
            job.set_status(&mut tx, JobStatus::Paused, Some(Cause::Pause)).await?;
            job.note(&mut tx, Level::Info, "Paused on request.").await?;
            caller.audit(&mut tx, "job.paused", id, json!({})).await?;
            attempts::stop_for_job(&mut tx, id, StopRequest::Suspend, Some(Cause::Pause)).await?;
        }
        tx.commit().await?;
        let settling = async {
            let busy = "SELECT EXISTS (SELECT FROM attempts WHERE job_id = $1 AND kind = 'run' AND state <> 'ended' AND stop IS NOT NULL)
                            OR EXISTS (SELECT FROM checkpoints WHERE job_id = $1 AND store_rank IS NOT NULL)";
            while sqlx::query_scalar(busy).bind(id).fetch_one(self.db()).await.unwrap_or(false) {
                changes.wait().await;
            }
        };
        self.shutdown.run_until_cancelled(tokio::time::timeout(PAUSE_PATIENCE, settling)).await;
        self.get_job(caller, id).await
    }

    pub async fn resume_job(&self, caller: &Caller, id: &str, resumption: Resumption) -> Result<Job> {
        let compute = resumption.compute;
        let moved_to = match compute.as_ref().and_then(|compute| compute.cluster.as_deref()) {
            Some(name) => Some(Cluster::choose(self.db(), caller, Some(name)).await?),
            None => None,
        };
        let (mut tx, mut job) = self.lock_job(caller, id).await?;
        job.require_live("resume")?;
        match (job.paused_by, compute) {
            (Some(Cause::Pause), compute) => {
                if let Spec::Command(spec) = &job.spec {
                    let own = Cluster::load(&mut *tx, &job.cluster_id).await?;
                    let cluster = moved_to.as_ref().unwrap_or(&own);
                    cluster.admit_own_code(caller).and_then(|()| spec.check_place(cluster))?;
                }
                if let Some(compute) = compute {
                    let cluster = match moved_to {
                        Some(cluster) => cluster,
                        None => Cluster::load(&mut *tx, &job.cluster_id).await?,
                    };
                    let Resources { nodes, gpus_per_node, .. } = job.resources;
                    let portable = Resources { nodes, gpus_per_node, ..Resources::default() };
                    let resources = compute.resources(if cluster.id == job.cluster_id {
                        job.resources.clone()
                    } else {
                        portable
                    })?;
                    job.place(&mut tx, &cluster, resources, compute.priority.unwrap_or(job.priority)).await?;
                    Quota::load(&mut *tx, &job.project_id).await?.admit(&job.resources, job.priority)?;
                }
                job.set_status(
                    &mut tx,
                    if job.is_prepared { JobStatus::Queued } else { job.spec.first_status() },
                    None,
                )
                .await?;
                job.note(&mut tx, Level::Info, "Resumed on request.").await?;
                let details = json!({"cluster_id": job.cluster_id, "compute": job.resources});
                caller.audit(&mut tx, "job.resumed", id, details).await?;
                if !job.has_live_attempt(&mut tx).await? && !job.awaits_admission(&mut tx).await? {
                    job.queue_next(&mut tx, Duration::ZERO).await?;
                }
                chores::wake(&mut tx, chores::Kind::AdmitJob, std::slice::from_ref(&job.id)).await?;
            }
            (Some(_), _) => {
                let message = "The project's GPU-hour budget is spent. The job goes on by itself once an instance admin raises it.";
                return Err(Error::conflict("budget_spent", message));
            }
            (None, Some(_)) => {
                return Err(Error::conflict(
                    "job_not_paused",
                    "Pause the job before giving it other compute.",
                ));
            }
            (None, None) => {}
        }
        tx.commit().await?;
        self.get_job(caller, id).await
    }

    pub async fn change_job(&self, caller: &Caller, id: &str, changes: JobChanges) -> Result<Job> {
        let (mut tx, mut job) = self.lock_job(caller, id).await?;
        if let Some(name) = &changes.name {
            text::check_length("name", name, 128)?;
            sqlx::query("UPDATE jobs SET name = $2 WHERE id = $1")
                .bind(id)
                .bind(name)
                .execute(&mut *tx)
                .await?;
        }
        if let Some(priority) = changes.priority.filter(|&priority| priority != job.priority) {
            job.require_live("give another priority")?;
            Quota::load(&mut *tx, &job.project_id)
                .await?
                .admit_priority(priority)
                .map_err(|error| error.about("priority"))?;
            let cluster = Cluster::load(&mut *tx, &job.cluster_id).await?;
            job.place(&mut tx, &cluster, job.resources.clone(), priority).await?;
            job.note(&mut tx, Level::Info, &format!("The priority is now {priority}.")).await?;
        }
        caller
            .audit(&mut tx, "job.changed", id, json!({"name": changes.name, "priority": changes.priority}))
            .await?;
        tx.commit().await?;
        self.get_job(caller, id).await
    }

    /// Its tuned model stays, and so does the GPU time that it used.
    pub async fn delete_job(&self, caller: &Caller, id: &str) -> Result<Deleted> {
        let (mut tx, job) = self.lock_job(caller, id).await?;
        if !job.status.is_final() || job.has_live_attempt(&mut tx).await? {
            return Err(Error::conflict(
                "job_not_ended",
                "Cancel the job, and delete it once its last attempt has ended.",
            ));
        }
        let checkpoints =
            sqlx::query_scalar("SELECT id FROM models WHERE job_id = $1 AND checkpoint_id IS NOT NULL");
        let checkpoints: Vec<String> = checkpoints.bind(id).fetch_all(&mut *tx).await?;
        crate::models::aliases::require_none_for(&mut tx, &checkpoints).await?;
        caller.audit(&mut tx, "job.deleted", id, json!({})).await?;
        job.delete(&mut tx).await?;
        tx.commit().await?;
        Ok(Deleted::new(if job.spec.is_command() { "job" } else { "fine_tuning.job" }, id))
    }
}
