//! One attempt, from staging to its last report. Every step first looks at what is already done.

mod aftermath;
mod collect;
mod command;
mod follow;
mod inputs;
mod rehearsal;
mod resume;
mod stage;
mod stops;
mod submit;
mod task;
mod verdict;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;
use tunery_protocol::{
    run_folder::{Cause, Outcome},
    site::SlurmWord,
    worker::{Assignment, Brief, Ending, Progress},
};

pub use self::{
    stage::Staged,
    stops::SUSPEND_PATIENCE,
    verdict::{Evidence, all_completed},
};
use crate::{
    backend::Backend,
    client::{Backoff, CallError, Client},
    courier::Route,
    gate::{Gate, Pass},
    reconcile::Shift,
    run_folder::{RunFolder, SCRIPT},
    site::Site,
};

/// How long the worker's own faults, such as a file system that is away, are waited out.
const FAULT_PATIENCE: Duration = Duration::from_secs(30 * 60);
/// A fault after this long without one is a new fault.
const RECOVERED_AFTER: Duration = Duration::from_secs(60);

pub struct Attempt {
    shift: Arc<Shift>,
    id: SlurmWord,
    assignment: watch::Receiver<Assignment>,
    folder: RunFolder,
    backend: Arc<dyn Backend>,
    gate: Gate,
    /// Held from submission until it leaves the cluster.
    pass: Mutex<Option<Pass>>,
    route: Arc<Route>,
    /// Fires once there is nothing left to stop.
    left_cluster: CancellationToken,
}

/// How far an attempt has come, as far as repeating a step must know.
#[derive(Default)]
struct Reached {
    submitted: bool,
    ending: Option<Ending>,
}

impl Attempt {
    pub fn new(shift: Arc<Shift>, assignment: watch::Receiver<Assignment>) -> Self {
        let Assignment { attempt_id: id, prepares, own_code, submitted, .. } = assignment.borrow().clone();
        let site = &shift.worker.site;
        // A build needs the network, which compute nodes may lack.
        let (backend, gate) = if prepares && own_code {
            (site.beside.clone(), shift.builds.clone())
        } else if prepares && !site.prepares_on_cluster() {
            (site.beside.clone(), shift.preparations.clone())
        } else {
            (site.cluster(), shift.submissions.clone())
        };
        let folder = RunFolder { path: shift.runs.join(id.as_str()) };
        Self {
            route: shift.courier.enlist(&id, &folder),
            pass: Mutex::new(submitted.then(|| gate.count_in())),
            left_cluster: CancellationToken::new(),
            shift,
            id,
            assignment,
            folder,
            backend,
            gate,
        }
    }

    pub async fn attend(self) {
        tokio::select! {
            () = self.see_through() => {}
            // Apart from the rest, so that a stop is acted on even while the service is away.
            Some(never) = self.left_cluster.run_until_cancelled(self.enforce_stops()) => match never {},
            // A Slurm job runs on without us, and the next worker picks it up.
            () = self.shift.worker.shutdown.cancelled(), if !self.backend.runs_children() => return,
        }
        if let Err(error) = self.site().retire(&self.folder).await {
            tracing::warn!(error = format!("{error:#}"), "cannot remove the run folder");
        }
    }

    async fn see_through(&self) {
        let mut reached = Reached { submitted: self.assignment.borrow().submitted, ending: None };
        let (mut backoff, mut failing_since) = (Backoff::default(), None);
        loop {
            self.shift.worker.tenancy.await_mount().await;
            let (began, was_on_cluster) = (Instant::now(), reached.ending.is_none());
            let Err(error) = Box::pin(self.go_on(&mut reached)).await else { break };
            let over = matches!(error.downcast_ref(), Some(CallError::NotWanted));
            if was_on_cluster && (began.elapsed() > RECOVERED_AFTER || reached.ending.is_some()) {
                (failing_since, backoff) = (None, Backoff::default());
            }
            let hopeless = failing_since.get_or_insert_with(Instant::now).elapsed() > FAULT_PATIENCE;
            // Only once it is surely stopped: nothing looks at an attempt again after its ending.
            if (over || hopeless) && self.kill().await.is_ok() {
                let lost = Ending::because(
                    Outcome::Lost,
                    None,
                    format!("The worker could not follow it: {error:#}"),
                );
                let ending = Ending {
                    allocation: reached.ending.as_ref().and_then(|ending| ending.allocation),
                    ..lost
                };
                if over || self.report::<()>("ending", &ending).await.is_ok() {
                    break;
                }
            }
            tracing::warn!(error = format!("{error:#}"), "a step failed and will be repeated");
            backoff.wait().await;
        }
    }

    async fn go_on(&self, reached: &mut Reached) -> anyhow::Result<()> {
        let mut brief: Brief = self.client().get(&["attempts", self.id.as_str()]).await?;
        self.pin_folder(&mut brief).await;
        let mut ending = match reached.ending.clone() {
            Some(ending) => ending,
            None => self.run(&brief, &mut reached.submitted).await?,
        };
        reached.ending = Some(ending.clone());
        self.left_cluster.cancel();
        self.pass.lock().unwrap().take();
        if reached.submitted && ending.outcome == Outcome::Completed && !self.folder.has(SCRIPT).await? {
            ending = Ending {
                allocation: ending.allocation,
                ..purged("Its run folder disappeared before it was collected.")
            };
        }
        self.conclude(&brief, ending).await
    }

    async fn run(&self, brief: &Brief, submitted: &mut bool) -> anyhow::Result<Ending> {
        if !*submitted {
            if let Some(ending) = Box::pin(self.submit_once(brief)).await? {
                return Ok(ending);
            }
            *submitted = true;
        }
        self.follow(brief).await
    }

    fn site(&self) -> &Site {
        &self.shift.worker.site
    }

    fn client(&self) -> &Client {
        &self.shift.worker.client
    }

    async fn report<T: DeserializeOwned>(
        &self,
        route: &str,
        body: &(impl Serialize + Sync),
    ) -> anyhow::Result<T> {
        Ok(self.client().post(&["attempts", self.id.as_str(), route], body).await?)
    }

    async fn progress(&self, progress: Progress) -> anyhow::Result<()> {
        self.report("progress", &progress).await
    }
}

fn purged(message: &str) -> Ending {
    Ending::because(Outcome::Lost, Cause::Purged, message)
}
