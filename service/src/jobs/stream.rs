//! Following a job live. Notifications are only hints: the stream reads numbered rows, and so can go on
//! from any of them.

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use utoipa::IntoParams;

use super::{
    JobStatus,
    events::{self, EntryRow, JobEvent, MetricPoint},
    journal::Kind,
    logs::LogLines,
    view::{Job, JobCommon},
};
use crate::{
    Result, Service,
    access::Caller,
    changes::{Subscription, Topic},
    column,
    lookups::{self, Lookup, Placed},
};

const ROWS_AT_ONCE: i64 = 200;
/// A stream that is further behind has a query to itself, so that it holds up no other.
const NEARLY_LIVE: i64 = 20;

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct StreamQuery {
    /// The id to go on after. The header `Last-Event-ID` does the same.
    pub after: Option<String>,
    /// `false` leaves logs out.
    pub logs: Option<bool>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Payload {
    Message(JobEvent),
    Metrics(MetricPoint),
    Log(LogLines),
    /// Metrics after this step no longer count, and will come again.
    Rewind {
        attempt: Option<i32>,
        step: Option<i64>,
    },
    Status {
        status: JobStatus,
        status_detail: String,
        queue_position: Option<i64>,
    },
    Done(Job),
}

pub struct Item {
    pub name: &'static str,
    pub id: Option<String>,
    pub payload: Payload,
}

#[derive(Clone)]
pub(crate) struct Cursor {
    job_id: String,
    with_logs: bool,
    after: i64,
}

impl Lookup for EntryRow {
    type Key = Cursor;

    async fn find_all(db: &mut PgConnection, cursors: &[Cursor]) -> sqlx::Result<Vec<Placed<Self>>> {
        sqlx::query_as(
            "SELECT place, e.* FROM unnest((SELECT $1::text[]), (SELECT $2::bool[]), (SELECT $3::bigint[]))
                 WITH ORDINALITY AS wanted (job, with_logs, after, place), LATERAL (
                 SELECT * FROM job_events WHERE job_id = job AND number > after AND (with_logs OR kind <> 'log')
                 ORDER BY number LIMIT (SELECT $4::bigint)) e
             ORDER BY number",
        )
        .bind(column(cursors, |cursor| &cursor.job_id))
        .bind(column(cursors, |cursor| cursor.with_logs))
        .bind(column(cursors, |cursor| cursor.after))
        .bind(ROWS_AT_ONCE)
        .fetch_all(db)
        .await
    }
}

struct Follower {
    service: Service,
    caller: Caller,
    cursor: Cursor,
    changes: Subscription,
    told: Option<(JobStatus, String)>,
    done: bool,
    _slot: crate::limits::Slot,
}

impl Service {
    /// Ends after `done`, or when this process shuts down.
    pub async fn follow_job(
        &self,
        caller: &Caller,
        job_id: &str,
        query: &StreamQuery,
    ) -> Result<BoxStream<'static, Result<Item>>> {
        super::require_visible(self.db(), caller, job_id).await?;
        let follower = Follower {
            service: self.clone(),
            caller: caller.clone(),
            cursor: Cursor {
                job_id: job_id.to_owned(),
                with_logs: query.logs.unwrap_or(true),
                after: events::cursor(job_id, query.after.as_deref())?.unwrap_or(0),
            },
            changes: self.changes.subscribe(Topic::Job(job_id)),
            told: None,
            done: false,
            _slot: self.open_stream(caller)?,
        };
        let batches = futures::stream::try_unfold(follower, Follower::next);
        let items = batches.map_ok(|items| futures::stream::iter(items).map(Ok)).try_flatten();
        Ok(items.take_until(self.shutdown.clone().cancelled_owned()).boxed())
    }
}

impl Follower {
    async fn next(mut self) -> Result<Option<(Vec<Item>, Self)>> {
        while !self.done {
            let items = self.look().await?;
            if !items.is_empty() {
                return Ok(Some((items, self)));
            }
            self.changes.wait().await;
        }
        Ok(None)
    }

    async fn look(&mut self) -> Result<Vec<Item>> {
        // The job is read first, so that the rows hold everything that it said before it ended.
        let job = self.service.job_row(&self.caller.project_id, &self.cursor.job_id).await?;
        let rows = self.new_rows(job.last_event.saturating_sub(self.cursor.after)).await?;
        let (last_event, job) = (job.last_event, Job::from(job));
        self.cursor.after = rows.last().map_or(self.cursor.after, |row| row.number);
        let mut items: Vec<_> = rows.into_iter().map(|row| self.item(row)).collect();
        if items.len() as i64 == ROWS_AT_ONCE {
            return Ok(items);
        }
        // Past the logs that it leaves out, or each look would read them again.
        self.cursor.after = self.cursor.after.max(last_event);
        let JobCommon { status, status_detail, queue_position, .. } = job.common();
        let now = (*status, status_detail.clone());
        if self.told.replace(now.clone()) != Some(now) {
            let payload = Payload::Status {
                status: *status,
                status_detail: status_detail.clone(),
                queue_position: *queue_position,
            };
            items.push(Item { name: "status", id: None, payload });
        }
        self.done = status.is_final();
        items.extend(self.done.then(|| Item { name: "done", id: None, payload: Payload::Done(job) }));
        Ok(items)
    }

    async fn new_rows(&self, behind: i64) -> Result<Vec<EntryRow>> {
        let (cursor, db) = (self.cursor.clone(), self.service.db());
        Ok(match behind {
            ..=0 => Vec::new(),
            1..=NEARLY_LIVE => self.service.news.find_rows(db, cursor).await?,
            _ => lookups::alone(&mut *db.acquire().await?, cursor).await?,
        })
    }

    fn item(&self, row: EntryRow) -> Item {
        let id = Some(events::entry_id(&row.job_id, row.number));
        let (name, payload) = match row.kind {
            Kind::Message => ("message", Payload::Message(row.into())),
            Kind::Metrics => ("metrics", Payload::Metrics(row.into())),
            Kind::Telemetry => ("system", Payload::Metrics(row.into())),
            Kind::Log => ("log", Payload::Log(row.into())),
            Kind::Rewind => ("rewind", Payload::Rewind { attempt: row.attempt, step: row.step }),
        };
        Item { name, id, payload }
    }
}
