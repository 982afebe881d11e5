//! Events, logs and telemetry, arriving by byte offset so that each line lands once.

use std::collections::HashMap;

use futures::{StreamExt, TryStreamExt};
use serde_json::Value;
use sqlx::types::Json;
use tunery_protocol::{
    run_folder::{Event, Feed},
    worker::{Delivery, Receipt, Stretch, codes},
};

use super::live::{LiveAttempt, Locked};
use crate::{
    Error, Result, Service, Transaction,
    changes::{self, Topic},
    clusters::Worker,
    column,
    jobs::{
        JobRow,
        journal::{self, Entry},
    },
    text,
    wire::Timestamp,
};

const REPLICA_LOG_CHARS: i32 = 32 << 10;
/// So many deliveries share a transaction, which costs far more than the few lines that one brings.
const BATCH: usize = 100;
const PARALLEL_BATCHES: usize = 2;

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
    replica_log: Option<String>,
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

/// A delivery's news, with its attempt and job, which are locked.
struct Arrival {
    attempt: LiveAttempt,
    job: Option<JobRow>,
    digest: Digest,
}

impl Arrival {
    fn of(mut attempt: LiveAttempt, job: Option<JobRow>, delivery: &Delivery) -> (Self, Receipt) {
        let (mut digest, mut offsets) = (Digest::default(), Vec::new());
        for stretch in &delivery.stretches {
            let offset = attempt.offsets.entry(stretch.feed.path()).or_default();
            if stretch.from_offset == *offset && stretch.to_offset > *offset {
                digest.add(stretch, job.as_ref().map_or(-1, |job| job.highest_step));
                if job.is_none() && matches!(stretch.feed, Feed::Log { .. }) {
                    digest.replica_log.get_or_insert_default().push_str(&text::storable(&stretch.text));
                }
                *offset = stretch.to_offset;
            }
            offsets.push(*offset);
        }
        (Self { attempt, job, digest }, Receipt { offsets })
    }
}

impl Service {
    pub async fn receive_feeds(&self, worker: &Worker, deliveries: Vec<Delivery>) -> Result<Vec<Receipt>> {
        let batches = futures::stream::iter(deliveries).chunks(BATCH);
        batches.map(|batch| self.receive_batch(worker, batch)).buffered(PARALLEL_BATCHES).try_concat().await
    }

    async fn receive_batch(&self, worker: &Worker, deliveries: Vec<Delivery>) -> Result<Vec<Receipt>> {
        let mut tx = self.db().begin().await?;
        let ids = column(&deliveries, |delivery| delivery.attempt_id.as_str());
        let mut free: HashMap<_, _> = (LiveAttempt::lock_free(&mut tx, worker, &ids).await?.into_iter())
            .map(|(attempt, job)| (attempt.id.clone(), (attempt, job)))
            .collect();
        let (mut arrivals, mut early_receipts) = (Vec::new(), Vec::new());
        for delivery in &deliveries {
            let locked = free.remove(delivery.attempt_id.as_str());
            let (arrival, receipt) =
                locked.map(|(attempt, job)| Arrival::of(attempt, Some(job), delivery)).unzip();
            arrivals.extend(arrival);
            early_receipts.push(receipt);
        }
        self.store_arrivals(tx, arrivals).await?;
        let mut receipts = Vec::new();
        for (delivery, receipt) in deliveries.iter().zip(early_receipts) {
            receipts.push(match receipt {
                Some(receipt) => receipt,
                None => self.receive_alone(worker, delivery).await?,
            });
        }
        Ok(receipts)
    }

    /// For a replica, and for a job whose lock must be waited for.
    async fn receive_alone(&self, worker: &Worker, delivery: &Delivery) -> Result<Receipt> {
        match self.database.lock_attempt(worker, delivery.attempt_id.as_str()).await {
            Ok(Locked { tx, attempt, job }) => {
                let (arrival, receipt) = Arrival::of(attempt, job, delivery);
                self.store_arrivals(tx, vec![arrival]).await.map(|()| receipt)
            }
            Err(Error::Refused(why)) if why.code == codes::NOT_WANTED => Ok(Receipt { offsets: Vec::new() }),
            Err(error) => Err(error),
        }
    }

    async fn store_arrivals(&self, mut tx: Transaction, mut arrivals: Vec<Arrival>) -> Result<()> {
        let (mut additions, mut jobs) = (Vec::new(), Vec::new());
        for Arrival { attempt, job, digest } in &mut arrivals {
            if digest.address.is_some() {
                let recovered = sqlx::query("UPDATE deployments SET last_error = NULL WHERE id = $1");
                recovered.bind(&attempt.deployment_id).execute(&mut *tx).await?;
                changes::announce(&mut *tx, Topic::Attempts).await?;
            }
            let Some(job) = &*job else { continue };
            // A command with no checkpoint may go on from its own outputs, so only its first step tells.
            if let (Some(step), None, None) =
                (digest.first_step, attempt.last_step, attempt.resumed_from_step)
                && job.spec.is_command()
                && !job.status.is_final()
            {
                job.rewind(&mut tx, attempt.number, step.checked_sub(1)).await?;
            }
            additions.push(job.reported(attempt.number, std::mem::take(&mut digest.entries)));
            jobs.push(job);
        }
        let trained = journal::append(&mut tx, additions).await?;
        if !jobs.is_empty() {
            self.bound_volumes(&mut tx, &jobs).await?;
        }
        update_attempts(&mut tx, &arrivals).await?;
        if !trained.is_empty() {
            crate::usage::count_trained_tokens(&mut tx, &trained).await?;
        }
        Ok(tx.commit().await?)
    }
}

async fn update_attempts(tx: &mut Transaction, arrivals: &[Arrival]) -> Result<()> {
    sqlx::query(
        "UPDATE attempts a SET offsets = new.offsets, address = coalesce(new.address, a.address),
             training_at = coalesce(a.training_at, new.training_at, CASE WHEN new.address IS NOT NULL THEN now() END),
             log = CASE WHEN new.log IS NULL THEN a.log ELSE right(concat(a.log, new.log), $10) END,
             caught_up_at = coalesce(new.caught_up_at, a.caught_up_at), saving_seconds = saving_seconds + new.saving,
             last_step = coalesce(new.last_step, a.last_step), detail = coalesce(new.detail, a.detail)
         FROM unnest($1::text[], $2::jsonb[], $3::text[], $4::timestamptz[], $5::timestamptz[], $6::float8[], $7::bigint[],
                     $8::text[], $9::text[])
             AS new (id, offsets, address, training_at, caught_up_at, saving, last_step, detail, log)
         WHERE a.id = new.id",
    )
    .bind(column(arrivals, |one| &one.attempt.id))
    .bind(column(arrivals, |one| Json(&one.attempt.offsets)))
    .bind(column(arrivals, |one| one.digest.address.as_deref()))
    .bind(column(arrivals, |one| one.digest.training_at.map(|time| time.0)))
    .bind(column(arrivals, |one| one.digest.caught_up_at.map(|time| time.0)))
    .bind(column(arrivals, |one| one.digest.saving_seconds))
    .bind(column(arrivals, |one| one.digest.last_step))
    .bind(column(arrivals, |one| one.digest.detail.as_deref().map(text::storable)))
    .bind(column(arrivals, |one| one.digest.replica_log.as_deref()))
    .bind(REPLICA_LOG_CHARS)
    .execute(&mut **tx)
    .await?;
    Ok(())
}
