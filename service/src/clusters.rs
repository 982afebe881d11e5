//! Clusters, the projects that may use them, and the lease that lets one worker act for each.

use std::time::Duration;

use serde::Serialize;
use sqlx::{FromRow, PgExecutor};
use tunery_protocol::{
    content::Sha256,
    fine_tune::Resources,
    secret::Secret,
    worker::{Capabilities, SYNC_SECONDS, codes},
};
use utoipa::ToSchema;

use crate::{
    Database, Error, RefusalKind, Result,
    access::Caller,
    error::on_constraint,
    text,
    wire::{Page, Timestamp, new_id, object_tag},
};

const LEASE: Duration = Duration::from_secs(3 * SYNC_SECONDS);
const TOKEN_PREFIX: &str = "tunery-cluster-";

object_tag!(ClusterTag = "cluster");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Cluster {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: ClusterTag,
    pub name: String,
    pub is_default: bool,
    /// As its worker last reported them.
    #[sqlx(json(nullable))]
    pub capabilities: Option<Capabilities>,
    /// The worker's last contact.
    pub last_seen_at: Option<Timestamp>,
}

impl Cluster {
    /// Fills in the cluster's defaults and refuses what it could never run.
    pub(crate) fn fit(&self, mut resources: Resources) -> Result<Resources> {
        let Some(capabilities) = &self.capabilities else { return Ok(resources) };
        let gpus = *resources.gpus_per_node.get_or_insert(capabilities.default_gpus_per_node);
        for (field, asked, most) in [
            ("compute.nodes", resources.nodes, capabilities.max_nodes),
            ("compute.gpus_per_node", gpus, capabilities.max_gpus_per_node),
        ] {
            if let Some(most) = most.filter(|&most| asked > most) {
                let problem = format!("the cluster {} allows at most {most}, not {asked}", self.name);
                return Err(Error::invalid_value(field, problem));
            }
        }
        Ok(resources)
    }

    pub(crate) async fn load(db: impl PgExecutor<'_>, id: &str) -> Result<Self> {
        Ok(sqlx::query_as("SELECT * FROM clusters WHERE id = $1").bind(id).fetch_one(db).await?)
    }
}

pub(crate) fn is_attended(last_seen_at: Option<Timestamp>) -> bool {
    last_seen_at.is_some_and(|seen| seen.0 + LEASE > chrono::Utc::now())
}

pub(crate) fn waiting_for_worker(cluster: &str) -> String {
    format!(
        "Waiting to hear from the worker of the cluster {cluster}; the operator should check that it runs."
    )
}

/// Whoever presented a valid cluster token.
#[derive(Debug, FromRow)]
pub struct Worker {
    pub cluster_id: String,
    pub id: String,
    holds_lease: bool,
}

impl Worker {
    pub fn require_lease(&self) -> Result<()> {
        if self.holds_lease { Ok(()) } else { Err(lease_held()) }
    }
}

fn lease_held() -> Error {
    Error::conflict(
        codes::LEASE_HELD,
        "Another worker is acting for this cluster. This one takes over when that falls silent, unless attempts \
         are running from another work_dir.",
    )
}

impl Database {
    /// Registers a cluster for the given projects and returns its worker's token.
    pub async fn add_cluster(&self, name: &str, project_ids: &[String]) -> Result<Secret> {
        text::check_name("name", name)?;
        let (id, token) = (new_id("cluster-"), Secret::generate(TOKEN_PREFIX));
        let taken =
            Error::conflict("name_taken", format!("A cluster named {name} exists. Choose another name."));
        let mut tx = self.0.begin().await?;
        sqlx::query("INSERT INTO clusters (id, name, token_sha256, embedded) VALUES ($1, $2, $3, false)")
            .bind(&id)
            .bind(name)
            .bind(Sha256::of(token.expose()))
            .execute(&mut *tx)
            .await
            .map_err(on_constraint("cluster_name_is_unique", taken))?;
        sqlx::query("INSERT INTO cluster_grants SELECT DISTINCT $1, unnest($2::text[])")
            .bind(&id)
            .bind(project_ids)
            .execute(&mut *tx)
            .await?;
        tx.commit().await?;
        Ok(token)
    }

    /// Registers a cluster that `tuneryd up` runs, or gives it a fresh token and a free lease.
    pub async fn embed_cluster(&self, name: &str) -> Result<Secret> {
        let token = Secret::generate(TOKEN_PREFIX);
        let stored = sqlx::query(
            "INSERT INTO clusters (id, name, token_sha256, embedded) VALUES ($1, $2, $3, true)
             ON CONFLICT (name) DO UPDATE SET token_sha256 = $3, lease_holder = NULL WHERE clusters.embedded",
        )
        .bind(new_id("cluster-"))
        .bind(name)
        .bind(Sha256::of(token.expose()))
        .execute(&self.0)
        .await?;
        if stored.rows_affected() == 0 {
            let message = format!("The cluster {name} has a worker of its own. Use `tuneryd serve` with it.");
            return Err(Error::conflict("name_taken", message));
        }
        Ok(token)
    }

    pub async fn make_default_cluster(&self, name: &str) -> Result<()> {
        let id = self.cluster_id(name).await?;
        let mut tx = self.0.begin().await?;
        sqlx::query("UPDATE clusters SET is_default = false WHERE is_default").execute(&mut *tx).await?;
        sqlx::query("UPDATE clusters SET is_default = true WHERE id = $1").bind(id).execute(&mut *tx).await?;
        Ok(tx.commit().await?)
    }

    pub async fn grant_cluster(&self, name: &str, project_id: &str) -> Result<()> {
        sqlx::query("INSERT INTO cluster_grants VALUES ($1, $2) ON CONFLICT DO NOTHING")
            .bind(self.cluster_id(name).await?)
            .bind(project_id)
            .execute(&self.0)
            .await?;
        Ok(())
    }

    async fn cluster_id(&self, name: &str) -> Result<String> {
        sqlx::query_scalar("SELECT id FROM clusters WHERE name = $1")
            .bind(name)
            .fetch_optional(&self.0)
            .await?
            .ok_or_else(|| Error::not_found("cluster_not_found", format!("No cluster is named {name}.")))
    }

    /// The clusters that the caller may use, the default first.
    pub async fn list_clusters(&self, caller: &Caller) -> Result<Page<Cluster>> {
        let clusters = sqlx::query_as(
            "SELECT * FROM clusters
             WHERE embedded OR id IN (SELECT cluster_id FROM cluster_grants WHERE project_id = $1)
             ORDER BY is_default DESC, id",
        )
        .bind(&caller.project_id)
        .fetch_all(&self.0)
        .await?;
        Ok(Page::whole(clusters, |cluster: &Cluster| cluster.id.clone()))
    }

    pub(crate) async fn choose_cluster(&self, caller: &Caller, name: Option<&str>) -> Result<Cluster> {
        let mut usable = self.list_clusters(caller).await?.data;
        if let Some(index) = usable.iter().position(|cluster| name.is_none_or(|name| cluster.name == name)) {
            return Ok(usable.swap_remove(index));
        }
        let names: Vec<_> = usable.iter().map(|cluster| cluster.name.as_str()).collect();
        let message = match name.filter(|_| !names.is_empty()) {
            Some(name) => format!("No cluster {name} for this project. Use one of: {}.", names.join(", ")),
            None => {
                "This project has no cluster. Ask the operator to run `tuneryd admin grant-cluster`.".into()
            }
        };
        Err(Error::not_found("cluster_not_found", message).about("compute.cluster"))
    }

    pub async fn authenticate_worker(&self, token: &Secret, worker_id: &str) -> Result<Worker> {
        sqlx::query_as(
            "SELECT id AS cluster_id, $2 AS id, lease_holder IS NOT DISTINCT FROM $2 AS holds_lease
             FROM clusters WHERE token_sha256 = $1",
        )
        .bind(Sha256::of(token.expose()))
        .bind(worker_id)
        .fetch_optional(&self.0)
        .await?
        .ok_or_else(|| {
            let message = "This is not a cluster token. `tuneryd admin add-cluster` prints one.";
            Error::refused(RefusalKind::Unauthenticated, "invalid_cluster_token", message)
        })
    }

    /// A worker with another work folder would find no run folders and give running jobs up for lost, so
    /// it takes over only an idle cluster.
    pub(crate) async fn renew_lease(&self, worker: &Worker, capabilities: &Capabilities) -> Result<()> {
        let renewed = sqlx::query(
            "UPDATE clusters SET lease_holder = $2, last_seen_at = now(), capabilities = $3
             WHERE id = $1 AND (lease_holder IS NULL OR lease_holder = $2 OR last_seen_at < now() - $4 AND (
                 split_part(lease_holder, '.', 1) = split_part($2, '.', 1)
                 OR NOT EXISTS (SELECT FROM attempts WHERE cluster_id = $1 AND state IN ('submitted', 'running'))))",
        )
        .bind(&worker.cluster_id)
        .bind(&worker.id)
        .bind(sqlx::types::Json(capabilities))
        .bind(LEASE)
        .execute(&self.0)
        .await?;
        if renewed.rows_affected() == 1 { Ok(()) } else { Err(lease_held()) }
    }
}
