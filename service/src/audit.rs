//! Who changed what. An event commits with its change, and the database lets nobody alter it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sqlx::{FromRow, PgExecutor};
use utoipa::{IntoParams, ToSchema};

use crate::{
    Database, Result,
    access::Caller,
    text,
    wire::{Page, PageQuery, Timestamp, new_id, object_tag},
};

#[derive(Clone, Copy, Debug)]
pub enum Actor<'a> {
    Caller(&'a Caller),
    /// A user who acts outside any project, by id.
    User(&'a str),
    /// `tuneryd admin`, or the service's own start.
    Operator,
    /// Someone who failed to sign in.
    Stranger,
}

impl<'a> From<&'a Caller> for Actor<'a> {
    fn from(caller: &'a Caller) -> Self {
        Self::Caller(caller)
    }
}

/// What was changed. The owners of its project can read the event.
#[derive(Clone, Copy, Debug)]
pub struct Target<'a> {
    project_id: Option<&'a str>,
    id: &'a str,
}

impl<'a> Target<'a> {
    pub fn in_project(project_id: &'a str, id: &'a str) -> Self {
        Self { project_id: Some(project_id), id }
    }

    /// A user, a cluster, or anything else that no project owns.
    pub fn of_instance(id: &'a str) -> Self {
        Self { project_id: None, id }
    }
}

/// The request that is being answered.
#[derive(Clone)]
pub struct Origin {
    pub request_id: String,
    pub address: IpAddr,
}

tokio::task_local! {
    pub static ORIGIN: Origin;
}

/// `action` is `thing.past_tense`. `details` is a JSON object, and never holds a secret's value.
pub(crate) async fn record<'a>(
    tx: impl PgExecutor<'_>,
    actor: impl Into<Actor<'a>>,
    action: &'static str,
    target: Target<'_>,
    details: Value,
) -> Result<()> {
    let actor = actor.into();
    let (key_id, user_id) = match actor {
        Actor::Caller(caller) => (Some(caller.key_id.as_str()), caller.user_id.as_deref()),
        Actor::User(id) => (None, Some(id)),
        Actor::Operator | Actor::Stranger => (None, None),
    };
    let (request_id, address) =
        ORIGIN.try_with(|origin| (origin.request_id.clone(), origin.address.to_string())).ok().unzip();
    // A session is not among the keys, so its events are the user's own.
    sqlx::query(
        "INSERT INTO audit_events
             (id, project_id, project_name, actor, key_id, key_name, user_id, action, target_id, details, request_id, address)
         SELECT $1, $2, (SELECT name FROM projects WHERE id = $2),
             CASE WHEN k.id IS NOT NULL THEN 'key' WHEN $4::text IS NOT NULL THEN 'user' ELSE $10 END,
             k.id, k.name, $4, $5, $6, $7, $8, $9
         FROM (SELECT) one LEFT JOIN api_keys k ON k.id = $3",
    )
    .bind(new_id("audit-"))
    .bind(target.project_id)
    .bind(key_id)
    .bind(user_id)
    .bind(action)
    .bind(target.id)
    .bind(if details.is_object() { text::storable_json(details) } else { Map::new().into() })
    .bind(request_id)
    .bind(address)
    .bind(if matches!(actor, Actor::Stranger) { ActorKind::Stranger } else { ActorKind::Operator })
    .execute(tx)
    .await?;
    Ok(())
}

impl Caller {
    /// Records a change to something of the caller's own project.
    pub(crate) async fn audit(
        &self,
        tx: &mut crate::Transaction,
        action: &'static str,
        id: &str,
        details: Value,
    ) -> Result<()> {
        record(&mut **tx, self, action, Target::in_project(&self.project_id, id), details).await
    }
}

object_tag!(AuditEventTag = "audit_event");

#[derive(Clone, Copy, Debug, Serialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum ActorKind {
    Key,
    User,
    Operator,
    Stranger,
}

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct AuditEvent {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: AuditEventTag,
    /// Such as `file.deleted`.
    pub action: String,
    pub target_id: String,
    /// Null for what no project owns.
    pub project_id: Option<String>,
    pub project_name: Option<String>,
    #[schema(inline)]
    pub actor: ActorKind,
    pub key_id: Option<String>,
    pub key_name: Option<String>,
    pub user_id: Option<String>,
    #[schema(value_type = Object)]
    pub details: Value,
    /// The answer's `x-request-id`, which the log also carries.
    pub request_id: Option<String>,
    /// The client's IP address.
    pub address: Option<String>,
    pub created_at: Timestamp,
}

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct AuditFilter {
    /// A project's id, or its name at the time.
    pub project: Option<String>,
    /// Such as `file.deleted`, or `file` for all that happened to files.
    pub action: Option<String>,
    pub target_id: Option<String>,
    pub user_id: Option<String>,
    pub key_id: Option<String>,
    /// Unix seconds, included.
    pub start_time: Option<u32>,
    /// Unix seconds, excluded.
    pub end_time: Option<u32>,
}

impl Database {
    /// The newest first.
    pub async fn list_audit_events(
        &self,
        caller: &Caller,
        filter: &AuditFilter,
        query: &PageQuery,
    ) -> Result<Page<AuditEvent>> {
        let rows = query.rows(100)?;
        // Planned for each call, so that the filters that are set can use their indexes.
        let events = sqlx::query_as(
            "SELECT * FROM audit_events
             WHERE ($1 OR project_id = $2) AND ($3::text IS NULL OR $3 IN (project_id, project_name))
                 AND ($4::text IS NULL OR action = $4 OR starts_with(action, $4 || '.'))
                 AND ($5::text IS NULL OR target_id = $5) AND ($6::text IS NULL OR user_id = $6)
                 AND ($7::text IS NULL OR key_id = $7)
                 AND ($8::bigint IS NULL OR created_at >= to_timestamp($8))
                 AND ($9::bigint IS NULL OR created_at < to_timestamp($9))
                 AND ($10::text IS NULL OR id < $10)
             ORDER BY id DESC LIMIT $11",
        )
        .persistent(false)
        .bind(caller.instance_admin)
        .bind(&caller.project_id)
        .bind(&filter.project)
        .bind(&filter.action)
        .bind(&filter.target_id)
        .bind(&filter.user_id)
        .bind(&filter.key_id)
        .bind(filter.start_time.map(i64::from))
        .bind(filter.end_time.map(i64::from))
        .bind(&query.after)
        .bind(rows)
        .fetch_all(&self.0)
        .await?;
        Ok(Page::new(events, rows, |event: &AuditEvent| event.id.clone()))
    }
}
