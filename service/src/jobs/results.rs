//! What a job leaves behind: artifacts, a CSV of its metrics, and the tuned model.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use serde::Serialize;
use sqlx::{FromRow, types::Json};
use tunery_protocol::{content::Artifact, fine_tune::Sample, run_folder::Metrics};
use utoipa::ToSchema;

use super::{JobError, JobRow, JobStatus};
use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    blobs::{Blob, Download, StoredFiles},
    files::{self, FileInfo, Purpose, Source},
    models::{self, MODEL_FOLDER, NewModel},
    text,
    wire::{Page, PageQuery, object_tag},
};

/// OpenAI's columns, then ours, each with the metrics that can fill it.
const COLUMNS: [(&str, &[&str]); 9] = [
    ("train_loss", &["train_loss"]),
    ("train_accuracy", &["train_mean_token_accuracy", "train_accuracy"]),
    ("valid_loss", &["full_valid_loss"]),
    ("valid_mean_token_accuracy", &["full_valid_mean_token_accuracy"]),
    ("epoch", &["epoch"]),
    ("learning_rate", &["learning_rate"]),
    ("grad_norm", &["grad_norm"]),
    ("tokens_per_second", &["tokens_per_second"]),
    ("valid_accuracy", &["full_valid_accuracy"]),
];

object_tag!(ArtifactTag = "job.artifact");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct JobArtifact {
    /// The path again, as the paging cursor.
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: ArtifactTag,
    #[serde(flatten)]
    #[sqlx(flatten)]
    pub artifact: Artifact,
}

impl JobRow {
    /// With `replace_outputs`, only earlier attempts' logs stay.
    pub async fn add_artifacts(
        &self,
        tx: &mut Transaction,
        files: &StoredFiles,
        replace_outputs: bool,
    ) -> Result<()> {
        if replace_outputs {
            let clear =
                sqlx::query("DELETE FROM artifacts WHERE job_id = $1 AND NOT starts_with(path, 'logs/')");
            clear.bind(&self.id).execute(&mut **tx).await?;
        }
        sqlx::query(
            "INSERT INTO artifacts SELECT $1, * FROM unnest($2::text[], $3::bigint[]) ON CONFLICT DO NOTHING",
        )
        .bind(&self.id)
        .bind(&files.paths)
        .bind(&files.blob_ids)
        .execute(&mut **tx)
        .await?;
        Ok(())
    }

    pub(super) async fn succeed(
        &mut self,
        tx: &mut Transaction,
        artifacts: &StoredFiles,
        results: &Blob,
        samples: &[Sample],
    ) -> Result<()> {
        let weights = artifacts.below(MODEL_FOLDER);
        if weights.paths.is_empty() {
            let message = "Training ended without leaving a model. See the logs among the job's artifacts.";
            return self.fail(tx, JobError::new("training_failed", message)).await;
        }
        let name = self.model_name(tx).await?;
        self.publish(tx, &name, None, &weights).await?;
        let filename = "step_metrics.csv".to_owned();
        let info = FileInfo { filename, purpose: Purpose::FineTuneResults, expires_after_seconds: None };
        let file_id = files::insert(tx, &self.project_id, &info, Source::Stored(results), None).await?;
        sqlx::query("UPDATE jobs SET fine_tuned_model = $2, result_file_id = $3, samples = $4 WHERE id = $1")
            .bind(&self.id)
            .bind(&name)
            .bind(file_id)
            .bind(text::storable_json(serde_json::to_value(samples)?))
            .execute(&mut **tx)
            .await?;
        self.finish(tx, JobStatus::Succeeded, &format!("The job succeeded, and its model is {name}")).await
    }

    pub(super) async fn model_name(&self, tx: &mut Transaction) -> Result<String> {
        let spec = self.fine_tune()?;
        models::name_for(&mut **tx, &self.project_id, &spec.base_model, spec.suffix.as_deref(), &self.id)
            .await
    }

    pub(super) async fn publish(
        &self,
        tx: &mut Transaction,
        name: &str,
        checkpoint_id: Option<&str>,
        files: &StoredFiles,
    ) -> Result<()> {
        let spec = self.fine_tune()?;
        let hyperparameters = spec.hyperparameters()?;
        let model = NewModel {
            name,
            project_id: &self.project_id,
            cluster_id: &self.cluster_id,
            job_id: Some(&self.id),
            checkpoint_id,
            base_model: &spec.base_model,
            method: Some(spec.method),
            lora: hyperparameters.lora.as_ref(),
            quantization: hyperparameters.quantization,
        };
        model.publish(tx, files).await
    }
}

impl Service {
    /// Where a step was repeated after an interruption, its row holds the values that survived.
    pub(crate) async fn store_metrics_csv(&self, project_id: &str, job_id: &str) -> Result<Blob> {
        let header = format!("step,{}\n", COLUMNS.map(|(column, _)| column).join(","));
        let rows = sqlx::query_as::<_, (i64, Json<Metrics>)>(
            "SELECT step, data FROM job_events WHERE job_id = $1 AND kind = 'metrics' AND NOT undone ORDER BY number",
        )
        .bind(job_id)
        .fetch(self.db())
        .map_ok(|(step, values)| {
            let cell = |keys: &[&str]| keys.iter().find_map(|&key| values.get(key)).filter(|value| value.is_number()).map(ToString::to_string);
            format!("{step},{}\n", COLUMNS.map(|(_, keys)| cell(keys).unwrap_or_default()).join(","))
        });
        let lines = futures::stream::iter([Ok(header)]).chain(rows);
        self.store_blob(project_id, lines.map_ok(Bytes::from).map_err(Error::from)).await
    }

    pub async fn list_artifacts(
        &self,
        caller: &Caller,
        job_id: &str,
        query: &PageQuery,
    ) -> Result<Page<JobArtifact>> {
        super::require_visible(self.db(), caller, job_id).await?;
        let rows = query.rows(1000)?;
        let artifacts = sqlx::query_as(
            "SELECT path AS id, path, bytes, sha256 FROM artifacts JOIN blobs ON blobs.id = blob_id
             WHERE job_id = $1 AND ($2::text IS NULL OR path > $2) ORDER BY path LIMIT $3",
        )
        .bind(job_id)
        .bind(&query.after)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(artifacts, rows, |artifact: &JobArtifact| artifact.id.clone()))
    }

    pub async fn open_artifact(&self, caller: &Caller, job_id: &str, path: &str) -> Result<Download> {
        super::require_visible(self.db(), caller, job_id).await?;
        let blob = sqlx::query_as(
            "SELECT blobs.* FROM artifacts JOIN blobs ON blobs.id = blob_id WHERE job_id = $1 AND path = $2",
        )
        .bind(job_id)
        .bind(path)
        .fetch_optional(self.db())
        .await?
        .ok_or_else(|| {
            let message =
                format!("The job has no artifact {path}. GET /v1/jobs/{job_id}/artifacts lists them.");
            Error::not_found("artifact_not_found", message)
        })?;
        self.open_blob(&blob).await
    }
}
