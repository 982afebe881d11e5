//! Checkpoints that are safe in object storage. Each can be resumed from, and called as a model.

use serde::Serialize;
use sqlx::{FromRow, types::Json};
use tunery_protocol::run_folder::{Level, Manifest, Metrics};
use utoipa::ToSchema;

use super::JobRow;
use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    blobs::StoredFiles,
    models::{self, MODEL_FOLDER},
    text,
    wire::{Page, PageQuery, Timestamp, new_id, object_tag},
};

const KEPT_PER_JOB: i64 = 10;

object_tag!(CheckpointTag = "fine_tuning.job.checkpoint");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Checkpoint {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: CheckpointTag,
    pub created_at: Timestamp,
    pub fine_tuning_job_id: String,
    pub step_number: i64,
    /// Works as `model` in a chat completion.
    pub fine_tuned_model_checkpoint: Option<String>,
    #[sqlx(json)]
    #[schema(value_type = Object)]
    pub metrics: Metrics,
}

impl JobRow {
    /// Publishing the same step again changes nothing, so a worker may repeat it.
    pub async fn publish_checkpoint(
        &self,
        tx: &mut Transaction,
        attempt: i32,
        manifest: Manifest,
    ) -> Result<()> {
        let files = StoredFiles::verify(tx, &self.project_id, &manifest.files).await?;
        let id = new_id("ftckpt_");
        let inserted = sqlx::query(
            "INSERT INTO checkpoints (id, job_id, attempt, step, life_state, metrics) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (job_id, step) DO NOTHING",
        )
        .bind(&id)
        .bind(&self.id)
        .bind(attempt)
        .bind(i64::from(manifest.step))
        .bind(manifest.life_state)
        .bind(text::storable_json(manifest.metrics.into()))
        .execute(&mut **tx)
        .await?;
        if inserted.rows_affected() == 0 {
            return Ok(());
        }
        sqlx::query("INSERT INTO checkpoint_files SELECT $1, * FROM unnest($2::text[], $3::bigint[]) ON CONFLICT DO NOTHING")
            .bind(&id)
            .bind(&files.paths)
            .bind(&files.blob_ids)
            .execute(&mut **tx)
            .await?;
        let name = format!("{}:ckpt-step-{}", self.model_name(tx).await?, manifest.step);
        models::publish(tx, &name, self, Some(&id), &files.below(MODEL_FOLDER)).await?;
        sqlx::query(
            "WITH progressed AS (UPDATE jobs SET setbacks = 0 WHERE id = $1)
             DELETE FROM checkpoints
             WHERE id IN (SELECT id FROM checkpoints WHERE job_id = $1 ORDER BY step DESC OFFSET $2)",
        )
        .bind(&self.id)
        .bind(KEPT_PER_JOB)
        .execute(&mut **tx)
        .await?;
        self.note(tx, Level::Info, &format!("Saved a checkpoint at step {}.", manifest.step)).await
    }

    pub(super) async fn newest_checkpoint(&self, tx: &mut Transaction) -> Result<Option<Manifest>> {
        let newest: Option<(String, i64, i64, Json<Metrics>)> =
            sqlx::query_as("SELECT id, step, life_state, metrics FROM checkpoints WHERE job_id = $1 ORDER BY step DESC LIMIT 1")
                .bind(&self.id)
                .fetch_optional(&mut **tx)
                .await?;
        let Some((id, step, life_state, Json(metrics))) = newest else { return Ok(None) };
        let files = sqlx::query_as(
            "SELECT path, bytes, sha256 FROM checkpoint_files JOIN blobs ON blobs.id = blob_id
             WHERE checkpoint_id = $1 ORDER BY path",
        )
        .bind(id)
        .fetch_all(&mut **tx)
        .await?;
        Ok(Some(Manifest { step: step as u32, life_state, metrics, files }))
    }
}

impl Service {
    /// The highest step first.
    pub async fn list_checkpoints(
        &self,
        caller: &Caller,
        job_id: &str,
        query: &PageQuery,
    ) -> Result<Page<Checkpoint>> {
        super::require_visible(self.db(), caller, job_id).await?;
        if query.after.as_ref().is_some_and(|id| !id.starts_with("ftckpt_")) {
            return Err(Error::invalid_value("after", "give the id of one of this job's checkpoints"));
        }
        let rows = query.rows(10)?;
        // If the cursor's checkpoint was pruned, so was every older one, and the list has ended.
        let checkpoints = sqlx::query_as(
            "SELECT c.id, c.created_at, c.job_id AS fine_tuning_job_id, step AS step_number,
                    m.id AS fine_tuned_model_checkpoint, metrics || jsonb_build_object('step', step) AS metrics
             FROM checkpoints c LEFT JOIN models m ON m.checkpoint_id = c.id
             WHERE c.job_id = $1
                 AND ($2::text IS NULL OR step < (SELECT step FROM checkpoints WHERE id = $2 AND job_id = $1))
             ORDER BY step DESC LIMIT $3",
        )
        .bind(job_id)
        .bind(&query.after)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(checkpoints, rows, |checkpoint: &Checkpoint| checkpoint.id.clone()))
    }
}
