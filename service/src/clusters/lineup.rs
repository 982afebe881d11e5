//! What one project has on a cluster, running or waiting. Other projects' work shows only as places in the queue.

use sqlx::FromRow;
use tunery_protocol::site::Priority;

use crate::{Database, Result, access::Caller, attempts::AttemptState, wire::Timestamp};

#[derive(Debug, FromRow)]
pub struct LinedUp {
    /// None for a replica.
    pub job_id: Option<String>,
    /// None for a job.
    pub deployment_id: Option<String>,
    /// The job's, or that of a replica's base model.
    pub name: Option<String>,
    pub state: AttemptState,
    pub priority: Priority,
    pub gpus: i32,
    pub nodes: Vec<String>,
    pub detail: Option<String>,
    /// A job's `queue_position`.
    pub place: Option<i64>,
    pub since: Timestamp,
}

impl Database {
    /// What runs comes first, and then what is next to.
    pub async fn lineup(&self, caller: &Caller, cluster_id: &str, most: u32) -> Result<Vec<LinedUp>> {
        Ok(sqlx::query_as(
            "WITH live AS (
                 SELECT id, project_id, job_id, deployment_id, state, priority, gpus, nodes, detail,
                        coalesce(started_at, created_at) AS since,
                        CASE WHEN state = 'waiting' AND job_id IS NOT NULL THEN row_number() OVER (
                            PARTITION BY state = 'waiting' AND job_id IS NOT NULL
                            ORDER BY priority DESC, split_part(job_id, '-', 2)) END AS place
                 FROM attempts WHERE cluster_id = $1 AND state <> 'ended')
             SELECT *, coalesce((SELECT name FROM jobs WHERE id = job_id),
                                (SELECT base_model->>'name' FROM deployments WHERE id = deployment_id)) AS name
             FROM live WHERE project_id = $2
             ORDER BY state NOT IN ('running', 'collecting'), state = 'waiting', place, id LIMIT $3",
        )
        .bind(cluster_id)
        .bind(&caller.project_id)
        .bind(i64::from(most))
        .fetch_all(&self.0)
        .await?)
    }
}
