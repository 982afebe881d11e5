//! A job's metrics as curves that fit a chart, downsampled so that spikes survive.

mod plot;
pub(crate) mod sketch;
pub(crate) mod summaries;

use std::ops::Range;

use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use utoipa::{IntoParams, ToSchema};

use self::{
    plot::Plot,
    sketch::{Key, NotFinite, Piece, Sketch},
    summaries::{SPANS, align},
};
use super::{
    events::{self, MetricType},
    journal::Kind,
};
use crate::{Error, Result, Service, access::Caller, wire::object_tag};

const DEFAULT_POINTS: u32 = 800;

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct CurveQuery {
    #[serde(default)]
    #[param(inline)]
    pub r#type: MetricType,
    /// Only these metrics, separated by commas.
    pub names: Option<String>,
    /// For system metrics: only this node's.
    pub node: Option<i32>,
    /// The first step, or for system metrics Unix seconds.
    pub from: Option<f64>,
    /// The last.
    pub to: Option<f64>,
    /// The most that a curve may have: 4 to 4,000, and 800 if left out.
    pub points: Option<u32>,
    /// An earlier answer's `last_id`, to get only what has come since.
    pub after: Option<String>,
}

object_tag!(CurvesTag = "job.curves");

#[derive(Debug, Serialize, ToSchema)]
pub struct JobCurves {
    #[schema(inline)]
    pub object: CurvesTag,
    pub data: Vec<Curve>,
    /// Whether there are more than the 256 curves given. Ask for them by `names` or `node`.
    pub truncated: bool,
    /// For system metrics: how many nodes have reported any of what was asked for, whatever `node` is.
    pub nodes: i32,
    /// False if this only adds to the answer that `after` came from. After a rewind it is true again.
    pub whole: bool,
    pub last_id: String,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Curve {
    pub name: String,
    /// For system metrics: an index into the attempt's `nodes`.
    pub node: Option<i32>,
    pub gpu: Option<i64>,
    /// How many numbers the points stand for.
    pub count: u64,
    /// The first, the last, and the lowest and highest of each bucket, as they were reported.
    pub points: Line,
    /// Each bucket's mean, which is what to smooth. Null if `points` left nothing out.
    pub means: Option<Line>,
    /// The first of each bucket.
    pub not_finite: Vec<Fault>,
}

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = CurveLine)]
pub struct Line {
    /// Steps, or for system metrics Unix seconds.
    pub x: Vec<f64>,
    pub y: Vec<f64>,
}

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = CurveFault)]
pub struct Fault {
    pub x: f64,
    #[schema(inline)]
    pub y: NotFinite,
}

/// A checked query.
struct Wanted<'a> {
    job_id: &'a str,
    kind: Kind,
    names: Option<Vec<&'a str>>,
    node: Option<i32>,
    from: f64,
    to: f64,
    buckets: u32,
}

impl<'a> Wanted<'a> {
    fn new(job_id: &'a str, query: &'a CurveQuery) -> Result<Self> {
        let points = query.points.unwrap_or(DEFAULT_POINTS);
        if !(4..=4000).contains(&points) {
            return Err(Error::invalid_value("points", format!("use 4 to 4000, not {points}")));
        }
        for (param, bound) in [("from", query.from), ("to", query.to)] {
            if bound.is_some_and(|bound| !bound.is_finite()) {
                return Err(Error::invalid_value(param, "use a finite number, or leave it out"));
            }
        }
        let (from, to) = (query.from.unwrap_or(f64::MIN), query.to.unwrap_or(f64::MAX));
        if from > to {
            return Err(Error::invalid_value("to", "it must not be less than `from`"));
        }
        Ok(Self {
            job_id,
            kind: query.r#type.into(),
            names: query.names.as_deref().map(|names| names.split(',').collect()),
            node: query.node,
            from,
            to,
            // Two points each, beside the curve's first and last.
            buckets: points / 2 - 1,
        })
    }

    fn includes(&self, key: &Key, sketch: &Sketch) -> bool {
        let is_named = self.names.as_ref().is_none_or(|names| names.contains(&key.name.as_str()));
        is_named && sketch.to >= self.from && sketch.from <= self.to
    }

    /// Takes the largest summaries that cover `entries`, and opens those that are too coarse or stick out.
    /// Also gives the number of nodes.
    async fn plot(&self, db: &mut PgConnection, entries: Range<i64>) -> Result<(Plot, i32)> {
        let (mut cover, mut start, mut nodes) = (Vec::new(), 0, 0);
        for span in SPANS.into_iter().rev() {
            let range = start.max(align(entries.start, span))..align(entries.end, span);
            start = range.end;
            let mut pieces = Vec::new();
            if !range.is_empty() {
                let found = summaries::pieces(db, self.job_id, &[self.kind], span, &[range]);
                pieces = found.try_collect().await?;
            }
            cover.push((span, pieces));
        }
        let (mut from, mut to) = (f64::MAX, f64::MIN);
        for (key, sketch) in
            cover.iter().flat_map(|(_, pieces)| pieces).flat_map(|piece: &Piece| &piece.curves)
        {
            if self.includes(key, sketch) {
                (from, to) = (from.min(sketch.from), to.max(sketch.to));
                nodes = nodes.max(key.node.map_or(0, |node| node.saturating_add(1)));
            }
        }
        let (mut plot, mut opened) =
            (Plot::new(from.max(self.from), to.min(self.to), self.buckets), Vec::new());
        for (span, pieces) in cover {
            let ranges = std::mem::take(&mut opened);
            let mut take = |piece| opened.extend(self.add_or_open(&mut plot, piece, span, entries.start));
            if !ranges.is_empty() {
                let mut within = summaries::pieces(db, self.job_id, &[self.kind], span, &ranges);
                while let Some(piece) = within.try_next().await? {
                    take(piece);
                }
            }
            pieces.into_iter().for_each(take);
        }
        Ok((plot, nodes))
    }

    /// Gives the piece's entries if they must be read a level further down.
    fn add_or_open(
        &self,
        plot: &mut Plot,
        mut piece: Piece,
        span: i64,
        first_entry: i64,
    ) -> Option<Range<i64>> {
        piece.curves.retain(|(key, sketch)| {
            self.includes(key, sketch) && self.node.is_none_or(|node| key.node == Some(node))
        });
        if piece.curves.is_empty() || piece.start + span <= first_entry {
            return None;
        }
        let fits =
            |sketch: &Sketch| sketch.from >= self.from && sketch.to <= self.to && plot.is_fine_enough(sketch);
        if piece.start < first_entry || !piece.curves.iter().all(|(_, sketch)| fits(sketch)) {
            return Some(piece.start..piece.start + span);
        }
        piece.curves.into_iter().for_each(|(key, sketch)| plot.add(key, sketch));
        None
    }
}

impl Service {
    /// Of a step that was repeated, only the values that survived.
    pub async fn job_curves(&self, caller: &Caller, job_id: &str, query: &CurveQuery) -> Result<JobCurves> {
        // One snapshot, so that the summaries and the journal agree.
        let mut tx = self.db().begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        let last: Option<i64> =
            sqlx::query_scalar("SELECT last_event FROM jobs WHERE project_id = $1 AND id = $2")
                .bind(&caller.project_id)
                .bind(job_id)
                .fetch_optional(&mut *tx)
                .await?;
        let last = last.ok_or_else(|| super::no_such_job(job_id))?;
        let wanted = Wanted::new(job_id, query)?;
        // Whoever is further behind than one large summary is better served whole.
        let recent = (last - SPANS[SPANS.len() - 1]).max(0)..=last;
        let mut after =
            events::cursor(job_id, query.after.as_deref())?.filter(|after| recent.contains(after));
        if after.is_some() {
            let rewind = sqlx::query(
                "SELECT FROM job_events WHERE job_id = $1 AND number > $2 AND kind = 'rewind' LIMIT 1",
            );
            if rewind.bind(job_id).bind(after).fetch_optional(&mut *tx).await?.is_some() {
                after = None;
            }
        }
        let (plot, nodes) = wanted.plot(&mut tx, after.map_or(0, |after| after + 1)..last + 1).await?;
        tx.commit().await?;
        Ok(JobCurves {
            object: CurvesTag::Tag,
            truncated: plot.truncated,
            data: plot.into_curves(),
            nodes,
            whole: after.is_none(),
            last_id: events::entry_id(job_id, last),
        })
    }
}
