//! A project's models a page at a time, for people. Each query follows an index, however many models there are.

use sqlx::FromRow;
use tunery_protocol::{
    fine_tune::{Lora, MethodType},
    model::Quantization,
};

use crate::{
    Error, Result, Service,
    access::Caller,
    wire::{Page, PageQuery, Timestamp},
};

/// A tuned or imported model.
#[derive(Debug, FromRow)]
pub struct ShelvedModel {
    pub id: String,
    pub base: String,
    /// None if it was imported.
    pub method: Option<MethodType>,
    #[sqlx(json(nullable))]
    pub lora: Option<Lora>,
    pub quantization: Option<Quantization>,
    pub job_id: Option<String>,
    pub job_name: Option<String>,
    pub aliases: Vec<String>,
    pub created_at: Timestamp,
}

/// A base model that the project has tuned or called.
#[derive(Debug, FromRow)]
pub struct UsedBase {
    pub name: String,
    pub last_tuned_at: Option<Timestamp>,
}

macro_rules! select_shelved {
    ($filter:literal) => {
        concat!(
            "SELECT m.id, base_model->>'name' AS base, method, lora, quantization, job_id, m.created_at,
                    (SELECT name FROM jobs WHERE id = job_id) AS job_name,
                    ARRAY(SELECT name FROM current_aliases WHERE model_id = m.id ORDER BY name) AS aliases
             FROM models m WHERE project_id = $1 AND checkpoint_id IS NULL
                 AND (created_at, id) < (coalesce($2, 'infinity'), $3) ",
            $filter,
            " ORDER BY created_at DESC, id DESC LIMIT $4"
        )
    };
}

/// A model's name does not sort by age, so a cursor holds its time too.
fn read_cursor(cursor: &str) -> Result<(Timestamp, &str)> {
    let parts = cursor.split_once('-').and_then(|(micros, id)| {
        let micros = micros.parse().ok()?;
        Some((Timestamp(chrono::DateTime::from_timestamp_micros(micros)?), id))
    });
    parts.ok_or_else(|| Error::invalid_value("after", "start again from the first page"))
}

impl Service {
    /// The newest first, without checkpoints. `base` keeps those on one base model.
    pub async fn browse_models(
        &self,
        caller: &Caller,
        base: Option<&str>,
        query: &PageQuery,
    ) -> Result<Page<ShelvedModel>> {
        let rows = query.rows(25)?;
        let (before, id) = query.after.as_deref().map(read_cursor).transpose()?.unzip();
        let statement = match base {
            Some(_) => select_shelved!("AND base_model->>'source' <> 'stored' AND base_model->>'name' = $5"),
            None => select_shelved!("AND $5::text IS NULL"),
        };
        let models = sqlx::query_as(statement)
            .bind(&caller.project_id)
            .bind(before)
            .bind(id.unwrap_or_default())
            .bind(rows)
            .bind(base)
            .fetch_all(self.db())
            .await?;
        let cursor = |model: &ShelvedModel| format!("{}-{}", model.created_at.0.timestamp_micros(), model.id);
        Ok(Page::new(models, rows, cursor))
    }

    /// By name. The recursion hops from one base to the next in the index, past the models on each.
    pub async fn list_used_bases(&self, caller: &Caller) -> Result<Vec<UsedBase>> {
        Ok(sqlx::query_as(
            "WITH RECURSIVE on_bases AS NOT MATERIALIZED (
                     SELECT base_model->>'name' AS name, created_at FROM models
                     WHERE project_id = $1 AND checkpoint_id IS NULL AND base_model->>'source' <> 'stored'),
                 tuned (name) AS (
                     (SELECT name FROM on_bases ORDER BY name LIMIT 1)
                     UNION ALL SELECT (SELECT name FROM on_bases WHERE name > tuned.name ORDER BY name LIMIT 1)
                               FROM tuned WHERE name IS NOT NULL)
             SELECT name, (SELECT created_at FROM on_bases WHERE name = used.name ORDER BY 1 DESC LIMIT 1) AS last_tuned_at
             FROM (SELECT name FROM tuned WHERE name IS NOT NULL
                   UNION SELECT base_model->>'name' FROM deployments
                         WHERE project_id = $1 AND base_model->>'source' <> 'stored') used
             ORDER BY name",
        )
        .bind(&caller.project_id)
        .fetch_all(self.db())
        .await?)
    }
}
