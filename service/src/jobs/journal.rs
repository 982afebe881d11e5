//! Writing down what a job says: messages, metrics, logs and telemetry, in one numbered series.

use serde_json::Value;
use tunery_protocol::{
    run_folder::{Level, Metrics},
    worker::Stretch,
};

use super::{
    JobRow,
    curves::{sketch::Piece, summaries},
};
use crate::{
    Result, Transaction,
    changes::{self, Topic},
    text,
    wire::Timestamp,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Kind {
    Message,
    Metrics,
    Rewind,
    Log,
    Telemetry,
}

pub struct Entry {
    kind: Kind,
    time: Timestamp,
    level: Level,
    node: Option<i32>,
    step: Option<i64>,
    text: Option<String>,
    data: Option<Value>,
}

impl Entry {
    fn new(kind: Kind, time: Timestamp) -> Self {
        Self { kind, time, level: Level::Info, node: None, step: None, text: None, data: None }
    }

    fn piece(&self, number: i64) -> Option<Piece> {
        Some(Piece::of_entry(number, self.kind, self.step, self.time, self.node, self.data.as_ref()?))
    }

    pub fn message(time: Timestamp, level: Level, message: &str) -> Self {
        Self { level, text: Some(text::storable(message)), ..Self::new(Kind::Message, time) }
    }

    pub fn metrics(time: Timestamp, step: i64, values: Metrics) -> Self {
        Self {
            step: Some(step),
            data: Some(text::storable_json(values.into())),
            ..Self::new(Kind::Metrics, time)
        }
    }

    pub fn log(node: Option<u32>, stretch: &Stretch) -> Self {
        Self {
            node: node.map(|node| node as i32),
            text: Some(text::storable(&stretch.text)),
            ..Self::new(Kind::Log, Timestamp::now())
        }
    }

    pub fn telemetry(node: u32, mut sample: Value) -> Self {
        let time = sample.as_object_mut().and_then(|fields| fields.remove("time")?.as_f64());
        let time = time.map_or(Timestamp::now(), Timestamp::reported);
        Self {
            node: Some(node as i32),
            data: Some(text::storable_json(sample)),
            ..Self::new(Kind::Telemetry, time)
        }
    }
}

pub fn describe_step(step: i64, values: &Metrics) -> String {
    let total = values.get("total_steps").map(|total| format!("/{total}")).unwrap_or_default();
    let losses =
        [("train_loss", "training loss"), ("loss", "loss"), ("full_valid_loss", "full validation loss")];
    let losses: Vec<_> = losses
        .iter()
        .filter_map(|(key, name)| Some(format!("{name}={:.4}", values.get(*key)?.as_f64()?)))
        .collect();
    if losses.is_empty() {
        format!("Step {step}{total}.")
    } else {
        format!("Step {step}{total}: {}", losses.join(", "))
    }
}

impl JobRow {
    pub async fn note(&self, tx: &mut Transaction, level: Level, message: &str) -> Result<()> {
        self.append(tx, None, &[Entry::message(Timestamp::now(), level, message)]).await
    }

    /// Stores what an attempt reported. Once the job has ended, only its logs still grow.
    pub async fn record(&self, tx: &mut Transaction, attempt: i32, mut entries: Vec<Entry>) -> Result<()> {
        entries.retain(|entry| entry.kind == Kind::Log || !self.status.is_final());
        self.append(tx, Some(attempt), &entries).await
    }

    /// Marks the steps that an attempt will have to do again.
    pub async fn rewind(&self, tx: &mut Transaction, attempt: i32, resumed_from: Option<u32>) -> Result<()> {
        let step = resumed_from.map_or(-1, i64::from);
        if step >= self.highest_step {
            return Ok(());
        }
        let (count, first): (i64, Option<i64>) = sqlx::query_as(
            "WITH undone AS (
                 UPDATE job_events SET undone = true WHERE job_id = $1 AND kind = 'metrics' AND step > $2 AND NOT undone
                 RETURNING number)
             SELECT count(*), min(number) FROM undone",
        )
.bind(&self.id)
            .bind(step).fetch_one(&mut **tx).await?;
        let Some(first) = first else { return Ok(()) };
        summaries::redo(tx, &self.id, first).await?;
        let (now, step) = (Timestamp::now(), step.max(0));
        let said = Entry::message(
            now,
            Level::Info,
            &format!("Going back to step {step}; {count} steps will be repeated."),
        );
        self.append(tx, Some(attempt), &[Entry { step: Some(step), ..Entry::new(Kind::Rewind, now) }, said])
            .await
    }

    async fn append(&self, tx: &mut Transaction, attempt: Option<i32>, entries: &[Entry]) -> Result<()> {
        fn column<'a, T>(entries: &'a [Entry], field: impl Fn(&'a Entry) -> T) -> Vec<T> {
            entries.iter().map(field).collect()
        }
        if entries.is_empty() {
            return Ok(());
        }
        let steps = || entries.iter().filter(|entry| entry.kind == Kind::Metrics);
        let tokens = steps().rev().find_map(|entry| entry.data.as_ref()?["trained_tokens"].as_f64());
        let first: i64 = sqlx::query_scalar(
            "WITH numbered AS (
                 UPDATE jobs SET last_event = last_event + cardinality($6), highest_step = greatest(highest_step, $4),
                     trained_tokens = coalesce($5, trained_tokens)
                 WHERE id = $1 RETURNING last_event - cardinality($6) AS before),
             inserted AS (INSERT INTO job_events (job_id, number, attempt, repeated, kind, created_at, level, node, step, text, data)
             SELECT $1, before + position, $2, kind = 'metrics' AND step <= $3, kind, time, level, node, step, text, data
             FROM numbered, unnest($6::text[], $7::timestamptz[], $8::text[], $9::int[], $10::bigint[], $11::text[],
                                   $12::jsonb[])
                 WITH ORDINALITY AS e (kind, time, level, node, step, text, data, position))
             SELECT before + 1 FROM numbered",
        )
        .bind(&self.id)
        .bind(attempt)
        .bind(self.highest_step)
        .bind(steps().filter_map(|entry| entry.step).max())
        .bind(tokens.map(|tokens| tokens as i64))
        .bind(column(entries, |entry| entry.kind))
        .bind(column(entries, |entry| entry.time.0))
        .bind(column(entries, |entry| entry.level))
        .bind(column(entries, |entry| entry.node))
        .bind(column(entries, |entry| entry.step))
        .bind(column(entries, |entry| entry.text.as_deref()))
        .bind(column(entries, |entry| entry.data.as_ref()))
        .fetch_one(&mut **tx).await?;
        let pieces = entries.iter().zip(first..).filter_map(|(entry, number)| entry.piece(number));
        summaries::extend(tx, &self.id, first..first + entries.len() as i64, Some(pieces)).await?;
        Ok(changes::announce(&mut **tx, Topic::Job(&self.id)).await?)
    }
}
