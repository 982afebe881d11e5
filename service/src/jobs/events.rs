//! A job's events: messages, and one row of metrics for each optimizer step.

use chrono::{DateTime, TimeDelta, Utc};
use serde::Serialize;
use serde_json::Value;
use sqlx::FromRow;
use tunery_protocol::run_folder::{Event, Level, Metrics};
use utoipa::ToSchema;

use super::JobRow;
use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    text,
    wire::{Page, PageQuery, Timestamp, object_tag},
};

object_tag!(EventTag = "fine_tuning.job.event");

#[derive(Debug, Serialize, ToSchema)]
pub struct JobEvent {
    pub id: String,
    #[schema(inline)]
    pub object: EventTag,
    pub created_at: Timestamp,
    pub level: Level,
    pub message: String,
    pub r#type: EventType,
    /// For `metrics`: `step`, `total_steps`, `train_loss` and the rest.
    #[schema(value_type = Object)]
    pub data: Metrics,
}

#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventType {
    Message,
    Metrics,
}

#[derive(FromRow)]
struct EventRow {
    number: i64,
    created_at: Timestamp,
    level: Level,
    message: Option<String>,
    step: Option<i64>,
    #[sqlx(json(nullable))]
    metrics: Option<Metrics>,
}

impl EventRow {
    fn into_event(self, id_prefix: &str) -> JobEvent {
        let mut data = self.metrics.unwrap_or_default();
        let (r#type, message) = match self.step {
            Some(step) => {
                data.insert("step".into(), step.into());
                (EventType::Metrics, describe_step(step, &data))
            }
            None => (EventType::Message, self.message.unwrap_or_default()),
        };
        let id = format!("{id_prefix}{:010}", self.number);
        JobEvent {
            id,
            object: EventTag::Tag,
            created_at: self.created_at,
            level: self.level,
            message,
            r#type,
            data,
        }
    }
}

fn describe_step(step: i64, values: &Metrics) -> String {
    let total = values.get("total_steps").map(|total| format!("/{total}")).unwrap_or_default();
    let losses = [("train_loss", "training loss"), ("full_valid_loss", "full validation loss")];
    let losses: Vec<_> = losses
        .iter()
        .filter_map(|(key, name)| Some(format!("{name}={:.4}", values.get(*key)?.as_f64()?)))
        .collect();
    format!("Step {step}{total}: {}", losses.join(", "))
}

/// A node's clock may be wrong, and must not make its events unstorable.
fn plausible_time(seconds: f64) -> DateTime<Utc> {
    let now = Utc::now();
    let claimed = DateTime::from_timestamp_micros((seconds * 1e6) as i64);
    claimed.filter(|&time| time <= now && now - time < TimeDelta::days(365)).unwrap_or(now)
}

#[derive(Default)]
struct Columns {
    times: Vec<DateTime<Utc>>,
    levels: Vec<Level>,
    messages: Vec<Option<String>>,
    steps: Vec<Option<i64>>,
    metrics: Vec<Option<Value>>,
}

impl Columns {
    fn push(
        &mut self,
        time: DateTime<Utc>,
        level: Level,
        message: Option<&str>,
        step: Option<(u32, &Metrics)>,
    ) {
        self.times.push(time);
        self.levels.push(level);
        self.messages.push(message.map(text::storable));
        self.steps.push(step.map(|(step, _)| step.into()));
        self.metrics.push(step.map(|(_, values)| text::storable_json(values.clone().into())));
    }
}

impl JobRow {
    pub async fn note(&self, tx: &mut Transaction, level: Level, message: &str) -> Result<()> {
        let mut columns = Columns::default();
        columns.push(Utc::now(), level, Some(message), None);
        self.append(tx, None, columns).await
    }

    /// Stores what an attempt reported. Gives a sentence on the newest step, if there was one.
    pub async fn record(
        &self,
        tx: &mut Transaction,
        attempt: i32,
        events: &[Event],
    ) -> Result<Option<String>> {
        let (mut columns, mut newest) = (Columns::default(), None);
        for event in events {
            match event {
                Event::Message { time, level, message } => {
                    columns.push(plausible_time(*time), *level, Some(message), None);
                }
                Event::Metrics { time, step, values } => {
                    columns.push(plausible_time(*time), Level::Info, None, Some((*step, values)));
                    newest = Some((*step, values));
                }
                Event::Listening { .. } => {}
            }
        }
        self.append(tx, Some(attempt), columns).await?;
        let Some((step, values)) = newest else { return Ok(None) };
        sqlx::query(
            "UPDATE jobs SET highest_step = greatest(highest_step, $2), trained_tokens = coalesce($3, trained_tokens)
             WHERE id = $1",
        )
        .bind(&self.id)
        .bind(i64::from(step))
        .bind(values.get("trained_tokens").and_then(Value::as_f64).map(|tokens| tokens as i64))
        .execute(&mut **tx)
        .await?;
        Ok(Some(describe_step(step.into(), values)))
    }

    async fn append(&self, tx: &mut Transaction, attempt: Option<i32>, columns: Columns) -> Result<()> {
        sqlx::query(
            "WITH numbered AS (
                 UPDATE jobs SET last_event = last_event + cardinality($4) WHERE id = $1
                 RETURNING last_event - cardinality($4) AS before)
             INSERT INTO job_events (job_id, number, created_at, level, message, attempt, step, metrics, repeated)
             SELECT $1, before + position, time, level, message, $2, step, metrics, coalesce(step <= $3, false)
             FROM numbered, unnest($4::timestamptz[], $5::text[], $6::text[], $7::bigint[], $8::jsonb[])
                 WITH ORDINALITY AS e (time, level, message, step, metrics, position)",
        )
        .bind(&self.id)
        .bind(attempt)
        .bind(self.highest_step)
        .bind(columns.times)
        .bind(columns.levels)
        .bind(columns.messages)
        .bind(columns.steps)
        .bind(columns.metrics)
        .execute(&mut **tx)
        .await?;
        Ok(())
    }
}

impl Service {
    /// Newest first. A step that was repeated after an interruption is listed once.
    pub async fn list_events(
        &self,
        caller: &Caller,
        job_id: &str,
        query: &PageQuery,
    ) -> Result<Page<JobEvent>> {
        super::require_visible(self.db(), caller, job_id).await?;
        let rows = query.rows(20)?;
        let id_prefix = format!("ftevent-{}-", job_id.trim_start_matches("ftjob-"));
        let before = match &query.after {
            Some(id) => (id.strip_prefix(&id_prefix).and_then(|number| number.parse().ok()))
                .ok_or_else(|| Error::invalid_value("after", "give the id of one of this job's events"))?,
            None => i64::MAX,
        };
        let events: Vec<EventRow> = sqlx::query_as(
            "SELECT * FROM job_events WHERE job_id = $1 AND number < $2 AND NOT repeated ORDER BY number DESC LIMIT $3",
        )
        .bind(job_id)
        .bind(before)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        let events = events.into_iter().map(|row| row.into_event(&id_prefix)).collect();
        Ok(Page::new(events, rows, |event: &JobEvent| event.id.clone()))
    }
}
