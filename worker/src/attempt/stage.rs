//! Everything that needs the network happens here, so that the attempt itself runs offline.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use tokio::{sync::watch, time::Instant};
use tunery_protocol::{
    content::{Content, Sha256},
    run_folder::{Manifest, ModelRevision, Outcome, SPEC_VERSION, Spec, Task},
    worker::{Ending, Preparation, Progress, Work},
};

use super::Attempt;
use crate::{
    backend::Launch,
    cache::Notes,
    client::{Backoff, CallError},
    download,
    python::{self, Environment},
    run_folder::SCRIPT,
};

/// How long a hub or a package index may be away before staging gives up.
const STAGING_PATIENCE: Duration = Duration::from_secs(180);
pub const PREFLIGHT: &str = "preflight.json";

impl Attempt {
    /// Fills the run folder. Gives an ending if there turns out to be nothing to run.
    pub(super) async fn stage(&self) -> anyhow::Result<Option<Ending>> {
        if let Work::Prepare(preparation) | Work::Train { preparation, .. } = &self.assignment.work {
            let prepared = tokio::fs::try_exists(self.prepared_dir(preparation).join(PREFLIGHT)).await?;
            match (&self.assignment.work, prepared) {
                (Work::Prepare(_), true) => return Ok(Some(Ending::new(Outcome::Completed, None))),
                (Work::Train { .. }, false) => {
                    return Ok(Some(Ending::new(Outcome::Lost, Some("Its tokenized data is gone.".into()))));
                }
                _ => {}
            }
        }

        let (sender, details) = watch::channel(String::new());
        let notes = move |detail: String| {
            tracing::info!("{detail}");
            sender.send_replace(detail);
        };
        let staging = async {
            let (mut backoff, mut failing_since) = (Backoff::default(), None);
            while let Err(error) = self.fill_folder(&notes).await {
                let out_of_time = failing_since.get_or_insert_with(Instant::now).elapsed() > STAGING_PATIENCE;
                if out_of_time || (backoff.tries >= 2 && is_lasting(&error)) {
                    // Training was staged once already, to prepare, so for it the trouble may yet pass.
                    let training = matches!(self.assignment.work, Work::Train { .. });
                    return Some(Ending::new(
                        if training { Outcome::Lost } else { Outcome::Error },
                        Some(format!("The worker could not stage it: {error:#}")),
                    ));
                }
                notes(format!("Staging failed and will be tried again: {error:#}"));
                backoff.wait().await;
            }
            None
        };
        tokio::select! {
            early = staging => Ok(early),
            Err(error) = self.relay(details) => Err(error),
        }
    }

    async fn relay(&self, mut details: watch::Receiver<String>) -> anyhow::Result<Infallible> {
        loop {
            details.changed().await?;
            let detail = details.borrow_and_update().clone();
            self.progress(Progress::Staging { detail }).await?;
        }
    }

    pub(super) fn prepared_dir(&self, preparation: &Preparation) -> PathBuf {
        self.worker.work_dir.join("prepared").join(Sha256::of_json(&(preparation, &*python::VERSION)).short())
    }

    async fn fill_folder(&self, notes: Notes<'_>) -> anyhow::Result<()> {
        let (worker, resources) = (&self.worker, &self.assignment.resources);
        self.folder.remove().await?;
        tokio::fs::create_dir_all(self.folder.path.join("logs")).await?;
        let python = Environment::Runtime.build(&worker.cache, notes).await?;
        let task = self.task(notes).await?;
        let resume_from = match &self.assignment.work {
            Work::Train { resume_from: Some(manifest), .. } => {
                Some(self.fetch_checkpoint(manifest, notes).await?)
            }
            _ => None,
        };

        let gpus_per_node = resources.gpus_per_node.unwrap_or(worker.capabilities().default_gpus_per_node);
        let cpus_per_node = (resources.cpus_per_node.or(worker.profile.default_cpus_per_node))
            .unwrap_or_else(|| self.backend.default_cpus(gpus_per_node));
        let executable = text(&python.executable)?;
        let env = [
            ("PYTHONPATH", text(&python.sources)?),
            ("HF_HUB_OFFLINE", "1"),
            ("PYTHONNOUSERSITE", "1"),
            ("PYTHONUTF8", "1"),
        ];
        let spec = Spec {
            version: SPEC_VERSION,
            command: [executable, "-m", task.python_module()].map(str::to_owned).into(),
            env: BTreeMap::from(env.map(|(name, value)| (name.to_owned(), value.to_owned()))),
            nodes: resources.nodes,
            processes_per_node: gpus_per_node.max(1),
            gpus_per_node: if worker.profile.pretend_gpus { 0 } else { gpus_per_node },
            cpus_per_node,
            node_address: (worker.profile.node_address.clone())
                .or_else(|| self.backend.runs_children().then(|| "127.0.0.1".to_owned())),
            resume_from,
            task,
        };
        self.folder.write("spec.json", serde_json::to_vec_pretty(&spec)?).await?;

        let entry = python.sources.join("tunery_runtime/supervisor.py");
        let supervisor = shlex::try_join([executable, text(&entry)?, text(&self.folder.path)?])?;
        let owner_id = &self.assignment.owner_id;
        let launch =
            Launch { folder: &self.folder, owner_id, resources, gpus_per_node, cpus_per_node, supervisor };
        Ok(self.folder.write(SCRIPT, self.backend.script(&launch)).await?)
    }

    async fn task(&self, notes: Notes<'_>) -> anyhow::Result<Task> {
        let (Work::Prepare(Preparation { base_model, .. })
        | Work::Train { preparation: Preparation { base_model, .. }, .. }
        | Work::Serve { base_model, .. }) = &self.assignment.work;
        let model_dir = self.worker.cache.base_model(&self.worker.hub_url, base_model, notes).await?;
        Ok(match &self.assignment.work {
            Work::Prepare(preparation) => Task::Prepare {
                method: preparation.method,
                model_dir,
                training_records: self.fetch("inputs/training.jsonl", &preparation.training, notes).await?,
                validation_records: match &preparation.validation {
                    Some(content) => Some(self.fetch("inputs/validation.jsonl", content, notes).await?),
                    None => None,
                },
                max_length: preparation.max_length,
            },
            Work::Train { preparation, seed, hyperparameters, .. } => Task::Train {
                method: preparation.method,
                model_dir,
                base_model: ModelRevision {
                    name: base_model.name.clone(),
                    revision: base_model.revision.clone(),
                },
                prepared_dir: self.prepared_dir(preparation),
                seed: *seed,
                hyperparameters: hyperparameters.clone(),
            },
            Work::Serve { secret, idle_seconds, .. } => {
                Task::Serve { model_dir, secret: secret.clone(), idle_seconds: *idle_seconds }
            }
        })
    }

    async fn fetch_checkpoint(&self, manifest: &Manifest, notes: Notes<'_>) -> anyhow::Result<PathBuf> {
        notes(format!("Fetching the checkpoint of step {}.", manifest.step));
        let folder = self.folder.path.join("resume");
        tokio::fs::create_dir_all(&folder).await?;
        for file in &manifest.files {
            self.fetch(&format!("resume/{}", file.path), &file.content, notes).await?;
        }
        self.folder.write("resume/manifest.json", serde_json::to_vec(manifest)?).await?;
        Ok(folder)
    }

    async fn fetch(&self, name: &str, content: &Content, notes: Notes<'_>) -> anyhow::Result<PathBuf> {
        let path = self.folder.path.join(name);
        let response = self.worker.client.open_input(&self.assignment.attempt_id, &content.sha256).await?;
        download::save(response, &path, Some(&content.sha256), notes).await?;
        Ok(path)
    }
}

/// Whether the other side answered, and would only answer the same again.
fn is_lasting(error: &anyhow::Error) -> bool {
    let status = error.downcast_ref().and_then(reqwest::Error::status);
    status.is_some_and(|status| status.is_client_error() && status != reqwest::StatusCode::TOO_MANY_REQUESTS)
        || error.is::<download::WrongHash>()
        || error.is::<CallError>()
}

fn text(path: &Path) -> anyhow::Result<&str> {
    path.to_str().with_context(|| format!("the path {} is not UTF-8", path.display()))
}
