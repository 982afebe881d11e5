//! Keeps what a job says within bounds. A kind that outgrows its bound is cut to half, and the job runs on.

use std::collections::HashMap;

use sqlx::FromRow;
use tunery_protocol::run_folder::Level;

use crate::{
    Result, Service, Transaction, column,
    jobs::{
        JobRow,
        curves::summaries,
        journal::{Kind, ROW_BYTES},
    },
};

#[derive(FromRow)]
struct Row {
    number: i64,
    bytes: i64,
    /// The same for rows of one curve.
    series: i32,
}

impl Service {
    /// The service's own notes are never dropped.
    pub(crate) async fn bound_volumes(&self, tx: &mut Transaction, jobs: &[&JobRow]) -> Result<()> {
        let bounds = &self.settings.bounds;
        let outgrown: Vec<(String, Kind, i64, bool)> = sqlx::query_as(
            "SELECT wanted, v.kind, most, v.kind = ANY(cut_kinds)
             FROM unnest((SELECT $1::text[])) AS wanted, LATERAL (SELECT * FROM jobs WHERE id = wanted OFFSET 0) j,
                 LATERAL (VALUES ('log', log_bytes, $2), ('message', message_bytes, $3), ('metrics', metrics_bytes, $4),
                                 ('telemetry', telemetry_bytes, $5)) v (kind, bytes, most)
             WHERE bytes > most",
        )
        .bind(column(jobs, |job| &job.id))
        .bind(bounds.job_log_bytes)
        .bind(bounds.job_event_bytes)
        .bind(bounds.job_metric_bytes)
        .bind(bounds.job_telemetry_bytes)
        .fetch_all(&mut **tx)
        .await?;
        for (job_id, kind, most, told) in outgrown {
            let (what, remedy) = match kind {
                Kind::Log => ("logs", "the oldest are dropped; its artifacts keep the log files"),
                Kind::Message | Kind::Rewind => ("messages", "the oldest are dropped"),
                Kind::Metrics => ("metrics", "they are thinned evenly"),
                Kind::Telemetry => ("system readings", "they are thinned evenly"),
            };
            if cut(tx, &job_id, kind, most / 2).await?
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
    let rows: Vec<Row> = sqlx::query_as(
        "SELECT number, $3 + coalesce(octet_length(text), 0) + coalesce(octet_length(data::text), 0) AS bytes,
                hashtext(concat(node, undone, ARRAY(SELECT json_object_keys(data) ORDER BY 1))) AS series
         FROM job_events WHERE job_id = $1 AND kind = $2 AND attempt IS NOT NULL ORDER BY number",
    )
    .bind(job_id)
    .bind(kind)
    .bind(ROW_BYTES)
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
         UPDATE jobs SET log_bytes = CASE $2 WHEN 'log' THEN $4 ELSE log_bytes END,
             message_bytes = CASE $2 WHEN 'message' THEN $4 ELSE message_bytes END,
             metrics_bytes = CASE $2 WHEN 'metrics' THEN $4 ELSE metrics_bytes END,
             telemetry_bytes = CASE $2 WHEN 'telemetry' THEN $4 ELSE telemetry_bytes END,
             cut_kinds = CASE WHEN cardinality($3) = 0 THEN cut_kinds ELSE array_remove(cut_kinds, $2) || $2::text END
         WHERE id = $1",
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
    rows.iter().map(|row| row.bytes).sum()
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
        (rows, bytes) = (rest, bytes - oldest.bytes);
    }
    rows
}
