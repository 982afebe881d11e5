//! Reading what a job has said: OpenAI's events, and the surviving metrics.

use serde::{Deserialize, Serialize};
use sqlx::FromRow;
use tunery_protocol::run_folder::{Level, Metrics};
use utoipa::{IntoParams, ToSchema};

use super::journal::{Kind, describe_step};
use crate::{
    Error, Result, Service,
    access::Caller,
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

object_tag!(MetricTag = "job.metric");

#[derive(Debug, Serialize, ToSchema)]
pub struct MetricPoint {
    pub id: String,
    #[schema(inline)]
    pub object: MetricTag,
    pub attempt: Option<i32>,
    /// Unix seconds, with a fraction.
    pub time: f64,
    /// For training metrics.
    pub step: Option<i64>,
    /// For system metrics: an index into the attempt's `nodes`.
    pub node: Option<i32>,
    #[schema(value_type = Object)]
    pub data: Metrics,
}

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct MetricFilter {
    #[serde(default)]
    #[param(inline)]
    pub r#type: MetricType,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MetricType {
    /// One point for each optimizer step.
    #[default]
    Training,
    /// Each node's CPU, memory and GPUs.
    System,
}

impl From<MetricType> for Kind {
    fn from(of: MetricType) -> Self {
        match of {
            MetricType::Training => Self::Metrics,
            MetricType::System => Self::Telemetry,
        }
    }
}

#[derive(FromRow)]
pub(crate) struct EntryRow {
    pub job_id: String,
    pub number: i64,
    pub kind: Kind,
    pub created_at: Timestamp,
    level: Level,
    pub attempt: Option<i32>,
    pub node: Option<i32>,
    pub step: Option<i64>,
    pub text: Option<String>,
    #[sqlx(json(nullable))]
    data: Option<Metrics>,
}

fn id_prefix(job_id: &str) -> String {
    format!("ftevent-{}-", job_id.split_once('-').map_or(job_id, |(_, own)| own))
}

pub(super) fn entry_id(job_id: &str, number: i64) -> String {
    format!("{}{number:010}", id_prefix(job_id))
}

/// Events, metrics, logs and the stream share their ids, so a cursor from one works in all.
pub(super) fn cursor(job_id: &str, after: Option<&str>) -> Result<Option<i64>> {
    let number = |id: &str| id.strip_prefix(&id_prefix(job_id))?.parse().ok();
    after
        .map(|id| {
            number(id).ok_or_else(|| Error::invalid_value("after", "give the id of one of this job's events"))
        })
        .transpose()
}

impl From<EntryRow> for MetricPoint {
    fn from(row: EntryRow) -> Self {
        let mut data = row.data.unwrap_or_default();
        data.extend(row.step.map(|step| ("step".to_owned(), step.into())));
        Self {
            id: entry_id(&row.job_id, row.number),
            object: MetricTag::Tag,
            attempt: row.attempt,
            time: row.created_at.seconds(),
            step: row.step,
            node: row.node,
            data,
        }
    }
}

impl From<EntryRow> for JobEvent {
    fn from(mut row: EntryRow) -> Self {
        let (created_at, level, text) = (row.created_at, row.level, row.text.take());
        let MetricPoint { id, step, data, .. } = row.into();
        let (r#type, message) = match step {
            Some(step) => (EventType::Metrics, describe_step(step, &data)),
            None => (EventType::Message, text.unwrap_or_default()),
        };
        Self { id, object: EventTag::Tag, created_at, level, message, r#type, data }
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
        let events: Vec<EntryRow> = sqlx::query_as(
            "SELECT * FROM job_events WHERE job_id = $1 AND number < $2 AND kind IN ('message', 'metrics') AND NOT repeated
             ORDER BY number DESC LIMIT $3",
        )
        .bind(job_id)
        .bind(cursor(job_id, query.after.as_deref())?.unwrap_or(i64::MAX))
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(events.into_iter().map(JobEvent::from).collect(), rows, |event| event.id.clone()))
    }

    /// Oldest first. Of a step that was repeated, only the values that survived.
    pub async fn list_metrics(
        &self,
        caller: &Caller,
        job_id: &str,
        filter: &MetricFilter,
        query: &PageQuery,
    ) -> Result<Page<MetricPoint>> {
        super::require_visible(self.db(), caller, job_id).await?;
        let rows = query.rows(1000)?;
        let points: Vec<EntryRow> = sqlx::query_as(
            "SELECT * FROM job_events WHERE job_id = $1 AND number > $2 AND kind = $3 AND NOT undone ORDER BY number LIMIT $4",
        )
        .bind(job_id)
        .bind(cursor(job_id, query.after.as_deref())?.unwrap_or(0))
        .bind(Kind::from(filter.r#type))
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(points.into_iter().map(MetricPoint::from).collect(), rows, |point| point.id.clone()))
    }

    /// The events that are not metrics, newest first.
    pub async fn list_messages(
        &self,
        caller: &Caller,
        job_id: &str,
        query: &PageQuery,
    ) -> Result<Page<JobEvent>> {
        super::require_visible(self.db(), caller, job_id).await?;
        let rows = query.rows(100)?;
        let messages: Vec<EntryRow> = sqlx::query_as(
            "SELECT * FROM job_events WHERE job_id = $1 AND kind = 'message' AND number < $2 ORDER BY number DESC LIMIT $3",
        )
        .bind(job_id)
        .bind(cursor(job_id, query.after.as_deref())?.unwrap_or(i64::MAX))
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(messages.into_iter().map(JobEvent::from).collect(), rows, |event| event.id.clone()))
    }
}
