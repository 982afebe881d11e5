//! Removes what has expired and what nothing refers to any more.

use std::time::Duration;

use futures::{StreamExt, future::ready};
use sqlx::FromRow;

use crate::{Result, Service, backup, custody};

const REMOVALS_AT_ONCE: usize = 8;
/// With this many, it is storage that is away.
const MOST_FAILURES: usize = 16;

#[derive(FromRow)]
pub(crate) struct Garbage {
    object_key: String,
    multipart_id: Option<String>,
    unfinished: bool,
}

impl Service {
    pub(crate) async fn run_janitor(&self) {
        let shortest = self.settings.blob_grace.min(self.settings.upload_idle);
        let interval = (shortest / 2).clamp(Duration::from_millis(500), Duration::from_secs(60));
        loop {
            tokio::time::sleep(interval).await;
            self.meters.rates.sweep();
            self.changes.sweep();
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
                 DELETE FROM blobs WHERE id IN (SELECT id FROM blobs b WHERE offered_at < now() - $1
                     AND NOT EXISTS (SELECT FROM blob_uses WHERE blob_id = b.id)
                     AND NOT EXISTS (SELECT FROM attempts WHERE state <> 'ended' AND state = 'collecting'
                                     AND project_id = b.project_id AND submitted_at <= b.offered_at)
                     AND NOT EXISTS (SELECT FROM checkpoints WHERE cluster_id IS NOT NULL AND uploading
                                     AND manifest->'files' @> jsonb_build_array(jsonb_build_object('sha256', b.sha256)))
                     FOR UPDATE SKIP LOCKED)
                 RETURNING object_key)
             INSERT INTO garbage (object_key) SELECT object_key FROM unused ON CONFLICT DO NOTHING",
        )
        .bind(self.settings.blob_grace)
        .execute(self.db())
        .await?;
        self.note_storage_levels().await?;
        self.take_out_garbage().await
    }

    async fn take_out_garbage(&self) -> Result<()> {
        if !custody::renew(&mut *self.db().acquire().await?, &self.storage).await? {
            tracing::warn!("no object is removed: {}", custody::NOT_OURS);
            return Ok(());
        }
        let due = sqlx::query_as(
            "SELECT * FROM garbage g WHERE due_at <= now()
                 AND NOT EXISTS (SELECT FROM object_uses WHERE object_key = g.object_key) ORDER BY due_at LIMIT 10000",
        );
        self.remove_objects(due.fetch_all(self.db()).await?).await.map(drop)
    }

    /// The only way that objects leave storage. False while they must stay.
    pub(crate) async fn remove_objects(&self, garbage: Vec<Garbage>) -> Result<bool> {
        if garbage.is_empty() {
            return Ok(true);
        }
        // A backup that begins after this look finds them unused, and does not need them.
        let mut db = self.db().acquire().await?;
        if backup::is_under_way(&mut db).await? || !custody::owns(&mut db, &self.storage).await? {
            return Ok(false);
        }
        drop(db);
        let removals = futures::stream::iter(garbage).map(|garbage| self.remove_or_postpone(garbage));
        let results = removals.buffer_unordered(REMOVALS_AT_ONCE);
        let failures: Vec<_> =
            results.filter_map(|result| ready(result.err())).take(MOST_FAILURES).collect().await;
        failures.into_iter().next().map_or(Ok(true), Err)
    }

    async fn remove_or_postpone(&self, garbage: Garbage) -> Result<()> {
        let removed = self.remove_object(&garbage).await;
        let statement = match removed {
            // One that is not yet due may still be being written, so its row stays.
            Ok(()) => "DELETE FROM garbage WHERE object_key = $1 AND due_at <= now()",
            // To the back of the line, so that one which cannot be removed holds up no other.
            Err(_) => "UPDATE garbage SET due_at = greatest(due_at, now()) WHERE object_key = $1",
        };
        sqlx::query(statement).bind(&garbage.object_key).execute(self.db()).await?;
        removed
    }

    async fn remove_object(&self, garbage: &Garbage) -> Result<()> {
        let key = &garbage.object_key;
        if let Some(multipart_id) = &garbage.multipart_id {
            self.storage.abort_direct_upload(key, multipart_id).await?;
        }
        if garbage.unfinished {
            self.storage.discard_leftovers(key).await?;
        }
        self.storage.delete(key).await
    }
}
