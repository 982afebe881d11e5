//! A cluster as callers see it.

use serde::{Deserialize, Serialize};
use sqlx::{FromRow, types::Json};
use tunery_protocol::{
    secret::Secret,
    site::{Capabilities, Inventory, Node, Partition, TroubleCode},
};
use utoipa::ToSchema;

use super::Condition;
use crate::{
    Database, Error, Result,
    access::Caller,
    wire::{Page, Timestamp, object_tag},
};

object_tag!(ClusterTag = "cluster");

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Cluster)]
pub struct ClusterView {
    pub id: String,
    #[schema(inline)]
    pub object: ClusterTag,
    pub name: String,
    pub is_default: bool,
    /// Whether `tuneryd up` runs it. It is then open to every project, and needs no token.
    pub is_embedded: bool,
    /// Whether this caller may run command jobs on it.
    pub allows_own_code: bool,
    pub status: ClusterStatus,
    /// Why it takes no new work, if it does not.
    pub status_detail: Option<String>,
    /// The worker's last contact.
    pub last_seen_at: Option<Timestamp>,
    /// As its worker last reported them.
    pub capabilities: Option<Capabilities>,
    pub gpus: u32,
    pub free_gpus: u32,
    pub partitions: Vec<Partition>,
    pub nodes: Vec<Node>,
    /// Nodes that failed a health check, and are avoided for now.
    pub excluded_nodes: Vec<ExcludedNode>,
    pub running_jobs: i64,
    pub queued_jobs: i64,
    pub price_per_gpu_hour: Option<f64>,
    /// The projects that it is granted to. Shown to instance admins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub projects: Option<Vec<String>>,
    /// For its worker. Given once, when it is registered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<Secret>,
}

#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ClusterStatus {
    Online,
    Maintenance,
    /// Its worker is silent.
    Offline,
    /// Its worker's ssh login has lapsed.
    NeedsLogin,
    /// Its worker cannot reach Slurm.
    Unreachable,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ExcludedNode {
    pub name: String,
    pub reason: String,
    pub until: i64,
}

#[derive(FromRow)]
struct Row {
    id: String,
    name: String,
    is_default: bool,
    embedded: bool,
    own_code: bool,
    capabilities: Option<Json<Capabilities>>,
    inventory: Json<Inventory>,
    #[sqlx(flatten)]
    condition: Condition,
    excluded_nodes: Json<Vec<ExcludedNode>>,
    running_jobs: i64,
    queued_jobs: i64,
    held_gpus: i64,
    price_per_gpu_hour: Option<f64>,
    projects: Option<Vec<String>>,
}

impl From<Row> for ClusterView {
    fn from(row: Row) -> Self {
        let (Inventory { mut partitions, mut nodes, .. }, condition) = (row.inventory.0, row.condition);
        let capabilities = row.capabilities.map(|json| json.0);
        // With no scheduler, only we know what is in use.
        if let Some(only) =
            nodes.first_mut().filter(|_| capabilities.as_ref().is_some_and(|own| own.shares_gpus))
        {
            only.free_gpus = only.gpus.saturating_sub(row.held_gpus as u32);
        }
        // Slurm may offer a node that failed a health check, but no job of ours is given it.
        for node in nodes.iter_mut().filter(|node| row.excluded_nodes.iter().any(|out| out.name == node.name))
        {
            let withheld = std::mem::take(&mut node.free_gpus);
            for partition in partitions.iter_mut().filter(|found| node.partitions.contains(&found.name)) {
                partition.free_gpus = partition.free_gpus.saturating_sub(withheld);
            }
        }
        Self {
            status: match condition.trouble.as_ref().map(|trouble| trouble.code) {
                _ if condition.maintenance.is_some() => ClusterStatus::Maintenance,
                _ if condition.silence(&row.name).is_some() => ClusterStatus::Offline,
                Some(TroubleCode::NeedsLogin) => ClusterStatus::NeedsLogin,
                Some(TroubleCode::Unreachable) => ClusterStatus::Unreachable,
                None => ClusterStatus::Online,
            },
            status_detail: condition.obstacle(&row.name),
            last_seen_at: condition.last_seen_at,
            id: row.id,
            object: ClusterTag::Tag,
            name: row.name,
            is_default: row.is_default,
            is_embedded: row.embedded,
            allows_own_code: super::allows_own_code(row.embedded, row.own_code, row.projects.is_some()),
            capabilities,
            gpus: nodes.iter().map(|node| node.gpus).sum(),
            free_gpus: nodes.iter().map(|node| node.free_gpus).sum(),
            partitions,
            nodes,
            excluded_nodes: row.excluded_nodes.0,
            running_jobs: row.running_jobs,
            queued_jobs: row.queued_jobs,
            price_per_gpu_hour: row.price_per_gpu_hour,
            projects: row.projects,
            token: None,
        }
    }
}

impl Database {
    /// The clusters that the caller may use, the default first. An instance admin sees all.
    pub async fn list_clusters(&self, caller: &Caller) -> Result<Page<ClusterView>> {
        Ok(Page::whole(self.cluster_views(Some(caller), None).await?, |cluster| cluster.id.clone()))
    }

    /// Without a caller, as the operator sees it.
    pub async fn view_cluster(&self, caller: Option<&Caller>, id_or_name: &str) -> Result<ClusterView> {
        self.cluster_views(caller, Some(id_or_name)).await?.pop().ok_or_else(|| {
            Error::not_found(
                "cluster_not_found",
                format!("No cluster {id_or_name}. GET /v1/clusters lists them."),
            )
        })
    }

    pub(crate) async fn cluster_views(
        &self,
        caller: Option<&Caller>,
        id_or_name: Option<&str>,
    ) -> Result<Vec<ClusterView>> {
        let rows: Vec<Row> = sqlx::query_as(
            "SELECT c.*, nullif(inventory->'trouble', 'null') AS trouble, load.*,
                 gpu_price(c.id, today()) AS price_per_gpu_hour,
                 (SELECT coalesce(jsonb_agg(jsonb_build_object('name', n.name, 'reason', reason,
                          'until', extract(epoch FROM excluded_until)::bigint) ORDER BY n.name), '[]')
                  FROM unhealthy_nodes n WHERE cluster_id = c.id AND excluded_until > now()) AS excluded_nodes,
                 CASE WHEN $1::text IS NULL THEN array(
                     SELECT p.name FROM projects p WHERE embedded
                         OR p.id IN (SELECT project_id FROM cluster_grants WHERE cluster_id = c.id) ORDER BY 1
                 ) END AS projects
             FROM clusters c, LATERAL (
                 SELECT count(*) FILTER (WHERE kind = 'run' AND state = 'running') AS running_jobs,
                        count(*) FILTER (WHERE kind = 'run' AND state IN ('waiting', 'assigned', 'submitted')) AS queued_jobs,
                        coalesce(sum(gpus) FILTER (WHERE state = 'running'), 0) AS held_gpus
                 FROM attempts WHERE cluster_id = c.id AND state <> 'ended') load
             WHERE ($1 IS NULL OR embedded OR c.id IN (SELECT cluster_id FROM cluster_grants WHERE project_id = $1))
                 AND ($2::text IS NULL OR $2 IN (c.id, c.name))
             ORDER BY is_default DESC, c.id",
        )
        .bind(caller.filter(|caller| !caller.instance_admin).map(|caller| &caller.project_id))
        .bind(id_or_name)
        .fetch_all(&self.0)
        .await?;
        Ok(rows.into_iter().map(ClusterView::from).collect())
    }
}
