//! Removes what has expired and what nothing refers to any more.

use std::time::Duration;

use crate::{Result, Service};

impl Service {
    pub(crate) async fn run_janitor(&self) {
        let shortest = self.settings.blob_grace.min(self.settings.upload_idle);
        let interval = (shortest / 2).clamp(Duration::from_millis(500), Duration::from_secs(60));
        loop {
            tokio::time::sleep(interval).await;
            self.meters.rates.sweep();
            if let Err(error) = self.tidy().await {
                tracing::warn!(%error, "tidying failed and will be retried");
            }
        }
    }

    async fn tidy(&self) -> Result<()> {
        sqlx::query(
            "DELETE FROM files f WHERE expires_at < now() AND NOT EXISTS (SELECT FROM job_inputs WHERE file_id = f.id)",
        )
        .execute(self.db())
        .await?;
        self.discard_spent_uploads().await?;
        self.forget_old_deliveries().await?;
        self.delete_ephemeral_jobs().await?;
        // The grace period covers the moment between storing a blob and committing the row that uses it.
        // An attempt names its results only once all are uploaded, which can take longer.
        sqlx::query(
            "WITH unused AS (
                 DELETE FROM blobs b WHERE offered_at < now() - $1
                     AND NOT EXISTS (SELECT FROM blob_uses WHERE blob_id = b.id)
                     AND NOT EXISTS (SELECT FROM attempts WHERE state <> 'ended' AND state = 'collecting'
                                     AND project_id = b.project_id AND submitted_at <= b.offered_at)
                     AND NOT EXISTS (SELECT FROM checkpoints WHERE cluster_id IS NOT NULL AND uploading
                                     AND manifest->'files' @> jsonb_build_array(jsonb_build_object('sha256', b.sha256)))
                 RETURNING object_key)
             INSERT INTO garbage (object_key) SELECT object_key FROM unused ON CONFLICT DO NOTHING",
        )
        .bind(self.settings.blob_grace)
        .execute(self.db())
        .await?;
        self.note_storage_levels().await?;
        self.take_out_garbage().await
    }

    pub(crate) async fn remove_object(&self, key: &str, multipart_id: Option<&str>) -> Result<()> {
        if let Some(multipart_id) = multipart_id {
            self.storage.abort_direct_upload(key, multipart_id).await?;
        }
        self.storage.delete(key).await
    }

    async fn take_out_garbage(&self) -> Result<()> {
        let garbage: Vec<(String, Option<String>)> =
            sqlx::query_as("SELECT object_key, multipart_id FROM garbage WHERE due_at <= now() LIMIT 10000")
                .fetch_all(self.db())
                .await?;
        for (key, multipart_id) in garbage {
            self.remove_object(&key, multipart_id.as_deref()).await?;
            sqlx::query("DELETE FROM garbage WHERE object_key = $1").bind(key).execute(self.db()).await?;
        }
        Ok(())
    }
}
