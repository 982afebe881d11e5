//! API keys. Each has one project and one role, and belongs to the user who made it, if one did.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::FromRow;
use tunery_protocol::{content::Sha256, secret::Secret};
use utoipa::ToSchema;

use super::{Caller, DEFAULT_PROJECT, Role, commit_access_change};
use crate::{
    Database, Error, Result, Transaction,
    audit::{self, Actor, Target},
    limits::rates::RateLimits,
    text,
    wire::{Deleted, Page, PageQuery, Timestamp, new_id, object_tag},
};

const KEY_PREFIX: &str = "sk-tunery-";

object_tag!(ApiKeyTag = "api_key");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct ApiKey {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: ApiKeyTag,
    pub project_id: String,
    /// The user for whom it acts. It never has more than that user has now.
    pub user_id: Option<String>,
    pub name: String,
    pub role: Role,
    pub instance_admin: bool,
    /// The key's last characters.
    pub hint: String,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// To the minute.
    pub last_used_at: Option<Timestamp>,
    /// The API gives these under `/limits`, and only to owners.
    #[sqlx(flatten)]
    #[serde(skip)]
    pub rates: RateLimits,
    /// The key itself, given once, when it is created.
    #[sqlx(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<Secret>,
}

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewApiKey {
    pub name: String,
    /// An id or a name. The caller's project if absent.
    pub project_id: Option<String>,
    /// If absent, `member`; for a viewer, `viewer`; for an instance admin's key, `owner`.
    pub role: Option<Role>,
    #[serde(default)]
    pub instance_admin: bool,
    /// Unix seconds. If absent, the key lasts as long as its maker may grant.
    pub expires_at: Option<u32>,
}

struct Grant<'a> {
    project_id: &'a str,
    user_id: Option<&'a str>,
    role: Role,
    instance_admin: bool,
    expires_at: Option<Timestamp>,
}

impl NewApiKey {
    fn grant<'a>(&self, project_id: &'a str, usual_role: Role) -> Result<Grant<'a>> {
        text::check_length("name", &self.name, 128)?;
        let role = self.role.unwrap_or(if self.instance_admin { Role::Owner } else { usual_role });
        if self.instance_admin && role != Role::Owner {
            return Err(Error::invalid_value(
                "role",
                "an instance admin's key is an owner's; leave the role out",
            ));
        }
        let expires_at = self.expires_at.and_then(|seconds| DateTime::from_timestamp(seconds.into(), 0));
        if expires_at.is_some_and(|time| time <= Utc::now()) {
            return Err(Error::invalid_value("expires_at", "give a time in the future, in Unix seconds"));
        }
        let expires_at = expires_at.map(Timestamp);
        Ok(Grant { project_id, user_id: None, role, instance_admin: self.instance_admin, expires_at })
    }
}

impl Database {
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
        let new = NewApiKey { name: "admin".into(), instance_admin: true, ..NewApiKey::default() };
        Ok(insert(tx, Actor::Operator, &new.name, new.grant(&project_id, Role::Owner)?, chosen_key)
            .await?
            .value)
    }

    pub async fn create_key(&self, caller: &Caller, new: &NewApiKey) -> Result<ApiKey> {
        let project = new.project_id.as_deref().unwrap_or(&caller.project_id);
        let caller = &self.enter(caller.identity(), Some(project)).await?;
        let mut grant = new.grant(&caller.project_id, caller.role.min(Role::Member))?;
        if grant.instance_admin {
            caller.require_instance_admin()?;
        }
        caller.require(grant.role).map_err(|error| error.about("role"))?;
        grant.user_id = caller.user_id.as_deref();
        grant.expires_at = grant.expires_at.or(caller.horizon);
        Actor::Caller(caller).require_to_last(grant.expires_at).map_err(|error| error.about("expires_at"))?;
        insert(self.begin_access_change(caller.into()).await?, caller.into(), &new.name, grant, None).await
    }

    /// A key of no user's.
    pub async fn create_key_as_operator(&self, new: &NewApiKey) -> Result<ApiKey> {
        let project = self.find_project(new.project_id.as_deref().unwrap_or(DEFAULT_PROJECT)).await?;
        insert(self.0.begin().await?, Actor::Operator, &new.name, new.grant(&project.id, Role::Member)?, None)
            .await
    }

    pub async fn list_keys(&self, caller: &Caller, query: &PageQuery) -> Result<Page<ApiKey>> {
        let rows = query.rows(100)?;
        let keys = sqlx::query_as(
            "SELECT * FROM api_keys WHERE ($1 OR project_id = $2 AND ($3 = 'owner' OR user_id = $4))
                 AND revoked_at IS NULL AND ($5::text IS NULL OR id < $5) ORDER BY id DESC LIMIT $6",
        )
        .bind(caller.instance_admin)
        .bind(&caller.project_id)
        .bind(caller.role)
        .bind(&caller.user_id)
        .bind(&query.after)
        .bind(rows)
        .fetch_all(&self.0)
        .await?;
        Ok(Page::new(keys, rows, |key: &ApiKey| key.id.clone()))
    }

    pub async fn revoke_key(&self, caller: &Caller, id: &str) -> Result<Deleted> {
        let mut tx = self.begin_access_change(caller.into()).await?;
        // A user may revoke any key of theirs. A key revokes none that is stronger than itself.
        let revoked: Option<(String, String)> = sqlx::query_as(
            "UPDATE api_keys SET revoked_at = now()
             WHERE id = $1 AND revoked_at IS NULL AND ($2 OR $6 AND user_id = $5 OR project_id = $3 AND NOT instance_admin
                 AND ($4 = 'owner' OR id = $7 OR user_id = $5 AND role IN ('viewer', $4)))
             RETURNING project_id, name",
        )
        .bind(id)
        .bind(caller.instance_admin)
        .bind(&caller.project_id)
        .bind(caller.role)
        .bind(&caller.user_id)
        .bind(caller.is_session)
        .bind(&caller.key_id)
        .fetch_optional(&mut *tx)
        .await?;
        let (project_id, name) = revoked.ok_or_else(|| {
            let message = format!("No key {id} that you can revoke. GET /v1/api_keys lists the keys.");
            Error::not_found("api_key_not_found", message)
        })?;
        let target = Target::in_project(&project_id, id);
        audit::record(&mut *tx, caller, "api_key.revoked", target, json!({"name": name})).await?;
        commit_access_change(tx).await?;
        Ok(Deleted::new("api_key", id))
    }
}

/// Revokes the user's keys for projects that they have left, so that none comes back if they do; or `all`.
pub(super) async fn revoke_those_of(
    tx: &mut Transaction,
    actor: Actor<'_>,
    user_id: &str,
    all: bool,
) -> Result<()> {
    let revoked: Vec<(String, String, String)> = sqlx::query_as(
        "UPDATE api_keys SET revoked_at = now()
         WHERE user_id = $1 AND revoked_at IS NULL AND ($2 OR role_of(user_id, project_id) IS NULL)
         RETURNING id, project_id, name",
    )
    .bind(user_id)
    .bind(all)
    .fetch_all(&mut **tx)
    .await?;
    for (id, project_id, name) in revoked {
        let details = json!({"name": name, "user_id": user_id});
        audit::record(&mut **tx, actor, "api_key.revoked", Target::in_project(&project_id, &id), details)
            .await?;
    }
    Ok(())
}

async fn insert(
    mut tx: Transaction,
    actor: Actor<'_>,
    name: &str,
    grant: Grant<'_>,
    value: Option<Secret>,
) -> Result<ApiKey> {
    let value = value.unwrap_or_else(|| Secret::generate(KEY_PREFIX));
    // A short key of the operator's own choosing gets no hint: it would give too much away.
    let hint =
        value.expose().len().checked_sub(4).filter(|&at| at >= 28).and_then(|at| value.expose().get(at..));
    let key: ApiKey = sqlx::query_as(
        "INSERT INTO api_keys (id, project_id, user_id, name, role, instance_admin, expires_at, sha256, hint)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) RETURNING *",
    )
    .bind(new_id("key-"))
    .bind(grant.project_id)
    .bind(grant.user_id)
    .bind(name)
    .bind(grant.role)
    .bind(grant.instance_admin)
    .bind(grant.expires_at)
    .bind(Sha256::of(value.expose()))
    .bind(hint.unwrap_or_default())
    .fetch_one(&mut *tx)
    .await?;
    let details = json!({"name": name, "role": key.role, "instance_admin": key.instance_admin, "expires_at": key.expires_at});
    audit::record(&mut *tx, actor, "api_key.created", Target::in_project(&key.project_id, &key.id), details)
        .await?;
    tx.commit().await?;
    Ok(ApiKey { value: Some(value), ..key })
}
