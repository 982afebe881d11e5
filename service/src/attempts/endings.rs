//! The end of an attempt, and what follows for its job, in one transaction.

use serde_json::json;
use std::time::Duration;

use tunery_protocol::{
    run_folder::Outcome,
    worker::{Ending, Span},
};

use super::{
    AttemptKind,
    live::{LiveAttempt, Locked},
};
use crate::{
    Database, Error, Result, Service, Transaction,
    audit::{self, Actor, Target},
    blobs::{Blob, StoredFiles},
    changes::{self, Topic},
    clusters::{self, Cluster, ClusterView, Worker},
    jobs::{Ended, JobRow},
    serving, text, webhooks,
    wire::Timestamp,
};

impl Service {
    pub async fn report_ending(&self, worker: &Worker, id: &str, ending: Ending) -> Result<()> {
        let attempt = LiveAttempt::load(self.db(), worker, id).await?;
        let results = match (&attempt.job_id, attempt.kind, ending.outcome) {
            (Some(job_id), AttemptKind::Run, Outcome::Completed) => {
                self.await_stored_checkpoints(worker, job_id).await?;
                let is_fine_tune = sqlx::query_scalar("SELECT kind = 'fine_tune' FROM jobs WHERE id = $1");
                match is_fine_tune.bind(job_id).fetch_one(self.db()).await? {
                    true => Some(self.store_metrics_csv(&attempt.project_id, job_id).await?),
                    false => None,
                }
            }
            _ => None,
        };
        let outcome =
            self.database.end_attempt(worker, id, ending, results, self.settings.first_retry_wait).await?;
        self.counters.note_ending(&worker.cluster, attempt.kind, outcome);
        Ok(())
    }
}

impl Database {
    async fn end_attempt(
        &self,
        worker: &Worker,
        id: &str,
        mut ending: Ending,
        results: Option<Blob>,
        first_retry_wait: Duration,
    ) -> Result<Outcome> {
        let Locked { mut tx, attempt, job } = self.lock_attempt(worker, id).await?;
        // A cancel wins even over an attempt that finished before hearing of it.
        if job.as_ref().is_some_and(|job| job.status.is_final()) {
            (ending.outcome, ending.cause) = (Outcome::Cancelled, None);
        } else if ending.outcome == Outcome::Suspended {
            ending.cause = attempt.cause;
        }
        let outcome = ending.outcome;
        release(&mut tx, id, ending.allocation).await?;
        sqlx::query(
            "UPDATE attempts SET state = 'ended', outcome = $2, cause = $3, message = $4, ended_at = now(), work = NULL,
                 blocked = false WHERE id = $1",
        )
        .bind(id)
        .bind(ending.outcome)
        .bind(ending.cause)
        .bind(ending.message.as_deref().map(text::storable))
        .execute(&mut *tx)
        .await?;
        tracing::info!(attempt = id, outcome = ?ending.outcome, cause = ?ending.cause, "an attempt ended");
        let mut found_bad_node = false;
        ending.unhealthy_nodes.sort_by(|a, b| a.name.cmp(&b.name));
        for node in &ending.unhealthy_nodes {
            found_bad_node |= clusters::exclude_node(&mut tx, &worker.cluster_id, node).await?;
            webhooks::events::about_node(&mut tx, &worker.cluster_id, node).await?;
        }
        if attempt.deployment_id.is_some() {
            serving::scaling::note_ending(&mut tx, id).await?;
        }
        if let Some(mut job) = job {
            let with_outputs =
                ending.collected && (ending.outcome == Outcome::Completed || job.spec.is_command());
            ending.artifacts.retain(|file| with_outputs || file.path.as_str().starts_with("logs/"));
            let mut files = StoredFiles::verify(&mut tx, &attempt.project_id, &ending.artifacts).await?;
            for path in files.paths.iter_mut().filter(|path| path.starts_with("logs/")) {
                path.insert_str("logs/".len(), &format!("attempt-{}/", attempt.number));
            }
            job.add_artifacts(&mut tx, &files, with_outputs).await?;
            if !job.status.is_final() {
                let ended =
                    Ended { kind: attempt.kind, ending, saved: attempt.saved_step.is_some(), found_bad_node };
                job.go_on(&mut tx, ended, &files, results.as_ref(), first_retry_wait).await?;
            }
        }
        changes::announce(&mut *tx, Topic::Attempts).await?;
        tx.commit().await?;
        Ok(outcome)
    }

    /// For a cluster whose worker and work folder are gone for good. Its jobs go on from object storage.
    pub async fn abandon_work(&self, actor: Actor<'_>, id_or_name: &str) -> Result<ClusterView> {
        let ClusterView { id, name, last_seen_at, .. } = self.view_cluster(None, id_or_name).await?;
        if Cluster::load(&self.0, &id).await?.condition.silence(&name).is_none() {
            return Err(Error::conflict(
                "worker_active",
                "The cluster's worker is in touch, and can end its own attempts.",
            ));
        }
        // First, since what follows takes many transactions.
        audit::record(
            &self.0,
            actor,
            "cluster.work_abandoned",
            Target::of_instance(&id),
            json!({"name": name}),
        )
        .await?;
        self.give_up_work(&id, last_seen_at, "An admin gave its worker up for lost.").await?;
        self.view_cluster(None, &id).await
    }

    /// Forgets the cluster's own checkpoints, and ends the attempts that it was given.
    pub(crate) async fn give_up_work(
        &self,
        id: &str,
        last_seen_at: Option<Timestamp>,
        why: &str,
    ) -> Result<()> {
        let jobs: Vec<String> =
            sqlx::query_scalar("SELECT DISTINCT job_id FROM checkpoints WHERE cluster_id = $1")
                .bind(id)
                .fetch_all(&self.0)
                .await?;
        for job_id in jobs {
            let mut tx = self.0.begin().await?;
            JobRow::lock(&mut tx, &job_id).await?.forget_copies_on(&mut tx, id).await?;
            tx.commit().await?;
        }
        let live: Vec<(String, Option<Timestamp>)> = sqlx::query_as(
            "SELECT id, started_at FROM attempts WHERE cluster_id = $1 AND state NOT IN ('waiting', 'ended')",
        )
        .bind(id)
        .fetch_all(&self.0)
        .await?;
        for (attempt_id, started_at) in live {
            let allocation = started_at
                .zip(last_seen_at)
                .map(|(from, to)| Span { from: from.seconds(), to: to.seconds() });
            let ending = Ending { allocation, ..Ending::because(Outcome::Lost, None, why) };
            self.end_attempt(&Worker::stand_in(id), &attempt_id, ending, None, Duration::ZERO).await?;
        }
        Ok(())
    }
}

/// Stops the clock. The length is the cluster's own, whatever its clock says against ours.
pub(super) async fn release(tx: &mut Transaction, id: &str, allocation: Option<Span>) -> Result<()> {
    sqlx::query(
        "UPDATE attempts SET started_at = coalesce($2, started_at),
             released_at = coalesce($2 + $3 * interval '1 second', CASE WHEN started_at IS NOT NULL THEN now() END)
         WHERE id = $1 AND released_at IS NULL",
    )
    .bind(id)
    .bind(allocation.map(|span| Timestamp::reported(span.from)))
    .bind(allocation.map(|span| (span.to - span.from).clamp(0.0, 365.0 * 86_400.0)))
    .execute(&mut **tx)
    .await?;
    Ok(())
}
