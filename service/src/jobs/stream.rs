//! Following a job live. Notifications are only hints: the stream reads numbered rows, and so can go on
//! from any of them.

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde::{Deserialize, Serialize};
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
};

const ROWS_AT_ONCE: i64 = 200;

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

struct Follower {
    service: Service,
    caller: Caller,
    job_id: String,
    with_logs: bool,
    after: i64,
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
            job_id: job_id.to_owned(),
            with_logs: query.logs.unwrap_or(true),
            after: events::cursor(job_id, query.after.as_deref())?.unwrap_or(0),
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
        let job = self.service.job_row(&self.caller.project_id, &self.job_id).await?;
        let rows = if job.last_event > self.after { self.new_rows().await? } else { Vec::new() };
        let job = Job::from(job);
        self.after = rows.last().map_or(self.after, |row| row.number);
        let mut items: Vec<_> = rows.into_iter().map(|row| self.item(row)).collect();
        if items.len() as i64 == ROWS_AT_ONCE {
            return Ok(items);
        }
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

    async fn new_rows(&self) -> Result<Vec<EntryRow>> {
        // The subqueries keep it to one plan, which costs more to make than to run.
        let rows = sqlx::query_as(
            "SELECT * FROM job_events WHERE job_id = $1 AND number > (SELECT $2::bigint)
                 AND ((SELECT $3::bool) OR kind <> 'log') ORDER BY number LIMIT (SELECT $4::bigint)",
        );
        let rows = rows.bind(&self.job_id).bind(self.after).bind(self.with_logs).bind(ROWS_AT_ONCE);
        Ok(rows.fetch_all(self.service.db()).await?)
    }

    fn item(&self, row: EntryRow) -> Item {
        let id = Some(events::entry_id(&self.job_id, row.number));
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
