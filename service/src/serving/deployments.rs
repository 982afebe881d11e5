//! Deployments as users see and set them.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, types::Json};
use tunery_protocol::{
    model::{Modality, Quantization},
    run_folder::Outcome,
    site::{Priority, Resources},
};
use utoipa::ToSchema;

use super::scaling::usual_resources;
use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    attempts::AttemptState,
    clusters::Cluster,
    jobs::request::{Compute, within},
    quotas::Quota,
    wire::{Deleted, Page, PageQuery, Timestamp, object_tag},
};

object_tag!(DeploymentTag = "deployment");

/// One base model on one cluster, with all of the project's adapters for it.
#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Deployment {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: DeploymentTag,
    pub model: String,
    pub model_revision: String,
    pub serves: Modality,
    pub quantization: Option<Quantization>,
    pub cluster: String,
    /// Of each replica. Null until it is set, and then a replica gets the cluster's usual.
    #[sqlx(json(nullable))]
    pub compute: Option<Resources>,
    pub min_replicas: i32,
    pub max_replicas: i32,
    pub target_requests: i32,
    pub idle_seconds: i64,
    /// Those that have not ended.
    #[sqlx(json)]
    pub replicas: Vec<DeployedReplica>,
    pub requests_under_way: i64,
    /// Why the last replica could not be started.
    pub last_error: Option<String>,
    pub gpu_hours: f64,
    pub last_used_at: Option<Timestamp>,
    pub created_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DeployedReplica {
    /// That of its attempt.
    pub id: String,
    pub state: AttemptState,
    /// Whether it is taking requests.
    pub ready: bool,
    /// Whether it is finishing its requests, and takes no more.
    pub is_stopping: bool,
    /// What it is waiting for, until it is ready.
    pub detail: Option<String>,
    pub slurm_job_id: Option<String>,
    pub nodes: Vec<String>,
    pub gpus: u32,
}

object_tag!(ReplicaLogTag = "deployment.log");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct ReplicaLog {
    /// The replica's.
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: ReplicaLogTag,
    /// Null until it has ended.
    pub outcome: Option<Outcome>,
    pub message: Option<String>,
    /// The end of its output.
    pub text: String,
    pub created_at: Timestamp,
}

/// What is left out stays as it is.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DeploymentSettings {
    /// To create one: any model that it is to serve.
    pub model: Option<String>,
    /// To create one for a base model that classifies.
    pub serves: Option<Modality>,
    /// So many are kept running, idle or not.
    pub min_replicas: Option<u32>,
    pub max_replicas: Option<u32>,
    /// Another replica starts when there are more requests under way than this for each.
    pub target_requests: Option<u32>,
    pub idle_seconds: Option<u32>,
    pub compute: Option<Compute>,
}

fn no_such_deployment(id: &str) -> Error {
    Error::not_found(
        "deployment_not_found",
        format!("No deployment {id} in this project. GET /v1/deployments lists them."),
    )
}

macro_rules! select_deployments {
    ($rest:literal) => {
        concat!(
            "SELECT d.id, base_model->>'name' AS model, base_model->>'revision' AS model_revision, serves, quantization,
                    c.name AS cluster, resources AS compute, min_replicas, max_replicas, target_requests, last_error,
                    coalesce(idle_seconds, $2) AS idle_seconds, requests_under_way(d.id), last_used_at, d.created_at,
                    (SELECT coalesce(sum(gpu_hours(a, '-infinity')), 0) FROM attempts a WHERE deployment_id = d.id) AS gpu_hours,
                    (SELECT coalesce(jsonb_agg(r), '[]') FROM (
                        SELECT id, state, address IS NOT NULL AND stop IS NULL AS ready, slurm_job_id, nodes, gpus,
                               stop IS NOT NULL AS is_stopping,
                               CASE WHEN stop IS NOT NULL THEN 'Stopping.' WHEN address IS NULL THEN detail END AS detail
                        FROM attempts WHERE deployment_id = d.id AND state <> 'ended' ORDER BY number) r) AS replicas
             FROM deployments d JOIN clusters c ON c.id = cluster_id WHERE project_id = $1 AND NOT deleted ",
            $rest
        )
    };
}

impl Service {
    pub async fn list_deployments(&self, caller: &Caller, query: &PageQuery) -> Result<Page<Deployment>> {
        let rows = query.rows(100)?;
        let deployments =
            sqlx::query_as(select_deployments!("AND coalesce(d.id < $3, true) ORDER BY d.id DESC LIMIT $4"))
                .bind(&caller.project_id)
                .bind(i64::from(self.settings.replica_idle_seconds))
                .bind(&query.after)
                .bind(rows)
                .fetch_all(self.db())
                .await?;
        Ok(Page::new(deployments, rows, |deployment: &Deployment| deployment.id.clone()))
    }

    pub async fn get_deployment(&self, caller: &Caller, id: &str) -> Result<Deployment> {
        sqlx::query_as(select_deployments!("AND d.id = $3"))
            .bind(&caller.project_id)
            .bind(i64::from(self.settings.replica_idle_seconds))
            .bind(id)
            .fetch_optional(self.db())
            .await?
            .ok_or_else(|| no_such_deployment(id))
    }

    /// The newest replica first, whether it has ended or not.
    pub async fn list_replica_logs(
        &self,
        caller: &Caller,
        id: &str,
        query: &PageQuery,
    ) -> Result<Page<ReplicaLog>> {
        self.get_deployment(caller, id).await?;
        let rows = query.rows(10)?;
        let logs = sqlx::query_as(
            "SELECT id, outcome, message, coalesce(log, '') AS text, created_at FROM attempts
             WHERE deployment_id = $1 AND coalesce(id < $2, true) ORDER BY id DESC LIMIT $3",
        );
        let logs = logs.bind(id).bind(&query.after).bind(rows).fetch_all(self.db()).await?;
        Ok(Page::new(logs, rows, |log: &ReplicaLog| log.id.clone()))
    }

    /// If the model's deployment on that cluster exists, this changes it.
    pub async fn create_deployment(
        &self,
        caller: &Caller,
        mut settings: DeploymentSettings,
    ) -> Result<Deployment> {
        let name = settings.model.take().ok_or_else(|| {
            Error::invalid("missing_required_parameter", "`model` is required. Add it.").about("model")
        })?;
        let cluster = settings.compute.as_mut().and_then(|compute| compute.cluster.take());
        let model = self.served_model(caller, &name, settings.serves.take(), cluster.as_deref()).await?;
        let cluster_id = match cluster {
            Some(name) => Cluster::choose(self.db(), caller, Some(&name)).await?.id,
            None => self.placement(&model).await?.0,
        };
        let mut tx = self.db().begin().await?;
        let id = model.deploy(&mut *tx, &cluster_id).await?;
        self.configure(tx, caller, &id, settings).await
    }

    pub async fn change_deployment(
        &self,
        caller: &Caller,
        id: &str,
        settings: DeploymentSettings,
    ) -> Result<Deployment> {
        self.configure(self.db().begin().await?, caller, id, settings).await
    }

    async fn configure(
        &self,
        mut tx: Transaction,
        caller: &Caller,
        id: &str,
        settings: DeploymentSettings,
    ) -> Result<Deployment> {
        let (cluster_id, serves, mut resources, least, most): (
            String,
            Modality,
            Option<Json<Resources>>,
            i32,
            i32,
        ) = sqlx::query_as(
            "SELECT cluster_id, serves, resources, min_replicas, max_replicas FROM deployments
             WHERE project_id = $1 AND id = $2 AND NOT deleted FOR NO KEY UPDATE",
        )
        .bind(&caller.project_id)
        .bind(id)
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| no_such_deployment(id))?;
        let cluster = Cluster::load(&mut *tx, &cluster_id).await?;
        settings.check(&cluster)?;
        let least = settings.min_replicas.unwrap_or(least as u32);
        let most = settings.max_replicas.unwrap_or(least.max(most as u32));
        within("min_replicas", least, 0..=most)?;
        if let Some(compute) = &settings.compute {
            let was = resources.map_or_else(|| usual_resources(&cluster, serves), |json| json.0);
            resources = Some(Json(cluster.fit(compute.resources(was)?, Priority::Normal)?));
        }
        let each =
            resources.as_ref().map_or_else(|| usual_resources(&cluster, serves), |json| json.0.clone());
        Quota::load(&mut *tx, &caller.project_id)
            .await?
            .admit_size(&Resources { nodes: least.max(1), ..each })?;
        let details = json!({
            "cluster": cluster.name, "min_replicas": least, "max_replicas": most, "compute": resources,
            "target_requests": settings.target_requests, "idle_seconds": settings.idle_seconds,
        });
        caller.audit(&mut tx, "deployment.set", id, details).await?;
        sqlx::query(
            "UPDATE deployments SET configured = true, min_replicas = $2, max_replicas = $3, resources = $4, failures = 0,
                 target_requests = coalesce($5, target_requests), idle_seconds = coalesce($6, idle_seconds) WHERE id = $1",
        )
        .bind(id)
        .bind(least as i32)
        .bind(most as i32)
        .bind(resources)
        .bind(settings.target_requests.map(|count| count as i32))
        .bind(settings.idle_seconds.map(|seconds| seconds as i32))
        .execute(&mut *tx)
        .await?;
        self.scale(&mut tx, id, false).await?;
        self.commit_rerouting(tx).await?;
        self.get_deployment(caller, id).await
    }

    /// Its replicas finish their requests and stop. The next request makes a new one, with the defaults.
    pub async fn delete_deployment(&self, caller: &Caller, id: &str) -> Result<Deleted> {
        let mut tx = self.db().begin().await?;
        let delete = sqlx::query(
            "UPDATE deployments SET deleted = true WHERE project_id = $1 AND id = $2 AND NOT deleted",
        );
        if delete.bind(&caller.project_id).bind(id).execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(no_such_deployment(id));
        }
        caller.audit(&mut tx, "deployment.deleted", id, json!({})).await?;
        self.scale(&mut tx, id, false).await?;
        self.commit_rerouting(tx).await?;
        Ok(Deleted::new("deployment", id))
    }
}

impl DeploymentSettings {
    fn check(&self, cluster: &Cluster) -> Result<()> {
        let compute = self.compute.as_ref();
        let moves =
            compute.and_then(|compute| compute.cluster.as_ref()).is_some_and(|name| *name != cluster.name);
        let fixed = "a deployment keeps this; create another, and delete this one";
        for (field, wrong, problem) in [
            ("model", self.model.is_some(), fixed),
            ("serves", self.serves.is_some(), fixed),
            ("compute.cluster", moves, fixed),
            (
                "compute.priority",
                compute.is_some_and(|compute| compute.priority.is_some()),
                "replicas have none; leave it out",
            ),
            (
                "compute.nodes",
                compute.and_then(|compute| compute.nodes).is_some_and(|nodes| nodes != 1),
                "a replica runs on one node; raise `max_replicas` instead",
            ),
        ] {
            if wrong {
                return Err(Error::invalid_value(field, problem));
            }
        }
        for (field, value, range) in [
            ("min_replicas", self.min_replicas, 0..=64),
            ("max_replicas", self.max_replicas, 1..=64),
            ("target_requests", self.target_requests, 1..=4096),
            ("idle_seconds", self.idle_seconds, 1..=604_800),
        ] {
            value.map_or(Ok(()), |value| within(field, value, range))?;
        }
        Ok(())
    }
}
