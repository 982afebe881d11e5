//! Everything that needs the network happens here, so that the attempt itself runs offline.

use std::{convert::Infallible, io::ErrorKind, path::PathBuf, time::Duration};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};
use tunery_protocol::{
    content::Content,
    model::Modality,
    run_folder::{Cause, Outcome, Task},
    worker::{Brief, Ending, Progress, Work},
};

use super::{Attempt, purged};
use crate::{
    backend::Placement,
    base_models,
    cache::{self, Notes},
    client::{Backoff, CallError},
    download,
    python::Python,
    run_folder::{RunFolder, SPEC},
    site::Unusable,
};

/// How long a hub or a package index may be away before staging gives up.
const STAGING_PATIENCE: Duration = Duration::from_secs(180);
const STAGED: &str = "staged.json";

/// The worker's own record of what it staged, written last. The next release reads it too, so a new field
/// must be optional.
#[derive(Serialize, Deserialize)]
pub struct Staged {
    pub python: Python,
    /// In the order of the work's base models.
    model_dirs: Vec<PathBuf>,
    pub(super) prepared_dir: Option<PathBuf>,
    /// vLLM's environment, or a command's own.
    environment_dir: Option<PathBuf>,
    pub resumed_from_step: Option<u32>,
}

impl Staged {
    pub async fn read(folder: &RunFolder) -> anyhow::Result<Option<Self>> {
        Ok(folder.read_text(STAGED).await?.and_then(|text| serde_json::from_str(&text).ok()))
    }

    pub fn cache_entries(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.python.sources]
            .into_iter()
            .chain(&self.model_dirs)
            .chain(&self.python.managed)
            .chain(&self.prepared_dir)
            .chain(&self.environment_dir)
    }
}

impl Attempt {
    /// Fills the run folder, or gives the ending of an attempt that has nothing to run.
    pub(super) async fn stage(
        &self,
        brief: &Brief,
        placement: &Placement,
    ) -> anyhow::Result<Result<Staged, Ending>> {
        if let Some(ending) = self.reason_not_to_run(brief).await? {
            return Ok(Err(ending));
        }
        if let Some(staged) = Staged::read(&self.folder).await? {
            return Ok(Ok(staged));
        }
        let (sender, details) = watch::channel(String::new());
        let notes = move |detail: String| {
            tracing::info!("{detail}");
            sender.send_replace(detail);
        };
        let staging = async {
            let (mut backoff, mut failing_since) = (Backoff::default(), None);
            loop {
                let error = match self.fill_folder(brief, placement, &notes).await {
                    Ok(staged) => return Ok(staged),
                    Err(error) => error,
                };
                let out_of_time = failing_since.get_or_insert_with(Instant::now).elapsed() > STAGING_PATIENCE;
                if out_of_time || (backoff.tries >= 2 && is_lasting(&error)) {
                    let message = format!("The worker could not stage it: {error:#}");
                    return Err(match &brief.work {
                        _ if is_disk_full(&error) => Ending::because(Outcome::Lost, Cause::DiskFull, message),
                        // Training was staged once already, to prepare, so for it the trouble may yet pass.
                        Work::Train { .. } => Ending::because(Outcome::Lost, None, message),
                        Work::Command { .. } if !is_lasting(&error) => {
                            Ending::because(Outcome::Lost, None, message)
                        }
                        _ => Ending::because(Outcome::Error, None, message),
                    });
                }
                notes(format!("Staging failed and will be tried again: {error:#}"));
                backoff.wait().await;
            }
        };
        tokio::select! {
            staged = staging => Ok(staged),
            Err(error) = self.relay(details) => Err(error),
        }
    }

    pub(super) async fn reason_not_to_run(&self, brief: &Brief) -> anyhow::Result<Option<Ending>> {
        let has_environment = match brief.work.environment() {
            Some(definition) => self.site().has_environment(definition).await?,
            None => true,
        };
        Ok(match &brief.work {
            Work::Train { preparation, .. } => self
                .prepared_data(preparation)
                .await?
                .is_none()
                .then(|| purged("Its tokenized data is gone, or was made before an upgrade.")),
            Work::Build { .. } if has_environment => Some(Ending::new(Outcome::Completed)),
            Work::Command { .. } if !has_environment => {
                Some(purged("Its environment is gone, and is built again."))
            }
            _ => None,
        })
    }

    /// Whether something that was staged has since vanished, which would explain a failure.
    pub(super) async fn was_purged(&self, brief: &Brief) -> anyhow::Result<bool> {
        let Some(staged) = Staged::read(&self.folder).await? else { return Ok(true) };
        let mut purged = staged.python.forget_purged_interpreter(&self.site().cache).await?;
        for (folder, model) in staged.model_dirs.iter().zip(brief.work.base_models()) {
            purged |= !base_models::holds(folder, model).await?;
        }
        for entry in staged.cache_entries().filter(|entry| !staged.model_dirs.contains(entry)) {
            purged |= cache::forget_if_purged(entry).await?;
        }
        Ok(purged)
    }

    async fn relay(&self, mut details: watch::Receiver<String>) -> anyhow::Result<Infallible> {
        loop {
            details.changed().await?;
            let detail = details.borrow_and_update().clone();
            self.progress(Progress::Staging { detail }).await?;
        }
    }

    async fn fill_folder(
        &self,
        brief: &Brief,
        placement: &Placement,
        notes: Notes<'_>,
    ) -> anyhow::Result<Staged> {
        let site = self.site();
        self.shift.worker.tenancy.await_mount().await;
        self.folder.remove().await?;
        tokio::fs::create_dir_all(self.folder.path.join("logs")).await?;
        self.shift.checkpoints.make_room_for(&self.id).await?;
        let mut model_dirs = Vec::new();
        for (index, model) in brief.work.base_models().into_iter().enumerate() {
            model_dirs.push(self.shift.worker.base_model(&self.id, index, model, notes).await?);
        }
        let resumed_from_step = self.stage_resume(&brief.resume_points, notes).await?;
        let (python, mut spec, environment_dir) = match &brief.work {
            Work::Build { environment, .. } => {
                let definition = environment.as_ref().context("the built-in runtime needs no build")?;
                let (python, spec) = site.build_spec(definition, placement, notes).await?;
                (python, spec, None)
            }
            Work::Command { command } => {
                let python = site.python_for_command(command.environment.as_ref(), notes).await?;
                let paths = self.stage_command(command, &brief.earlier_outputs, &model_dirs, notes).await?;
                let spec = self.command_spec(command, &paths, &python, placement)?;
                (
                    python,
                    spec,
                    command.environment.as_ref().map(|definition| site.environment_dir(definition)),
                )
            }
            work => {
                let python = site.python(&*self.backend, notes).await?;
                // vLLM cannot quantize a base as training did.
                let on_gpu = placement.gpus_per_node > 0
                    && matches!(work, Work::Serve { serves: Modality::Text, quantization: None, .. });
                let (vllm, engine_dir) = if on_gpu { site.vllm(notes).await? } else { None }.unzip();
                let task = self.task(brief, model_dirs[0].clone(), vllm, notes).await?;
                let spec = site.spec(&*self.backend, &python, placement, task)?;
                (python, spec, engine_dir.flatten())
            }
        };
        let prepared_dir = match &spec.task {
            Task::Prepare { prepared_dir, .. } => prepared_dir.clone(),
            Task::Train { prepared_dir, .. } => Some(prepared_dir.clone()),
            _ => None,
        };

        spec.resume_from = resumed_from_step.map(|_| self.resume_folder().path);
        self.folder.write(SPEC, serde_json::to_vec_pretty(&spec)?).await?;
        anyhow::ensure!(self.shift.worker.tenancy.is_mounted().await, "the work folder is not mounted");
        let staged = Staged { python, model_dirs, prepared_dir, environment_dir, resumed_from_step };
        self.folder.write(STAGED, serde_json::to_vec(&staged)?).await?;
        Ok(staged)
    }

    pub(super) async fn fetch(
        &self,
        to: PathBuf,
        content: &Content,
        notes: Notes<'_>,
    ) -> anyhow::Result<PathBuf> {
        let _turn = self.shift.downloads.acquire().await;
        let response =
            self.client().download(&["attempts", self.id.as_str(), "blobs", content.sha256.as_str()]).await?;
        download::save(response, &to, Some(&content.sha256), notes).await?;
        Ok(to)
    }
}

/// Whether the other side answered, and would only answer the same again.
fn is_lasting(error: &anyhow::Error) -> bool {
    let status = error.downcast_ref().and_then(reqwest::Error::status);
    status.is_some_and(|status| status.is_client_error() && status != reqwest::StatusCode::TOO_MANY_REQUESTS)
        || error.is::<download::WrongHash>()
        || error.downcast_ref().is_some_and(|error| !matches!(error, CallError::SourceFailed(_)))
        || error.is::<Unusable>()
}

fn is_disk_full(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(std::io::Error::kind);
    matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}
