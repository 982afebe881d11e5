//! The worker's main loop: learn what should be running, and have one task attend to each attempt.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::sync::{oneshot, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;
use tunery_protocol::{
    fine_tune::is_plain_name,
    run_folder::StopRequest,
    worker::{Capabilities, SyncRequest, SyncResponse},
};

use crate::{
    Worker,
    attempt::{Attempt, SUSPEND_PATIENCE},
    client::{Backoff, CallError},
    run_folder::RunFolder,
};

/// After its children are stopped, how long a worker that is shutting down tries to report on them.
const REPORT_PATIENCE: Duration = Duration::from_secs(10);

struct Attending {
    stop: watch::Sender<Option<StopRequest>>,
    task: AbortOnDropHandle<()>,
}

impl Worker {
    /// Works until shutdown. `connected` fires when the service has first accepted this worker.
    pub async fn run(self, connected: oneshot::Sender<()>) -> anyhow::Result<()> {
        let worker = Arc::new(self);
        let mut attending = HashMap::new();
        let result = worker.shutdown.run_until_cancelled(worker.reconcile(&mut attending, connected)).await;
        worker.shutdown.cancel();
        let tasks = futures::future::join_all(attending.into_values().map(|attempt| attempt.task));
        if tokio::time::timeout(SUSPEND_PATIENCE + REPORT_PATIENCE, tasks).await.is_err() {
            tracing::warn!("some attempts are not yet reported; the next start will report them");
        }
        result.unwrap_or(Ok(()))
    }

    async fn reconcile(
        self: &Arc<Self>,
        attending: &mut HashMap<String, Attending>,
        connected: oneshot::Sender<()>,
    ) -> anyhow::Result<()> {
        let mut connected = Some(connected);
        let mut request = SyncRequest { capabilities: self.capabilities(), known_revision: None };
        let mut backoff = Backoff::default();
        loop {
            let desired = match self.client.sync(&request).await {
                Ok(desired) => desired,
                Err(error @ CallError::BadToken(_)) => return Err(error.into()),
                Err(error) => {
                    tracing::warn!(%error, "cannot sync");
                    if matches!(error, CallError::LeaseHeld(_)) {
                        attending.clear();
                    }
                    request.known_revision = None;
                    backoff.wait().await;
                    continue;
                }
            };
            backoff = Backoff::default();
            anyhow::ensure!(is_plain_name(&desired.cluster_id), "the service sent an unusable cluster id");
            // Under the cluster's id, so that a worker pointed at another service clears none of these.
            let runs = self.work_dir.join("runs").join(&desired.cluster_id);
            if let Some(connected) = connected.take() {
                tracing::info!(cluster = desired.cluster_id, "the worker is connected");
                _ = connected.send(());
                self.clear_strays(&runs, &desired).await;
            }
            request.known_revision = Some(desired.revision.clone());
            self.attend(attending, runs, desired);
        }
    }

    fn attend(
        self: &Arc<Self>,
        attending: &mut HashMap<String, Attending>,
        runs: PathBuf,
        desired: SyncResponse,
    ) {
        let mut unassigned = std::mem::take(attending);
        for assignment in desired.assignments {
            let (id, stop) = (assignment.attempt_id.clone(), assignment.stop);
            // A task that has finished stays while it is listed, in case this answer predates its last report.
            let attended = unassigned.remove(&id).unwrap_or_else(|| {
                let (sender, receiver) = watch::channel(stop);
                let span = tracing::info_span!("attempt", id, of = assignment.owner_id);
                let attempt =
                    Attempt::new(self.clone(), assignment, RunFolder { path: runs.join(&id) }, receiver);
                Attending {
                    stop: sender,
                    task: AbortOnDropHandle::new(tokio::spawn(attempt.attend().instrument(span))),
                }
            });
            attended.stop.send_if_modified(|known| std::mem::replace(known, stop) != stop);
            attending.insert(id, attended);
        }
        // Usually these are just tidying up after their last report. Any that still runs should not.
        for (id, attended) in unassigned.into_iter().filter(|(_, attended)| !attended.task.is_finished()) {
            attended.stop.send_replace(Some(StopRequest::Cancel));
            attending.insert(id, attended);
        }
    }

    /// Removes what an earlier worker left of attempts that are over.
    async fn clear_strays(&self, runs: &Path, desired: &SyncResponse) {
        for entry in std::fs::read_dir(runs).into_iter().flatten().flatten() {
            if desired.assignments.iter().any(|assignment| entry.file_name() == *assignment.attempt_id) {
                continue;
            }
            let folder = RunFolder { path: entry.path() };
            let clear = async {
                folder.request(StopRequest::Cancel).await?;
                self.beside.kill(&folder).await?;
                self.cluster.kill(&folder).await?;
                anyhow::Ok(folder.remove().await?)
            };
            if let Err(error) = clear.await {
                tracing::warn!(error = format!("{error:#}"), folder = %folder.path.display(), "cannot clear a run folder");
            }
        }
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        let (found, profile) = (self.cluster.capabilities(), &self.profile);
        Capabilities {
            default_gpus_per_node: profile.default_gpus_per_node.unwrap_or(found.default_gpus_per_node),
            max_gpus_per_node: found.max_gpus_per_node.filter(|_| !profile.pretend_gpus),
            max_running_jobs: profile.max_running_jobs.or(found.max_running_jobs),
            ..found
        }
    }
}
