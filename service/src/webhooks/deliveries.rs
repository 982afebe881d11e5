//! An endpoint's delivery log, and sending on request.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, types::Json};
use utoipa::{IntoParams, ToSchema};

use super::{
    endpoints::{WebhookEndpoint, no_such_endpoint},
    events::{WebhookEvent, WebhookEventType},
    sending::Destination,
};
use crate::{
    Error, Result, Service,
    access::Caller,
    audit::{self, Target},
    changes::{self, Topic},
    wire::{Page, PageQuery, Timestamp, new_id, object_tag},
};

const RETENTION: Duration = Duration::from_hours(30 * 24);

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum DeliveryStatus {
    Pending,
    Succeeded,
    Failed,
}

object_tag!(DeliveryTag = "webhook_delivery");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct WebhookDelivery {
    /// Sent as `webhook-id`, with every attempt.
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: DeliveryTag,
    #[sqlx(rename = "endpoint_id")]
    pub webhook_endpoint_id: String,
    pub status: DeliveryStatus,
    #[sqlx(json)]
    pub event: WebhookEvent,
    /// The last 20, oldest first.
    #[sqlx(json)]
    pub attempts: Vec<DeliveryAttempt>,
    #[sqlx(rename = "due_at")]
    pub next_attempt_at: Option<Timestamp>,
    pub created_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DeliveryAttempt {
    pub created_at: i64,
    pub milliseconds: u64,
    pub status_code: Option<u16>,
    /// The first 1,024 bytes of the answer.
    pub response: Option<String>,
    /// Why there was no answer.
    pub error: Option<String>,
}

impl DeliveryAttempt {
    pub(super) fn succeeded(&self) -> bool {
        matches!(self.status_code, Some(200..=299))
    }
}

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct DeliveryFilter {
    #[param(inline)]
    pub status: Option<DeliveryStatus>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewWebhookTest {
    pub event_type: WebhookEventType,
}

object_tag!(TestTag = "webhook_endpoint.test");

#[derive(Debug, Serialize, ToSchema)]
pub struct WebhookTest {
    #[schema(inline)]
    pub object: TestTag,
    pub webhook_endpoint_id: String,
    pub event_type: WebhookEventType,
    /// What the receiver answered.
    pub status_code: u16,
    /// Always true: without an answer, the test is an error.
    pub success: bool,
}

impl Service {
    pub async fn list_webhook_deliveries(
        &self,
        caller: &Caller,
        endpoint_id: &str,
        filter: &DeliveryFilter,
        query: &PageQuery,
    ) -> Result<Page<WebhookDelivery>> {
        WebhookEndpoint::load(self.db(), caller, endpoint_id).await?;
        let rows = query.rows(20)?;
        let deliveries = sqlx::query_as(
            "SELECT * FROM webhook_deliveries WHERE endpoint_id = $1 AND ($2::text IS NULL OR id < $2)
                 AND ($3::text IS NULL OR status = $3) ORDER BY id DESC LIMIT $4",
        )
        .bind(endpoint_id)
        .bind(&query.after)
        .bind(filter.status)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(deliveries, rows, |delivery: &WebhookDelivery| delivery.id.clone()))
    }

    /// Makes it due now, with all its retries before it, whatever became of it.
    pub async fn redeliver_webhook(
        &self,
        caller: &Caller,
        endpoint_id: &str,
        id: &str,
    ) -> Result<WebhookDelivery> {
        let mut tx = self.db().begin().await?;
        if !WebhookEndpoint::load(&mut *tx, caller, endpoint_id).await?.enabled {
            return Err(Error::conflict(
                "webhook_endpoint_disabled",
                "The endpoint is off. Set its `enabled` to true first.",
            ));
        }
        let release = sqlx::query("UPDATE webhook_endpoints SET held_until = NULL WHERE id = $1");
        release.bind(endpoint_id).execute(&mut *tx).await?;
        let delivery = sqlx::query_as(
            "UPDATE webhook_deliveries SET status = 'pending', due_at = now(), claim = NULL, failures = 0, updated_at = now()
             WHERE endpoint_id = $1 AND id = $2 RETURNING *",
        )
        .bind(endpoint_id)
        .bind(id)
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| {
            let message = format!("No delivery {id}. GET /v1/webhook_endpoints/{endpoint_id}/deliveries lists them.");
            Error::not_found("webhook_delivery_not_found", message)
        })?;
        let target = Target::in_project(&caller.project_id, endpoint_id);
        audit::record(&mut *tx, caller, "webhook_endpoint.redelivered", target, json!({"delivery_id": id}))
            .await?;
        changes::announce(&mut *tx, Topic::Outgoing).await?;
        tx.commit().await?;
        Ok(delivery)
    }

    /// Sends a made-up event once, and waits for the answer.
    pub async fn test_webhook_endpoint(
        &self,
        caller: &Caller,
        endpoint_id: &str,
        test: NewWebhookTest,
    ) -> Result<WebhookTest> {
        let destination: Destination =
            sqlx::query_as("SELECT * FROM webhook_endpoints WHERE project_id = $1 AND id = $2")
                .bind(&caller.project_id)
                .bind(endpoint_id)
                .fetch_optional(self.db())
                .await?
                .ok_or_else(|| no_such_endpoint(endpoint_id))?;
        let id = new_id("wh_");
        let event =
            WebhookEvent::new(test.event_type, "test", "This is a test from Tunery.", json!({"test": true}));
        let (attempt, answer) = self.post_event(&destination, &id, &event).await;
        sqlx::query(
            "INSERT INTO webhook_deliveries (id, endpoint_id, event, status, due_at, attempts)
             SELECT $1, id, $3, $4, NULL, $5 FROM webhook_endpoints WHERE id = $2 FOR KEY SHARE",
        )
        .bind(&id)
        .bind(endpoint_id)
        .bind(Json(&event))
        .bind(if attempt.succeeded() { DeliveryStatus::Succeeded } else { DeliveryStatus::Failed })
        .bind(Json([&attempt]))
        .execute(self.db())
        .await?;
        Ok(WebhookTest {
            object: TestTag::Tag,
            webhook_endpoint_id: endpoint_id.to_owned(),
            event_type: test.event_type,
            status_code: answer?.status.as_u16(),
            success: true,
        })
    }

    pub(crate) async fn forget_old_deliveries(&self) -> Result<()> {
        let forget = sqlx::query("DELETE FROM webhook_deliveries WHERE updated_at < now() - $1");
        forget.bind(RETENTION).execute(self.db()).await?;
        Ok(())
    }
}
