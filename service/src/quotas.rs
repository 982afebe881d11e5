//! What a project may use. A job that could never fit is refused here; the queue holds back the rest.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgExecutor};
use tunery_protocol::site::{Priority, Resources};
use utoipa::ToSchema;

use crate::{
    Database, Error, Result,
    access::{Caller, Project},
    audit::{self, Actor, Target},
    changes::{self, Topic},
    limits::rates::{RateLimits, checked_rate},
    wire::nullable,
};

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Quota {
    pub max_priority: Priority,
    /// The most GPUs that its jobs may hold at once, over all clusters.
    pub max_gpus: Option<i32>,
    /// For each calendar month, in UTC.
    pub gpu_hours_per_month: Option<f64>,
    /// Beyond this, uploads, imports and new jobs are refused.
    pub max_stored_bytes: Option<i64>,
    #[serde(flatten)]
    #[sqlx(flatten)]
    pub rates: RateLimits,
}

/// What is left out stays as it is, and `null` lifts a limit.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct QuotaChanges {
    pub max_priority: Option<Priority>,
    #[serde(deserialize_with = "nullable")]
    pub max_gpus: Option<Option<u32>>,
    #[serde(deserialize_with = "nullable")]
    pub gpu_hours_per_month: Option<Option<f64>>,
    #[serde(deserialize_with = "nullable")]
    pub max_stored_bytes: Option<Option<u64>>,
    /// For each of its keys. `null` goes back to the service's setting.
    #[serde(deserialize_with = "nullable")]
    pub requests_per_minute: Option<Option<u32>>,
    #[serde(deserialize_with = "nullable")]
    pub model_requests_per_minute: Option<Option<u32>>,
}

impl Quota {
    pub(crate) async fn load(db: impl PgExecutor<'_>, project_id: &str) -> Result<Self> {
        Ok(sqlx::query_as("SELECT * FROM projects WHERE id = $1").bind(project_id).fetch_one(db).await?)
    }

    pub(crate) fn admit_priority(&self, priority: Priority) -> Result<()> {
        if priority <= self.max_priority {
            return Ok(());
        }
        Err(over_quota(
            "compute.priority",
            &format!("priorities up to {}, not {priority}", self.max_priority),
        ))
    }

    pub(crate) fn admit_size(&self, resources: &Resources) -> Result<()> {
        let most = if self.gpu_hours_per_month == Some(0.0) { Some(0) } else { self.max_gpus };
        match most.filter(|&most| i64::from(resources.gpus()) > most.into()) {
            Some(most) => Err(over_quota(
                "compute.gpus_per_node",
                &format!("{most} GPUs at once, not {}", resources.gpus()),
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn admit(&self, resources: &Resources, priority: Priority) -> Result<()> {
        self.admit_priority(priority).and_then(|()| self.admit_size(resources))
    }
}

fn over_quota(param: &str, allowed: &str) -> Error {
    let message = format!("This project may use {allowed}. Ask for less, or ask an instance admin for more.");
    Error::invalid("quota_exceeded", message).about(param)
}

/// What a project holds now, as its limits count it.
#[derive(Debug, FromRow)]
pub struct Held {
    pub gpus: i64,
    pub stored_bytes: i64,
}

impl Database {
    pub async fn held(&self, caller: &Caller) -> Result<Held> {
        let held = sqlx::query_as(
            "SELECT coalesce(sum(gpus), 0)::bigint AS gpus, stored_bytes($1) FROM attempts
             WHERE project_id = $1 AND state <> 'ended' AND state IN ('assigned', 'submitted', 'running')",
        );
        Ok(held.bind(&caller.project_id).fetch_one(&self.0).await?)
    }

    pub async fn change_quota(
        &self,
        actor: Actor<'_>,
        project: &str,
        changes: &QuotaChanges,
    ) -> Result<Project> {
        let id = self.find_project(project).await?.id;
        if changes.gpu_hours_per_month.flatten().is_some_and(|hours| !(0.0..=1e12).contains(&hours)) {
            return Err(Error::invalid_value("gpu_hours_per_month", "use a number from 0 to 1e12"));
        }
        let mut tx = self.0.begin().await?;
        let before = Quota::load(&mut *tx, &id).await?;
        let after: Quota = sqlx::query_as(
            "UPDATE projects SET max_priority = coalesce($2, max_priority),
                 max_gpus = CASE WHEN $3 THEN $4 ELSE max_gpus END,
                 gpu_hours_per_month = CASE WHEN $5 THEN $6 ELSE gpu_hours_per_month END,
                 max_stored_bytes = CASE WHEN $7 THEN $8 ELSE max_stored_bytes END,
                 requests_per_minute = CASE WHEN $9 THEN $10 ELSE requests_per_minute END,
                 model_requests_per_minute = CASE WHEN $11 THEN $12 ELSE model_requests_per_minute END
             WHERE id = $1 RETURNING *",
        )
        .bind(&id)
        .bind(changes.max_priority)
        .bind(changes.max_gpus.is_some())
        .bind(changes.max_gpus.flatten().map(|gpus| i32::try_from(gpus).unwrap_or(i32::MAX)))
        .bind(changes.gpu_hours_per_month.is_some())
        .bind(changes.gpu_hours_per_month.flatten())
        .bind(changes.max_stored_bytes.is_some())
        .bind(changes.max_stored_bytes.flatten().map(|bytes| i64::try_from(bytes).unwrap_or(i64::MAX)))
        .bind(changes.requests_per_minute.is_some())
        .bind(checked_rate("requests_per_minute", changes.requests_per_minute)?)
        .bind(changes.model_requests_per_minute.is_some())
        .bind(checked_rate("model_requests_per_minute", changes.model_requests_per_minute)?)
        .fetch_one(&mut *tx)
        .await?;
        let details = json!({"before": before, "after": after});
        audit::record(&mut *tx, actor, "project.limits_changed", Target::in_project(&id, &id), details)
            .await?;
        changes::announce(&mut *tx, Topic::Attempts).await?;
        changes::commit_routes(tx).await?;
        self.find_project(&id).await
    }
}
