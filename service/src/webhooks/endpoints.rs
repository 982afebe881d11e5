//! A project's endpoints, as in OpenAI's API.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgExecutor};
use tunery_protocol::secret::Secret;
use url::Url;
use utoipa::ToSchema;

use super::{events::WebhookEventType, message};
use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    audit::{self, Target},
    outbound, text,
    wire::{Deleted, Page, PageQuery, Timestamp, new_id, object_tag},
};

const PER_PROJECT: i64 = 20;
const OVERLAP: Duration = Duration::from_hours(24);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum WebhookFormat {
    #[default]
    Standard,
    Slack,
}

object_tag!(EndpointTag = "webhook_endpoint");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct WebhookEndpoint {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: EndpointTag,
    pub name: String,
    pub url: String,
    pub event_types: Vec<WebhookEventType>,
    pub format: WebhookFormat,
    /// A receiver that answers 410 turns this off.
    pub enabled: bool,
    pub signing_secret_hint: String,
    /// Given once, when it is made.
    #[sqlx(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signing_secret: Option<Secret>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewWebhookEndpoint {
    pub name: String,
    #[schema(value_type = String)]
    pub url: Url,
    pub event_types: Vec<WebhookEventType>,
    pub format: Option<WebhookFormat>,
}

/// What is left out stays as it is. Deliveries that are pending follow the change.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct WebhookEndpointChanges {
    pub name: Option<String>,
    #[schema(value_type = Option<String>)]
    pub url: Option<Url>,
    pub event_types: Option<Vec<WebhookEventType>>,
    pub format: Option<WebhookFormat>,
    pub enabled: Option<bool>,
}

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRotation {
    /// Until then, each delivery carries both signatures.
    pub keep_old_secret_active_for_24_hours: Option<bool>,
}

impl WebhookEndpoint {
    pub(super) async fn load(db: impl PgExecutor<'_>, caller: &Caller, id: &str) -> Result<Self> {
        let query = sqlx::query_as("SELECT * FROM webhook_endpoints WHERE project_id = $1 AND id = $2");
        query.bind(&caller.project_id).bind(id).fetch_optional(db).await?.ok_or_else(|| no_such_endpoint(id))
    }

    /// Of its address only the host is kept: the rest of one of Slack's is a credential.
    async fn commit_as(self, mut tx: Transaction, caller: &Caller, action: &'static str) -> Result<Self> {
        let host = self.url.parse().ok().map(|url| outbound::host(&url).to_owned());
        let details = json!({"name": self.name, "host": host, "event_types": self.event_types, "enabled": self.enabled});
        audit::record(&mut *tx, caller, action, Target::in_project(&caller.project_id, &self.id), details)
            .await?;
        tx.commit().await?;
        Ok(self)
    }
}

impl Service {
    pub async fn create_webhook_endpoint(
        &self,
        caller: &Caller,
        new: NewWebhookEndpoint,
    ) -> Result<WebhookEndpoint> {
        text::check_length("name", &new.name, 256)?;
        let event_types = distinct(new.event_types)?;
        self.outbound.vet(&new.url).await.map_err(|error| error.about("url"))?;
        let (id, secret) = (new_id("whe_"), message::new_secret());
        let sealed = self.seal(&id, &secret)?;
        let mut tx = self.db().begin().await?;
        let lock = sqlx::query("SELECT pg_advisory_xact_lock(hashtext($1), hashtext('webhook_endpoints'))");
        lock.bind(&caller.project_id).execute(&mut *tx).await?;
        let endpoint: WebhookEndpoint = sqlx::query_as(
            "INSERT INTO webhook_endpoints (id, project_id, name, url, event_types, format, sealed_secret, signing_secret_hint)
             SELECT $1, $2, $3, $4, $5, $6, $7, $8 WHERE (SELECT count(*) FROM webhook_endpoints WHERE project_id = $2) < $9
             RETURNING *",
        )
        .bind(&id)
        .bind(&caller.project_id)
        .bind(&new.name)
        .bind(new.url.as_str())
        .bind(event_types)
        .bind(new.format.unwrap_or_default())
        .bind(sealed)
        .bind(message::hint(&secret))
        .bind(PER_PROJECT)
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| {
            let message = format!("A project can have {PER_PROJECT} webhook endpoints. Delete one first.");
            Error::conflict("too_many_webhook_endpoints", message)
        })?;
        let endpoint = WebhookEndpoint { signing_secret: Some(secret), ..endpoint };
        endpoint.commit_as(tx, caller, "webhook_endpoint.created").await
    }

    pub async fn get_webhook_endpoint(&self, caller: &Caller, id: &str) -> Result<WebhookEndpoint> {
        WebhookEndpoint::load(self.db(), caller, id).await
    }

    pub async fn list_webhook_endpoints(
        &self,
        caller: &Caller,
        query: &PageQuery,
    ) -> Result<Page<WebhookEndpoint>> {
        let rows = query.rows(20)?;
        let endpoints = sqlx::query_as(
            "SELECT * FROM webhook_endpoints WHERE project_id = $1 AND ($2::text IS NULL OR id < $2) ORDER BY id DESC LIMIT $3",
        )
        .bind(&caller.project_id)
        .bind(&query.after)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(endpoints, rows, |endpoint: &WebhookEndpoint| endpoint.id.clone()))
    }

    pub async fn change_webhook_endpoint(
        &self,
        caller: &Caller,
        id: &str,
        changes: WebhookEndpointChanges,
    ) -> Result<WebhookEndpoint> {
        if let Some(name) = &changes.name {
            text::check_length("name", name, 256)?;
        }
        let event_types = changes.event_types.map(distinct).transpose()?;
        if let Some(url) = &changes.url {
            self.outbound.vet(url).await.map_err(|error| error.about("url"))?;
        }
        let mut tx = self.db().begin().await?;
        let changed: Option<WebhookEndpoint> = sqlx::query_as(
            "UPDATE webhook_endpoints SET name = coalesce($3, name), url = coalesce($4, url),
                 event_types = coalesce($5, event_types), format = coalesce($6, format), enabled = coalesce($7, enabled),
                 held_until = NULL, updated_at = now()
             WHERE project_id = $1 AND id = $2
                 AND (name <> $3 OR url <> $4 OR event_types <> $5 OR format <> $6 OR enabled <> $7) RETURNING *",
        )
        .bind(&caller.project_id)
        .bind(id)
        .bind(changes.name)
        .bind(changes.url.map(String::from))
        .bind(event_types)
        .bind(changes.format)
        .bind(changes.enabled)
        .fetch_optional(&mut *tx)
        .await?;
        match changed {
            Some(endpoint) => endpoint.commit_as(tx, caller, "webhook_endpoint.changed").await,
            None => WebhookEndpoint::load(&mut *tx, caller, id).await,
        }
    }

    pub async fn rotate_webhook_secret(
        &self,
        caller: &Caller,
        id: &str,
        rotation: SecretRotation,
    ) -> Result<WebhookEndpoint> {
        let secret = message::new_secret();
        let mut tx = self.db().begin().await?;
        WebhookEndpoint::load(&mut *tx, caller, id).await?;
        let endpoint: WebhookEndpoint = sqlx::query_as(
            "UPDATE webhook_endpoints SET sealed_secret = $2, signing_secret_hint = $3, updated_at = now(),
                 old_sealed_secret = CASE WHEN $4 THEN sealed_secret END, old_secret_until = CASE WHEN $4 THEN now() + $5 END
             WHERE id = $1 RETURNING *",
        )
        .bind(id)
        .bind(self.seal(id, &secret)?)
        .bind(message::hint(&secret))
        .bind(rotation.keep_old_secret_active_for_24_hours.unwrap_or(false))
        .bind(OVERLAP)
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| no_such_endpoint(id))?;
        let endpoint = WebhookEndpoint { signing_secret: Some(secret), ..endpoint };
        endpoint.commit_as(tx, caller, "webhook_endpoint.secret_rotated").await
    }

    /// Its log goes with it, and so does what was still to be delivered.
    pub async fn delete_webhook_endpoint(&self, caller: &Caller, id: &str) -> Result<Deleted> {
        let mut tx = self.db().begin().await?;
        let endpoint: WebhookEndpoint =
            sqlx::query_as("DELETE FROM webhook_endpoints WHERE project_id = $1 AND id = $2 RETURNING *")
                .bind(&caller.project_id)
                .bind(id)
                .fetch_optional(&mut *tx)
                .await?
                .ok_or_else(|| no_such_endpoint(id))?;
        endpoint.commit_as(tx, caller, "webhook_endpoint.deleted").await?;
        Ok(Deleted::new("webhook_endpoint.deleted", id))
    }
}

fn distinct(event_types: Vec<WebhookEventType>) -> Result<Vec<WebhookEventType>> {
    let mut distinct = Vec::new();
    for event_type in event_types {
        if !distinct.contains(&event_type) {
            distinct.push(event_type);
        }
    }
    if distinct.is_empty() {
        return Err(Error::invalid_value(
            "event_types",
            "name at least one; GET /v1/webhook_event_types lists them",
        ));
    }
    Ok(distinct)
}

pub(super) fn no_such_endpoint(id: &str) -> Error {
    let message = format!("No webhook endpoint {id} in this project. GET /v1/webhook_endpoints lists them.");
    Error::not_found("webhook_endpoint_not_found", message)
}
