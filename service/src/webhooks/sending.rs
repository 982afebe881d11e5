//! One attempt at a delivery: claim it, sign and post it, and note what follows.

use std::time::{Duration, Instant};

use anyhow::Context;
use chrono::{DateTime, Utc};
use reqwest::{Method, StatusCode, header};
use sqlx::{FromRow, types::Json};
use tunery_protocol::secret::Secret;
use url::Url;

use super::{
    deliveries::{DeliveryAttempt, DeliveryStatus},
    endpoints::WebhookFormat,
    events::WebhookEvent,
    message, retry,
};
use crate::{
    Error, Result, Service,
    outbound::{
        self,
        dispatch::{CLAIM, Lane, Outgoing},
    },
    text,
};

const RESPONSE_BYTES: usize = 1024;
const LOGGED_ATTEMPTS: i32 = 20;

#[derive(FromRow)]
pub(super) struct Destination {
    #[sqlx(rename = "id")]
    endpoint_id: String,
    url: String,
    format: WebhookFormat,
    sealed_secret: Vec<u8>,
    old_sealed_secret: Option<Vec<u8>>,
    old_secret_until: Option<DateTime<Utc>>,
}

pub(super) struct Answer {
    pub status: StatusCode,
    retry_after: Option<Duration>,
    body: String,
}

#[derive(FromRow)]
pub(crate) struct Parcel {
    delivery_id: String,
    #[sqlx(json)]
    event: WebhookEvent,
    failures: i32,
    #[sqlx(flatten)]
    to: Destination,
}

impl Outgoing for Parcel {
    const DUE_LANES: &str = "SELECT project_id, e.id AS key FROM webhook_endpoints e,
             LATERAL (SELECT due_at FROM webhook_deliveries WHERE endpoint_id = e.id AND due_at <= now() ORDER BY due_at LIMIT 1) due
         WHERE enabled AND (held_until IS NULL OR held_until <= now()) ORDER BY due_at";
    const POSTPONE: &str = "UPDATE webhook_deliveries SET due_at = now() + $3 WHERE id = $1 AND claim = $2";

    fn id(&self) -> &str {
        &self.delivery_id
    }

    async fn claim(service: &Service, lane: &Lane, claim: &str, most: i64) -> Result<Vec<Self>> {
        Ok(sqlx::query_as(
            "WITH due AS MATERIALIZED (SELECT id FROM webhook_deliveries WHERE endpoint_id = $1 AND due_at <= now()
                                       ORDER BY due_at LIMIT $4 FOR UPDATE SKIP LOCKED)
             UPDATE webhook_deliveries d SET claim = $2, due_at = now() + $3 FROM due, webhook_endpoints e
             WHERE d.id = due.id AND e.id = $1 RETURNING d.id AS delivery_id, event, failures, e.*",
        )
        .bind(&lane.key)
        .bind(claim)
        .bind(CLAIM)
        .bind(most)
        .fetch_all(service.db())
        .await?)
    }

    async fn send(&self, service: &Service, claim: &str) -> Result<()> {
        let (attempt, answer) = service.post_event(&self.to, &self.delivery_id, &self.event).await;
        let refusal = answer.ok().filter(|_| !attempt.succeeded());
        let retry_after = refusal.as_ref().and_then(|answer| answer.retry_after);
        let is_gone = refusal.is_some_and(|answer| answer.status == StatusCode::GONE);
        let (status, wait) = match retry::wait(self.failures, service.settings.first_webhook_wait) {
            _ if attempt.succeeded() => (DeliveryStatus::Succeeded, None),
            Some(wait) => (DeliveryStatus::Pending, Some(wait.max(retry_after.unwrap_or_default()))),
            None => (DeliveryStatus::Failed, None),
        };
        service.counters.note_webhook(status);
        let mut tx = service.db().begin().await?;
        if is_gone || retry_after.is_some() {
            // What an address said does not hold for the one that has replaced it meanwhile.
            sqlx::query(
                "UPDATE webhook_endpoints SET enabled = enabled AND NOT $3, held_until = greatest(held_until, now() + $4)
                 WHERE id = $1 AND url = $2",
            )
            .bind(&self.to.endpoint_id)
            .bind(&self.to.url)
            .bind(is_gone)
            .bind(retry_after)
            .execute(&mut *tx)
            .await?;
        }
        sqlx::query(
            "UPDATE webhook_deliveries SET status = $3, due_at = now() + $4, claim = NULL, updated_at = now(),
                 failures = failures + ($3 <> 'succeeded')::int,
                 attempts = CASE WHEN jsonb_array_length(attempts) < $6 THEN attempts ELSE attempts - 0 END || $5
             WHERE id = $1 AND claim = $2",
        )
        .bind(&self.delivery_id)
        .bind(claim)
        .bind(status)
        .bind(wait)
        .bind(Json([&attempt]))
        .bind(LOGGED_ATTEMPTS)
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }
}

impl Service {
    pub(super) async fn post_event(
        &self,
        to: &Destination,
        id: &str,
        event: &WebhookEvent,
    ) -> (DeliveryAttempt, Result<Answer>) {
        let (created_at, start) = (Utc::now().timestamp(), Instant::now());
        let answer = self.exchange(to, id, created_at, event).await;
        let attempt = DeliveryAttempt {
            created_at,
            milliseconds: start.elapsed().as_millis() as u64,
            status_code: answer.as_ref().ok().map(|answer| answer.status.as_u16()),
            response: answer.as_ref().ok().map(|answer| answer.body.clone()),
            error: answer.as_ref().err().map(|error| text::storable(&error.to_string())),
        };
        (attempt, answer)
    }

    async fn exchange(
        &self,
        to: &Destination,
        id: &str,
        timestamp: i64,
        event: &WebhookEvent,
    ) -> Result<Answer> {
        let url: Url = to.url.parse().context("a stored address is malformed")?;
        let body = message::body(event, to.format)?;
        let secrets = self.signing_secrets(to)?;
        let signatures = secrets.iter().map(|secret| message::signature(secret, id, timestamp, &body));
        let signatures = signatures.collect::<Result<Vec<_>>>()?.join(" ");
        let response = (self.outbound.request(Method::POST, &url)?)
            .timeout(self.settings.webhook_timeout)
            .header(header::CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", signatures)
            .body(body)
            .send()
            .await
            .map_err(|error| outbound::unanswered(&url, error))?;
        let retry_after = response.headers().get(header::RETRY_AFTER);
        Ok(Answer {
            status: response.status(),
            retry_after: retry_after.and_then(|value| retry::retry_after(value.to_str().ok()?, Utc::now())),
            body: outbound::beginning(response, RESPONSE_BYTES).await,
        })
    }

    fn signing_secrets(&self, to: &Destination) -> Result<Vec<Secret>> {
        let current = self.unseal(&to.endpoint_id, &to.sealed_secret)?.ok_or_else(|| {
            let message =
                "The endpoint's signing secret was stored under another TUNERY_SECRET_KEY. Rotate it.";
            Error::conflict("secret_unreadable", message)
        })?;
        let mut secrets = vec![current];
        if let Some(old) = to.old_sealed_secret.as_ref().filter(|_| to.old_secret_until > Some(Utc::now())) {
            secrets.extend(self.unseal(&to.endpoint_id, old)?);
        }
        Ok(secrets)
    }
}
