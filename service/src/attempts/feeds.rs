//! Events, logs and telemetry, arriving by byte offset so that each line lands once.

use futures::{StreamExt, TryStreamExt};
use serde_json::Value;
use sqlx::types::Json;
use tunery_protocol::{
    run_folder::{Event, Feed},
    worker::{Delivery, Receipt, Stretch, codes},
};

use super::live::Locked;
use crate::{
    Error, Result, Service,
    changes::{self, Topic},
    clusters::Worker,
    jobs::journal::{self, Entry},
    text,
    wire::Timestamp,
};

const REPLICA_LOG_CHARS: i32 = 32 << 10;
const PARALLEL_DELIVERIES: usize = 4;

/// What a delivery changes about its attempt.
#[derive(Default)]
struct Digest {
    entries: Vec<Entry>,
    address: Option<String>,
    training_at: Option<Timestamp>,
    caught_up_at: Option<Timestamp>,
    saving_seconds: f64,
    first_step: Option<u32>,
    last_step: Option<i64>,
    detail: Option<String>,
}

impl Digest {
    /// A line that cannot be understood is skipped: users' code can write to these files.
    fn add(&mut self, stretch: &Stretch, highest_step: i64) {
        match stretch.feed {
            Feed::LaunchLog => self.entries.push(Entry::log(None, stretch)),
            Feed::Log { node } => self.entries.push(Entry::log(Some(node), stretch)),
            Feed::Telemetry { node } => {
                let samples = stretch.text.lines().filter_map(|line| serde_json::from_str(line).ok());
                self.entries
                    .extend(samples.filter(Value::is_object).map(|sample| Entry::telemetry(node, sample)));
            }
            Feed::Events => {
                for event in stretch.text.lines().filter_map(|line| serde_json::from_str(line).ok()) {
                    self.add_event(event, highest_step);
                }
            }
        }
    }

    fn add_event(&mut self, event: Event, highest_step: i64) {
        match event {
            Event::Message { time, level, message } => {
                self.entries.push(Entry::message(Timestamp::reported(time), level, &message));
            }
            Event::Metrics { time, step, values } => {
                self.first_step.get_or_insert(step);
                let (time, step) = (Timestamp::reported(time), i64::from(step));
                self.training_at.get_or_insert(time);
                self.caught_up_at = Some(time).filter(|_| step <= highest_step).or(self.caught_up_at);
                (self.last_step, self.detail) = (Some(step), Some(journal::describe_step(step, &values)));
                self.entries.push(Entry::metrics(time, step, values));
            }
            Event::Training { time } => _ = self.training_at.get_or_insert(Timestamp::reported(time)),
            Event::Saved { seconds } => self.saving_seconds += seconds.clamp(0.0, 1e6),
            Event::Listening { address } => self.address = Some(text::storable(&address)),
        }
    }
}

impl Service {
    pub async fn receive_feeds(&self, worker: &Worker, deliveries: Vec<Delivery>) -> Result<Vec<Receipt>> {
        let receiving = futures::stream::iter(deliveries).map(|delivery| self.receive(worker, delivery));
        receiving.buffered(PARALLEL_DELIVERIES).try_collect().await
    }

    async fn receive(&self, worker: &Worker, delivery: Delivery) -> Result<Receipt> {
        let id = delivery.attempt_id.as_str();
        let Locked { mut tx, mut attempt, job } = match self.database.lock_attempt(worker, id).await {
            Err(Error::Refused(why)) if why.code == codes::NOT_WANTED => {
                return Ok(Receipt { offsets: Vec::new() });
            }
            locked => locked?,
        };
        let (mut digest, mut offsets, mut replica_log) = (Digest::default(), Vec::new(), None);
        for stretch in &delivery.stretches {
            let offset = attempt.offsets.entry(stretch.feed.path()).or_default();
            if stretch.from_offset == *offset && stretch.to_offset > *offset {
                digest.add(stretch, job.as_ref().map_or(-1, |job| job.highest_step));
                if job.is_none() && matches!(stretch.feed, Feed::Log { .. }) {
                    replica_log.get_or_insert_with(String::new).push_str(&text::storable(&stretch.text));
                }
                *offset = stretch.to_offset;
            }
            offsets.push(*offset);
        }
        if let Some(job) = job {
            // A command with no checkpoint may go on from its own outputs, so only its first step tells.
            if let (Some(step), None, None) =
                (digest.first_step, attempt.last_step, attempt.resumed_from_step)
                && job.spec.is_command()
                && !job.status.is_final()
            {
                job.rewind(&mut tx, attempt.number, step.checked_sub(1)).await?;
            }
            job.record(&mut tx, attempt.number, digest.entries).await?;
            self.bound_volume(&mut tx, &job).await?;
            if digest.last_step.is_some() {
                crate::usage::count_trained_tokens(&mut tx, &job.id).await?;
            }
        }
        sqlx::query(
            "UPDATE attempts SET offsets = $2, address = coalesce($3, address),
                 training_at = coalesce(training_at, $4, CASE WHEN $3 IS NOT NULL THEN now() END),
                 log = CASE WHEN $9::text IS NULL THEN log ELSE right(concat(log, $9), $10) END,
                 caught_up_at = coalesce($5, caught_up_at), saving_seconds = saving_seconds + $6,
                 last_step = coalesce($7, last_step), detail = coalesce($8, detail) WHERE id = $1",
        )
        .bind(id)
        .bind(Json(&attempt.offsets))
        .bind(&digest.address)
        .bind(digest.training_at)
        .bind(digest.caught_up_at)
        .bind(digest.saving_seconds)
        .bind(digest.last_step)
        .bind(digest.detail.as_deref().map(text::storable))
        .bind(replica_log)
        .bind(REPLICA_LOG_CHARS)
        .execute(&mut *tx)
        .await?;
        if digest.address.is_some() {
            let recovered = sqlx::query("UPDATE deployments SET last_error = NULL WHERE id = $1");
            recovered.bind(&attempt.deployment_id).execute(&mut *tx).await?;
            changes::announce(&mut *tx, Topic::Attempts).await?;
        }
        tx.commit().await?;
        Ok(Receipt { offsets })
    }
}
