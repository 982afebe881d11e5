//! Projects, API keys, and who may do what.

use serde::{Deserialize, Serialize};
use sqlx::{FromRow, PgExecutor};
use tunery_protocol::{content::Sha256, secret::Secret};
use utoipa::ToSchema;

use crate::{
    Database, Error, RefusalKind, Result,
    error::on_constraint,
    quotas::Quota,
    text,
    wire::{Deleted, Page, PageQuery, Timestamp, new_id, object_tag},
};

pub const DEFAULT_PROJECT: &str = "default";
const KEY_PREFIX: &str = "sk-tunery-";

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, sqlx::Type,
)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Role {
    Viewer,
    #[default]
    Member,
    Owner,
}

/// Whoever presented a valid API key or session.
#[derive(Clone, Debug, FromRow)]
pub struct Caller {
    /// The id of the key or the session.
    pub key_id: String,
    /// A key made by a user acts for that user.
    #[sqlx(default)]
    pub user_id: Option<String>,
    pub project_id: String,
    pub role: Role,
    pub instance_admin: bool,
}

impl Caller {
    pub fn require(&self, role: Role) -> Result<()> {
        if self.role >= role {
            return Ok(());
        }
        let message = format!(
            "This needs the role {role:?}, and the key has {:?}. Ask an owner of the project for another key.",
            self.role
        );
        Err(Error::refused(RefusalKind::Forbidden, "insufficient_role", message))
    }

    pub fn require_instance_admin(&self) -> Result<()> {
        if self.instance_admin {
            return Ok(());
        }
        let message = "Only an instance admin can do this. Ask the operator of this service.";
        Err(Error::refused(RefusalKind::Forbidden, "insufficient_role", message))
    }
}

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
    pub created_at: Timestamp,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewProject {
    pub name: String,
}

object_tag!(ApiKeyTag = "api_key");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct ApiKey {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: ApiKeyTag,
    pub project_id: String,
    pub name: String,
    pub role: Role,
    pub instance_admin: bool,
    /// The key's last characters.
    pub hint: String,
    pub created_at: Timestamp,
    /// The key itself, given once, when it is created.
    #[sqlx(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Secret>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewApiKey {
    pub name: String,
    /// The caller's project if absent. Only instance admins may name another.
    pub project_id: Option<String>,
    #[serde(default)]
    pub role: Role,
}

/// What a new key may do.
#[derive(Clone, Copy)]
pub struct Grant {
    pub role: Role,
    pub instance_admin: bool,
}

impl Database {
    pub async fn authenticate(&self, key: &Secret) -> Result<Caller> {
        // A fast hash is enough: keys are long and random, unlike passwords.
        sqlx::query_as(
            "SELECT id AS key_id, project_id, role, instance_admin FROM api_keys
             WHERE sha256 = $1 AND revoked_at IS NULL",
        )
        .bind(Sha256::of(key.expose()))
        .fetch_optional(&self.0)
        .await?
        .ok_or_else(|| {
            let message =
                "This API key is unknown or revoked. Check it, or ask the project's owner for a new one.";
            Error::refused(RefusalKind::Unauthenticated, "invalid_api_key", message)
        })
    }

    /// On the very first start, creates the default project and an instance admin's key, and returns the key.
    pub async fn bootstrap(&self, chosen_key: Option<Secret>) -> Result<Option<Secret>> {
        let mut tx = self.0.begin().await?;
        let project_id: Option<String> = sqlx::query_scalar(
            "INSERT INTO projects (id, name) VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING id",
        )
        .bind(new_id("proj-"))
        .bind(DEFAULT_PROJECT)
        .fetch_optional(&mut *tx)
        .await?;
        let Some(project_id) = project_id else { return Ok(None) };
        let value = chosen_key.unwrap_or_else(|| Secret::generate(KEY_PREFIX));
        let grant = Grant { role: Role::Owner, instance_admin: true };
        let key = insert_key(&mut *tx, &project_id, "admin", grant, value).await?;
        tx.commit().await?;
        Ok(key.value)
    }

    pub async fn create_project(&self, name: &str) -> Result<Project> {
        text::check_name("name", name)?;
        let taken =
            Error::conflict("name_taken", format!("A project named {name} exists. Choose another name."));
        sqlx::query_as(
            "INSERT INTO projects (id, name) VALUES ($1, $2) RETURNING *, 0::float8 AS gpu_hours_this_month",
        )
        .bind(new_id("proj-"))
        .bind(name)
        .fetch_one(&self.0)
        .await
        .map_err(on_constraint("project_name_is_unique", taken.about("name")))
    }

    pub async fn list_projects(&self, caller: &Caller, query: &PageQuery) -> Result<Page<Project>> {
        let rows = query.rows(100)?;
        let projects = sqlx::query_as(
            "SELECT *, gpu_hours_this_month(id) FROM projects
             WHERE ($1 OR id = $2) AND ($3::text IS NULL OR id < $3) ORDER BY id DESC LIMIT $4",
        )
        .bind(caller.instance_admin)
        .bind(&caller.project_id)
        .bind(&query.after)
        .bind(rows)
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
        let project = self.find_project(id_or_name).await?;
        if project.id == caller.project_id || caller.instance_admin {
            Ok(project)
        } else {
            Err(no_such_project(id_or_name))
        }
    }

    pub async fn create_key_as(&self, caller: &Caller, new: &NewApiKey) -> Result<ApiKey> {
        let project_id = match &new.project_id {
            Some(other) if *other != caller.project_id && !caller.instance_admin => {
                return Err(no_such_project(other));
            }
            Some(named) => self.find_project(named).await?.id,
            None => caller.project_id.clone(),
        };
        self.create_key(&project_id, &new.name, Grant { role: new.role, instance_admin: false }).await
    }

    pub async fn create_key(&self, project_id: &str, name: &str, grant: Grant) -> Result<ApiKey> {
        text::check_length("name", name, 128)?;
        insert_key(&self.0, project_id, name, grant, Secret::generate(KEY_PREFIX)).await
    }

    pub async fn list_keys(&self, caller: &Caller, query: &PageQuery) -> Result<Page<ApiKey>> {
        let rows = query.rows(100)?;
        let keys = sqlx::query_as(
            "SELECT * FROM api_keys WHERE ($1 OR project_id = $2) AND revoked_at IS NULL
                 AND ($3::text IS NULL OR id < $3) ORDER BY id DESC LIMIT $4",
        )
        .bind(caller.instance_admin)
        .bind(&caller.project_id)
        .bind(&query.after)
        .bind(rows)
        .fetch_all(&self.0)
        .await?;
        Ok(Page::new(keys, rows, |key: &ApiKey| key.id.clone()))
    }

    pub async fn revoke_key(&self, caller: &Caller, id: &str) -> Result<Deleted> {
        let revoked = sqlx::query(
            "UPDATE api_keys SET revoked_at = now()
             WHERE id = $1 AND revoked_at IS NULL AND ($2 OR (project_id = $3 AND NOT instance_admin))",
        )
        .bind(id)
        .bind(caller.instance_admin)
        .bind(&caller.project_id)
        .execute(&self.0)
        .await?;
        if revoked.rows_affected() == 0 {
            let message = format!("No key {id} that you can revoke. GET /v1/api_keys lists the keys.");
            return Err(Error::not_found("api_key_not_found", message));
        }
        crate::changes::announce(&self.0, crate::changes::Topic::Routes).await?;
        Ok(Deleted::new("api_key", id))
    }
}

async fn insert_key(
    db: impl PgExecutor<'_>,
    project_id: &str,
    name: &str,
    grant: Grant,
    value: Secret,
) -> Result<ApiKey> {
    // A short key of the operator's own choosing gets no hint: it would give too much away.
    let hint =
        value.expose().len().checked_sub(4).filter(|&at| at >= 28).and_then(|at| value.expose().get(at..));
    let key: ApiKey = sqlx::query_as(
        "INSERT INTO api_keys (id, project_id, name, role, instance_admin, sha256, hint)
         VALUES ($1, $2, $3, $4, $5, $6, $7) RETURNING *",
    )
    .bind(new_id("key-"))
    .bind(project_id)
    .bind(name)
    .bind(grant.role)
    .bind(grant.instance_admin)
    .bind(Sha256::of(value.expose()))
    .bind(hint.unwrap_or_default())
    .fetch_one(db)
    .await?;
    Ok(ApiKey { value: Some(value), ..key })
}

fn no_such_project(name: &str) -> Error {
    Error::not_found("project_not_found", format!("No project {name}. GET /v1/projects lists them."))
        .about("project_id")
}
