//! What a list of jobs shows beside the jobs: how far they have come, and what they can be filtered by.

use std::collections::HashMap;

use sqlx::FromRow;

use crate::{Result, Service, access::Caller};

/// A filter offers at most so many values. Others still work when they are typed.
const MOST_CHOICES: i64 = 100;

#[derive(Debug, FromRow)]
pub struct LatestStep {
    job_id: String,
    pub step: i64,
    pub total_steps: Option<f64>,
}

#[derive(Debug, FromRow)]
pub struct Choice {
    pub value: String,
    pub label: String,
}

#[derive(Debug)]
pub struct FilterChoices {
    pub experiments: Vec<Choice>,
    pub owners: Vec<Choice>,
    pub clusters: Vec<Choice>,
}

/// The values of a column among a project's jobs, as `used`. It hops along the column's index, one probe a value.
macro_rules! used_values {
    ($column:literal, $select:literal) => {
        concat!(
            "WITH RECURSIVE hops (value) AS (
                 SELECT ''::text UNION ALL
                 SELECT (SELECT ",
            $column,
            " FROM jobs WHERE project_id = $1 AND NOT ephemeral AND ",
            $column,
            " > value
                         ORDER BY 1 LIMIT 1)
                 FROM hops WHERE value IS NOT NULL),
             used AS (SELECT value FROM hops WHERE value <> '' LIMIT $2) ",
            $select,
            " ORDER BY label"
        )
    };
}

impl Service {
    pub async fn job_filter_choices(&self, caller: &Caller) -> Result<FilterChoices> {
        let choices = |sql: &'static str| {
            sqlx::query_as::<_, Choice>(sql).bind(&caller.project_id).bind(MOST_CHOICES).fetch_all(self.db())
        };
        Ok(FilterChoices {
            experiments: choices(used_values!("experiment", "SELECT value, value AS label FROM used"))
                .await?,
            owners: choices(used_values!(
                "user_id",
                "SELECT value, coalesce(name, email) AS label FROM used JOIN users ON id = value"
            ))
            .await?,
            clusters: choices(used_values!(
                "cluster_id",
                "SELECT name AS value, name AS label FROM used JOIN clusters ON id = used.value"
            ))
            .await?,
        })
    }

    /// What to call those who started these jobs, by the job's id.
    pub async fn job_owners(&self, caller: &Caller, ids: &[&str]) -> Result<HashMap<String, String>> {
        let owners = sqlx::query_as::<_, (String, String)>(
            "SELECT j.id, coalesce(u.name, u.email) FROM jobs j JOIN users u ON u.id = user_id
             WHERE project_id = $1 AND j.id = ANY($2)",
        );
        Ok(owners.bind(&caller.project_id).bind(ids).fetch_all(self.db()).await?.into_iter().collect())
    }

    /// The last surviving step of those of these jobs that are under way, by the job's id.
    pub async fn latest_steps(&self, caller: &Caller, ids: &[&str]) -> Result<HashMap<String, LatestStep>> {
        // Only the end of the journal is searched, so a job that logs much and steps seldom costs no more.
        let steps = sqlx::query_as::<_, LatestStep>(
            "SELECT id AS job_id, step,
                    jsonb_path_query_first(data::jsonb, '$.total_steps ? (@.type() == \"number\")')::float8 AS total_steps
             FROM jobs, LATERAL (
                 SELECT step, data FROM job_events
                 WHERE job_id = id AND number > last_event - 1000 AND kind = 'metrics' AND NOT undone
                 ORDER BY number DESC LIMIT 1) last
             WHERE project_id = $1 AND id = ANY($2) AND finished_at IS NULL AND highest_step >= 0",
        );
        let steps = steps.bind(&caller.project_id).bind(ids).fetch_all(self.db()).await?;
        Ok(steps.into_iter().map(|step| (step.job_id.clone(), step)).collect())
    }
}
