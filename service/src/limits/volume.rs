//! Keeps what a job says within bounds. A kind that outgrows its bound is cut to half, and the job runs on.

use std::collections::HashMap;

use sqlx::FromRow;
use tunery_protocol::run_folder::Level;

use crate::{
    Result, Service, Transaction, column,
    jobs::{JobRow, curves::summaries, journal::Kind},
};

/// About what a row takes, with its index.
macro_rules! row_bytes {
    () => {
        "(128 + coalesce(octet_length(text), 0) + coalesce(octet_length(data::text), 0))"
    };
}

#[derive(FromRow)]
struct Row {
    number: i64,
    bytes: i32,
    /// The same for rows of one curve.
    series: i32,
}

impl Service {
    /// Counts what attempts have added since the last call. The service's own notes are never dropped.
    pub(crate) async fn bound_volumes(&self, tx: &mut Transaction, jobs: &[&JobRow]) -> Result<()> {
        let grown: Vec<(String, Kind, i64, bool)> = sqlx::query_as(concat!(
            "INSERT INTO job_volumes AS v (job_id, kind, bytes, counted_to)
             SELECT id, added.* FROM unnest($1::text[]) AS id, LATERAL (
                 SELECT kind, sum(", row_bytes!(), "), max(number) FROM job_events
                 WHERE job_id = id AND attempt IS NOT NULL
                     AND number > (SELECT coalesce(max(counted_to), 0) FROM job_volumes WHERE job_id = id) GROUP BY kind) added
             ON CONFLICT (job_id, kind) DO UPDATE SET bytes = v.bytes + excluded.bytes, counted_to = excluded.counted_to
             RETURNING job_id, kind, bytes, told"
        ))
        .bind(column(jobs, |job| &job.id))
        .fetch_all(&mut **tx)
        .await?;
        let bounds = &self.settings.bounds;
        for (job_id, kind, bytes, told) in grown {
            let (most, what, remedy) = match kind {
                Kind::Log => {
                    (bounds.job_log_bytes, "logs", "the oldest are dropped; its artifacts keep the log files")
                }
                Kind::Message => (bounds.job_event_bytes, "messages", "the oldest are dropped"),
                Kind::Metrics => (bounds.job_metric_bytes, "metrics", "they are thinned evenly"),
                Kind::Telemetry => (bounds.job_telemetry_bytes, "system readings", "they are thinned evenly"),
                Kind::Rewind => continue,
            };
            if bytes > most
                && cut(tx, &job_id, kind, most / 2).await?
                && !told
                && let Some(job) = jobs.iter().find(|job| job.id == job_id)
            {
                let message =
                    format!("The job's {what} have outgrown the {most} bytes that are kept, so {remedy}.");
                job.note(tx, Level::Warn, &message).await?;
            }
        }
        Ok(())
    }
}

/// Whether anything was dropped.
async fn cut(tx: &mut Transaction, job_id: &str, kind: Kind, room: i64) -> Result<bool> {
    let rows: Vec<Row> = sqlx::query_as(concat!(
        "SELECT number, ", row_bytes!(), " AS bytes,
                hashtext(concat(node, undone, CASE jsonb_typeof(data) WHEN 'object' THEN ARRAY(SELECT jsonb_object_keys(data)) END)) AS series
         FROM job_events WHERE job_id = $1 AND kind = $2 AND attempt IS NOT NULL ORDER BY number"
    ))
    .bind(job_id)
    .bind(kind)
    .fetch_all(&mut **tx)
    .await?;
    let mut kept: Vec<&Row> = rows.iter().collect();
    let has_curves = matches!(kind, Kind::Metrics | Kind::Telemetry);
    if has_curves {
        thin(&mut kept, room);
    }
    let kept = newest(&kept, room);
    let is_dropped = |number: &i64| kept.binary_search_by_key(number, |row| row.number).is_err();
    let dropped: Vec<i64> = rows.iter().map(|row| row.number).filter(is_dropped).collect();
    sqlx::query(
        "WITH dropped AS (DELETE FROM job_events WHERE job_id = $1 AND number IN (SELECT unnest($3::bigint[])))
         UPDATE job_volumes SET bytes = $4, told = told OR cardinality($3) > 0 WHERE job_id = $1 AND kind = $2",
    )
    .bind(job_id)
    .bind(kind)
    .bind(&dropped)
    .bind(size(kept))
    .execute(&mut **tx)
    .await?;
    if let Some(&first) = dropped.first().filter(|_| has_curves) {
        summaries::redo(tx, job_id, first).await?;
    }
    Ok(!dropped.is_empty())
}

fn size(rows: &[&Row]) -> i64 {
    rows.iter().map(|row| i64::from(row.bytes)).sum()
}

/// Keeps each series' last row, and its first in each of ever wider spans. So the whole run is kept at one
/// resolution however often this is done, and a rare series, such as validation, loses nothing.
fn thin(rows: &mut Vec<&Row>, room: i64) {
    let last: HashMap<i32, i64> = rows.iter().map(|row| (row.series, row.number)).collect();
    for shift in 1..i64::BITS {
        if size(rows) <= room {
            return;
        }
        let mut spans = HashMap::new();
        rows.retain(|row| {
            let span = row.number >> shift;
            spans.insert(row.series, span) != Some(span) || last[&row.series] == row.number
        });
    }
}

/// As many as fit, and at least one.
fn newest<'a>(rows: &'a [&'a Row], room: i64) -> &'a [&'a Row] {
    let (mut rows, mut bytes) = (rows, size(rows));
    while let [oldest, rest @ ..] = rows
        && bytes > room
        && !rest.is_empty()
    {
        (rows, bytes) = (rest, bytes - i64::from(oldest.bytes));
    }
    rows
}
