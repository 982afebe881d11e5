//! One attempt, from staging to its last report. Every step first looks at what is already done.

mod collect;
mod stage;
mod verdict;

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;
use tunery_protocol::{
    run_folder::{Outcome, StopRequest},
    worker::{Assignment, Ending, Progress, Work},
};

use crate::{
    Worker,
    backend::{Backend, State, SubmitError},
    client::{Backoff, CallError},
    run_folder::{LAUNCH_LOG, NODES, RunFolder, SCRIPT},
};

const TICK: Duration = Duration::from_millis(200);
/// How long a child gets to save at shutdown before it is killed.
pub const SUSPEND_PATIENCE: Duration = Duration::from_secs(15);
/// A job that failed leaves its exit record well before Slurm notices, so this can be short.
const FAILURE_GRACE: Duration = Duration::from_secs(3);
const REPEAT_INTERVAL: Duration = Duration::from_secs(10);
const RESUBMIT_INTERVAL: Duration = Duration::from_secs(60);
/// How long the worker's own faults, such as a file system that is away, are waited out.
const FAULT_PATIENCE: Duration = Duration::from_secs(30 * 60);
/// A fault after this long without one is a new fault.
const RECOVERED_AFTER: Duration = Duration::from_secs(60);

pub struct Attempt {
    worker: Arc<Worker>,
    assignment: Assignment,
    folder: RunFolder,
    backend: Arc<dyn Backend>,
    stop: watch::Receiver<Option<StopRequest>>,
    events_offset: Mutex<u64>,
    /// Fires once there is nothing left to stop.
    left_cluster: CancellationToken,
}

impl Attempt {
    pub fn new(
        worker: Arc<Worker>,
        assignment: Assignment,
        folder: RunFolder,
        stop: watch::Receiver<Option<StopRequest>>,
    ) -> Self {
        let backend =
            if matches!(assignment.work, Work::Prepare(_)) { &worker.beside } else { &worker.cluster }
                .clone();
        Self {
            worker,
            assignment,
            folder,
            backend,
            stop,
            events_offset: Mutex::new(0),
            left_cluster: CancellationToken::new(),
        }
    }

    pub async fn attend(self) {
        tokio::select! {
            () = self.see_through() => {}
            // Apart from the rest, so that a stop is acted on even while the service is away.
            Some(never) = self.left_cluster.run_until_cancelled(self.enforce_stops()) => match never {},
            // A Slurm job runs on without us, and the next worker picks it up.
            () = self.worker.shutdown.cancelled(), if !self.backend.runs_children() => return,
        }
        // A last write, by Slurm or by a stop request, can make the first try fail.
        if self.folder.remove().await.is_err()
            && let Err(error) = self.folder.remove().await
        {
            tracing::warn!(%error, "cannot remove the run folder");
        }
    }

    async fn see_through(&self) {
        let mut backoff = Backoff::default();
        let mut submitted = self.assignment.submitted;
        let mut failing_since = None;
        loop {
            let began = Instant::now();
            let result = match self.run(&mut submitted).await {
                Ok(ending) => {
                    self.left_cluster.cancel();
                    self.conclude(ending).await
                }
                Err(error) => Err(error),
            };
            let Err(error) = result else { break };
            let over = matches!(error.downcast_ref(), Some(CallError::AttemptOver));
            if began.elapsed() > RECOVERED_AFTER && !self.left_cluster.is_cancelled() {
                (failing_since, backoff) = (None, Backoff::default());
            }
            let hopeless = failing_since.get_or_insert_with(Instant::now).elapsed() > FAULT_PATIENCE;
            // Only once it is surely stopped: nothing looks at an attempt again after its ending.
            if (over || hopeless) && self.kill().await.is_ok() {
                let ending =
                    Ending::new(Outcome::Lost, Some(format!("The worker could not follow it: {error:#}")));
                if over || self.report::<()>("ending", &ending).await.is_ok() {
                    break;
                }
            }
            tracing::warn!(error = format!("{error:#}"), "a step failed and will be repeated");
            backoff.wait().await;
        }
    }

    async fn run(&self, submitted: &mut bool) -> anyhow::Result<Ending> {
        let staged_before = self.folder.has(SCRIPT).await?;
        if *submitted && !staged_before {
            self.kill().await?;
            return Ok(Ending::new(Outcome::Lost, Some("Its run folder has disappeared.".into())));
        }
        if !staged_before {
            let early = tokio::select! {
                biased;
                _ = self.stop_beyond(None) => Some(stopped()),
                early = self.stage() => early?,
            };
            if let Some(ending) = early {
                return Ok(ending);
            }
        }
        if !*submitted {
            if let Some(ending) = self.submit_once(staged_before).await? {
                return Ok(ending);
            }
            *submitted = true;
        }
        tokio::select! {
            ending = self.follow() => ending,
            Err(error) = self.keep_publishing_checkpoints() => Err(error),
        }
    }

    /// Gives an ending if it never gets as far as the cluster.
    async fn submit_once(&self, mut perhaps_submitted: bool) -> anyhow::Result<Option<Ending>> {
        let resuming = matches!(self.assignment.work, Work::Train { resume_from: Some(_), .. });
        let (mut since, mut pause) = (Instant::now(), Duration::from_secs(1));
        let slurm_job_id = loop {
            if perhaps_submitted {
                let sighting = self.backend.observe(&self.folder, since).await?;
                if sighting.state == State::Unknown {
                    sleep(TICK).await;
                    continue;
                }
                if sighting.state != State::Absent || self.folder.is_claimed().await? {
                    break sighting.slurm_job_id;
                }
            }
            if self.wanted_stop().is_some() {
                return Ok(Some(stopped()));
            }
            match self.backend.submit(&self.folder).await {
                Ok(id) => break id,
                // A job with a checkpoint ran here before, and is worth more than the wait for a remedy.
                Err(SubmitError::Refused(why)) if !resuming => {
                    return Ok(Some(Ending::new(Outcome::Error, Some(why))));
                }
                Err(SubmitError::Refused(why) | SubmitError::Unclear(why)) => {
                    tracing::warn!(why, "the submission will be looked for, and repeated if it is not there");
                    self.progress(Progress::Staging {
                        detail: format!("Slurm has not taken the job yet: {why}"),
                    })
                    .await?;
                    _ = tokio::time::timeout(pause, self.stop_beyond(None)).await;
                    pause = (pause * 2).min(RESUBMIT_INTERVAL);
                    (perhaps_submitted, since) = (true, Instant::now());
                }
            }
        };
        tracing::info!(slurm_job_id, "submitted");
        let script = self.folder.read_text(SCRIPT).await?.unwrap_or_default();
        self.progress(Progress::Submitted { slurm_job_id, script }).await.map(|()| None)
    }

    async fn follow(&self) -> anyhow::Result<Ending> {
        let since = Instant::now();
        let nodes = self.assignment.resources.nodes as usize;
        let (mut reported, mut over_since) = (None, None);
        loop {
            // The cluster is asked first: what an ended job wrote is then already there to be read.
            let state = self.backend.observe(&self.folder, since).await?.state;
            let records = self.folder.exit_records().await?;
            let started = matches!(reported, Some(Progress::Running { .. }));
            let progress = match &state {
                _ if started => None,
                _ if self.folder.is_claimed().await? => {
                    let names = self.folder.read_text(NODES).await?.unwrap_or_default();
                    Some(Progress::Running { nodes: names.lines().map(str::to_owned).collect() })
                }
                State::Pending { detail, blocked } => {
                    Some(Progress::Pending { detail: detail.clone(), blocked: *blocked })
                }
                _ => None,
            };
            if let Some(progress) = progress.filter(|progress| reported.as_ref() != Some(progress)) {
                self.progress(progress.clone()).await?;
                reported = Some(progress);
            }
            self.deliver_events().await?;

            if verdict::all_completed(&records, nodes) && (state.is_over() || !self.backend.runs_children()) {
                return Ok(Ending::new(Outcome::Completed, None));
            }
            if state.is_over() {
                let was_asked = self.wanted_stop().is_some() || self.folder.has("request").await?;
                let grace = match state {
                    _ if was_asked || records.len() >= nodes => Duration::ZERO,
                    State::Absent | State::Ended { failed: false } => self.backend.file_grace(),
                    _ => self.backend.file_grace().min(FAILURE_GRACE),
                };
                if over_since.get_or_insert_with(Instant::now).elapsed() >= grace {
                    let launch_log = self.folder.tail(LAUNCH_LOG).await?;
                    let started = self.folder.is_claimed().await?;
                    return Ok(
                        verdict::Evidence { records, nodes, state, was_asked, started, launch_log }.judge()
                    );
                }
            }
            sleep(TICK).await;
        }
    }

    fn wanted_stop(&self) -> Option<StopRequest> {
        let leaving = self.backend.runs_children() && self.worker.shutdown.is_cancelled();
        (*self.stop.borrow()).max(leaving.then_some(StopRequest::Suspend))
    }

    async fn stop_beyond(&self, level: Option<StopRequest>) -> StopRequest {
        let mut changes = self.stop.clone();
        loop {
            if let Some(stop) = self.wanted_stop().filter(|&stop| Some(stop) > level) {
                return stop;
            }
            tokio::select! {
                Ok(()) = changes.changed() => {}
                () = self.worker.shutdown.cancelled(), if !self.worker.shutdown.is_cancelled() => {}
                else => std::future::pending().await,
            }
        }
    }

    async fn enforce_stops(&self) -> Infallible {
        if self.stop_beyond(None).await == StopRequest::Suspend
            && self.folder.request(StopRequest::Suspend).await.is_ok()
        {
            // What has not started has nothing to save, and would only go on waiting in the queue.
            let started = self.folder.is_claimed().await.unwrap_or(true);
            let out_of_time = async {
                self.worker.shutdown.cancelled().await;
                sleep(SUSPEND_PATIENCE).await;
            };
            tokio::select! {
                _ = self.stop_beyond(Some(StopRequest::Suspend)) => {}
                () = out_of_time => {}
                () = async {}, if !started => {}
            }
        }
        // Repeated, since a submission may be under way, or the controller may be down.
        let mut pause = TICK;
        loop {
            if let Err(error) = self.kill().await {
                tracing::warn!(error = format!("{error:#}"), "cannot stop the attempt");
            }
            pause = (pause * 4).min(REPEAT_INTERVAL);
            sleep(pause).await;
        }
    }

    async fn kill(&self) -> anyhow::Result<()> {
        // Fails while there is no folder, when there is no supervisor to read it either.
        _ = self.folder.request(StopRequest::Cancel).await;
        self.backend.kill(&self.folder).await
    }

    async fn report<T: serde::de::DeserializeOwned>(
        &self,
        route: &str,
        body: &impl serde::Serialize,
    ) -> anyhow::Result<T> {
        self.worker.client.report(&self.assignment.attempt_id, route, body).await
    }

    async fn progress(&self, progress: Progress) -> anyhow::Result<()> {
        self.report("progress", &progress).await
    }
}

/// The service knows which of its jobs were cancelled, and records those attempts as such.
fn stopped() -> Ending {
    Ending::new(Outcome::Suspended, None)
}
