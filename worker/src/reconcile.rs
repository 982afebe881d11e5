//! The worker's main loop: learn what should be running, and have one task attend to each attempt.

use std::{collections::BTreeMap, convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{
    sync::{Semaphore, oneshot, watch},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;
use tunery_protocol::{
    run_folder::StopRequest,
    site::SlurmWord,
    worker::{Assignment, Desired, SyncRequest, SyncResponse},
};

use crate::{
    Worker,
    attempt::{Attempt, SUSPEND_PATIENCE},
    checkpoints::Store,
    client::{Backoff, CallError, Pace},
    courier::Courier,
    gate::Gate,
};

/// After its children are stopped, how long a worker that is shutting down tries to report on them.
const REPORT_PATIENCE: Duration = Duration::from_secs(10);
/// How long the first sync waits to be able to say what the cluster offers.
const SURVEY_PATIENCE: Duration = Duration::from_secs(5);
const PREPARATIONS: u32 = 2;
const DOWNLOADS: usize = 4;

/// What exists while the worker holds a cluster's lease.
pub struct Shift {
    pub worker: Arc<Worker>,
    pub desired: watch::Sender<Arc<Desired>>,
    /// Below the cluster's id, so that a worker pointed at another service clears none of these.
    pub runs: PathBuf,
    pub checkpoints: Store,
    pub courier: Courier,
    pub submissions: Gate,
    pub preparations: Gate,
    pub builds: Gate,
    pub downloads: Semaphore,
}

struct Attending {
    assignment: watch::Sender<Assignment>,
    task: AbortOnDropHandle<()>,
}

/// Dropping it stops every task, and leaves what they attended to as it is.
struct Crew {
    shift: Arc<Shift>,
    attending: BTreeMap<SlurmWord, Attending>,
    _chores: JoinSet<Infallible>,
}

impl Worker {
    /// Works until shutdown. `connected` fires when the service has first accepted this worker.
    pub async fn run(self, connected: oneshot::Sender<()>) -> anyhow::Result<()> {
        let (worker, mut crew) = (Arc::new(self), None);
        let result = worker.shutdown.run_until_cancelled(worker.reconcile(&mut crew, connected)).await;
        worker.shutdown.cancel();
        let attending = crew.as_mut().map(|crew| std::mem::take(&mut crew.attending)).unwrap_or_default();
        let tasks = futures::future::join_all(attending.into_values().map(|attempt| attempt.task));
        if tokio::time::timeout(SUSPEND_PATIENCE + REPORT_PATIENCE, tasks).await.is_err() {
            tracing::warn!("some attempts are not yet reported; the next start will report them");
        }
        result.unwrap_or(Ok(()))
    }

    async fn reconcile(
        self: &Arc<Self>,
        crew: &mut Option<Crew>,
        connected: oneshot::Sender<()>,
    ) -> anyhow::Result<()> {
        let (mut connected, mut known_revision, mut backoff) = (Some(connected), None, Backoff::default());
        let mut survey = self.site.cluster().survey();
        let answered =
            survey.wait_for(|survey| survey.capabilities.is_some() || survey.inventory.trouble.is_some());
        _ = tokio::time::timeout(SURVEY_PATIENCE, answered).await;
        loop {
            self.tenancy.renew().await?;
            let capabilities = survey.borrow().capabilities.clone();
            let request =
                SyncRequest { capabilities: capabilities.clone(), known_revision: known_revision.take() };
            let answer = tokio::select! {
                answer = self.client.sync(&request) => answer,
                _ = survey.wait_for(|survey| survey.capabilities != capabilities) => continue,
            };
            let SyncResponse { cluster_id, revision, desired } = match answer {
                Ok(answer) => answer,
                Err(error @ CallError::BadToken(_)) => return Err(error.into()),
                Err(error) => {
                    tracing::warn!(%error, "cannot sync");
                    crew.take_if(|_| matches!(error, CallError::LeaseHeld(_)));
                    backoff.wait().await;
                    continue;
                }
            };
            (known_revision, backoff) = (Some(revision), Backoff::default());
            if let Some(desired) = desired.map(Arc::new) {
                crew.get_or_insert_with(|| Crew::new(self, &cluster_id, desired.clone())).attend(desired);
            }
            if let Some(connected) = connected.take() {
                tracing::info!(cluster = %cluster_id, "the worker is connected");
                _ = connected.send(());
            }
        }
    }

    async fn keep_reporting_inventory(&self) -> Infallible {
        let mut survey = self.site.cluster().survey();
        loop {
            let inventory = survey.borrow_and_update().inventory.clone();
            let reported = self.client.post::<()>(&["inventory"], &inventory).await;
            if let Err(error) = reported.context("cannot report the cluster's nodes") {
                tracing::warn!("{error:#}");
            }
            _ = survey.changed().await;
        }
    }
}

impl Crew {
    fn new(worker: &Arc<Worker>, cluster_id: &SlurmWord, desired: Arc<Desired>) -> Self {
        let (profile, folder) =
            (&worker.site.profile, |name| worker.site.work_dir.join(name).join(cluster_id.as_str()));
        let shift = Arc::new(Shift {
            worker: worker.clone(),
            desired: watch::Sender::new(desired),
            runs: folder("runs"),
            checkpoints: Store::new(folder("checkpoints")),
            courier: Courier::default(),
            submissions: Gate::new(profile.slurm.max_submitted_jobs),
            preparations: Gate::new(profile.max_preparations.or(Some(PREPARATIONS))),
            builds: Gate::new(profile.max_preparations.or(Some(PREPARATIONS))),
            downloads: Semaphore::new(DOWNLOADS),
        });
        let pace = profile.checkpoints.upload_mb_per_second.map(|rate| Arc::new(Pace::new(rate)));
        let mut chores = JoinSet::new();
        let [a, b, c, d, e] = std::array::from_fn(|_| shift.clone());
        chores.spawn(async move { a.courier.run(&a.worker.client).await });
        chores
            .spawn(async move { b.checkpoints.keep_uploading(&b.worker, pace, b.desired.subscribe()).await });
        chores.spawn(async move { c.checkpoints.keep_pruning(c.desired.subscribe()).await });
        chores.spawn(async move { d.keep_pruning().await });
        chores.spawn(async move { e.worker.keep_reporting_inventory().await });
        chores.spawn(crate::tunnel::keep_open(shift.clone()));
        Self { shift, attending: BTreeMap::new(), _chores: chores }
    }

    fn attend(&mut self, desired: Arc<Desired>) {
        self.shift.desired.send_replace(desired.clone());
        let (mut unassigned, mut new) = (std::mem::take(&mut self.attending), Vec::new());
        for assignment in &desired.assignments {
            // A task that has finished stays while it is listed, in case this answer predates its last report.
            if let Some((id, attended)) = unassigned.remove_entry(&assignment.attempt_id) {
                attended
                    .assignment
                    .send_if_modified(|known| std::mem::replace(known, assignment.clone()) != *known);
                self.attending.insert(id, attended);
            } else {
                let sender = watch::Sender::new(assignment.clone());
                new.push((Attempt::new(self.shift.clone(), sender.subscribe()), sender));
            }
        }
        // Started only now that all those which are already submitted count against the cap.
        for (attempt, assignment) in new {
            let Assignment { attempt_id, owner_id, .. } = assignment.borrow().clone();
            let span = tracing::info_span!("attempt", id = %attempt_id, of = %owner_id);
            let task = AbortOnDropHandle::new(tokio::spawn(Box::pin(attempt.attend()).instrument(span)));
            self.attending.insert(attempt_id, Attending { assignment, task });
        }
        // Usually these are just tidying up after their last report. Any that still runs should not.
        for (id, attended) in unassigned.into_iter().filter(|(_, attended)| !attended.task.is_finished()) {
            attended.assignment.send_modify(|assignment| assignment.stop = Some(StopRequest::Cancel));
            self.attending.insert(id, attended);
        }
    }
}
