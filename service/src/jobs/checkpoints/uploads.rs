//! A checkpoint's way from its cluster to object storage. It does not depend on any attempt.

use std::time::Duration;

use bytes::Bytes;
use futures::Stream;
use sqlx::types::Json;
use tunery_protocol::{
    content::Content,
    run_folder::{Level, Manifest},
    worker::{SYNC_SECONDS, UploadResult, codes},
};

use crate::{
    Error, Result, Service, Transaction, blobs::StoredFiles, changes::Topic, clusters::Worker, jobs::JobRow,
    models::MODEL_FOLDER,
};

impl Service {
    async fn lock_upload(&self, worker: &Worker, id: &str) -> Result<(Transaction, JobRow, Manifest)> {
        worker.require_lease()?;
        let mut tx = self.db().begin().await?;
        let find = || {
            let wanted = "SELECT job_id, manifest FROM checkpoints WHERE id = $1 AND cluster_id = $2 AND store_rank IS NOT NULL";
            sqlx::query_as::<_, (String, Json<Manifest>)>(wanted).bind(id).bind(&worker.cluster_id)
        };
        let not_wanted =
            || Error::not_found(codes::NOT_WANTED, format!("This cluster has no checkpoint {id} to upload."));
        let (job_id, _) = find().fetch_optional(&mut *tx).await?.ok_or_else(not_wanted)?;
        let job = JobRow::lock(&mut tx, &job_id).await?;
        let (_, Json(manifest)) = find().fetch_optional(&mut *tx).await?.ok_or_else(not_wanted)?;
        Ok((tx, job, manifest))
    }

    /// From now on it is kept, however many newer ones come before it has arrived.
    pub async fn begin_checkpoint_upload(&self, worker: &Worker, id: &str) -> Result<Manifest> {
        let (mut tx, _, manifest) = self.lock_upload(worker, id).await?;
        sqlx::query("UPDATE checkpoints SET uploading = true WHERE id = $1")
            .bind(id)
            .execute(&mut *tx)
            .await?;
        tx.commit().await?;
        Ok(manifest)
    }

    pub async fn receive_checkpoint_file(
        &self,
        worker: &Worker,
        id: &str,
        body: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Content> {
        let (tx, job, _) = self.lock_upload(worker, id).await?;
        tx.commit().await?;
        Ok(self.store_blob(&job.project_id, body).await?.content)
    }

    pub async fn end_checkpoint_upload(&self, worker: &Worker, id: &str, result: UploadResult) -> Result<()> {
        let (mut tx, job, Manifest { step, files, .. }) = self.lock_upload(worker, id).await?;
        if result == UploadResult::Damaged {
            sqlx::query("DELETE FROM checkpoints WHERE id = $1").bind(id).execute(&mut *tx).await?;
            job.note(&mut tx, Level::Warn, &super::passed_over(step.into())).await?;
        } else {
            let files = StoredFiles::verify(&mut tx, &job.project_id, &files).await?;
            sqlx::query(
                "WITH stored AS (UPDATE checkpoints SET stored = true, uploading = false WHERE id = $1)
                 INSERT INTO checkpoint_files SELECT $1, * FROM unnest($2::text[], $3::bigint[]) ON CONFLICT DO NOTHING",
            )
            .bind(id)
            .bind(&files.paths)
            .bind(&files.blob_ids)
            .execute(&mut *tx)
            .await?;
            if !job.spec.is_command() {
                let name = format!("{}:ckpt-step-{step}", job.model_name(&mut tx).await?);
                job.publish(&mut tx, &name, Some(id), &files.below(MODEL_FOLDER)).await?;
            }
        }
        job.review_checkpoints(&mut tx).await?;
        Ok(tx.commit().await?)
    }

    /// A job succeeds only with its checkpoints in place. The worker asks again after a refusal.
    pub(crate) async fn await_stored_checkpoints(&self, worker: &Worker, job_id: &str) -> Result<()> {
        let mut changes = self.changes.subscribe(Topic::Attempts);
        let waiting = async {
            let pending = "SELECT EXISTS (SELECT FROM checkpoints c JOIN jobs j ON j.id = job_id
                           WHERE job_id = $1 AND c.cluster_id = $2 AND store_rank IS NOT NULL AND finished_at IS NULL)";
            while sqlx::query_scalar(pending)
                .bind(job_id)
                .bind(&worker.cluster_id)
                .fetch_one(self.db())
                .await?
            {
                changes.wait().await;
            }
            Ok(())
        };
        // Short, since the worker has only a few calls under way at once.
        let waited = tokio::time::timeout(Duration::from_secs(SYNC_SECONDS) / 5, waiting).await;
        waited.unwrap_or_else(|_| {
            Err(Error::unavailable("checkpoints_pending", "The job's checkpoints are still being uploaded."))
        })
    }
}
