//! What is made of an attempt that has left the cluster: its ending, the time it held, and the nodes it found bad.

use std::time::{SystemTime, UNIX_EPOCH};

use tunery_protocol::{
    run_folder::{Cause, ExitRecord, Feed, Outcome},
    worker::{Brief, Ending, Span, UnhealthyNode, Work},
};

use super::{Attempt, Evidence, collect::PREFLIGHT, purged};
use crate::{
    backend::{DRAIN_MARK, Sighting},
    run_folder::{NODES, REQUEST},
};

pub struct LastLook {
    pub records: Vec<ExitRecord>,
    pub sighting: Sighting,
    /// As it was reported, which outlasts a purge of the folder.
    pub allocated_at: Option<f64>,
    /// Set if the worker itself ended the attempt.
    pub decided: Option<Ending>,
}

impl Attempt {
    pub(super) async fn judge(&self, brief: &Brief, look: LastLook) -> anyhow::Result<Ending> {
        let LastLook { records, sighting, allocated_at, decided } = look;
        let allocation = self.allocation(&sighting, &records, allocated_at).await?;
        let unhealthy_nodes = self.unhealthy_nodes(&records).await?;
        let has_outputs = self.has_outputs(brief, &records).await? || self.is_prepared_already(brief).await?;
        let evidence = Evidence {
            records,
            nodes: brief.resources.nodes as usize,
            state: sighting.state,
            was_asked: self.wanted_stop().is_some() || self.folder.has(REQUEST).await?,
            started: self.folder.is_claimed().await?,
            launch_log: self.folder.tail(&Feed::LaunchLog.path()).await?,
        };
        let ending = decided.unwrap_or_else(|| evidence.judge());
        let unexplained = matches!(
            (ending.outcome, ending.cause),
            (Outcome::Error | Outcome::Lost, None | Some(Cause::Launch))
        );
        let ending = if ending.outcome == Outcome::Completed && !has_outputs {
            purged("Some of its results are missing from the run folder.")
        } else if unexplained && self.was_purged(brief).await? {
            purged("Files that it needed were removed from the cluster, and are staged again.")
        } else if unexplained && self.disk_is_full() {
            let message =
                format!("There is no room left in {}; free some space.", self.site().work_dir.display());
            Ending::because(Outcome::Lost, Cause::DiskFull, message)
        } else {
            ending
        };
        Ok(Ending { allocation, unhealthy_nodes, ..ending })
    }

    /// A command's last node may have removed files that the others saw, so only its word counts.
    pub(super) async fn has_outputs(&self, brief: &Brief, records: &[ExitRecord]) -> anyhow::Result<bool> {
        match (&brief.work, records.iter().max_by(|a, b| a.ended_at.total_cmp(&b.ended_at))) {
            (Work::Command { .. }, Some(last)) => self.sees_outputs_of(std::slice::from_ref(last)).await,
            _ => self.sees_outputs_of(records).await,
        }
    }

    /// The shared file system can show a node's exit record before the files that it wrote earlier.
    pub(super) async fn sees_outputs_of(&self, records: &[ExitRecord]) -> anyhow::Result<bool> {
        let outputs = self.folder.outputs().await?;
        let is_seen = |path: &String| outputs.binary_search_by(|seen| seen.as_str().cmp(path)).is_ok();
        Ok(records.iter().flat_map(|record| &record.outputs).all(is_seen))
    }

    /// An earlier worker may have moved a preparation's outputs, and been stopped before it could say so.
    pub(super) async fn is_prepared_already(&self, brief: &Brief) -> anyhow::Result<bool> {
        let Work::Prepare { preparation, .. } = &brief.work else { return Ok(false) };
        Ok(self.folder.has(PREFLIGHT).await? && self.prepared_data(preparation).await?.is_some())
    }

    /// Slurm's own times where it still has them, which makes them agree with `sacct`.
    async fn allocation(
        &self,
        sighting: &Sighting,
        records: &[ExitRecord],
        allocated_at: Option<f64>,
    ) -> anyhow::Result<Option<Span>> {
        let began = allocated_at.or(self.folder.modified(NODES).await?.map(seconds));
        // Slurm gives a start even to a job whose nodes never finished booting.
        let Some(began) = began else { return Ok(None) };
        let last_words = self.folder.last_activity().await?.map(seconds).into_iter();
        let own_end = last_words.chain(records.iter().map(|record| record.ended_at)).reduce(f64::max);
        let to = sighting
            .end
            .filter(|_| sighting.state.is_over())
            .or(own_end)
            .unwrap_or(seconds(SystemTime::now()));
        Ok(Some(Span { from: sighting.start.unwrap_or(began), to }))
    }

    async fn unhealthy_nodes(&self, records: &[ExitRecord]) -> anyhow::Result<Vec<UnhealthyNode>> {
        let (policy, allocated) = (&self.site().profile.unhealthy_nodes, self.node_names().await?);
        let mut unhealthy = Vec::new();
        for record in records.iter().filter(|record| record.cause == Some(Cause::UnhealthyNode)) {
            let Some(name) = record.node.clone().filter(|name| allocated.contains(&name.to_string())) else {
                continue;
            };
            let reason = record.message.clone().unwrap_or_default();
            // A check that is wrong for the whole site must not drain the whole site.
            let mut drained =
                policy.drain && self.nodes_out() + unhealthy.len() < policy.max_drained as usize;
            if drained && let Err(error) = self.backend.drain(&name, &reason).await {
                tracing::warn!(error = format!("{error:#}"), node = %name, "cannot drain");
                drained = false;
            }
            let exclude_seconds = (policy.exclude_minutes * 60.0) as u32;
            unhealthy.push(UnhealthyNode { name, reason, exclude_seconds, drained });
        }
        Ok(unhealthy)
    }

    /// How many nodes we have taken out of use. Slurm's list lags behind, and ours forgets.
    fn nodes_out(&self) -> usize {
        let survey = self.backend.survey();
        let nodes = &survey.borrow().inventory.nodes;
        let drained =
            nodes.iter().filter_map(|node| node.reason.as_ref()).filter(|why| why.starts_with(DRAIN_MARK));
        drained.count().max(self.shift.desired.borrow().admission.excluded_nodes.len())
    }

    fn disk_is_full(&self) -> bool {
        nix::sys::statvfs::statvfs(&self.site().work_dir).is_ok_and(|disk| {
            let out_of_files = disk.files() > 0 && disk.files_available() == 0;
            out_of_files || (disk.blocks() > 0 && disk.blocks_available() * disk.fragment_size() < 1 << 20)
        })
    }
}

pub fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
