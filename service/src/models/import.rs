//! A plain peft adapter, trained elsewhere, as a model of the project.

use serde_json::json;
use std::collections::BTreeMap;

use futures::TryStreamExt;
use serde::Deserialize;
use tunery_protocol::{
    content::RelativePath,
    fine_tune::Lora,
    model::{Modality, Quantization, is_model_file},
};
use utoipa::ToSchema;

use super::{Model, NewModel, Tuned, is_own, is_pipeline, name_for};
use crate::{
    Error, Result, Service,
    access::Caller,
    blobs::{Blob, StoredFiles},
    clusters::Cluster,
    files::FileRow,
    text,
    wire::new_id,
};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const MOST_FILES: usize = 32;
const LONGEST_JSON: u64 = 8 << 20;

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewAdapter {
    /// The ids of files uploaded as `user_data`: `adapter_config.json` and `adapter_model.safetensors`, and the
    /// tokenizer's files if they differ from the base's.
    pub files: Vec<String>,
    /// By default, the one that `adapter_config.json` names.
    pub base_model: Option<String>,
    /// For an adapter that was trained on a quantized base.
    pub quantization: Option<Quantization>,
    pub suffix: Option<String>,
    pub cluster: Option<String>,
}

#[derive(Deserialize)]
struct AdapterConfig {
    peft_type: String,
    task_type: Option<String>,
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    r: u32,
    lora_alpha: f64,
    lora_dropout: Option<f64>,
    rank_pattern: Option<BTreeMap<String, u32>>,
}

fn unusable(problem: impl std::fmt::Display) -> Error {
    Error::invalid("invalid_adapter", format!("These files are not a usable adapter: {problem}."))
        .about("files")
}

impl Service {
    /// Whether each weight fits the base is checked by the engine, when the model is first called.
    pub async fn import_adapter(&self, caller: &Caller, new: NewAdapter) -> Result<Model> {
        if let Some(suffix) = &new.suffix {
            text::check_length("suffix", suffix, 64)?;
        }
        let cluster = Cluster::choose(self.db(), caller, new.cluster.as_deref())
            .await
            .map_err(|error| error.about("cluster"))?;
        let files = self.adapter_files(caller, &new.files).await?;
        let part = |name| {
            files
                .get(name)
                .ok_or_else(|| unusable(format!("{name} is not among them; upload it under that name")))
        };
        let config = self.read_start(part(CONFIG)?, LONGEST_JSON).await?;
        let config: AdapterConfig = serde_json::from_slice(&config)
            .map_err(|error| unusable(format!("{CONFIG} is not that of a LoRA adapter ({error})")))?;
        if config.peft_type != "LORA" || config.task_type.is_some_and(|task| task != "CAUSAL_LM") {
            return Err(unusable("only LoRA adapters of causal language models can be imported"));
        }
        let weights = part(WEIGHTS)?;
        if declared_size(&self.read_start(weights, LONGEST_JSON).await?) != Some(weights.content.bytes) {
            return Err(unusable(format!(
                "{WEIGHTS} is cut short, or is not a safetensors file; upload it again"
            )));
        }
        let largest_rank =
            config.rank_pattern.into_iter().flat_map(BTreeMap::into_values).fold(config.r, u32::max);
        if new.quantization.is_none() {
            cluster.admit_rank(Modality::Text, largest_rank).map_err(|error| error.about("files"))?;
        }

        let named = config.base_model_name_or_path.map(|name| match config.revision {
            Some(revision) if !is_own(&name) && !name.starts_with('/') && !name.contains("://") => {
                format!("{name}@{revision}")
            }
            _ => name,
        });
        let name = new
            .base_model
            .or(named)
            .ok_or_else(|| Error::invalid_value("base_model", format!("{CONFIG} names none; give it")))?;
        let base = async {
            let whole = if is_own(&name) {
                let tuned = Tuned::find(self.db(), &caller.project_id, &name).await?;
                (tuned.lora.is_none() && tuned.modality() == Modality::Text).then(|| tuned.into_layers().0)
            } else {
                Some(self.pin_base_model(&caller.project_id, &name, Some(&cluster)).await?)
            };
            whole
                .filter(|base| is_pipeline(base) != Some(true))
                .ok_or_else(|| Error::invalid_value("base_model", "give a whole language model"))
        };
        let base_model = base.await.map_err(|error: Error| error.about("base_model"))?;

        let mut tx = self.db().begin().await?;
        let name =
            name_for(&mut *tx, &caller.project_id, &base_model, new.suffix.as_deref(), &new_id("")).await?;
        let model = NewModel {
            name: &name,
            project_id: &caller.project_id,
            cluster_id: &cluster.id,
            job_id: None,
            checkpoint_id: None,
            base_model: &base_model,
            method: None,
            lora: Some(&Lora {
                rank: config.r,
                alpha: config.lora_alpha,
                dropout: config.lora_dropout.unwrap_or(0.0),
            }),
            quantization: new.quantization,
        };
        let (paths, blob_ids) = files.into_iter().map(|(path, blob)| (path, blob.id)).unzip();
        model.publish(&mut tx, &StoredFiles { paths, blob_ids }).await?;
        caller
            .audit(
                &mut tx,
                "model.imported",
                &name,
                json!({"files": new.files, "base_model": base_model.name}),
            )
            .await?;
        tx.commit().await?;
        self.get_model(caller, &name).await
    }

    async fn adapter_files(&self, caller: &Caller, ids: &[String]) -> Result<BTreeMap<String, Blob>> {
        if ids.len() > MOST_FILES {
            return Err(unusable(format!("give at most {MOST_FILES}")));
        }
        let mut files = BTreeMap::new();
        for id in ids {
            let file = FileRow::load(self.db(), &caller.project_id, id)
                .await
                .map_err(|error| error.about("files"))?;
            let name = file.filename.rsplit('/').next().unwrap_or_default().to_owned();
            if !(is_model_file(&name) || name == "README.md") || RelativePath::try_from(name.clone()).is_err()
            {
                return Err(unusable(format!(
                    "leave out {name}, since only safetensors, settings and tokenizers are read"
                )));
            }
            if files.insert(name.clone(), file.blob(self.db()).await?).is_some() {
                return Err(unusable(format!("{name} is given twice")));
            }
        }
        Ok(files)
    }

    async fn read_start(&self, blob: &Blob, most: u64) -> Result<Vec<u8>> {
        if blob.content.bytes == 0 {
            return Ok(Vec::new());
        }
        let chunks = self.storage.read(&blob.object_key, Some(0..most.min(blob.content.bytes))).await?;
        Ok(chunks.try_collect::<Vec<_>>().await?.concat())
    }
}

/// How long a safetensors file that starts like this must be.
fn declared_size(start: &[u8]) -> Option<u64> {
    let (length, rest) = start.split_first_chunk()?;
    let length = u64::from_le_bytes(*length);
    let header: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(rest.get(..length.try_into().ok()?)?).ok()?;
    header.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max()?.checked_add(8 + length)
}
