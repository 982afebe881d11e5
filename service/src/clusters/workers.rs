//! A cluster's worker: its token, the lease that lets one act at a time, and what it has seen.

use std::time::Duration;

use sqlx::{FromRow, types::Json};
use tunery_protocol::{
    content::Sha256,
    secret::Secret,
    site::{Capabilities, Inventory},
    worker::{SYNC_SECONDS, codes, version},
};

use crate::{Database, Error, RefusalKind, Result, schema::RELEASE, text};

pub(super) const LEASE: Duration = Duration::from_secs(3 * SYNC_SECONDS);

/// Whoever presented a valid cluster token.
#[derive(Debug, FromRow)]
pub struct Worker {
    pub cluster_id: String,
    pub cluster: String,
    pub id: String,
    holds_lease: bool,
    pub(super) token_sha256: Option<Sha256>,
}

impl Worker {
    /// The service itself, acting for a worker that is gone.
    pub(crate) fn stand_in(cluster_id: &str) -> Self {
        Self {
            cluster_id: cluster_id.to_owned(),
            cluster: String::new(),
            id: String::new(),
            holds_lease: true,
            token_sha256: None,
        }
    }

    pub fn require_lease(&self) -> Result<()> {
        if self.holds_lease { Ok(()) } else { Err(lease_held()) }
    }
}

fn lease_held() -> Error {
    Error::conflict(
        codes::LEASE_HELD,
        "Another worker is acting for this cluster. This one takes over when that falls silent, unless \
         another work_dir holds attempts or checkpoints. If that is gone for good, run `tuneryd admin abandon-work`.",
    )
}

impl Database {
    pub async fn authenticate_worker(&self, token: &Secret, worker_id: &str) -> Result<Worker> {
        sqlx::query_as(
            "SELECT id AS cluster_id, name AS cluster, $2 AS id, lease_holder IS NOT DISTINCT FROM $2 AS holds_lease,
                 sha256 AS token_sha256
             FROM live_cluster_tokens JOIN clusters ON id = cluster_id WHERE sha256 = $1",
        )
        .bind(Sha256::of(token.expose()))
        .bind(worker_id)
        .fetch_optional(&self.0)
        .await?
        .ok_or_else(|| {
            let message = "This is not a cluster token, or it was replaced. `tuneryd admin add-cluster` prints one, and \
                           `rotate-cluster-token` another.";
            Error::refused(RefusalKind::Unauthenticated, "invalid_cluster_token", message)
        })
    }

    /// The refusal also goes into the cluster's status, unless another worker is serving it.
    pub async fn require_compatible(&self, worker: &Worker, protocol: u32) -> Result<()> {
        let (oldest, current) = (version::OLDEST, version::CURRENT);
        if (oldest..=current).contains(&protocol) {
            return Ok(());
        }
        let behind = if protocol < oldest { "worker" } else { "service" };
        let message = format!(
            "The worker speaks protocol {protocol}, and the service (tuneryd {RELEASE}) takes {oldest} to {current}. \
             The operator must upgrade the {behind}. Running jobs go on meanwhile."
        );
        sqlx::query(
            "UPDATE clusters SET refusal = $3 WHERE id = $1 AND refusal IS DISTINCT FROM $3
                 AND (lease_holder IS NULL OR lease_holder = $2 OR last_seen_at < now() - $4)",
        )
        .bind(&worker.cluster_id)
        .bind(&worker.id)
        .bind(&message)
        .bind(LEASE)
        .execute(&self.0)
        .await?;
        Err(Error::conflict(codes::INCOMPATIBLE, message))
    }

    /// A worker with another work folder would find no run folders and give running jobs up for lost, so
    /// it takes over only an idle cluster.
    pub(crate) async fn renew_lease(
        &self,
        worker: &Worker,
        capabilities: Option<&Capabilities>,
    ) -> Result<()> {
        let renewed = sqlx::query(
            "UPDATE clusters SET lease_holder = $2, last_seen_at = now(), refusal = NULL,
                 capabilities = coalesce($3, capabilities)
             WHERE id = $1 AND (lease_holder IS NULL OR lease_holder = $2 OR last_seen_at < now() - $4 AND (
                 split_part(lease_holder, '.', 1) = split_part($2, '.', 1)
                 OR NOT EXISTS (SELECT FROM attempts WHERE cluster_id = $1 AND state NOT IN ('waiting', 'ended')
                                    AND (state <> 'assigned' OR kind = 'run'))
                     AND NOT EXISTS (SELECT FROM checkpoints WHERE cluster_id = $1 AND store_rank IS NOT NULL)))",
        )
        .bind(&worker.cluster_id)
        .bind(&worker.id)
        .bind(capabilities.map(Json))
        .bind(LEASE)
        .execute(&self.0)
        .await?;
        if renewed.rows_affected() == 1 { Ok(()) } else { Err(lease_held()) }
    }

    pub async fn report_inventory(&self, worker: &Worker, inventory: &Inventory) -> Result<()> {
        worker.require_lease()?;
        sqlx::query("UPDATE clusters SET inventory = $2 WHERE id = $1")
            .bind(&worker.cluster_id)
            .bind(text::storable_json(serde_json::to_value(inventory)?))
            .execute(&self.0)
            .await?;
        Ok(())
    }
}
