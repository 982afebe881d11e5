//! Registering clusters, granting them, and taking them out of service.

use serde::{Deserialize, Serialize};
use serde_json::json;
use tunery_protocol::{content::Sha256, secret::Secret};
use utoipa::ToSchema;

use super::{ClusterView, sharing::Sharing};
use crate::{
    Database, Error, Result,
    access::DEFAULT_PROJECT,
    audit::{self, Actor, Target},
    changes::{self, Topic},
    error::on_constraint,
    text,
    wire::{new_id, nullable},
};

pub(super) const TOKEN_PREFIX: &str = "tunery-cluster-";

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCluster {
    pub name: String,
    /// The projects that may use it, by id or name. `default` unless given.
    pub projects: Option<Vec<String>>,
    #[serde(default)]
    pub is_default: bool,
}

/// What is left out stays as it is.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterChanges {
    /// Projects, by id or name.
    pub grant: Vec<String>,
    /// Their jobs that are already on the cluster run to their end.
    pub revoke: Vec<String>,
    pub is_default: Option<bool>,
    /// A reason stops new submissions, and `null` allows them again. No job fails.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<Option<String>>,
    /// In any currency, from the start of today in UTC. `null` takes the price away.
    #[serde(deserialize_with = "nullable", skip_serializing_if = "Option::is_none")]
    pub price_per_gpu_hour: Option<Option<f64>>,
    /// Nodes that failed a health check and may be used again at once.
    pub readmit_nodes: Vec<String>,
    /// Turning it off refuses new command jobs. Those that exist go on.
    pub allow_own_code: Option<bool>,
    /// Every project that will have the cluster. It confirms that they may read one another's data there, and is
    /// needed to allow own code, and to grant a cluster that allows it.
    pub shared_by: Option<Vec<String>>,
}

impl Database {
    /// The answer holds the worker's token, this once.
    pub async fn add_cluster(&self, actor: Actor<'_>, new: NewCluster) -> Result<ClusterView> {
        self.register_cluster(actor, new, Secret::generate(TOKEN_PREFIX)).await
    }

    /// The same with a token of the operator's choice. It changes nothing if the cluster has that token already.
    pub async fn ensure_cluster(&self, new: NewCluster, token: Secret) -> Result<()> {
        let holder = match self.authenticate_worker(&token, "").await {
            Ok(worker) if worker.cluster == new.name => return Ok(()),
            Ok(worker) => worker.cluster,
            Err(Error::Refused(_)) => {
                return self.register_cluster(Actor::Operator, new, token).await.map(drop);
            }
            Err(error) => return Err(error),
        };
        Err(Error::conflict("token_taken", format!("The cluster {holder} has this token. Choose another.")))
    }

    async fn register_cluster(
        &self,
        actor: Actor<'_>,
        new: NewCluster,
        token: Secret,
    ) -> Result<ClusterView> {
        actor.require_to_last(None)?;
        text::check_name("name", &new.name)?;
        let grant = new.projects.unwrap_or_else(|| vec![DEFAULT_PROJECT.into()]);
        // Looked up first, so that a mistake leaves no cluster behind whose token nobody has seen.
        self.project_ids(&grant, "projects").await?;
        let id = new_id("cluster-");
        let taken = Error::conflict(
            "name_taken",
            format!(
                "A cluster named {} exists. Choose another name, or `tuneryd admin rotate-cluster-token`.",
                new.name
            ),
        );
        let mut tx = self.0.begin().await?;
        sqlx::query("INSERT INTO clusters (id, name, token_sha256, embedded) VALUES ($1, $2, $3, false)")
            .bind(&id)
            .bind(&new.name)
            .bind(Sha256::of(token.expose()))
            .execute(&mut *tx)
            .await
            .map_err(on_constraint("cluster_name_is_unique", taken.about("name")))?;
        audit::record(
            &mut *tx,
            actor,
            "cluster.created",
            Target::of_instance(&id),
            json!({"name": new.name}),
        )
        .await?;
        tx.commit().await?;
        let changes = ClusterChanges { grant, is_default: Some(new.is_default), ..ClusterChanges::default() };
        Ok(ClusterView { token: Some(token), ..self.change_cluster(actor, &id, changes).await? })
    }

    /// Registers a cluster that `tuneryd up` runs, or gives it a fresh token and a free lease.
    pub async fn embed_cluster(&self, name: &str) -> Result<Secret> {
        let token = Secret::generate(TOKEN_PREFIX);
        let stored = sqlx::query(
            "INSERT INTO clusters (id, name, token_sha256, embedded) VALUES ($1, $2, $3, true)
             ON CONFLICT (name) DO UPDATE SET token_sha256 = $3, lease_holder = NULL WHERE clusters.embedded",
        )
        .bind(new_id("cluster-"))
        .bind(name)
        .bind(Sha256::of(token.expose()))
        .execute(&self.0)
        .await?;
        if stored.rows_affected() == 0 {
            let message = format!("The cluster {name} has a worker of its own. Use `tuneryd serve` with it.");
            return Err(Error::conflict("name_taken", message));
        }
        Ok(token)
    }

    pub async fn change_cluster(
        &self,
        actor: Actor<'_>,
        id_or_name: &str,
        changes: ClusterChanges,
    ) -> Result<ClusterView> {
        let id = self.view_cluster(None, id_or_name).await?.id;
        if let Some(Some(reason)) = &changes.maintenance {
            text::check_length("maintenance", reason, 500)?;
        }
        let (grant, revoke) = (
            self.project_ids(&changes.grant, "grant").await?,
            self.project_ids(&changes.revoke, "revoke").await?,
        );
        let confirmed = match &changes.shared_by {
            Some(names) => Some(self.project_ids(names, "shared_by").await?),
            None => None,
        };
        let mut tx = self.0.begin().await?;
        let before = Sharing::lock(&mut tx, &id).await?;
        audit::record(&mut *tx, actor, "cluster.changed", Target::of_instance(&id), json!(changes)).await?;
        if let Some(price) = changes.price_per_gpu_hour {
            crate::usage::set_price(&mut tx, &id, price).await?;
        }
        for (statement, names) in [
            (
                "INSERT INTO cluster_grants SELECT DISTINCT $1, unnest($2::text[]) ON CONFLICT DO NOTHING",
                grant,
            ),
            ("DELETE FROM cluster_grants WHERE cluster_id = $1 AND project_id = ANY($2)", revoke),
            ("DELETE FROM unhealthy_nodes WHERE cluster_id = $1 AND name = ANY($2)", changes.readmit_nodes),
        ] {
            sqlx::query(statement).bind(&id).bind(names).execute(&mut *tx).await?;
        }
        if changes.is_default == Some(true) {
            sqlx::query("UPDATE clusters SET is_default = false WHERE is_default").execute(&mut *tx).await?;
        }
        sqlx::query(
            "UPDATE clusters SET is_default = coalesce($2, is_default), own_code = coalesce($5, own_code),
                 maintenance = CASE WHEN $3 THEN $4 ELSE maintenance END WHERE id = $1",
        )
        .bind(&id)
        .bind(changes.is_default)
        .bind(changes.maintenance.is_some())
        .bind(changes.maintenance.flatten())
        .bind(changes.allow_own_code)
        .execute(&mut *tx)
        .await?;
        Sharing::lock(&mut tx, &id).await?.require_confirmed(&before, confirmed)?;
        changes::announce(&mut *tx, Topic::Attempts).await?;
        tx.commit().await?;
        self.view_cluster(None, &id).await
    }

    async fn project_ids(&self, names: &[String], param: &str) -> Result<Vec<String>> {
        let mut ids = Vec::new();
        for name in names {
            ids.push(self.find_project(name).await.map_err(|error| error.about(param))?.id);
        }
        Ok(ids)
    }
}
