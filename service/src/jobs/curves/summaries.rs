//! A tree of sketches over the journal, so that drawing a curve costs the same however long it is.
//!
//! Each level summarizes aligned spans of entry numbers, from the level below. A span is written once, by the
//! transaction that fills it, so most deliveries write nothing here. Spans go by number and not by step, since
//! a user's steps may be sparse or out of order.

use std::{collections::BTreeMap, ops::Range};

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde_json::Value;
use sqlx::{PgConnection, types::Json};

use super::sketch::{Key, Piece, Sketch, merge_into};
use crate::{Result, jobs::journal::Kind, wire::Timestamp};

/// How many entries a piece of each level stands for. The first level is the journal itself.
pub(super) const SPANS: [i64; 4] = [1, 64, 1024, 16384];
const KINDS: [Kind; 2] = [Kind::Metrics, Kind::Telemetry];

pub(super) fn align(number: i64, span: i64) -> i64 {
    number - number % span
}

/// The pieces of one level that start within `ranges`.
pub(super) fn pieces<'a>(
    db: &'a mut PgConnection,
    job_id: &str,
    kinds: &[Kind],
    span: i64,
    ranges: &[Range<i64>],
) -> BoxStream<'a, sqlx::Result<Piece>> {
    let (starts, ends): (Vec<_>, Vec<_>) = ranges.iter().map(|range| (range.start, range.end)).unzip();
    // OFFSET 0 keeps these to one index scan a range, whatever the statistics say of a young job.
    if span == 1 {
        sqlx::query_as::<_, (i64, Kind, Option<i64>, Timestamp, Option<i32>, Value)>(
            "SELECT e.* FROM unnest((SELECT $3::bigint[]), (SELECT $4::bigint[])) r (low, high), LATERAL (
                 SELECT number, kind, step, created_at, node, data FROM job_events
                 WHERE job_id = $1 AND number >= low AND number < high AND kind = ANY($2) AND NOT undone
                 ORDER BY number OFFSET 0) e",
        )
        .bind(job_id.to_owned())
        .bind(kinds.to_vec())
        .bind(starts)
        .bind(ends)
        .fetch(db)
        .map_ok(|(number, kind, step, time, node, data)| {
            Piece::of_entry(number, kind, step, time, node, &data)
        })
        .boxed()
    } else {
        sqlx::query_as::<_, (Kind, i64, Json<Vec<(Key, Sketch)>>)>(
            "SELECT s.* FROM unnest($3::bigint[], $4::bigint[]) r (low, high), LATERAL (
                 SELECT kind, start, curves FROM curve_summaries
                 WHERE job_id = $1 AND span = $5 AND start >= low AND start < high AND kind = ANY($2)
                 ORDER BY start OFFSET 0) s",
        )
        .bind(job_id.to_owned())
        .bind(kinds.to_vec())
        .bind(starts)
        .bind(ends)
        .bind(span)
        .fetch(db)
        .map_ok(|(kind, start, curves)| Piece { kind, start, curves: curves.0 })
        .boxed()
    }
}

/// Summaries of one level, in the making.
struct Drafts {
    span: i64,
    drafts: BTreeMap<(i64, Kind), BTreeMap<Key, Sketch>>,
}

impl Drafts {
    fn add(&mut self, piece: Piece) {
        for (key, sketch) in piece.curves {
            merge_into(
                self.drafts.entry((align(piece.start, self.span), piece.kind)).or_default(),
                key,
                sketch,
            );
        }
    }

    async fn store(self, db: &mut PgConnection, job_id: &str) -> Result<()> {
        if self.drafts.is_empty() {
            return Ok(());
        }
        let (starts, kinds): (Vec<_>, Vec<_>) = self.drafts.keys().copied().unzip();
        let curves = self.drafts.values().map(|curves| serde_json::to_string(&Vec::from_iter(curves)));
        let curves: Vec<String> = curves.collect::<serde_json::Result<_>>()?;
        sqlx::query(
            "INSERT INTO curve_summaries (job_id, span, start, kind, curves)
             SELECT $1, $2, * FROM unnest($3::bigint[], $4::text[], $5::text[]::json[])",
        )
        .bind(job_id)
        .bind(self.span)
        .bind(starts)
        .bind(kinds)
        .bind(curves)
        .execute(db)
        .await?;
        Ok(())
    }
}

/// Summarizes the spans that the entries `added` have filled. `at_hand` gives those entries' pieces, which
/// spares reading them back.
pub(crate) async fn extend(
    db: &mut PgConnection,
    job_id: &str,
    added: Range<i64>,
    mut at_hand: Option<impl Iterator<Item = Piece>>,
) -> Result<()> {
    for (below, span) in SPANS.into_iter().zip(SPANS.into_iter().skip(1)) {
        let mut filled = align(added.start, span)..align(added.end, span);
        if filled.is_empty() {
            break;
        }
        let (mut drafts, at_hand, end) =
            (Drafts { span, drafts: BTreeMap::new() }, at_hand.take(), filled.end);
        if at_hand.is_some() {
            filled.end = added.start;
        }
        let mut stored = pieces(db, job_id, &KINDS, below, &[filled]);
        while let Some(piece) = stored.try_next().await? {
            drafts.add(piece);
        }
        drop(stored);
        at_hand
            .into_iter()
            .flatten()
            .take_while(|piece| piece.start < end)
            .for_each(|piece| drafts.add(piece));
        drafts.store(db, job_id).await?;
    }
    Ok(())
}

/// Writes the summaries anew, after entries from the number `from` on were undone or dropped.
pub(crate) async fn redo(db: &mut PgConnection, job_id: &str, from: i64) -> Result<()> {
    let end: i64 = sqlx::query_scalar(
        "WITH stale AS (DELETE FROM curve_summaries WHERE job_id = $1 AND start + span > $2)
         SELECT last_event + 1 FROM jobs WHERE id = $1",
    )
    .bind(job_id)
    .bind(from)
    .fetch_one(&mut *db)
    .await?;
    // A stretch at a time, which bounds the memory.
    let stretch = SPANS[SPANS.len() - 1];
    for start in (from..end).step_by(stretch as usize) {
        extend(db, job_id, start..end.min(start + stretch), None::<std::iter::Empty<Piece>>).await?;
    }
    Ok(())
}
