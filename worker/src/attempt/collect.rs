//! Carrying what an attempt wrote to the service: events, checkpoints, logs and results.

use std::convert::Infallible;

use anyhow::ensure;
use tokio::io::AsyncReadExt;
use tunery_protocol::{
    content::{Artifact, Content, Hasher, RelativePath},
    run_folder::{Manifest, Outcome, StopRequest},
    worker::{Ending, EventOffset, Preparation, Work},
};

use super::{Attempt, TICK, stage::PREFLIGHT};

impl Attempt {
    pub(super) async fn deliver_events(&self) -> anyhow::Result<()> {
        let mut offset = self.events_offset.lock().await;
        while let Some(batch) = self.folder.events(*offset).await? {
            // After a restart the first batch is an old one, and the answer says where to go on.
            *offset = self.report::<EventOffset>("events", &batch).await?.offset;
        }
        Ok(())
    }

    pub(super) async fn keep_publishing_checkpoints(&self) -> anyhow::Result<Infallible> {
        loop {
            self.publish_checkpoints().await?;
            tokio::time::sleep(TICK * 2).await;
        }
    }

    /// Uploads each complete checkpoint, oldest first, and then frees its space.
    async fn publish_checkpoints(&self) -> anyhow::Result<()> {
        let mut complete = Vec::new();
        for folder in self.folder.folders_in("checkpoints").await? {
            // One that cannot be understood is passed over, like one that is still being written.
            if let Ok(Some(manifest)) =
                self.folder.read_json::<Manifest>(format!("{folder}/manifest.json")).await
            {
                complete.push((manifest, folder));
            }
        }
        complete.sort_by_key(|(manifest, _)| manifest.step);
        for (manifest, folder) in complete {
            if self.upload_checkpoint(&folder, &manifest).await? {
                // The job will resume after this step, so the metrics up to it must be safe first.
                self.deliver_events().await?;
                self.report::<()>("checkpoints", &manifest).await?;
            } else {
                tracing::warn!(
                    step = manifest.step,
                    "a checkpoint does not match its manifest and is passed over"
                );
            }
            let folder = self.folder.path.join(&folder);
            tokio::fs::remove_file(folder.join("manifest.json")).await?;
            // On NFS a file that is still open elsewhere keeps its folder. It goes with the run folder.
            _ = tokio::fs::remove_dir_all(folder).await;
        }
        Ok(())
    }

    /// False if the checkpoint is damaged.
    async fn upload_checkpoint(&self, folder: &RelativePath, manifest: &Manifest) -> anyhow::Result<bool> {
        let present = self.folder.files_below(folder.as_str()).await?;
        for file in &manifest.files {
            let path =
                RelativePath::try_from(format!("{folder}/{}", file.path)).map_err(anyhow::Error::msg)?;
            if !present.contains(&path) || self.upload(&path).await? != file.content {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Sends what is left, and ends the attempt.
    pub(super) async fn conclude(&self, mut ending: Ending) -> anyhow::Result<()> {
        tracing::info!(outcome = ?ending.outcome, message = ending.message, "ended");
        if *self.stop.borrow() != Some(StopRequest::Cancel) {
            self.publish_checkpoints().await?;
        }
        let mut files = self.folder.files_below("logs").await?;
        match (&self.assignment.work, ending.outcome) {
            (Work::Serve { .. }, _) => files.clear(),
            (Work::Train { .. }, Outcome::Completed) => {
                files.extend(self.folder.files_below("outputs").await?)
            }
            (Work::Prepare(preparation), Outcome::Completed) => {
                ending.preflight = Some(self.keep(preparation).await?)
            }
            _ => {}
        }
        for path in files {
            let artifact = match path.as_str().strip_prefix("outputs/") {
                Some(name) => {
                    let content = self.upload(&path).await?;
                    Artifact { path: name.to_owned().try_into().map_err(anyhow::Error::msg)?, content }
                }
                // Slurm may still be adding to a log, so there is no one hash to hold it to.
                None => Artifact { content: self.send(&path).await?, path },
            };
            ending.artifacts.push(artifact);
        }
        self.report("ending", &ending).await
    }

    /// Moves tokenized data to where later attempts, of this job or another, look for it.
    async fn keep(&self, preparation: &Preparation) -> anyhow::Result<serde_json::Value> {
        let kept = self.prepared_dir(preparation);
        let preflight = kept.join(PREFLIGHT);
        if !tokio::fs::try_exists(&preflight).await? {
            tokio::fs::create_dir_all(self.worker.work_dir.join("prepared")).await?;
            // The rename fails if another attempt got there first, or if a purge left half a folder.
            if let Err(error) = tokio::fs::rename(self.folder.path.join("outputs"), &kept).await
                && !tokio::fs::try_exists(&preflight).await?
            {
                _ = tokio::fs::remove_dir_all(&kept).await;
                return Err(error.into());
            }
        }
        Ok(serde_json::from_slice(&tokio::fs::read(preflight).await?)?)
    }

    /// Uploads a file, and checks that the service stored the same bytes.
    async fn upload(&self, path: &RelativePath) -> anyhow::Result<Content> {
        let stored = self.send(path).await?;
        let (mut file, mut hasher, mut buffer) =
            (self.folder.open(path).await?, Hasher::default(), vec![0; 1 << 20]);
        while let read @ 1.. = file.read(&mut buffer).await? {
            hasher.update(&buffer[..read]);
        }
        ensure!(hasher.finish() == stored, "{path} changed on its way to the service");
        Ok(stored)
    }

    async fn send(&self, path: &RelativePath) -> anyhow::Result<Content> {
        self.worker.client.upload(&self.assignment.attempt_id, &self.folder, path).await
    }
}
