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
    column, text,
    usage::Trained,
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

/// About what a row takes beside its text and data, with its index.
pub const ROW_BYTES: i64 = 128;

pub struct Entry {
    kind: Kind,
    time: Timestamp,
    level: Level,
    node: Option<i32>,
    step: Option<i64>,
    text: Option<String>,
    data: Option<Data>,
}

struct Data {
    value: Value,
    json: String,
}

impl Data {
    fn new(value: Value) -> Self {
        let value = text::storable_json(value);
        Self { json: serde_json::to_string(&value).expect("a value is JSON"), value }
    }
}

impl Entry {
    fn new(kind: Kind, time: Timestamp) -> Self {
        Self { kind, time, level: Level::Info, node: None, step: None, text: None, data: None }
    }

    fn piece(&self, number: i64) -> Option<Piece> {
        Some(Piece::of_entry(number, self.kind, self.step, self.time, self.node, &self.data.as_ref()?.value))
    }

    fn reading(&self, name: &str) -> Option<&Value> {
        self.data.as_ref().filter(|_| self.kind == Kind::Metrics)?.value.get(name)
    }

    fn json(&self) -> Option<&str> {
        self.data.as_ref().map(|data| data.json.as_str())
    }

    fn bytes(&self) -> i64 {
        ROW_BYTES + self.text.as_deref().into_iter().chain(self.json()).map(str::len).sum::<usize>() as i64
    }

    pub fn message(time: Timestamp, level: Level, message: &str) -> Self {
        Self { level, text: Some(text::storable(message)), ..Self::new(Kind::Message, time) }
    }

    pub fn metrics(time: Timestamp, step: i64, values: Metrics) -> Self {
        Self { step: Some(step), data: Some(Data::new(values.into())), ..Self::new(Kind::Metrics, time) }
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
        Self { node: Some(node as i32), data: Some(Data::new(sample)), ..Self::new(Kind::Telemetry, time) }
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

/// What is to be added to one job's series. The job is locked.
pub struct Addition<'a> {
    job: &'a JobRow,
    attempt: Option<i32>,
    entries: Vec<Entry>,
}

impl Addition<'_> {
    fn steps(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.kind == Kind::Metrics)
    }

    fn trained_tokens(&self) -> Option<i64> {
        Some(self.steps().rev().find_map(|entry| entry.reading("trained_tokens")?.as_f64())? as i64)
    }

    /// The service's own notes are never dropped, and so do not count.
    fn volume(&self, kind: Kind) -> i64 {
        self.entries
            .iter()
            .filter(|entry| entry.kind == kind && self.attempt.is_some())
            .map(Entry::bytes)
            .sum()
    }

    /// A repeated step counts once. A command's own figures are left out, since nothing vouches for them.
    fn uncounted_tokens(&self) -> i64 {
        let reported = self.trained_tokens().filter(|_| !self.job.spec.is_command());
        reported.map_or(0, |tokens| tokens.saturating_sub(self.job.counted_tokens).max(0))
    }
}

impl JobRow {
    pub async fn note(&self, tx: &mut Transaction, level: Level, message: &str) -> Result<()> {
        let entries = vec![Entry::message(Timestamp::now(), level, message)];
        append(tx, vec![Addition { job: self, attempt: None, entries }]).await.map(drop)
    }

    /// What an attempt reported. Once the job has ended, only its logs still grow.
    pub fn reported(&self, attempt: i32, mut entries: Vec<Entry>) -> Addition<'_> {
        entries.retain(|entry| entry.kind == Kind::Log || !self.status.is_final());
        Addition { job: self, attempt: Some(attempt), entries }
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
        .bind(step)
        .fetch_one(&mut **tx)
        .await?;
        let Some(first) = first else { return Ok(()) };
        summaries::redo(tx, &self.id, first).await?;
        let (now, step) = (Timestamp::now(), step.max(0));
        let said = Entry::message(
            now,
            Level::Info,
            &format!("Going back to step {step}; {count} steps will be repeated."),
        );
        let entries = vec![Entry { step: Some(step), ..Entry::new(Kind::Rewind, now) }, said];
        append(tx, vec![Addition { job: self, attempt: Some(attempt), entries }]).await.map(drop)
    }
}

/// Takes at most one addition for each job. Gives the tokens that their steps add, for the caller to count as usage.
pub async fn append(tx: &mut Transaction, mut additions: Vec<Addition<'_>>) -> Result<Vec<Trained>> {
    additions.retain(|addition| !addition.entries.is_empty());
    if additions.is_empty() {
        return Ok(Vec::new());
    }
    let entries: Vec<_> = additions.iter().flat_map(|addition| &addition.entries).collect();
    // For each entry: its addition, the place of that among the additions, and its own place in that.
    let places: Vec<(&Addition, i32, i64)> = (additions.iter().zip(1..))
        .flat_map(|(addition, place)| {
            (0..addition.entries.len() as i64).map(move |own| (addition, place, own))
        })
        .collect();
    let repeated = places.iter().zip(&entries).map(|((addition, ..), entry)| {
        entry.kind == Kind::Metrics && entry.step <= Some(addition.job.highest_step)
    });
    let repeated: Vec<_> = repeated.collect();
    // The subqueries hide the arrays' lengths, which would have the statement planned anew for each call.
    let firsts: Vec<i64> = sqlx::query_scalar(
        "WITH numbered AS (
             UPDATE jobs j SET last_event = last_event + count, highest_step = greatest(highest_step, step),
                 trained_tokens = coalesce(tokens, trained_tokens), counted_tokens = counted_tokens + uncounted,
                 log_bytes = log_bytes + logs, message_bytes = message_bytes + messages,
                 metrics_bytes = metrics_bytes + metrics, telemetry_bytes = telemetry_bytes + telemetry
             FROM unnest((SELECT $1::text[]), (SELECT $2::bigint[]), (SELECT $3::bigint[]), (SELECT $4::bigint[]),
                     (SELECT $18::bigint[]), (SELECT $19::bigint[]), (SELECT $20::bigint[]), (SELECT $21::bigint[]),
                     (SELECT $22::bigint[]))
                 WITH ORDINALITY AS new (id, count, step, tokens, uncounted, logs, messages, metrics, telemetry, place)
             WHERE j.id = new.id RETURNING place, last_event - count + 1 AS first
         ), listed AS (
             SELECT array_agg(first ORDER BY place) AS firsts FROM numbered
         ), inserted AS (
             INSERT INTO job_events (number, job_id, attempt, repeated, kind, created_at, level, node, step, text, data, validates)
             SELECT firsts[place] + own, job_id, attempt, repeated, kind, time, level, node, step, text, data::json, validates
             FROM listed, unnest($5::int[], $6::bigint[], $7::text[], $8::int[], $9::bool[], $10::text[],
                     $11::timestamptz[], $12::text[], $13::int[], $14::bigint[], $15::text[], $16::text[], $17::bool[])
                 AS e (place, own, job_id, attempt, repeated, kind, time, level, node, step, text, data, validates))
         SELECT firsts FROM listed",
    )
    .bind(column(&additions, |addition| addition.job.id.as_str()))
    .bind(column(&additions, |addition| addition.entries.len() as i64))
    .bind(column(&additions, |addition| addition.steps().filter_map(|entry| entry.step).max()))
    .bind(column(&additions, Addition::trained_tokens))
    .bind(column(&places, |&(_, place, _)| place))
    .bind(column(&places, |&(.., own)| own))
    .bind(column(&places, |(addition, ..)| addition.job.id.as_str()))
    .bind(column(&places, |(addition, ..)| addition.attempt))
    .bind(repeated)
    .bind(column(&entries, |entry| entry.kind))
    .bind(column(&entries, |entry| entry.time.0))
    .bind(column(&entries, |entry| entry.level))
    .bind(column(&entries, |entry| entry.node))
    .bind(column(&entries, |entry| entry.step))
    .bind(column(&entries, |entry| entry.text.as_deref()))
    .bind(column(&entries, |entry| entry.json()))
    .bind(column(&entries, |entry| entry.reading("full_valid_loss").is_some()))
    .bind(column(&additions, Addition::uncounted_tokens))
    .bind(column(&additions, |addition| addition.volume(Kind::Log)))
    .bind(column(&additions, |addition| addition.volume(Kind::Message)))
    .bind(column(&additions, |addition| addition.volume(Kind::Metrics)))
    .bind(column(&additions, |addition| addition.volume(Kind::Telemetry)))
    .fetch_one(&mut **tx)
    .await?;
    for (Addition { job, entries, .. }, first) in additions.iter().zip(firsts) {
        let pieces = entries.iter().zip(first..).filter_map(|(entry, number)| entry.piece(number));
        summaries::extend(tx, &job.id, first..first + entries.len() as i64, Some(pieces)).await?;
    }
    changes::announce_all(&mut **tx, &column(&additions, |addition| Topic::Job(&addition.job.id))).await?;
    let trained = additions.iter().map(|addition| Trained {
        project_id: addition.job.project_id.clone(),
        user_id: addition.job.user_id.clone(),
        cluster_id: addition.job.cluster_id.clone(),
        tokens: addition.uncounted_tokens(),
    });
    Ok(trained.filter(|trained| trained.tokens > 0).collect())
}
