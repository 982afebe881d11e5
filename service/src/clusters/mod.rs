//! Clusters, as far as jobs must know them: which a project may use, what fits, and what stands in the way.

mod admin;
mod lineup;
mod sharing;
mod tokens;
mod view;
mod workers;

use sqlx::{FromRow, PgExecutor};
use tunery_protocol::{
    model::Modality,
    site::{Capabilities, Priority, Resources, Trouble},
    worker::UnhealthyNode,
};

pub use self::{
    admin::{ClusterChanges, NewCluster},
    lineup::LinedUp,
    tokens::{ClusterToken, Rotation},
    view::{ClusterStatus, ClusterView, ExcludedNode},
    workers::Worker,
};
use crate::{Error, RefusalKind, Result, Transaction, access::Caller, text, wire::Timestamp};

#[derive(Debug, FromRow)]
pub(crate) struct Cluster {
    pub id: String,
    pub name: String,
    embedded: bool,
    own_code: bool,
    #[sqlx(json(nullable))]
    pub capabilities: Option<Capabilities>,
    #[sqlx(flatten)]
    pub condition: Condition,
}

#[derive(Debug, FromRow)]
pub(crate) struct Condition {
    last_seen_at: Option<Timestamp>,
    refusal: Option<String>,
    pub maintenance: Option<String>,
    #[sqlx(json(nullable))]
    trouble: Option<Trouble>,
}

/// Each of these gives a sentence for a job that is held up, and includes the one before.
impl Condition {
    pub fn silence(&self, cluster: &str) -> Option<String> {
        if let Some(refusal) = &self.refusal {
            return Some(format!("Waiting for the cluster {cluster}. {refusal}"));
        }
        self.last_seen_at.is_none_or(|seen| seen.0 + workers::LEASE <= chrono::Utc::now()).then(|| {
            format!("Waiting to hear from the worker of the cluster {cluster}; the operator should check that it runs.")
        })
    }

    pub fn fault(&self, cluster: &str) -> Option<String> {
        let trouble =
            || Some(format!("Waiting for the cluster {cluster}. {}", self.trouble.as_ref()?.message));
        self.silence(cluster).or_else(trouble)
    }

    pub fn obstacle(&self, cluster: &str) -> Option<String> {
        let reason = self.maintenance.as_ref();
        reason
            .map(|reason| format!("Waiting for the end of maintenance on the cluster {cluster}: {reason}"))
            .or_else(|| self.fault(cluster))
    }
}

macro_rules! select_clusters {
    ($rest:literal) => {
        concat!(
            "SELECT id, name, embedded, own_code, capabilities, last_seen_at, refusal, maintenance,
                    nullif(inventory->'trouble', 'null') AS trouble
             FROM clusters ",
            $rest
        )
    };
}

impl Cluster {
    /// Fills in the cluster's defaults and refuses what it could never run.
    pub fn fit(&self, mut resources: Resources, priority: Priority) -> Result<Resources> {
        if let Some(Err(misfit)) = self.capabilities.as_ref().map(|offer| offer.fit(&mut resources, priority))
        {
            let problem = format!("on {}, {}", self.name, misfit.problem);
            return Err(Error::invalid_value(&format!("compute.{}", misfit.field), problem));
        }
        Ok(resources)
    }

    /// Own code can read all that the cluster's Unix account can, other projects' data included.
    pub fn admit_own_code(&self, caller: &Caller) -> Result<()> {
        let name = &self.name;
        let message = match self.embedded {
            _ if allows_own_code(self.embedded, self.own_code, caller.instance_admin) => return Ok(()),
            true => format!(
                "The cluster {name} runs as the service itself, so only instance admins may run their own code there. Ask one for a cluster with a worker of its own."
            ),
            false => format!(
                "The cluster {name} does not allow own code. Ask an instance admin to run `tuneryd admin allow-own-code {name}`."
            ),
        };
        Err(Error::refused(RefusalKind::Forbidden, "own_code_not_allowed", message).about("compute.cluster"))
    }

    pub fn require_listed(&self, path: &str, code: &'static str) -> Result<()> {
        if self.capabilities.as_ref().is_some_and(|offer| offer.lists(path.trim_end_matches('/'))) {
            return Ok(());
        }
        Err(not_listed(path, code))
    }

    /// Refuses an adapter that the cluster could train but not serve.
    pub fn admit_rank(&self, modality: Modality, rank: u32) -> Result<()> {
        let limit = self.capabilities.as_ref().and_then(|offer| offer.max_lora_rank);
        match limit.filter(|&most| modality == Modality::Text && rank > most) {
            Some(most) => Err(Error::invalid_value(
                "lora.rank",
                format!(
                    "the cluster {} serves adapters up to rank {most}, not {rank}; use less, or ask its admin to raise `serving.max_lora_rank`",
                    self.name
                ),
            )),
            None => Ok(()),
        }
    }

    pub async fn load(db: impl PgExecutor<'_>, id: &str) -> Result<Self> {
        Ok(sqlx::query_as(select_clusters!("WHERE id = $1")).bind(id).fetch_one(db).await?)
    }
}

fn allows_own_code(embedded: bool, turned_on: bool, instance_admin: bool) -> bool {
    if embedded { instance_admin } else { turned_on }
}

pub(crate) fn not_listed(path: &str, code: &'static str) -> Error {
    let message = format!(
        "{path} is not in a folder that the cluster lists. GET /v1/clusters shows its `readable_folders`; the operator can add one."
    );
    Error::not_found(code, message)
}

/// True unless it failed before in the last day. A node that keeps failing points to the check itself.
pub(crate) async fn exclude_node(
    tx: &mut Transaction,
    cluster_id: &str,
    node: &UnhealthyNode,
) -> Result<bool> {
    Ok(sqlx::query_scalar(
        "WITH noted AS (
             INSERT INTO unhealthy_nodes VALUES ($1, $2, $3, now() + $4 * interval '1 second')
             ON CONFLICT (cluster_id, name) DO UPDATE SET reason = $3, excluded_until = excluded.excluded_until)
         SELECT NOT EXISTS (SELECT FROM unhealthy_nodes WHERE cluster_id = $1 AND name = $2 AND excluded_until > now() - interval '1 day')",
    )
    .bind(cluster_id)
    .bind(&node.name)
    .bind(text::storable(&node.reason))
    .bind(f64::from(node.exclude_seconds))
    .fetch_one(&mut **tx)
    .await?)
}

impl Cluster {
    /// Without a name, the project's default.
    pub(crate) async fn choose(db: impl PgExecutor<'_>, caller: &Caller, name: Option<&str>) -> Result<Self> {
        let mut usable: Vec<Cluster> = sqlx::query_as(select_clusters!(
            "WHERE embedded OR id IN (SELECT cluster_id FROM cluster_grants WHERE project_id = $1)
             ORDER BY is_default DESC, id"
        ))
        .bind(&caller.project_id)
        .fetch_all(db)
        .await?;
        if let Some(index) = usable.iter().position(|cluster| name.is_none_or(|name| cluster.name == name)) {
            return Ok(usable.swap_remove(index));
        }
        let names: Vec<_> = usable.iter().map(|cluster| cluster.name.as_str()).collect();
        let Some(name) = name.filter(|_| !names.is_empty()) else { return Err(no_cluster()) };
        let message = format!("No cluster {name} for this project. Use one of: {}.", names.join(", "));
        Err(Error::not_found("cluster_not_found", message).about("compute.cluster"))
    }
}

pub(crate) fn no_cluster() -> Error {
    let message = "This project has no cluster. Ask the operator to run `tuneryd admin grant-cluster`.";
    Error::not_found("cluster_not_found", message).about("compute.cluster")
}
