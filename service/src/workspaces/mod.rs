//! Workspaces: named series of immutable snapshots of a folder.

mod archive;
pub mod contents;
pub mod snapshots;

use serde::Serialize;
use serde_json::json;
use sqlx::FromRow;
use utoipa::ToSchema;

use crate::{
    Error, Result, Service,
    access::Caller,
    wire::{Deleted, Page, PageQuery, Timestamp, object_tag},
};

object_tag!(WorkspaceTag = "workspace");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Workspace {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: WorkspaceTag,
    pub name: String,
    /// The newest snapshot's id.
    pub latest_snapshot: Option<String>,
    pub created_at: Timestamp,
}

macro_rules! select_workspaces {
    ($rest:literal) => {
        concat!(
            "SELECT *, (SELECT max(id) FROM snapshots WHERE workspace_id = w.id) AS latest_snapshot
             FROM workspaces w WHERE project_id = $1 ",
            $rest
        )
    };
}

impl Service {
    pub async fn list_workspaces(&self, caller: &Caller, query: &PageQuery) -> Result<Page<Workspace>> {
        let rows = query.rows(100)?;
        let workspaces =
            sqlx::query_as(select_workspaces!("AND ($2::text IS NULL OR id < $2) ORDER BY id DESC LIMIT $3"))
                .bind(&caller.project_id)
                .bind(&query.after)
                .bind(rows)
                .fetch_all(self.db())
                .await?;
        Ok(Page::new(workspaces, rows, |workspace: &Workspace| workspace.id.clone()))
    }

    pub async fn get_workspace(&self, caller: &Caller, name: &str) -> Result<Workspace> {
        let query = sqlx::query_as(select_workspaces!("AND name = $2")).bind(&caller.project_id).bind(name);
        query.fetch_optional(self.db()).await?.ok_or_else(|| no_such_workspace(name))
    }

    /// A job that runs one of its snapshots keeps that code until it ends.
    pub async fn delete_workspace(&self, caller: &Caller, name: &str) -> Result<Deleted> {
        let mut tx = self.db().begin().await?;
        let id: String =
            sqlx::query_scalar("DELETE FROM workspaces WHERE project_id = $1 AND name = $2 RETURNING id")
                .bind(&caller.project_id)
                .bind(name)
                .fetch_optional(&mut *tx)
                .await?
                .ok_or_else(|| no_such_workspace(name))?;
        caller.audit(&mut tx, "workspace.deleted", &id, json!({"name": name})).await?;
        tx.commit().await?;
        Ok(Deleted::new("workspace", &id))
    }
}

fn no_such_workspace(name: &str) -> Error {
    Error::not_found(
        "workspace_not_found",
        format!("No workspace {name} in this project. GET /v1/workspaces lists them."),
    )
}
