//! Keeping each deployment's replicas in line with its settings and its traffic.

mod policy;

use std::time::Duration;

use sqlx::FromRow;
use tunery_protocol::{
    model::{BaseModel, Modality, Quantization},
    secret::Secret,
    site::{Priority, Resources},
    worker::Work,
};

use self::policy::{Demand, Live};
use crate::{
    Error, RefusalKind, Result, Service, Transaction,
    attempts::{self, NewAttempt, Owner},
    changes::{self, Topic},
    clusters::Cluster,
    quotas::Quota,
};

/// How long after the last cold request its replica may go on waiting for the cluster.
pub(super) const COLD_PATIENCE: Duration = Duration::from_secs(900);
/// A replica unused for this long gives way to whatever needs its resources.
const YIELD_AFTER: Duration = Duration::from_secs(5);
/// A new replica has this long for whoever asked for it to come back. If it crashes sooner, its start has failed.
const SETTLING: Duration = Duration::from_secs(60);
/// A successor is started this long before a replica's time limit, or halfway there if that is later.
const SUCCESSION: Duration = Duration::from_secs(20 * 60);

#[derive(FromRow)]
struct Row {
    project_id: String,
    cluster_id: String,
    #[sqlx(json)]
    base_model: BaseModel,
    serves: Modality,
    quantization: Option<Quantization>,
    min_replicas: i32,
    max_replicas: i32,
    target_requests: i32,
    idle_seconds: Option<i32>,
    #[sqlx(json(nullable))]
    resources: Option<Resources>,
    deleted: bool,
    requests: i64,
    wanted: bool,
    should_yield: bool,
    backing_off: bool,
}

impl Service {
    pub(super) async fn scale_all(&self) -> Result<()> {
        // A deployment goes with its project's use of the cluster, and with the last model on a stored base.
        sqlx::query(
            "WITH stale AS (DELETE FROM deployment_loads WHERE noted_at < now() - interval '1 minute')
             UPDATE deployments d SET deleted = true WHERE id IN (
                 SELECT id FROM deployments d WHERE NOT deleted AND (
                     base_model->>'source' = 'stored'
                         AND NOT EXISTS (SELECT FROM models WHERE id = d.base_model->>'name')
                         AND NOT EXISTS (SELECT FROM models WHERE project_id = d.project_id AND lora IS NOT NULL AND base_model = d.base_model)
                     OR NOT EXISTS (SELECT FROM clusters WHERE id = d.cluster_id AND embedded)
                         AND NOT EXISTS (SELECT FROM cluster_grants WHERE project_id = d.project_id AND cluster_id = d.cluster_id))
                 FOR NO KEY UPDATE SKIP LOCKED)",
        )
        .execute(self.db())
        .await?;
        let active: Vec<String> = sqlx::query_scalar(
            "SELECT id FROM deployments WHERE deleted OR min_replicas > 0 OR wanted_until > now()
             UNION SELECT deployment_id FROM attempts WHERE state <> 'ended' AND kind = 'serve'",
        )
        .fetch_all(self.db())
        .await?;
        for id in active {
            let mut tx = self.db().begin().await?;
            self.scale(&mut tx, &id, false).await?;
            tx.commit().await?;
        }
        Ok(())
    }

    /// If someone is `asking`, earlier failures are not waited out, and what forbids a replica is an error.
    pub(super) async fn scale(&self, tx: &mut Transaction, id: &str, asking: bool) -> Result<()> {
        sqlx::query("SELECT FROM deployments WHERE id = $1 FOR NO KEY UPDATE")
            .bind(id)
            .execute(&mut **tx)
            .await?;
        let Some(row) = load(tx, id).await? else { return Ok(()) };
        let for_traffic = (row.requests as usize).div_ceil(row.target_requests as usize).max(1);
        let demand = Demand {
            min_replicas: if row.deleted { 0 } else { row.min_replicas as usize },
            max_replicas: if row.deleted { 0 } else { row.max_replicas as usize },
            for_traffic: if row.wanted { for_traffic } else { 0 },
            should_yield: row.should_yield,
        };
        let replicas = live_replicas(tx, id).await?;
        let changes = policy::decide(demand, &replicas);
        if !changes.stop.is_empty() {
            stop(tx, id, &changes.stop, row.should_yield).await?;
        }
        if row.deleted {
            let gone = "DELETE FROM deployments WHERE id = $1 AND NOT EXISTS (SELECT FROM attempts WHERE deployment_id = $1 AND state <> 'ended')";
            sqlx::query(gone).bind(id).execute(&mut **tx).await?;
        }
        let starts = changes.start_pinned + changes.start_unpinned;
        for index in (0..starts).filter(|_| asking || !row.backing_off) {
            match self.start_replica(tx, id, &row, index < changes.start_pinned).await {
                Err(Error::Refused(why)) if !asking => {
                    let note = sqlx::query(
                        "UPDATE deployments SET last_error = $2 WHERE id = $1 AND last_error IS DISTINCT FROM $2",
                    );
                    note.bind(id).bind(why.message).execute(&mut **tx).await?;
                }
                started => started?,
            }
        }
        Ok(())
    }

    async fn start_replica(&self, tx: &mut Transaction, id: &str, row: &Row, pinned: bool) -> Result<()> {
        let resources = match &row.resources {
            Some(resources) => resources.clone(),
            None => usual_resources(&Cluster::load(&mut **tx, &row.cluster_id).await?, row.serves),
        };
        if resources.gpus() > 0 {
            let spent = sqlx::query_scalar(
                "SELECT gpu_hours_this_month(id) >= gpu_hours_per_month IS TRUE FROM projects WHERE id = $1",
            );
            if spent.bind(&row.project_id).fetch_one(&mut **tx).await?
                || Quota::load(&mut **tx, &row.project_id).await?.admit_size(&resources).is_err()
            {
                let message = "The project's quota leaves no GPU for this model's replica. Ask an instance admin for more, \
                               or serve it on CPU with POST /v1/deployments.";
                return Err(Error::refused(RefusalKind::Exhausted, "insufficient_quota", message));
            }
        }
        let idle_seconds =
            row.idle_seconds.map_or(self.settings.replica_idle_seconds, |seconds| seconds as u32);
        let attempt = NewAttempt {
            owner: Owner::Deployment(id),
            project_id: &row.project_id,
            cluster_id: &row.cluster_id,
            work: Work::Serve {
                base_model: row.base_model.clone(),
                serves: row.serves,
                quantization: row.quantization,
                secret: Secret::generate(""),
                idle_seconds: Some(idle_seconds).filter(|_| !pinned),
            },
            resources,
            priority: Priority::Normal,
            delay: Duration::ZERO,
            detail: "Starting a replica.",
        };
        attempts::queue(tx, attempt).await.map(drop)
    }
}

/// A classifier answers quickly enough on CPU.
pub(super) fn usual_resources(cluster: &Cluster, serves: Modality) -> Resources {
    let has_gpus = cluster.capabilities.as_ref().is_some_and(|offer| offer.default_gpus_per_node > 0);
    Resources::one_node((has_gpus && serves != Modality::Classes).into())
}

async fn load(tx: &mut Transaction, id: &str) -> Result<Option<Row>> {
    Ok(sqlx::query_as(
        "SELECT *, requests_under_way(id) AS requests, wanted_until > now() IS TRUE AS wanted,
                failures > 1 AND failed_at + interval '5 seconds' * 2 ^ least(failures - 1, 7) > now() AS backing_off,
                last_used_at > now() - $2 IS NOT TRUE AND EXISTS (
                    SELECT FROM attempts own, attempts other
                    WHERE own.deployment_id = d.id AND own.state <> 'ended' AND own.address IS NOT NULL
                        AND (own.training_at < d.last_used_at OR own.training_at < now() - $3)
                        AND other.state <> 'ended' AND other.kind <> 'prepare' AND other.deployment_id IS DISTINCT FROM d.id
                        AND (other.blocked AND other.cluster_id = own.cluster_id
                             OR other.state = 'waiting' AND own.gpus > 0 AND CASE other.held_by
                                 WHEN 'cluster' THEN other.cluster_id = own.cluster_id
                                 WHEN 'project' THEN other.project_id = own.project_id END)
                ) AS should_yield
         FROM deployments d WHERE id = $1",
    )
    .bind(id)
    .bind(YIELD_AFTER)
    .bind(SETTLING)
    .fetch_optional(&mut **tx)
    .await?)
}

async fn live_replicas(tx: &mut Transaction, id: &str) -> Result<Vec<Live>> {
    Ok(sqlx::query_as(
        "SELECT a.id, address IS NOT NULL AS listening, work->'idle_seconds' = 'null' AS pinned,
                state = 'waiting' AND held_by IS NOT NULL OR blocked AS held_up,
                (address IS NOT NULL AND now() > ends_at - least($2, (ends_at - started_at) / 2)
                 OR (work->>'idle_seconds')::integer <> d.idle_seconds) IS TRUE AS expiring,
                a.resources <> d.resources IS TRUE AS outdated
         FROM attempts a JOIN deployments d ON d.id = deployment_id,
              coalesce(deadline, started_at + (a.resources->>'time_limit_minutes')::integer * interval '1 minute') AS ends_at
         WHERE d.id = $1 AND state <> 'ended' AND stop IS NULL ORDER BY number",
    )
    .bind(id)
    .bind(SUCCESSION)
    .fetch_all(&mut **tx)
    .await?)
}

/// One that listens finishes the requests that it has.
async fn stop(tx: &mut Transaction, deployment_id: &str, replicas: &[&str], yielding: bool) -> Result<()> {
    for statement in [
        "UPDATE attempts SET state = 'ended', outcome = 'suspended', ended_at = now(), work = NULL WHERE id = ANY($1) AND state = 'waiting'",
        "UPDATE attempts SET stop = CASE WHEN address IS NULL THEN 'cancel' ELSE 'suspend' END
         WHERE id = ANY($1) AND state <> 'ended' AND stop IS NULL",
    ] {
        sqlx::query(statement).bind(replicas).execute(&mut **tx).await?;
    }
    if yielding {
        sqlx::query("UPDATE deployments SET wanted_until = NULL WHERE id = $1")
            .bind(deployment_id)
            .execute(&mut **tx)
            .await?;
    }
    changes::announce(&mut **tx, Topic::Routes).await?;
    Ok(changes::announce(&mut **tx, Topic::Attempts).await?)
}

/// A replica that fell idle, was cancelled on the cluster or could not start is replaced only on a new request.
pub(crate) async fn note_ending(tx: &mut Transaction, attempt_id: &str) -> Result<()> {
    sqlx::query(
        "UPDATE deployments d SET
             wanted_until = CASE WHEN NOT (hopeless OR outcome IN ('completed', 'cancelled')) OR EXISTS (
                 SELECT FROM attempts WHERE deployment_id = d.id AND state <> 'ended' AND address IS NOT NULL
             ) THEN wanted_until END,
             failures = CASE WHEN failed THEN failures + 1 ELSE 0 END,
             failed_at = CASE WHEN failed THEN clock_timestamp() END,
             last_error = CASE WHEN hopeless THEN coalesce(message, '') END
         FROM attempts a, LATERAL (
             SELECT outcome NOT IN ('completed', 'cancelled', 'suspended', 'preempted')
                        AND (address IS NULL OR training_at > now() - $2 AND outcome <> 'time_limit') AS failed) judged, LATERAL (
             SELECT failed AND address IS NULL
                        AND (outcome <> 'node_failure' OR (SELECT failures >= 2 FROM deployments WHERE id = a.deployment_id)) AS hopeless) verdict
         WHERE a.id = $1 AND d.id = a.deployment_id AND a.stop IS NULL",
    )
    .bind(attempt_id)
    .bind(SETTLING)
    .execute(&mut **tx)
    .await?;
    Ok(changes::announce(&mut **tx, Topic::Routes).await?)
}
