//! What should exist on a cluster: the answer to its worker's long poll.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use tokio::time::Instant;
use tunery_protocol::{
    content::Sha256,
    run_folder::StopRequest,
    site::{Priority, SlurmWord},
    worker::{Admission, Assignment, Desired, KeptCheckpoint, SYNC_SECONDS, SyncRequest, SyncResponse},
};

use super::{AttemptKind, AttemptState};
use crate::{
    Result, Service,
    changes::Topic,
    clusters::{Cluster, Worker},
};

#[derive(sqlx::FromRow)]
struct Row {
    id: SlurmWord,
    owner_id: SlurmWord,
    kind: AttemptKind,
    own_code: bool,
    state: AttemptState,
    priority: Priority,
    stop: Option<StopRequest>,
    saves_asked: i32,
    saved_step: Option<i64>,
}

/// A look at a cluster costs as much as it has attempts, and a busy service always has a reason for another. So
/// the long polls of a crowded cluster rest after each, and changes share the next.
#[derive(Default)]
pub(crate) struct Rests(Mutex<HashMap<String, Instant>>);

impl Rests {
    /// With fewer assignments a look is cheap, and a slow one means only a busy machine.
    const CROWD: usize = 32;

    fn begin(&self, cluster_id: &str, look_took: Duration) {
        let rest = look_took * 10;
        self.0
            .lock()
            .unwrap()
            .insert(cluster_id.to_owned(), Instant::now() + rest.min(Duration::from_secs(1)));
    }

    async fn finish(&self, cluster_id: &str) {
        let end = self.0.lock().unwrap().remove(cluster_id);
        if let Some(end) = end {
            tokio::time::sleep_until(end).await;
        }
    }
}

impl Service {
    pub async fn sync(&self, worker: &Worker, request: &SyncRequest) -> Result<SyncResponse> {
        self.database.renew_lease(worker, request.capabilities.as_ref()).await?;
        let cluster_id = worker.cluster_id.clone().try_into().map_err(anyhow::Error::msg)?;
        let deadline = Instant::now() + Duration::from_secs(SYNC_SECONDS);
        let mut changes = self.changes.subscribe(Topic::Attempts);
        loop {
            if request.known_revision.is_some() {
                self.rests.finish(&worker.cluster_id).await;
            }
            let began = Instant::now();
            let cluster = Cluster::load(self.db(), &worker.cluster_id).await?;
            // Until a cluster has once described itself, nothing can be fitted to it.
            let desired = match &cluster.capabilities {
                Some(capabilities) => {
                    self.schedule(&cluster, capabilities).await?;
                    self.desired(&cluster).await?
                }
                None => Desired::default(),
            };
            let revision = Sha256::of_json(&desired);
            if desired.assignments.len() >= Rests::CROWD {
                self.rests.begin(&worker.cluster_id, began.elapsed());
            }
            let news = request.known_revision.as_ref() != Some(&revision);
            let waiting =
                self.shutdown.run_until_cancelled(tokio::time::timeout_at(deadline, changes.wait()));
            if news || Instant::now() >= deadline || !matches!(waiting.await, Some(Ok(()))) {
                return Ok(SyncResponse { cluster_id, revision, desired: news.then_some(desired) });
            }
        }
    }

    async fn desired(&self, cluster: &Cluster) -> Result<Desired> {
        let attempts: Vec<Row> = sqlx::query_as(
            "SELECT a.id, coalesce(job_id, deployment_id) AS owner_id, a.kind, state, a.priority, stop, saves_asked, saved_step,
                    j.kind = 'command' IS TRUE AS own_code
             FROM attempts a LEFT JOIN jobs j ON j.id = job_id
             WHERE a.cluster_id = $1 AND state <> 'ended' AND state <> 'waiting' ORDER BY a.priority DESC, arrival, 2",
        )
        .bind(&cluster.id)
        .fetch_all(self.db())
        .await?;
        // Read after the attempts, so that it has every checkpoint which they say was reported. The worker
        // removes those that it lacks.
        let checkpoints: Vec<(String, String, SlurmWord, i64, bool)> = sqlx::query_as(
            "SELECT id, job_id, attempt_id, step, store_rank IS NOT NULL FROM checkpoints WHERE cluster_id = $1
             ORDER BY store_rank, id",
        )
        .bind(&cluster.id)
        .fetch_all(self.db())
        .await?;
        let excluded_nodes = sqlx::query_scalar(
            "SELECT name FROM unhealthy_nodes WHERE cluster_id = $1 AND excluded_until > now() ORDER BY name",
        )
        .bind(&cluster.id)
        .fetch_all(self.db())
        .await?;
        let assignment = |row: Row| Assignment {
            attempt_id: row.id,
            owner_id: row.owner_id,
            prepares: row.kind == AttemptKind::Prepare,
            serves: row.kind == AttemptKind::Serve,
            own_code: row.own_code,
            priority: row.priority,
            submitted: row.state >= AttemptState::Submitted,
            stop: row.stop,
            saves_asked: row.saves_asked as u32,
            saved_step: row.saved_step.map(|step| step as u32),
        };
        let kept = |(id, job_id, attempt_id, step, store)| KeptCheckpoint {
            id,
            job_id,
            attempt_id,
            step: i64::max(step, 0) as u32,
            store,
        };
        Ok(Desired {
            admission: Admission { maintenance: cluster.condition.maintenance.is_some(), excluded_nodes },
            assignments: attempts.into_iter().map(assignment).collect(),
            checkpoints: checkpoints.into_iter().map(kept).collect(),
        })
    }
}
