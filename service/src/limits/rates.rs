//! Requests per minute for each key, counted in this process's memory.

use std::{
    collections::HashMap,
    sync::Mutex,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::FromRow;
use utoipa::ToSchema;

use crate::{
    Database, Error, RefusalKind, Result, Service,
    access::Caller,
    audit::{self, Target},
    wire::{nullable, object_tag},
};

const MINUTE: Duration = Duration::from_secs(60);
/// The longest that a new limit goes unseen, should its notification be lost.
const REMEMBERED: Duration = Duration::from_secs(5);

/// Counted apart, so that a key's polling cannot starve its calls to models.
#[derive(Clone, Copy)]
pub enum Lane {
    Api,
    Models,
}

#[derive(Debug, Default, FromRow, Serialize, ToSchema)]
pub struct RateLimits {
    /// For each key, in each API process. Null leaves it to the project's limit, then to the service's.
    pub requests_per_minute: Option<i32>,
    /// The same for calls to models.
    pub model_requests_per_minute: Option<i32>,
}

/// What is left out stays as it is, and `null` goes back to the project's limit.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RateChanges {
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    pub requests_per_minute: Option<Option<u32>>,
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    pub model_requests_per_minute: Option<Option<u32>>,
}

object_tag!(KeyLimitsTag = "api_key.limits");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct KeyLimits {
    /// The key's.
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: KeyLimitsTag,
    pub project_id: String,
    #[serde(flatten)]
    #[sqlx(flatten)]
    pub rates: RateLimits,
}

pub(crate) fn checked_rate(param: &str, change: Option<Option<u32>>) -> Result<Option<i32>> {
    match change.flatten() {
        Some(0) => Err(Error::invalid_value(param, "use 1 or more; to stop a key, revoke it")),
        rate => Ok(rate.map(|rate| i32::try_from(rate).unwrap_or(i32::MAX))),
    }
}

/// Holds a minute's requests, and drains evenly.
#[derive(Clone, Copy)]
struct Bucket {
    limit: f64,
    level: f64,
    at: Instant,
}

impl Bucket {
    /// The error is how long to wait.
    fn take(&mut self, now: Instant) -> Result<(), Duration> {
        let drained = self.limit * now.duration_since(self.at).div_duration_f64(MINUTE);
        (self.level, self.at) = ((self.level.min(self.limit) - drained).max(0.0), now);
        let excess = self.level + 1.0 - self.limit;
        if excess > 0.0 {
            return Err(MINUTE.mul_f64(excess / self.limit));
        }
        self.level += 1.0;
        Ok(())
    }
}

struct Meter {
    lanes: [Bucket; 2],
    /// A session can move between projects, whose limits differ.
    project_id: String,
    epoch: u64,
    read_at: Instant,
}

#[derive(Default)]
pub(crate) struct Rates(Mutex<HashMap<String, Meter>>);

impl Rates {
    pub fn sweep(&self) {
        self.0.lock().unwrap().retain(|_, meter| meter.read_at.elapsed() < MINUTE + REMEMBERED);
    }
}

impl Meter {
    fn admit(&mut self, lane: Lane) -> Result<()> {
        let bucket = &mut self.lanes[lane as usize];
        bucket.take(Instant::now()).map_err(|wait| {
            let what = match lane {
                Lane::Api => "requests",
                Lane::Models => "calls to models",
            };
            let message = format!(
                "This key may make {} {what} a minute. Try again in {} s, or ask an instance admin for more.",
                bucket.limit,
                wait.as_secs() + 1
            );
            Error::refused(RefusalKind::Throttled(wait), "rate_limit_exceeded", message)
        })
    }
}

impl Service {
    /// Counts a request, or refuses it.
    pub async fn admit_request(&self, caller: &Caller, lane: Lane) -> Result<()> {
        let epoch = crate::changes::epoch();
        if let Some(meter) = self.meters.rates.0.lock().unwrap().get_mut(&caller.key_id)
            && meter.epoch == epoch
            && meter.project_id == caller.project_id
            && meter.read_at.elapsed() < REMEMBERED
        {
            return meter.admit(lane);
        }
        let limits = Box::pin(self.rates_of(caller)).await?;
        let (mut meters, now) = (self.meters.rates.0.lock().unwrap(), Instant::now());
        let mut lanes = meters
            .get(&caller.key_id)
            .map_or([Bucket { limit: 0.0, level: 0.0, at: now }; 2], |meter| meter.lanes);
        lanes.iter_mut().zip(limits).for_each(|(bucket, limit)| bucket.limit = limit);
        let meter = Meter { lanes, project_id: caller.project_id.clone(), epoch, read_at: now };
        meters.entry(caller.key_id.clone()).insert_entry(meter).get_mut().admit(lane)
    }

    async fn rates_of(&self, caller: &Caller) -> Result<[f64; 2]> {
        let set: RateLimits = sqlx::query_as(
            "SELECT coalesce(k.requests_per_minute, p.requests_per_minute) AS requests_per_minute,
                    coalesce(k.model_requests_per_minute, p.model_requests_per_minute) AS model_requests_per_minute
             FROM projects p LEFT JOIN api_keys k ON k.id = $2 WHERE p.id = $1",
        )
        .bind(&caller.project_id)
        .bind(&caller.key_id)
        .fetch_optional(self.db())
        .await?
        .unwrap_or_default();
        let bounds = &self.settings.bounds;
        Ok([
            set.requests_per_minute.map_or(bounds.requests_per_minute.into(), f64::from),
            set.model_requests_per_minute.map_or(bounds.model_requests_per_minute.into(), f64::from),
        ])
    }

    pub async fn change_key_limits(
        &self,
        admin: &Caller,
        id: &str,
        changes: &RateChanges,
    ) -> Result<KeyLimits> {
        let mut tx = self.db().begin().await?;
        let limits: KeyLimits = sqlx::query_as(
            "UPDATE api_keys SET requests_per_minute = CASE WHEN $2 THEN $3 ELSE requests_per_minute END,
                 model_requests_per_minute = CASE WHEN $4 THEN $5 ELSE model_requests_per_minute END
             WHERE id = $1 AND revoked_at IS NULL RETURNING *",
        )
        .bind(id)
        .bind(changes.requests_per_minute.is_some())
        .bind(checked_rate("requests_per_minute", changes.requests_per_minute)?)
        .bind(changes.model_requests_per_minute.is_some())
        .bind(checked_rate("model_requests_per_minute", changes.model_requests_per_minute)?)
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| no_such_key(id))?;
        let target = Target::in_project(&limits.project_id, id);
        audit::record(&mut *tx, admin, "api_key.limits_changed", target, json!(changes)).await?;
        self.commit_rerouting(tx).await?;
        Ok(limits)
    }
}

impl Database {
    pub async fn key_limits(&self, caller: &Caller, id: &str) -> Result<KeyLimits> {
        sqlx::query_as(
            "SELECT * FROM api_keys WHERE id = $1 AND revoked_at IS NULL AND ($2 OR project_id = $3)",
        )
        .bind(id)
        .bind(caller.instance_admin)
        .bind(&caller.project_id)
        .fetch_optional(&self.0)
        .await?
        .ok_or_else(|| no_such_key(id))
    }
}

fn no_such_key(id: &str) -> Error {
    Error::not_found("api_key_not_found", format!("No key {id}. GET /v1/api_keys lists the keys."))
}
