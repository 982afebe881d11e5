//! From a model to the replicas that can answer for it.

use std::sync::Arc;

use sqlx::FromRow;
use tokio::time::Instant;
use tunery_protocol::{content::Sha256, model::Modality, secret::Secret};

use super::{
    served::ServedModel,
    traffic::{Gauge, Ticket},
};
use crate::{
    Error, RefusalKind, Result, Service,
    access::Caller,
    changes::Topic,
    clusters::{Cluster, Worker},
    wire::Timestamp,
};

#[derive(Debug, FromRow)]
pub struct Replica {
    pub id: String,
    pub cluster_id: String,
    /// `host:port`.
    pub address: String,
    #[sqlx(json)]
    pub secret: Secret,
    /// The API process that holds the cluster's tunnel.
    pub tunnel_url: Option<String>,
}

pub struct Route {
    pub model: ServedModel,
    deployment_id: String,
    /// Those that are listening, the oldest first.
    pub replicas: Vec<Replica>,
    /// How many of them the load calls for. The others are left to fall idle.
    pub needed: usize,
    pub target_requests: usize,
    gauge: Arc<Gauge>,
}

impl Route {
    /// Counts as load until it is dropped.
    pub fn ticket(&self, caller: &Caller) -> Ticket {
        Ticket::new(self.gauge.clone(), (self.model.name.clone(), caller.user_id.clone()))
    }
}

macro_rules! select_replicas {
    ($rest:literal) => {
        concat!(
            "SELECT a.id, cluster_id, address, work->'secret' AS secret, tunnel_url
             FROM attempts a JOIN clusters c ON c.id = cluster_id
             WHERE kind = 'serve' AND state <> 'ended' AND address IS NOT NULL ",
            $rest
        )
    };
}

impl Service {
    async fn look_up(&self, caller: &Caller, name: &str, serves: Modality) -> Result<Route> {
        let model = self.served_model(caller, name, Some(serves), None).await?;
        let (cluster_id, deployment_id) = self.placement(&model).await?;
        let deployment_id = match deployment_id {
            Some(id) => id,
            None => model.deploy(self.db(), &cluster_id).await?,
        };
        let replicas = sqlx::query_as(select_replicas!(
            "AND deployment_id = $1 AND stop IS NULL ORDER BY work->'idle_seconds' <> 'null', number"
        ));
        let replicas = replicas.bind(&deployment_id).fetch_all(self.db()).await?;
        let (load, least, target): (i64, i32, i32) = sqlx::query_as(
            "SELECT requests_under_way(id), min_replicas, target_requests FROM deployments WHERE id = $1",
        )
        .bind(&deployment_id)
        .fetch_optional(self.db())
        .await?
        .unwrap_or((0, 0, 1));
        Ok(Route {
            gauge: self.serving.traffic.gauge(&model.project_id, &cluster_id, &deployment_id),
            needed: (load as usize).div_ceil(target as usize).max(least as usize).max(1),
            target_requests: target as usize,
            model,
            deployment_id,
            replicas,
        })
    }

    pub fn remembered_route(&self, caller: &Caller, name: &str, serves: Modality) -> Option<Arc<Route>> {
        self.serving
            .routes
            .get(&(caller.project_id.clone(), name.to_owned(), serves), crate::changes::epoch())
    }

    /// A route with a replica that is listening, started now if need be.
    pub async fn await_route(
        &self,
        caller: &Caller,
        name: &str,
        serves: Modality,
        deadline: Instant,
    ) -> Result<Arc<Route>> {
        let (mut changes, mut waiting) = (self.changes.subscribe(Topic::Attempts), None);
        let mut since = None;
        loop {
            let epoch = crate::changes::epoch();
            let route = Arc::new(self.look_up(caller, name, serves).await?);
            if !route.replicas.is_empty() {
                self.serving.routes.put(
                    (caller.project_id.clone(), name.to_owned(), serves),
                    epoch,
                    route.clone(),
                );
                return Ok(route);
            }
            // Held so that a waiting request counts as load.
            if waiting.replace(route.ticket(caller)).is_none() {
                self.counters.cold_requests.inc();
            }
            let cold = self.wake(&route.deployment_id, since).await?;
            since = since.or(cold.as_ref().map(|cold| cold.now));
            let woken = self.shutdown.run_until_cancelled(tokio::time::timeout_at(deadline, changes.wait()));
            if Instant::now() >= deadline || !matches!(woken.await, Some(Ok(()))) {
                let mut reason = String::new();
                if let Some(Cold { cluster_id, detail, .. }) = cold {
                    let cluster = Cluster::load(self.db(), &cluster_id).await?;
                    reason = cluster.condition.obstacle(&cluster.name).or(detail).unwrap_or_default();
                }
                return Err(Error::unavailable(
                    "model_starting",
                    format!("The model is starting; ask again. {reason}"),
                ));
            }
        }
    }

    /// Sees that a replica is on its way. If one has failed to start `since`, another would only do the same.
    async fn wake(&self, deployment_id: &str, since: Option<Timestamp>) -> Result<Option<Cold>> {
        let mut tx = self.db().begin().await?;
        let failure: Option<Option<String>> = sqlx::query_scalar(
            "UPDATE deployments SET last_used_at = now(), wanted_until = now() + $3 WHERE id = $1 AND NOT deleted
             RETURNING CASE WHEN failed_at > $2 THEN last_error END",
        )
        .bind(deployment_id)
        .bind(since)
        .bind(super::scaling::COLD_PATIENCE)
        .fetch_optional(&mut *tx)
        .await?;
        match failure {
            None => return Ok(None),
            Some(Some(why)) => {
                return Err(Error::refused(
                    RefusalKind::Upstream,
                    "model_failed_to_start",
                    format!("The model could not be started. {why}"),
                ));
            }
            Some(None) => self.scale(&mut tx, deployment_id, true).await?,
        }
        let cold = sqlx::query_as(
            "SELECT now(), cluster_id, (SELECT detail FROM attempts WHERE deployment_id = d.id AND state <> 'ended'
                                        AND stop IS NULL ORDER BY number LIMIT 1)
             FROM deployments d WHERE id = $1",
        );
        let cold = cold.bind(deployment_id).fetch_one(&mut *tx).await?;
        tx.commit().await?;
        Ok(Some(cold))
    }

    /// For a request that another API process passes on. It proves itself with the replica's own secret.
    pub async fn find_replica(&self, id: &str, secret: &Secret) -> Result<Replica> {
        let found: Option<Replica> =
            sqlx::query_as(select_replicas!("AND a.id = $1")).bind(id).fetch_optional(self.db()).await?;
        let opens = |replica: &Replica| Sha256::of(replica.secret.expose()) == Sha256::of(secret.expose());
        found.filter(opens).ok_or_else(|| {
            Error::refused(
                RefusalKind::Unauthenticated,
                "invalid_api_key",
                "This route is for the service's own use.",
            )
        })
    }

    /// Tells the other API processes where this cluster's tunnel now ends.
    pub async fn claim_tunnel(&self, worker: &Worker, url: &str) -> Result<()> {
        worker.require_lease()?;
        let mut tx = self.db().begin().await?;
        sqlx::query("UPDATE clusters SET tunnel_url = $2 WHERE id = $1")
            .bind(&worker.cluster_id)
            .bind(url)
            .execute(&mut *tx)
            .await?;
        self.commit_rerouting(tx).await
    }
}

#[derive(FromRow)]
struct Cold {
    now: Timestamp,
    cluster_id: String,
    detail: Option<String>,
}
