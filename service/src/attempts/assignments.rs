//! What should be running on a cluster: the answer to its worker's long poll.

use std::time::Duration;

use sqlx::{FromRow, types::Json};
use tunery_protocol::{
    content::Sha256,
    fine_tune::Resources,
    run_folder::StopRequest,
    worker::{Assignment, Capabilities, SYNC_SECONDS, SyncRequest, SyncResponse, Work},
};

use super::AttemptState;
use crate::{Result, Service, changes::Topic, clusters::Worker};

/// A replica unused for this long gives way to a job that needs its resources.
const YIELD_AFTER: Duration = Duration::from_secs(5);

#[derive(FromRow)]
struct Row {
    id: String,
    owner_id: String,
    state: AttemptState,
    stop: Option<StopRequest>,
    resources: Json<Resources>,
    work: Json<Work>,
}

impl Service {
    pub async fn sync(&self, worker: &Worker, request: &SyncRequest) -> Result<SyncResponse> {
        self.database.renew_lease(worker, &request.capabilities).await?;
        let deadline = tokio::time::Instant::now() + Duration::from_secs(SYNC_SECONDS);
        let mut changes = self.changes.subscribe(Topic::Attempts);
        loop {
            self.schedule(&worker.cluster_id, &request.capabilities).await?;
            let assignments = self.assignments(&worker.cluster_id).await?;
            let revision =
                Sha256::of_json(&assignments.iter().map(|a| (&a.attempt_id, a.stop)).collect::<Vec<_>>());
            let waiting =
                self.shutdown.run_until_cancelled(tokio::time::timeout_at(deadline, changes.wait()));
            if request.known_revision.as_ref() != Some(&revision) || !matches!(waiting.await, Some(Ok(()))) {
                return Ok(SyncResponse { cluster_id: worker.cluster_id.clone(), revision, assignments });
            }
        }
    }

    /// Gives free slots to waiting jobs, by priority and then by age, and asks idle replicas to make room.
    async fn schedule(&self, cluster_id: &str, capabilities: &Capabilities) -> Result<()> {
        let mut tx = self.db().begin().await?;
        // A poll that the worker has abandoned may still be running beside its next one.
        sqlx::query("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))")
            .bind(cluster_id)
            .execute(&mut *tx)
            .await?;
        sqlx::query(
            "UPDATE attempts SET state = 'assigned', detail = 'Starting.' WHERE state = 'waiting' AND id IN (
                 SELECT a.id FROM attempts a JOIN jobs j ON j.id = a.job_id
                 WHERE a.cluster_id = $1 AND a.state = 'waiting' ORDER BY j.priority DESC, j.id
                 LIMIT (SELECT greatest($2 - count(*), 0) FROM attempts
                        WHERE cluster_id = $1 AND kind = 'run' AND state <> 'ended' AND state <> 'waiting'))",
        )
        .bind(cluster_id)
        .bind(capabilities.max_running_jobs.map_or(i64::MAX, i64::from))
        .execute(&mut *tx)
        .await?;
        sqlx::query(
            "UPDATE attempts a SET stop = 'suspend' FROM deployments d
             WHERE d.id = a.deployment_id AND a.cluster_id = $1 AND a.state <> 'ended' AND a.stop IS NULL
                 AND d.last_used_at < now() - $2
                 AND EXISTS (SELECT FROM attempts WHERE cluster_id = $1 AND state <> 'ended' AND kind = 'run'
                             AND (blocked OR $3 AND (a.resources->>'gpus_per_node')::int > 0))",
        )
        .bind(cluster_id)
        .bind(YIELD_AFTER)
        .bind(capabilities.shares_gpus)
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }

    async fn assignments(&self, cluster_id: &str) -> Result<Vec<Assignment>> {
        let rows: Vec<Row> = sqlx::query_as(
            "SELECT id, coalesce(job_id, deployment_id) AS owner_id, state, stop, resources, work FROM attempts
             WHERE cluster_id = $1 AND state <> 'ended' AND state <> 'waiting' ORDER BY id",
        )
        .bind(cluster_id)
        .fetch_all(self.db())
        .await?;
        let assignment = |row: Row| Assignment {
            attempt_id: row.id,
            owner_id: row.owner_id,
            submitted: row.state >= AttemptState::Submitted,
            stop: row.stop,
            resources: row.resources.0,
            work: row.work.0,
        };
        Ok(rows.into_iter().map(assignment).collect())
    }
}
