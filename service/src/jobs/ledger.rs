//! Where a job's time went. Every second from its creation to its end is in exactly one column.

use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::FromRow;
use tunery_protocol::run_folder::{Cause, Outcome};
use utoipa::ToSchema;

use crate::{
    Result, Service,
    access::Caller,
    attempts::AttemptKind,
    wire::{Timestamp, object_tag},
};

object_tag!(LedgerTag = "job.ledger");

#[derive(Debug, Serialize, ToSchema)]
pub struct Ledger {
    #[schema(inline)]
    pub object: LedgerTag,
    pub job_id: String,
    pub seconds: Seconds,
    pub gpu_hours: f64,
    pub interruptions: Vec<Interruption>,
}

#[derive(Debug, Default, Serialize, ToSchema)]
pub struct Seconds {
    /// Reading and tokenizing the data.
    pub preparing: f64,
    /// In Tunery's queue or Slurm's, backing off, being staged, and while nodes boot.
    pub queued: f64,
    /// From allocation to the first step: set-up, health checks and loading.
    pub starting: f64,
    /// Steps that an earlier attempt had done already.
    pub repeating: f64,
    pub training: f64,
    /// Standing still for checkpoints, and uploading the results.
    pub saving: f64,
    pub paused: f64,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Interruption {
    pub attempt: i32,
    pub at: Timestamp,
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    pub message: Option<String>,
    /// Null until the next attempt is submitted.
    pub lost_steps: Option<i64>,
}

#[derive(FromRow)]
struct Row {
    number: i32,
    kind: AttemptKind,
    outcome: Option<Outcome>,
    cause: Option<Cause>,
    message: Option<String>,
    resumed_from_step: Option<i64>,
    last_step: Option<i64>,
    saving_seconds: f64,
    created_at: DateTime<Utc>,
    submitted_at: Option<DateTime<Utc>>,
    started_at: Option<DateTime<Utc>>,
    training_at: Option<DateTime<Utc>>,
    caught_up_at: Option<DateTime<Utc>>,
    released_at: Option<DateTime<Utc>>,
    ended_at: Option<DateTime<Utc>>,
}

fn tally(attempts: &[Row], mut cursor: DateTime<Utc>, end: DateTime<Utc>) -> Seconds {
    // Times come from several clocks, so each is held between the one before and the end.
    let mut until = |time: DateTime<Utc>| {
        let time = time.min(end).max(cursor);
        (time - std::mem::replace(&mut cursor, time)).as_seconds_f64()
    };
    let mut seconds = Seconds {
        preparing: until(attempts.first().map_or(end, |first| first.created_at)),
        ..Seconds::default()
    };
    for attempt in attempts {
        seconds.paused += until(attempt.created_at);
        let ended = attempt.ended_at.unwrap_or(end);
        if attempt.kind == AttemptKind::Prepare {
            seconds.preparing += until(ended);
            continue;
        }
        let released = attempt.released_at.unwrap_or(ended).min(ended);
        seconds.queued += until(attempt.started_at.unwrap_or(ended));
        seconds.starting += until(attempt.training_at.unwrap_or(released));
        seconds.repeating += attempt.caught_up_at.map_or(0.0, &mut until);
        let working = until(released);
        let standing = attempt.saving_seconds.min(working);
        seconds.training += working - standing;
        seconds.saving += standing;
        *if attempt.outcome.is_none_or(|outcome| outcome == Outcome::Completed) {
            &mut seconds.saving
        } else {
            &mut seconds.queued
        } += until(ended);
    }
    seconds.paused += until(end);
    seconds
}

fn interruptions(attempts: &[Row]) -> Vec<Interruption> {
    let interruption = |(index, attempt): (usize, &Row)| {
        let outcome = attempt
            .outcome
            .filter(|outcome| !matches!(outcome, Outcome::Completed | Outcome::Cancelled | Outcome::Error))?;
        let next = attempts[index + 1..]
            .iter()
            .find(|next| next.kind == AttemptKind::Run && next.submitted_at.is_some());
        let lost = |next: &Row| (attempt.last_step.unwrap_or(0) - next.resumed_from_step.unwrap_or(0)).max(0);
        Some(Interruption {
            attempt: attempt.number,
            at: Timestamp(attempt.ended_at?),
            outcome,
            cause: attempt.cause,
            message: attempt.message.clone(),
            lost_steps: next.map(lost),
        })
    };
    attempts.iter().enumerate().filter_map(interruption).collect()
}

impl Service {
    pub async fn ledger(&self, caller: &Caller, job_id: &str) -> Result<Ledger> {
        let job = self.get_job(caller, job_id).await?;
        let job = job.common();
        let query = sqlx::query_as("SELECT * FROM attempts WHERE job_id = $1 ORDER BY number");
        let attempts: Vec<Row> = query.bind(job_id).fetch_all(self.db()).await?;
        Ok(Ledger {
            object: LedgerTag::Tag,
            seconds: tally(&attempts, job.created_at.0, job.finished_at.unwrap_or(Timestamp::now()).0),
            job_id: job.id.clone(),
            gpu_hours: job.gpu_hours,
            interruptions: interruptions(&attempts),
        })
    }
}
