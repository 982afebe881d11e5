//! How far a job has come, read from the end of its metrics alone.

use serde_json::Value;
use tunery_protocol::run_folder::Metrics;

use super::events::{EntryRow, MetricPoint, entry_id};
use crate::{Result, Service, access::Caller};

/// The pace is that of so many of the newest points.
const RECENT_POINTS: i64 = 50;

#[derive(Debug)]
pub struct Progress {
    /// The id after which the job's stream has only what is newer than this.
    pub last_event_id: String,
    pub step: Option<i64>,
    /// The newest value of each metric that was logged lately.
    pub latest: Metrics,
    /// The newest point that has validation scores.
    pub validation: Option<MetricPoint>,
    /// Within the newest attempt, so that no wait between attempts counts.
    pub seconds_per_step: Option<f64>,
}

impl Progress {
    pub fn total_steps(&self) -> Option<i64> {
        self.latest
            .get("total_steps")
            .and_then(Value::as_f64)
            .map(|total| total as i64)
            .filter(|&total| total > 0)
    }

    pub fn seconds_left(&self) -> Option<f64> {
        let steps = self.total_steps()? - self.step?;
        Some(steps as f64 * self.seconds_per_step?).filter(|_| steps > 0)
    }
}

fn seconds_per_step(newest_first: &[MetricPoint]) -> Option<f64> {
    let newest = newest_first.first()?;
    let oldest = newest_first.iter().take_while(|point| point.attempt == newest.attempt).last()?;
    let (steps, seconds) = (newest.step? - oldest.step?, newest.time - oldest.time);
    (steps > 0 && seconds > 0.0).then(|| seconds / steps as f64)
}

impl Service {
    pub async fn job_progress(&self, caller: &Caller, job_id: &str) -> Result<Progress> {
        let job = sqlx::query_as(
            "SELECT last_event, highest_step >= 0 FROM jobs WHERE project_id = $1 AND id = $2",
        );
        let job = job.bind(&caller.project_id).bind(job_id).fetch_optional(self.db()).await?;
        let (last_event, has_steps): (i64, bool) = job.ok_or_else(|| super::no_such_job(job_id))?;
        let recent: Vec<EntryRow> = sqlx::query_as(
            "SELECT * FROM job_events WHERE $3 AND job_id = $1 AND kind = 'metrics' AND NOT undone
             ORDER BY number DESC LIMIT $2",
        )
        .bind(job_id)
        .bind(RECENT_POINTS)
        .bind(has_steps)
        .fetch_all(self.db())
        .await?;
        let validation: Option<EntryRow> = sqlx::query_as(
            "SELECT * FROM job_events WHERE job_id = $1 AND validates AND NOT undone ORDER BY number DESC LIMIT 1",
        )
        .bind(job_id)
        .fetch_optional(self.db())
        .await?;
        let recent: Vec<_> = recent.into_iter().map(MetricPoint::from).collect();
        Ok(Progress {
            last_event_id: entry_id(job_id, last_event),
            step: recent.first().and_then(|point| point.step),
            seconds_per_step: seconds_per_step(&recent),
            latest: recent.into_iter().rev().flat_map(|point| point.data).collect(),
            validation: validation.map(MetricPoint::from),
        })
    }
}
