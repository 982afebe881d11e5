//! Putting a cluster's queue to the policy, and carrying out what that decides.

use std::collections::HashMap;

use sqlx::FromRow;
use tunery_protocol::site::{Capabilities, Priority};
use tunery_queue::{Capacity, Job, Obstacle, Project, State, Verdict};

use super::AttemptState;
use crate::{Result, Service, Transaction, clusters::Cluster, jobs::JobRow};

/// One for all clusters, since a project's limit spans them.
const SCHEDULING_LOCK: i64 = 0x7475_6e65_7279;

#[derive(FromRow)]
struct Contender {
    id: String,
    /// A replica on a GPU has none.
    job_id: Option<String>,
    project_id: String,
    priority: Priority,
    gpus: i32,
    state: AttemptState,
    stopping: bool,
    /// A command need never say that it trains, and until then counts from its start.
    training_seconds: Option<f64>,
    detail: String,
    held_by: Option<String>,
    /// The job has moved here, and its newest checkpoint is still on its way from the cluster before.
    /// It is given up only when that has long been silent.
    awaits_checkpoint: bool,
}

impl Contender {
    fn state(&self) -> State {
        match self.state {
            AttemptState::Waiting => State::Waiting,
            _ if self.stopping => State::Stopping,
            AttemptState::Running => {
                State::Running { seconds: self.training_seconds.unwrap_or(0.0).max(0.0) }
            }
            _ => State::Starting,
        }
    }
}

fn explain(obstacle: Obstacle) -> &'static str {
    match obstacle {
        Obstacle::Turn => "Waiting for its turn on the cluster.",
        Obstacle::Room => "Waiting for lower-priority jobs to have their minimum run, save and make room.",
        Obstacle::TooLarge => {
            "Waiting: it is larger than the cluster's capacity now is. Pause it, and resume it with fewer GPUs."
        }
        Obstacle::ProjectGpus => {
            "Waiting: with it, the project would hold more GPUs than its limit, `max_gpus`."
        }
        Obstacle::Budget => {
            "Waiting: the project's GPU-hour budget for this month is spent. An instance admin can raise it."
        }
    }
}

/// Whose resources it waits for, if freeing some would help.
fn holder(obstacle: Obstacle) -> Option<&'static str> {
    match obstacle {
        Obstacle::Turn | Obstacle::Room => Some("cluster"),
        Obstacle::ProjectGpus => Some("project"),
        Obstacle::TooLarge | Obstacle::Budget => None,
    }
}

impl Service {
    pub(super) async fn schedule(&self, cluster: &Cluster, capabilities: &Capabilities) -> Result<()> {
        let mut tx = self.db().begin().await?;
        sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(SCHEDULING_LOCK).execute(&mut *tx).await?;
        let (moving, contenders): (Vec<_>, Vec<_>) =
            contenders(&mut tx, &cluster.id).await?.into_iter().partition(|job| job.awaits_checkpoint);
        let (indexes, projects) = projects(&mut tx, &cluster.id, &contenders).await?;
        let job = |contender: &Contender| Job {
            project: indexes.get(&contender.project_id).copied().unwrap_or(0),
            // A replica gives way when it is idle, and never because of a priority.
            priority: if contender.job_id.is_none() && contender.state != AttemptState::Waiting {
                u8::MAX
            } else {
                contender.priority as u8
            },
            gpus: contender.gpus as u64,
            state: contender.state(),
        };
        let capacity = Capacity {
            gpus: capabilities.capacity.gpus.map(u64::from),
            jobs: capabilities.capacity.jobs.map(u64::from),
            min_run_seconds: capabilities.capacity.min_run_seconds.into(),
        };
        let verdicts =
            tunery_queue::decide(capacity, &projects, &contenders.iter().map(job).collect::<Vec<_>>());

        let on_its_way = "Waiting for its newest checkpoint to leave the cluster that it ran on.";
        let mut waits: Vec<_> = moving.iter().map(|job| (job, on_its_way, None)).collect();
        let (mut starting, mut stopping) = (Vec::new(), Vec::new());
        for (contender, verdict) in contenders.iter().zip(verdicts) {
            match (verdict, &contender.job_id) {
                (Verdict::Wait(obstacle), _) => waits.push((contender, explain(obstacle), holder(obstacle))),
                // In maintenance, nothing could use the room that a suspension would make.
                (Verdict::Start | Verdict::Suspend(tunery_queue::Suspension::Priority), _)
                    if cluster.condition.maintenance.is_some() => {}
                (Verdict::Start, Some(job_id)) => {
                    JobRow::lock(&mut tx, job_id).await?.take_turn(&mut tx, &contender.id).await?
                }
                (Verdict::Suspend(why), Some(job_id)) => {
                    JobRow::lock(&mut tx, job_id).await?.give_way(&mut tx, &contender.id, why).await?
                }
                (Verdict::Start, None) => starting.push(&contender.id),
                (Verdict::Suspend(_), None) => stopping.push(&contender.id),
                (Verdict::Keep, _) => {}
            }
        }
        // From here on no job is locked, so that attempts' rows are never held while waiting for a job's.
        waits.retain(|(job, detail, holder)| job.detail != *detail || job.held_by.as_deref() != *holder);
        let (ids, details, holders): (Vec<_>, Vec<_>, Vec<_>) =
            waits.into_iter().map(|(job, detail, holder)| (job.id.as_str(), detail, holder)).collect();
        sqlx::query(
            "WITH explained AS (
                 UPDATE attempts a SET detail = new.detail, held_by = new.holder
                 FROM unnest($2::text[], $3::text[], $6::text[]) AS new (id, detail, holder)
                 WHERE a.id = new.id AND state = 'waiting'
             ), released AS (
                 UPDATE attempts SET state = 'assigned'
                 WHERE cluster_id = $1 AND state = 'waiting' AND (kind = 'prepare' AND not_before <= now() OR id = ANY($4)))
             UPDATE attempts SET stop = 'suspend', cause = 'budget' WHERE id = ANY($5) AND state <> 'ended' AND stop IS NULL",
        )
        .bind(&cluster.id)
        .bind(ids)
        .bind(details)
        .bind(starting)
        .bind(stopping)
        .bind(holders)
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }
}

/// In order of their jobs' arrival.
async fn contenders(tx: &mut Transaction, cluster_id: &str) -> Result<Vec<Contender>> {
    Ok(sqlx::query_as(
        "SELECT id, job_id, project_id, priority, gpus, state, stop IS NOT NULL AS stopping, detail, held_by,
                extract(epoch FROM now() - coalesce(training_at, (
                    SELECT started_at FROM jobs j WHERE j.id = job_id AND j.kind = 'command')))::float8 AS training_seconds,
                state = 'waiting' AND job_id IS NOT NULL AND job_id IN (
                    SELECT job_id FROM checkpoints k JOIN clusters c ON c.id = k.cluster_id
                    WHERE c.id <> $1 AND store_rank IS NOT NULL AND last_seen_at > now() - interval '15 minutes'
                        AND step = (SELECT max(step) FROM checkpoints WHERE job_id = k.job_id)) AS awaits_checkpoint
         FROM attempts
         WHERE cluster_id = $1 AND (kind = 'run' OR gpus > 0) AND state <> 'ended' AND state <> 'collecting'
             AND not_before <= now()
         ORDER BY split_part(coalesce(job_id, id), '-', 2)",
    )
    .bind(cluster_id)
    .fetch_all(&mut **tx)
    .await?)
}

/// Projects without a limit all share the first place.
async fn projects(
    tx: &mut Transaction,
    cluster_id: &str,
    contenders: &[Contender],
) -> Result<(HashMap<String, usize>, Vec<Project>)> {
    let mut ids: Vec<_> =
        contenders.iter().filter(|job| job.gpus > 0).map(|job| job.project_id.as_str()).collect();
    ids.sort_unstable();
    ids.dedup();
    let limited: Vec<(String, Option<i32>, i64, bool)> = sqlx::query_as(
        "SELECT id, max_gpus,
                (SELECT coalesce(sum(gpus), 0) FROM attempts WHERE project_id = p.id AND cluster_id <> $1
                     AND state <> 'ended' AND state IN ('assigned', 'submitted', 'running')),
                gpu_hours_per_month IS NOT NULL AND gpu_hours_this_month(id) >= gpu_hours_per_month
         FROM projects p WHERE id = ANY($2) AND (max_gpus IS NOT NULL OR gpu_hours_per_month IS NOT NULL)",
    )
    .bind(cluster_id)
    .bind(ids)
    .fetch_all(&mut **tx)
    .await?;
    let (mut indexes, mut projects) = (HashMap::new(), vec![Project::default()]);
    for (id, max_gpus, gpus_elsewhere, budget_spent) in limited {
        indexes.insert(id, projects.len());
        let max_gpus = max_gpus.map(|gpus| gpus as u64);
        projects.push(Project { max_gpus, gpus_elsewhere: gpus_elsewhere as u64, budget_spent });
    }
    Ok((indexes, projects))
}
