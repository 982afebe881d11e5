//! Replacing a cluster's token.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tunery_protocol::{content::Sha256, secret::Secret};
use utoipa::ToSchema;

use super::{Worker, admin::TOKEN_PREFIX};
use crate::{
    Database, Error, Result,
    access::RECHECK,
    audit::{self, Actor, Target},
    wire::{Timestamp, object_tag},
};

const USUAL_OVERLAP: u32 = 86_400;
const LONGEST_OVERLAP: u32 = 30 * 86_400;

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Rotation {
    /// For how long earlier tokens still work: a day if absent, at most 30. With 0 they end at once.
    pub overlap_seconds: Option<u32>,
}

object_tag!(ClusterTokenTag = "cluster.token");

#[derive(Debug, Serialize, ToSchema)]
pub struct ClusterToken {
    #[schema(inline)]
    pub object: ClusterTokenTag,
    pub cluster_id: String,
    /// Given this once.
    pub token: Secret,
    pub previous_expires_at: Timestamp,
}

impl Database {
    /// A later rotation can shorten an earlier token's time, and never lengthens it.
    pub async fn rotate_cluster_token(
        &self,
        actor: Actor<'_>,
        id_or_name: &str,
        rotation: &Rotation,
    ) -> Result<ClusterToken> {
        actor.require_to_last(None)?;
        let overlap = rotation.overlap_seconds.unwrap_or(USUAL_OVERLAP);
        if overlap > LONGEST_OVERLAP {
            return Err(Error::invalid_value("overlap_seconds", format!("use 0 to {LONGEST_OVERLAP}")));
        }
        let (cluster, token) = (self.view_cluster(None, id_or_name).await?, Secret::generate(TOKEN_PREFIX));
        let mut tx = self.0.begin().await?;
        let retired: Option<Timestamp> = sqlx::query_scalar(
            "INSERT INTO retiring_cluster_tokens
             SELECT token_sha256, id, now() + $2 FROM clusters WHERE id = $1 AND NOT embedded FOR UPDATE RETURNING expires_at",
        )
        .bind(&cluster.id)
        .bind(Duration::from_secs(overlap.into()))
        .fetch_optional(&mut *tx)
        .await?;
        let previous_expires_at = retired.ok_or_else(|| {
            let message = format!(
                "`tuneryd up` runs the cluster {}, and gives it a new token at each start.",
                cluster.name
            );
            Error::conflict("cluster_is_embedded", message)
        })?;
        sqlx::query(
            "WITH spent AS (DELETE FROM retiring_cluster_tokens WHERE cluster_id = $1 AND expires_at <= now()),
                 shortened AS (UPDATE retiring_cluster_tokens SET expires_at = $3 WHERE cluster_id = $1 AND expires_at > $3)
             UPDATE clusters SET token_sha256 = $2 WHERE id = $1",
        )
        .bind(&cluster.id)
        .bind(Sha256::of(token.expose()))
        .bind(previous_expires_at)
        .execute(&mut *tx)
        .await?;
        let details = json!({"name": cluster.name, "overlap_seconds": overlap});
        audit::record(&mut *tx, actor, "cluster.token_rotated", Target::of_instance(&cluster.id), details)
            .await?;
        tx.commit().await?;
        Ok(ClusterToken { object: ClusterTokenTag::Tag, cluster_id: cluster.id, token, previous_expires_at })
    }

    /// Waits until the token that this worker came with has ended.
    pub async fn token_lapse(&self, worker: &Worker) {
        loop {
            tokio::time::sleep(RECHECK).await;
            let live =
                sqlx::query("SELECT FROM live_cluster_tokens WHERE sha256 = $1").bind(&worker.token_sha256);
            if let Ok(None) = live.fetch_optional(&self.0).await {
                return;
            }
        }
    }
}
