//! From the name in a request to the weights that it means, and the deployment that serves them.

use sqlx::{PgExecutor, types::Json};
use tunery_protocol::{
    content::{Artifact, Sha256},
    model::{BaseModel, Modality, Quantization},
};

use crate::{
    Error, Result, Service,
    access::Caller,
    blobs::Download,
    clusters::Cluster,
    models::{self, Tuned},
    wire::new_id,
};

/// All that it takes to have a model answer.
#[derive(Debug)]
pub struct ServedModel {
    pub(super) project_id: String,
    /// What its use is counted under: never an alias.
    pub(super) name: String,
    /// Where it was trained.
    pub(super) home_cluster: Option<String>,
    pub(super) base_model: BaseModel,
    pub(super) serves: Modality,
    pub(super) quantization: Option<Quantization>,
    pub adapter: Option<Adapter>,
}

#[derive(Debug)]
pub struct Adapter {
    pub key: Sha256,
    pub files: Vec<Artifact>,
}

fn route_of(modality: Modality) -> &'static str {
    match modality {
        Modality::Text => "/v1/chat/completions or /v1/completions",
        Modality::Classes => "/v1/classifications",
        Modality::Images => "/v1/images/generations",
    }
}

impl ServedModel {
    pub(super) fn foundation(&self) -> Sha256 {
        Sha256::of_json(&(&self.base_model.name, &self.base_model.revision, self.serves, self.quantization))
    }

    /// The id of its deployment on that cluster, made if need be. In a transaction, this locks it.
    pub(super) async fn deploy(&self, db: impl PgExecutor<'_>, cluster_id: &str) -> Result<String> {
        Ok(sqlx::query_scalar(
            "INSERT INTO deployments (id, project_id, cluster_id, base_model, serves, quantization, foundation)
             VALUES ($1, $2, $3, $4, $5, $6, $7)
             ON CONFLICT (project_id, foundation, cluster_id) WHERE NOT deleted DO UPDATE SET base_model = $4 RETURNING id",
        )
        .bind(new_id("deployment-"))
        .bind(&self.project_id)
        .bind(cluster_id)
        .bind(Json(&self.base_model))
        .bind(self.serves)
        .bind(self.quantization)
        .bind(self.foundation())
        .fetch_one(db)
        .await?)
    }
}

impl Service {
    /// Without `serves`, a base model is taken to be for text, or for images if it is a pipeline.
    pub(super) async fn served_model(
        &self,
        caller: &Caller,
        name: &str,
        serves: Option<Modality>,
        cluster: Option<&str>,
    ) -> Result<ServedModel> {
        let project_id = caller.project_id.clone();
        let model = if models::is_own(name) {
            let tuned = Tuned::find(self.db(), &project_id, name).await?;
            let (name, home_cluster) = (tuned.id.clone(), Some(tuned.cluster_id.clone()));
            let (serves, quantization) = (tuned.modality(), tuned.quantization);
            let (base_model, files) = tuned.into_layers();
            let adapter = (!files.is_empty()).then(|| Adapter { key: Sha256::of_json(&files), files });
            ServedModel { project_id, name, home_cluster, base_model, serves, quantization, adapter }
        } else {
            let (base_model, home_cluster) = match self.deployed_base(&project_id, name).await? {
                Some((Json(base_model), cluster_id)) => (base_model, Some(cluster_id)),
                None => {
                    let cluster = Cluster::choose(self.db(), caller, cluster).await;
                    (self.pin_base_model(&project_id, name, cluster.as_ref().ok()).await?, None)
                }
            };
            let serves = match (models::is_pipeline(&base_model), serves) {
                (Some(true), _) => Modality::Images,
                (Some(false), Some(Modality::Images)) | (_, None) => Modality::Text,
                (_, Some(serves)) => serves,
            };
            let name = base_model.name.clone();
            ServedModel {
                project_id,
                name,
                home_cluster,
                base_model,
                serves,
                quantization: None,
                adapter: None,
            }
        };
        if serves.is_some_and(|asked| asked != model.serves) {
            let message =
                format!("{name} is another kind of model. Call it with {}.", route_of(model.serves));
            return Err(Error::invalid("wrong_route", message).about("model"));
        }
        Ok(model)
    }

    /// A deployment that a user set up keeps its name on its revision. So does a bucket's while it runs, which
    /// saves listing the bucket.
    async fn deployed_base(&self, project_id: &str, name: &str) -> Result<Option<(Json<BaseModel>, String)>> {
        self.require_allowed(name).map_err(|error| error.about("model"))?;
        let found = sqlx::query_as(
            "SELECT base_model, cluster_id FROM deployments d
             WHERE project_id = $1 AND base_model->>'name' = rtrim($2, '/') AND quantization IS NULL AND NOT deleted
                 AND (configured OR base_model->>'source' = 'bucket'
                      AND EXISTS (SELECT FROM attempts WHERE deployment_id = d.id AND state <> 'ended'))
             ORDER BY configured DESC, id DESC LIMIT 1",
        );
        Ok(found.bind(project_id).bind(name).fetch_optional(self.db()).await?)
    }

    /// The deployment that a user set up, else the one where the model was trained, else the default cluster's.
    pub(super) async fn placement(&self, model: &ServedModel) -> Result<(String, Option<String>)> {
        let found = sqlx::query_as(
            "SELECT c.id, d.id FROM clusters c
             LEFT JOIN deployments d ON d.cluster_id = c.id AND project_id = $1 AND foundation = $2 AND NOT deleted
             WHERE embedded OR c.id IN (SELECT cluster_id FROM cluster_grants WHERE project_id = $1)
             ORDER BY configured IS TRUE DESC, c.id = $3 IS TRUE DESC, is_default DESC, c.id LIMIT 1",
        );
        let found = found.bind(&model.project_id).bind(model.foundation()).bind(&model.home_cluster);
        found.fetch_optional(self.db()).await?.ok_or_else(crate::clusters::no_cluster)
    }

    pub async fn open_weights(&self, model: &ServedModel, sha256: &Sha256) -> Result<Download> {
        self.open_blob(&self.find_blob(&model.project_id, sha256).await?).await
    }
}
