//! Watching a submitted attempt until it has left the cluster. It sleeps until Slurm's word or its folder changes.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep_until};
use tunery_protocol::{
    run_folder::{Cause, ExitRecord, Feed, Outcome},
    worker::{Brief, Ending, Progress, Work},
};

use super::{
    Attempt,
    aftermath::{LastLook, seconds},
    all_completed, purged,
    submit::refused,
};
use crate::{
    backend::{Outlook, Sighting, State},
    run_folder::{GPUS, NODES, REQUEST, SCRIPT},
};

/// A job that failed leaves its exit record well before Slurm notices, so this can be short.
const FAILURE_GRACE: Duration = Duration::from_secs(3);
/// How long, beyond a polling interval, Slurm may take to end a job whose nodes have all left their records.
const SLURM_PATIENCE: Duration = Duration::from_secs(30);
const LOOK_AGAIN: Duration = Duration::from_secs(60);
const GRACE_TICK: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Watch {
    sighting: Option<Sighting>,
    reported: Option<Progress>,
    deadline_written: Option<f64>,
    reported_step: Option<u32>,
    over_since: Option<Instant>,
    recorded_since: Option<Instant>,
    /// The folder's last activity, and when that was first seen.
    quiet_since: Option<(Option<SystemTime>, Instant)>,
    /// Set when the worker itself ends the attempt.
    decided: Option<Ending>,
}

impl Attempt {
    pub(super) async fn follow(&self, brief: &Brief) -> anyhow::Result<Ending> {
        let since = Instant::now();
        let look_again =
            self.site().profile.longest_silence().map_or(LOOK_AGAIN, |most| LOOK_AGAIN.min(most / 4));
        let mut watch = Watch { reported_step: self.assignment.borrow().saved_step, ..Watch::default() };
        if !matches!(brief.work, Work::Serve { .. }) {
            self.route.follow([Feed::LaunchLog]);
        }
        loop {
            self.shift.worker.tenancy.await_mount().await;
            // The cluster was asked first: what an ended job wrote is then already there to be read.
            let records = self.folder.exit_records().await?;
            self.report_progress(brief, &mut watch).await?;
            self.keep_checkpoints(&mut watch.reported_step).await?;
            if watch.decided.is_none() && !all_completed(&records, brief.resources.nodes as usize) {
                watch.decided = self.reason_to_end(brief, &mut watch).await?;
                if watch.decided.is_some() {
                    self.kill().await.inspect_err(|_| watch.decided = None)?;
                }
            }
            if self.is_settled(brief, &records, &mut watch).await? {
                let sighting = watch.sighting.unwrap_or(State::Absent.into());
                let lingers = !sighting.state.is_over();
                let allocated_at = match watch.reported {
                    Some(Progress::Running { allocated_at, .. }) => Some(allocated_at),
                    _ => None,
                };
                let ending = self
                    .judge(brief, LastLook { records, sighting, allocated_at, decided: watch.decided })
                    .await?;
                if lingers && let Err(error) = self.kill().await {
                    tracing::warn!(
                        error = format!("{error:#}"),
                        "cannot free what is left of the allocation"
                    );
                }
                return Ok(ending);
            }
            let pause =
                if watch.over_since.or(watch.recorded_since).is_some() { GRACE_TICK } else { look_again };
            tokio::select! {
                sighting = self.backend.observe(&self.folder, since, watch.sighting.as_ref()) => {
                    watch.sighting = Some(sighting?);
                }
                () = self.route.stirred.notified() => {}
                () = sleep_until(Instant::now() + pause) => {}
            }
        }
    }

    async fn report_progress(&self, brief: &Brief, watch: &mut Watch) -> anyhow::Result<()> {
        let state = watch.sighting.as_ref().map(|sighting| &sighting.state);
        let progress = match state {
            _ if matches!(watch.reported, Some(Progress::Running { .. })) => None,
            _ if self.folder.is_claimed().await? => Some(Progress::Running {
                nodes: self.node_names().await?,
                gpus: (self.folder.read_text(GPUS).await?.and_then(|text| text.trim().parse::<u8>().ok()))
                    .map(|each| u32::from(each) * brief.resources.nodes),
                allocated_at: seconds(self.folder.modified(NODES).await?.unwrap_or_else(SystemTime::now)),
            }),
            Some(State::Pending(wait)) => Some(Progress::Pending {
                detail: wait.detail.clone(),
                expected_start: wait.expected_start,
                blocked: wait.outlook == Outlook::Crowded,
            }),
            Some(State::Running) if !self.backend.runs_children() => Some(Progress::Pending {
                detail: "The nodes are allocated, and are being set up.".into(),
                expected_start: None,
                blocked: false,
            }),
            _ => None,
        };
        if let Some(progress) = progress.filter(|progress| watch.reported.as_ref() != Some(progress)) {
            self.progress(progress.clone()).await?;
            if let Progress::Running { .. } = progress {
                self.route.follow([Feed::Events]);
                let nodes = brief.resources.nodes;
                self.route.follow((0..nodes).flat_map(|node| [Feed::Log { node }, Feed::Telemetry { node }]));
            }
            watch.reported = Some(progress);
        }
        let deadline =
            watch.sighting.as_ref().filter(|sighting| sighting.state == State::Running).and_then(|s| s.end);
        // A full disk must not keep the attempt from being followed, and the next look tries again.
        if let Some(at) = deadline.filter(|_| deadline != watch.deadline_written)
            && self.folder.write("deadline", at.to_string()).await.is_ok()
        {
            if matches!(brief.work, Work::Serve { .. }) {
                self.progress(Progress::Deadline { at }).await?;
            }
            watch.deadline_written = deadline;
        }
        Ok(())
    }

    pub(super) async fn node_names(&self) -> anyhow::Result<Vec<String>> {
        Ok(self.folder.read_text(NODES).await?.unwrap_or_default().lines().map(str::to_owned).collect())
    }

    async fn reason_to_end(&self, brief: &Brief, watch: &mut Watch) -> anyhow::Result<Option<Ending>> {
        if !self.folder.has(SCRIPT).await? {
            return Ok(Some(purged("Its run folder has disappeared.")));
        }
        let longest_silence = self
            .site()
            .profile
            .longest_silence()
            .filter(|_| matches!(brief.work, Work::Train { .. } | Work::Command { .. }));
        match watch.sighting.as_ref().map(|sighting| &sighting.state) {
            Some(State::Pending(wait)) if wait.outlook == Outlook::Never && !brief.has_trained => {
                return Ok(Some(refused(wait.detail.split_once(": ").map_or(&*wait.detail, |(_, why)| why))));
            }
            // The supervisor watches the ranks. This watches the supervisor, and what comes before it.
            Some(State::Running) if longest_silence.is_some() => {
                let activity = self.folder.last_activity().await?;
                watch.quiet_since.take_if(|(known, _)| *known != activity);
                let quiet = watch.quiet_since.get_or_insert((activity, Instant::now())).1.elapsed();
                if Some(quiet) > longest_silence {
                    let message = format!("Its nodes wrote nothing at all for {} seconds.", quiet.as_secs());
                    return Ok(Some(Ending::because(Outcome::Lost, Cause::Hung, message)));
                }
            }
            _ => watch.quiet_since = None,
        }
        Ok(None)
    }

    /// Whether it has left the cluster, and there is no more to be learnt by waiting.
    async fn is_settled(
        &self,
        brief: &Brief,
        records: &[ExitRecord],
        watch: &mut Watch,
    ) -> anyhow::Result<bool> {
        let nodes = brief.resources.nodes as usize;
        let state = watch.sighting.as_ref().map(|sighting| &sighting.state).filter(|state| state.is_over());
        if state.is_none() {
            let patience = SLURM_PATIENCE + Duration::from_secs_f64(self.site().profile.slurm.poll_seconds);
            if records.len() < nodes
                || watch.recorded_since.get_or_insert_with(Instant::now).elapsed() < patience
            {
                return Ok(false);
            }
        }
        let has_checkpoints = records.iter().all(|record| record.checkpoint <= watch.reported_step);
        let has_outputs = self.sees_outputs_of(records).await? || self.is_prepared_already(brief).await?;
        let grace = match state {
            // A command's outputs are kept even when it was killed.
            _ if !has_outputs && matches!(brief.work, Work::Command { .. }) => self.backend.file_grace(),
            _ if watch.decided.is_some() || self.was_killed().await? => Duration::ZERO,
            _ if !(has_checkpoints && has_outputs) => self.backend.file_grace(),
            _ if records.len() >= nodes => Duration::ZERO,
            Some(State::Absent | State::Ended { failed: false }) => self.backend.file_grace(),
            _ => self.backend.file_grace().min(FAILURE_GRACE),
        };
        Ok(watch.over_since.get_or_insert_with(Instant::now).elapsed() >= grace)
    }

    async fn was_killed(&self) -> anyhow::Result<bool> {
        Ok(self.folder.read_text(REQUEST).await?.is_some_and(|request| request == "cancel"))
    }
}
