//! What a restored database must forget, since the world has gone on or since the original is still in it.

use serde::Serialize;
use serde_json::json;

use crate::{
    Database, Result,
    audit::{self, Actor, Target},
    wire::Timestamp,
};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// The original is gone. Its workers and its webhooks' receivers are now this one's.
    Replacement,
    /// The original may live on, and nothing of its is touched.
    Copy,
}

/// The parts of a direct upload are in the old bucket, and so is the garbage.
const FORGET_OLD_PLACE: &str = "
    DELETE FROM garbage;
    UPDATE uploads SET object_key = NULL, multipart_id = NULL,
        status = CASE status WHEN 'pending' THEN 'expired' ELSE status END WHERE multipart_id IS NOT NULL;
    UPDATE clusters SET tunnel_url = NULL";

const CUT_OFF: &str = "
    UPDATE instance SET id = DEFAULT;
    DELETE FROM retiring_cluster_tokens;
    UPDATE clusters SET token_sha256 = encode(sha256(uuid_send(gen_random_uuid())), 'hex'), lease_holder = NULL,
        maintenance = 'This is a restored copy. `tuneryd admin maintenance ' || name || ' --end` lets its jobs run.';
    UPDATE webhook_endpoints SET enabled = false;
    UPDATE webhook_deliveries SET status = 'failed', due_at = NULL, claim = NULL WHERE status = 'pending';
    UPDATE job_integrations SET status = 'abandoned', due_at = NULL, claim = NULL,
        last_error = 'This is a restored copy, and the run belongs to the original.' WHERE status = 'forwarding'";

impl Database {
    pub(super) async fn recover(&self, backup_id: &str, storage_id: &str, purpose: Purpose) -> Result<()> {
        let is_copy = purpose == Purpose::Copy;
        sqlx::raw_sql(FORGET_OLD_PLACE).execute(&self.0).await?;
        if is_copy {
            sqlx::raw_sql(CUT_OFF).execute(&self.0).await?;
        }
        // A replacement's own workers still have their work folders, and carry on from what they find there.
        let clusters =
            sqlx::query_as("SELECT id, last_seen_at FROM clusters WHERE embedded OR $1").bind(is_copy);
        let clusters: Vec<(String, Option<Timestamp>)> = clusters.fetch_all(&self.0).await?;
        for (id, last_seen_at) in clusters {
            self.give_up_work(&id, last_seen_at, "The service was restored from a backup.").await?;
            // Slurm jobs are found and cancelled by their attempt's id, so no live one may share the original's.
            sqlx::query(
                "UPDATE attempts SET id = left(id, -10) || right(gen_random_uuid()::text, 10)
                 WHERE cluster_id = $1 AND state = 'waiting'",
            )
            .bind(&id)
            .execute(&self.0)
            .await?;
        }
        let update = sqlx::query_scalar("UPDATE instance SET storage_id = $1 RETURNING id").bind(storage_id);
        let instance: String = update.fetch_one(&self.0).await?;
        let details = json!({"backup": backup_id, "as": purpose});
        audit::record(&self.0, Actor::Operator, "instance.restored", Target::of_instance(&instance), details)
            .await
    }
}
