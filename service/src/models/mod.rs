//! The models that a project can call: tuned ones, their checkpoints, imported adapters and base models.

pub mod aliases;
mod bases;
mod catalogue;
pub mod import;
pub mod profile;
mod selection;
pub mod shelf;
pub mod suggestions;

use sqlx::{FromRow, PgExecutor, types::Json};
use tunery_protocol::{
    content::Artifact,
    fine_tune::{Lora, MethodType},
    model::{BaseModel, Modality, ModelSource, Quantization},
};

pub use self::catalogue::Model;
pub(crate) use self::selection::is_pipeline;
use crate::{Error, Result, Transaction, blobs::StoredFiles};

/// Where the loadable model lies, among a job's artifacts and in a checkpoint.
pub(crate) const MODEL_FOLDER: &str = "model/";

/// Tuned models and aliases have a colon in their names. Of base models, only a bucket's and a folder's can.
pub(crate) fn is_own(name: &str) -> bool {
    name.contains(':') && !name.starts_with('/') && !name.contains("://")
}

/// `ft:<base>:<project>:<suffix>:<the random end of an id>`.
pub(crate) async fn name_for(
    db: impl PgExecutor<'_>,
    project_id: &str,
    base: &BaseModel,
    suffix: Option<&str>,
    id: &str,
) -> Result<String> {
    let project: String =
        sqlx::query_scalar("SELECT name FROM projects WHERE id = $1").bind(project_id).fetch_one(db).await?;
    let plain = |text: &str| text.replace(|c: char| !c.is_alphanumeric() && !"._-".contains(c), "-");
    let base = match base.source {
        ModelSource::Hub | ModelSource::PrivateHub => base.name.clone(),
        ModelSource::Bucket | ModelSource::Folder => plain(base.name.rsplit('/').next().unwrap_or_default()),
        ModelSource::Stored => base.name.split(':').nth(1).unwrap_or_default().to_owned(),
    };
    Ok(format!("ft:{base}:{project}:{}:{}", plain(suffix.unwrap_or_default()), &id[id.len() - 10..]))
}

/// A tuned or imported model.
#[derive(FromRow)]
pub(crate) struct Tuned {
    pub id: String,
    pub cluster_id: String,
    #[sqlx(json)]
    pub base_model: BaseModel,
    pub method: Option<MethodType>,
    #[sqlx(json(nullable))]
    pub lora: Option<Lora>,
    pub quantization: Option<Quantization>,
    #[sqlx(json)]
    pub files: Vec<Artifact>,
}

impl Tuned {
    /// By its name or an alias. One statement, so that a checkpoint being pruned is found whole or not at all.
    pub async fn find(db: impl PgExecutor<'_>, project_id: &str, name: &str) -> Result<Self> {
        sqlx::query_as(
            "SELECT m.id, cluster_id, base_model, method, lora, quantization,
                    jsonb_agg(jsonb_build_object('path', path, 'bytes', bytes, 'sha256', sha256) ORDER BY path) AS files
             FROM models m JOIN model_files f ON f.model_id = m.id AND NOT of_base JOIN blobs b ON b.id = f.blob_id
             WHERE m.project_id = $1
                 AND m.id = coalesce((SELECT model_id FROM current_aliases WHERE project_id = $1 AND name = $2), $2)
             GROUP BY m.id",
        )
        .bind(project_id)
        .bind(name)
        .fetch_optional(db)
        .await?
        .ok_or_else(|| no_such_model(name))
    }

    pub fn modality(&self) -> Modality {
        self.method.map_or(Modality::Text, MethodType::modality)
    }

    /// What must be loaded for it, and the adapter that goes on top, if any.
    pub fn into_layers(self) -> (BaseModel, Vec<Artifact>) {
        match self.lora {
            Some(_) => (self.base_model, self.files),
            None => (BaseModel::stored(&self.id, &self.files), Vec::new()),
        }
    }
}

pub(crate) struct NewModel<'a> {
    pub name: &'a str,
    pub project_id: &'a str,
    pub cluster_id: &'a str,
    pub job_id: Option<&'a str>,
    pub checkpoint_id: Option<&'a str>,
    pub base_model: &'a BaseModel,
    pub method: Option<MethodType>,
    pub lora: Option<&'a Lora>,
    pub quantization: Option<Quantization>,
}

impl NewModel<'_> {
    /// Does nothing without files, since such a model would silently answer as its base, or if that base is
    /// gone. A name never comes to mean other weights.
    pub async fn publish(&self, tx: &mut Transaction, files: &StoredFiles) -> Result<()> {
        let base = match self.lora {
            Some(_) => stored_files(tx, self.project_id, self.base_model).await?,
            None => Some(StoredFiles::default()),
        };
        let Some(base) = base.filter(|_| !files.paths.is_empty()) else { return Ok(()) };
        sqlx::query(
            "WITH model AS (
                 INSERT INTO models (id, project_id, cluster_id, job_id, checkpoint_id, base_model, method, lora, quantization)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (id) DO NOTHING RETURNING id)
             INSERT INTO model_files SELECT *, false FROM model, unnest($10::text[], $11::bigint[])
             UNION SELECT *, true FROM model, unnest($12::text[], $13::bigint[]) ON CONFLICT DO NOTHING",
        )
        .bind(self.name)
        .bind(self.project_id)
        .bind(self.cluster_id)
        .bind(self.job_id)
        .bind(self.checkpoint_id)
        .bind(Json(self.base_model))
        .bind(self.method)
        .bind(self.lora.map(Json))
        .bind(self.quantization)
        .bind(&files.paths)
        .bind(&files.blob_ids)
        .bind(&base.paths)
        .bind(&base.blob_ids)
        .execute(&mut **tx)
        .await?;
        Ok(())
    }
}

/// The blobs that whatever builds on this base must hold on to. `None` if they are gone.
pub(crate) async fn stored_files(
    tx: &mut Transaction,
    project_id: &str,
    base: &BaseModel,
) -> Result<Option<StoredFiles>> {
    let mut stored = StoredFiles::default();
    for file in base.files.iter().filter(|_| base.source == ModelSource::Stored) {
        let found =
            sqlx::query_scalar("SELECT id FROM blobs WHERE project_id = $1 AND sha256 = $2 FOR KEY SHARE");
        let Some(id) = found.bind(project_id).bind(&file.sha256).fetch_optional(&mut **tx).await? else {
            return Ok(None);
        };
        stored.paths.push(file.path.to_string());
        stored.blob_ids.push(id);
    }
    Ok(Some(stored))
}

pub(crate) fn no_such_model(name: &str) -> Error {
    Error::not_found(
        "model_not_found",
        format!("No model {name} in this project. GET /v1/models lists them."),
    )
    .about("model")
}
