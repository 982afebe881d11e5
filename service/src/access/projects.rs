//! Projects: everything else belongs to one.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::FromRow;
use utoipa::ToSchema;

use super::Caller;
use crate::{
    Database, Error, Result,
    audit::{self, Actor, Target},
    error::on_constraint,
    quotas::Quota,
    text,
    wire::{Page, PageQuery, Timestamp, new_id, object_tag},
};

pub const DEFAULT_PROJECT: &str = "default";

object_tag!(ProjectTag = "project");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Project {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: ProjectTag,
    pub name: String,
    #[serde(flatten)]
    #[sqlx(flatten)]
    pub quota: Quota,
    /// Allocated time in this calendar month, in UTC.
    pub gpu_hours_this_month: f64,
    /// It goes once its jobs and replicas have stopped.
    pub deleting: bool,
    pub created_at: Timestamp,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewProject {
    pub name: String,
}

#[derive(Clone, Debug, FromRow)]
pub struct ProjectName {
    pub id: String,
    pub name: String,
}

impl Database {
    /// The first hundred that the caller can enter, its present one among them.
    pub async fn project_names(&self, caller: &Caller) -> Result<Vec<ProjectName>> {
        let names = sqlx::query_as(
            "SELECT * FROM (
                 SELECT id, name FROM projects
                 WHERE $1 OR id = $2 OR id IN (SELECT project_id FROM members WHERE user_id = $3)
                 ORDER BY id <> $2, name LIMIT 100
             ) first ORDER BY name",
        );
        let user_id = caller.user_id.as_ref().filter(|_| caller.is_session);
        Ok(names
            .bind(caller.instance_admin)
            .bind(&caller.project_id)
            .bind(user_id)
            .fetch_all(&self.0)
            .await?)
    }

    /// The project of something that has a page, whoever may see it.
    pub async fn project_holding(&self, id: &str) -> Result<Option<String>> {
        let holder = sqlx::query_scalar(
            "SELECT project_id FROM jobs WHERE id = $1 UNION ALL SELECT project_id FROM files WHERE id = $1
             UNION ALL SELECT project_id FROM models WHERE id = $1
             UNION ALL SELECT project_id FROM environments WHERE id = $1
             UNION ALL SELECT project_id FROM webhook_endpoints WHERE id = $1 LIMIT 1",
        );
        Ok(holder.bind(id).fetch_optional(&self.0).await?)
    }

    pub async fn create_project(&self, actor: Actor<'_>, name: &str) -> Result<Project> {
        text::check_name("name", name)?;
        let taken =
            Error::conflict("name_taken", format!("A project named {name} exists. Choose another name."));
        let (mut tx, id) = (self.0.begin().await?, new_id("proj-"));
        sqlx::query("INSERT INTO projects (id, name) VALUES ($1, $2)")
            .bind(&id)
            .bind(name)
            .execute(&mut *tx)
            .await
            .map_err(on_constraint("project_name_is_unique", taken.about("name")))?;
        audit::record(
            &mut *tx,
            actor,
            "project.created",
            Target::in_project(&id, &id),
            json!({"name": name}),
        )
        .await?;
        tx.commit().await?;
        self.find_project(&id).await
    }

    pub async fn list_projects(&self, caller: &Caller, query: &PageQuery) -> Result<Page<Project>> {
        let rows = query.rows(100)?;
        let projects = sqlx::query_as(
            "SELECT *, gpu_hours_this_month(id) FROM projects
             WHERE ($1 OR id = $2 OR id IN (SELECT project_id FROM members WHERE user_id = $5))
                 AND ($3::text IS NULL OR id < $3) ORDER BY id DESC LIMIT $4",
        )
        .bind(caller.instance_admin)
        .bind(&caller.project_id)
        .bind(&query.after)
        .bind(rows)
        .bind(caller.user_id.as_ref().filter(|_| caller.is_session))
        .fetch_all(&self.0)
        .await?;
        Ok(Page::new(projects, rows, |project: &Project| project.id.clone()))
    }

    pub async fn find_project(&self, id_or_name: &str) -> Result<Project> {
        sqlx::query_as("SELECT *, gpu_hours_this_month(id) FROM projects WHERE id = $1 OR name = $1 ORDER BY id = $1 DESC")
            .bind(id_or_name)
            .fetch_optional(&self.0)
            .await?
            .ok_or_else(|| no_such_project(id_or_name))
    }

    pub async fn get_project(&self, caller: &Caller, id_or_name: &str) -> Result<Project> {
        self.find_project(&self.enter(caller.identity(), Some(id_or_name)).await?.project_id).await
    }
}

pub(super) fn no_such_project(name: &str) -> Error {
    Error::not_found("project_not_found", format!("No project {name}. GET /v1/projects lists them."))
        .about("project_id")
}
