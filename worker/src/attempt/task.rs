//! From the work that the service asks for to the task that the runtime is given, with its inputs in place.

use std::path::PathBuf;

use tunery_protocol::{
    content::Sha256,
    model::{ModelSource, UNPINNED},
    run_folder::{ModelRevision, Provenance, Task},
    worker::{Brief, Preparation, Work},
};

use super::Attempt;
use crate::{
    cache::{self, Notes},
    python,
};

impl Attempt {
    /// A folder gets its revision when a job first reads it. If it cannot be read, staging says why.
    pub(super) async fn pin_folder(&self, brief: &mut Brief) {
        if let Work::Prepare { preparation: Preparation { base_model, .. }, .. } = &mut brief.work
            && (base_model.source, &*base_model.revision) == (ModelSource::Folder, UNPINNED)
            && let Ok((_, revision)) = self.site().listed_folder(&base_model.name).await
        {
            base_model.revision = revision;
        }
    }

    fn prepared_dir(&self, preparation: &Preparation) -> PathBuf {
        self.prepared_by(python::VERSION.short(), preparation)
    }

    /// Another runtime may tokenize differently, so each has its own data.
    pub(super) fn prepared_by(&self, runtime: &str, preparation: &Preparation) -> PathBuf {
        self.site().work_dir.join("prepared").join(Sha256::of_json(&(preparation, runtime)).short())
    }

    /// Its folder, if the cluster has it whole.
    pub(super) async fn prepared_data(&self, preparation: &Preparation) -> anyhow::Result<Option<PathBuf>> {
        let folder = self.prepared_dir(preparation);
        cache::mark_used(&folder).await;
        Ok((!cache::forget_if_purged(&folder).await?).then_some(folder))
    }

    pub(super) async fn task(
        &self,
        brief: &Brief,
        model_dir: PathBuf,
        vllm: Option<PathBuf>,
        notes: Notes<'_>,
    ) -> anyhow::Result<Task> {
        let (site, inputs) = (self.site(), self.folder.path.join("inputs"));
        let priority = self.assignment.borrow().priority;
        Ok(match brief.work.clone() {
            Work::Prepare { preparation, hyperparameters, resources, merge_weights, .. } => {
                let prepared_dir = self.prepared_data(&preparation).await?;
                let (mut training_records, mut validation_records, mut images) = (None, None, Vec::new());
                if prepared_dir.is_none() {
                    training_records =
                        Some(self.fetch(inputs.join("training.jsonl"), &preparation.training, notes).await?);
                    if let Some(records) = &preparation.validation {
                        validation_records =
                            Some(self.fetch(inputs.join("validation.jsonl"), records, notes).await?);
                    }
                    for (index, pictures) in preparation.pictures.iter().enumerate() {
                        images.push(
                            self.fetch(inputs.join(format!("images-{index}.tar")), pictures, notes).await?,
                        );
                    }
                }
                Task::Prepare {
                    method: preparation.method,
                    model_dir,
                    training_records,
                    validation_records,
                    images,
                    prepared_dir,
                    hyperparameters,
                    machine: site.machine(&resources, priority).await,
                    merge_weights,
                }
            }
            Work::Train {
                preparation,
                seed,
                hyperparameters,
                start_from,
                memory_level,
                extras,
                parent_model,
            } => {
                for file in &start_from {
                    self.fetch(inputs.join("model").join(&file.path), &file.content, notes).await?;
                }
                let prepared_dir = self.prepared_dir(&preparation);
                let Preparation { method, base_model, training, validation, .. } = preparation;
                Task::Train {
                    method,
                    model_dir,
                    base_model: ModelRevision { name: base_model.name, revision: base_model.revision },
                    prepared_dir,
                    seed,
                    hyperparameters,
                    machine: site.machine(&brief.resources, priority).await,
                    start_from: start_from.first().map(|_| inputs.join("model")),
                    memory_level,
                    extras,
                    provenance: Provenance {
                        parent_model,
                        training_sha256: training.sha256,
                        validation_sha256: validation.map(|records| records.sha256),
                    },
                }
            }
            Work::Serve { serves, quantization, secret, idle_seconds, .. } => Task::Serve {
                serves,
                model_dir,
                quantization,
                secret,
                idle_seconds,
                max_adapters: site.profile.serving.max_adapters,
                max_requests: site.profile.serving.max_requests,
                max_lora_rank: site.profile.serving.max_lora_rank,
                vllm,
            },
            Work::Build { .. } | Work::Command { .. } => anyhow::bail!("own code is no task of the runtime"),
        })
    }
}
