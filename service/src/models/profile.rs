//! One model in full: what it is called for, where it came from, and its files.

use serde::Serialize;
use sqlx::FromRow;
use tunery_protocol::{
    content::Artifact,
    fine_tune::{Lora, MethodType},
    model::{BaseModel, Modality, Quantization},
};
use utoipa::ToSchema;

use super::{Tuned, is_own, is_pipeline};
use crate::{
    Error, Result, Service,
    access::Caller,
    blobs::Download,
    clusters::Cluster,
    wire::{Page, Timestamp, object_tag},
};

/// How many tunes back a lineage goes.
const DEEPEST: i32 = 20;

#[derive(Debug)]
pub struct ModelProfile {
    /// Never an alias.
    pub id: String,
    pub modality: Modality,
    /// What it was tuned from, or the model itself if it is a base.
    pub base: BaseModel,
    /// Of a base model, as far as the hub tells.
    pub lacks_chat_template: bool,
    /// None for a base model.
    pub tuning: Option<Tuning>,
}

#[derive(Debug)]
pub struct Tuning {
    /// None if it was imported.
    pub method: Option<MethodType>,
    pub lora: Option<Lora>,
    pub quantization: Option<Quantization>,
    pub files: Vec<Artifact>,
}

/// One step of a lineage.
#[derive(Debug, FromRow)]
pub struct Generation {
    pub model: String,
    /// None once the model is deleted, and then nothing else is known of it.
    pub created_at: Option<Timestamp>,
    pub method: Option<MethodType>,
    /// The base model, unless that is an earlier result.
    pub base: Option<String>,
    pub checkpoint_step: Option<i64>,
    pub job_id: Option<String>,
    pub job_name: Option<String>,
    pub training_file: Option<String>,
    /// None once the file is deleted.
    pub training_filename: Option<String>,
}

object_tag!(ModelFileTag = "model.file");

#[derive(Debug, Serialize, ToSchema)]
pub struct WeightsFile {
    /// The path again.
    pub id: String,
    #[schema(inline)]
    pub object: ModelFileTag,
    #[serde(flatten)]
    pub artifact: Artifact,
}

impl Service {
    /// By any name that can be called.
    pub async fn profile_model(&self, caller: &Caller, name: &str) -> Result<ModelProfile> {
        if is_own(name) {
            let tuned = Tuned::find(self.db(), &caller.project_id, name).await?;
            let modality = tuned.modality();
            let Tuned { id, base_model, method, lora, quantization, files, .. } = tuned;
            let tuning = Some(Tuning { method, lora, quantization, files });
            return Ok(ModelProfile { id, modality, base: base_model, lacks_chat_template: false, tuning });
        }
        let cluster = Cluster::choose(self.db(), caller, None).await.ok();
        let base = self.pin_base_model(&caller.project_id, name, cluster.as_ref()).await?;
        let modality = if is_pipeline(&base) == Some(true) { Modality::Images } else { Modality::Text };
        let lacks = sqlx::query_scalar(
            "SELECT bool_or(lacks_chat_template) IS TRUE FROM base_models WHERE name = $1 AND coalesce(project_id, $2) = $2",
        );
        let lacks_chat_template = lacks.bind(name).bind(&caller.project_id).fetch_one(self.db()).await?;
        Ok(ModelProfile { id: name.to_owned(), modality, base, lacks_chat_template, tuning: None })
    }

    /// The earlier results that led to this one, the first of them first, and then itself.
    pub async fn trace_lineage(&self, caller: &Caller, id: &str) -> Result<Vec<Generation>> {
        Ok(sqlx::query_as(
            "WITH RECURSIVE line (model, depth) AS (
                 SELECT $2::text, 0
                 UNION ALL SELECT parent, depth + 1 FROM line, LATERAL (
                     SELECT coalesce(spec->>'parent_model',
                                     CASE WHEN base_model->>'source' = 'stored' THEN base_model->>'name' END) AS parent
                     FROM models m LEFT JOIN jobs j ON j.id = job_id WHERE m.id = model AND m.project_id = $1) found
                 WHERE parent IS NOT NULL AND depth < $3)
             SELECT model, m.created_at, method, c.step AS checkpoint_step, m.job_id, j.name AS job_name,
                    CASE WHEN base_model->>'source' <> 'stored' THEN base_model->>'name' END AS base,
                    spec->>'training_file' AS training_file, f.filename AS training_filename
             FROM line LEFT JOIN models m ON m.id = model AND m.project_id = $1
             LEFT JOIN checkpoints c ON c.id = checkpoint_id
             LEFT JOIN jobs j ON j.id = m.job_id
             LEFT JOIN files f ON f.id = spec->>'training_file' AND f.project_id = $1
             ORDER BY depth DESC",
        )
        .bind(&caller.project_id)
        .bind(id)
        .bind(DEEPEST)
        .fetch_all(self.db())
        .await?)
    }

    pub async fn list_model_files(&self, caller: &Caller, name: &str) -> Result<Page<WeightsFile>> {
        let file = |artifact: Artifact| WeightsFile {
            id: artifact.path.to_string(),
            object: ModelFileTag::Tag,
            artifact,
        };
        let files = Tuned::find(self.db(), &caller.project_id, name).await?.files;
        Ok(Page::whole(files.into_iter().map(file).collect(), |file| file.id.clone()))
    }

    pub async fn open_model_file(&self, caller: &Caller, name: &str, path: &str) -> Result<Download> {
        let files = Tuned::find(self.db(), &caller.project_id, name).await?.files;
        let file = files.iter().find(|file| file.path.as_str() == path).ok_or_else(|| {
            let message = format!("The model has no file {path}. GET /v1/model_files lists them.");
            Error::not_found("artifact_not_found", message)
        })?;
        self.open_blob(&self.find_blob(&caller.project_id, &file.content.sha256).await?).await
    }
}
