//! Carrying what an attempt wrote to safety: checkpoints, logs and results.

use std::{collections::HashSet, time::Duration};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use tunery_protocol::{
    content::{Artifact, RelativePath, Sha256},
    run_folder::{Cause, Feed, Outcome},
    worker::{Brief, Ending, Preparation, Progress, Work},
};

use super::{Attempt, Staged};
use crate::{
    cache, checkpoints,
    run_folder::{CODE, SCRIPT, SECRETS},
};

/// How long an interrupted attempt's logs may keep the job from going on. The service has their ends already.
const LOG_PATIENCE: Duration = Duration::from_secs(20);
const MOST_OUTPUTS: usize = 500_000;
const UPLOADS_AT_ONCE: usize = 4;
pub(super) const PREFLIGHT: &str = "outputs/preflight.json";
const SAMPLES: &str = "outputs/samples.json";

impl Attempt {
    /// Moves each complete checkpoint into the cluster's store, and tells the service of those after `reported`.
    pub(super) async fn keep_checkpoints(&self, reported: &mut Option<u32>) -> anyhow::Result<()> {
        let complete = checkpoints::complete_in(&self.folder, "checkpoints").await?;
        if !complete.is_empty() {
            // The job may resume after these steps, so the metrics up to them must be safe first.
            self.route.follow([Feed::Events]);
            self.route.flush(self.client(), false).await?;
        }
        for (manifest, folder) in complete {
            self.shift.checkpoints.take(&self.id, &folder, manifest.step).await?;
        }
        for (manifest, _) in self.shift.checkpoints.of_attempt(&self.id).await? {
            if Some(manifest.step) > *reported {
                self.report::<()>("checkpoints", &manifest).await?;
                *reported = Some(manifest.step);
            }
        }
        Ok(())
    }

    /// Sends what is left, and ends the attempt.
    pub(super) async fn conclude(&self, brief: &Brief, mut ending: Ending) -> anyhow::Result<()> {
        tracing::info!(outcome = ?ending.outcome, message = ending.message, "ended");
        self.route.flush(self.client(), true).await?;
        match (&brief.work, ending.outcome) {
            (Work::Serve { .. }, _) => {}
            (Work::Train { .. }, Outcome::Completed) => {
                self.collect(brief, &mut ending).await?;
                if let Some(samples) = self.folder.read_text(SAMPLES).await? {
                    ending.samples = serde_json::from_str(&samples).unwrap_or_default();
                }
            }
            (Work::Command { .. }, _) if self.left_outputs(brief, &ending).await? => {
                _ = tokio::fs::remove_file(self.folder.path.join(SECRETS)).await;
                self.folder.open_up().await;
                self.collect(brief, &mut ending).await?;
            }
            (work, outcome) => {
                if outcome == Outcome::Completed {
                    self.keep_prepared(work, &mut ending).await?;
                    if let Work::Prepare { resources, rehearse: true, .. }
                    | Work::Build { resources, rehearse: true, .. } = work
                    {
                        self.rehearse(brief, resources, &mut ending).await?;
                    }
                }
                let logs = tokio::time::timeout(LOG_PATIENCE, self.upload_logs()).await;
                ending.artifacts = logs.unwrap_or(Ok(Vec::new()))?;
            }
        }
        self.report("ending", &ending).await
    }

    /// Whether a command's outputs are to replace those of its last attempt.
    async fn left_outputs(&self, brief: &Brief, ending: &Ending) -> anyhow::Result<bool> {
        let has_run = ending.outcome == Outcome::Completed || self.folder.is_claimed().await?;
        if !has_run || ending.cause != Some(Cause::Purged) {
            return Ok(has_run);
        }
        // The purge may have taken only what was cached, such as its environment.
        let records = self.folder.exit_records().await?;
        Ok(!records.is_empty()
            && self.folder.has(SCRIPT).await?
            && Staged::read(&self.folder).await?.is_some()
            && self.has_outputs(brief, &records).await?)
    }

    /// Uploads the logs, and every output that the service does not have yet.
    async fn collect(&self, brief: &Brief, ending: &mut Ending) -> anyhow::Result<()> {
        self.progress(Progress::Collecting { allocation: ending.allocation }).await?;
        ending.artifacts = self.upload_logs().await?;
        let mut outputs = self.folder.outputs().await?;
        if let Work::Command { command } = &brief.work {
            let folders: Vec<_> = command
                .outputs
                .iter()
                .map(|name| format!("outputs/{name}/"))
                .chain([format!("{CODE}/")])
                .collect();
            outputs.retain(|path| folders.iter().any(|folder| path.as_str().starts_with(folder)));
        }
        if outputs.len() > MOST_OUTPUTS {
            let message = format!(
                "It left {} files in its outputs, and only the first {MOST_OUTPUTS} are kept. Pack them into archives.",
                outputs.len()
            );
            (ending.outcome, ending.cause, ending.message) = (Outcome::Error, None, Some(message));
            outputs.truncate(MOST_OUTPUTS);
        }
        let stored = brief.earlier_outputs.iter().map(|file| &file.content.sha256).collect();
        for some in outputs.chunks(UPLOADS_AT_ONCE) {
            ending.artifacts.extend(
                try_join_all(some.iter().map(|path| self.upload_output(brief, path, &stored))).await?,
            );
        }
        // Listing a folder that was purged meanwhile gives no error, only too few files.
        ensure!(self.folder.has(SCRIPT).await?, "the run folder has disappeared");
        ending.collected = true;
        Ok(())
    }

    async fn keep_prepared(&self, work: &Work, ending: &mut Ending) -> anyhow::Result<()> {
        if let Work::Prepare { preparation, .. } = work {
            self.keep(preparation).await?;
            let preflight = self.folder.read_text(PREFLIGHT).await?.context("the preflight is missing")?;
            ending.preflight = Some(serde_json::from_str(&preflight)?);
            ending.base_revision = Some(preparation.base_model.revision.clone());
            return Ok(());
        }
        // With the number of its files, so that a purge is noticed.
        if let Some(folder) = work.environment().map(|definition| self.site().environment_dir(definition))
            && self.folder.is_claimed().await?
            && !cache::forget_if_purged(&folder).await?
        {
            cache::seal(&folder).await?;
        }
        ending.preflight = Some(serde_json::json!({"warnings": []}));
        Ok(())
    }

    /// Moves tokenized data to where later attempts, of this job or another, look for it.
    async fn keep(&self, preparation: &Preparation) -> anyhow::Result<()> {
        let staged = Staged::read(&self.folder).await?.context("the record of what was staged is missing")?;
        // The worker may have been upgraded since.
        let kept = self.prepared_by(staged.python.runtime_version(), preparation);
        let made = self.folder.path.join("outputs/data");
        let is_there = !cache::forget_if_purged(&kept).await?;
        // The data that it read is gone. Training will find that out, and have it prepared again.
        if is_there || staged.prepared_dir.is_some() {
            return Ok(());
        }
        let fill = async {
            // Without new outputs, an earlier try has moved them and was stopped before it could say so.
            if tokio::fs::try_exists(&made).await? {
                _ = tokio::fs::remove_dir_all(&kept).await;
                tokio::fs::rename(&made, &kept).await?;
            }
            Ok(())
        };
        self.site().cache.ensure(&kept, fill).await
    }

    async fn upload_logs(&self) -> anyhow::Result<Vec<Artifact>> {
        let mut logs = Vec::new();
        for path in self.folder.files_below("logs").await? {
            // Slurm may still be adding to a log, so there is no one hash to hold it to.
            logs.push(self.upload(&path).await?);
        }
        Ok(logs)
    }

    /// Checks that the service stored the same bytes.
    async fn upload_output(
        &self,
        brief: &Brief,
        path: &RelativePath,
        stored: &HashSet<&Sha256>,
    ) -> anyhow::Result<Artifact> {
        let mut content = self.folder.hash(path).await?;
        if !stored.contains(&content.sha256) {
            let sent = self.upload(path).await?.content;
            // What a command started can outlive it, as on a node that is cut off, and never stop writing.
            let is_command = matches!(brief.work, Work::Command { .. });
            ensure!(
                sent == content || (is_command && self.folder.hash(path).await? != content),
                "{path} changed on its way to the service"
            );
            content = sent;
        }
        let name = path.as_str().split_once('/').map_or(path.as_str(), |(_, below)| below).to_owned();
        Ok(Artifact { path: name.try_into().map_err(anyhow::Error::msg)?, content })
    }

    async fn upload(&self, path: &RelativePath) -> anyhow::Result<Artifact> {
        let content =
            self.client().upload(&["attempts", self.id.as_str(), "blobs"], &self.folder, path, None).await?;
        Ok(Artifact { path: path.clone(), content })
    }
}
