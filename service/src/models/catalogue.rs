//! Listing, showing and deleting models.

use serde::Serialize;
use serde_json::json;
use sqlx::FromRow;
use tunery_protocol::{
    fine_tune::{Lora, MethodType},
    model::Quantization,
};
use utoipa::ToSchema;

use super::{aliases, is_own, no_such_model};
use crate::{
    Error, Result, Service,
    access::Caller,
    clusters::Cluster,
    jobs::JobRow,
    wire::{Deleted, Page, Timestamp, object_tag},
};

object_tag!(ModelTag = "model");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Model {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: ModelTag,
    pub created: Timestamp,
    pub owned_by: String,
    /// The base model of a tuned one.
    pub parent: Option<String>,
    pub job_id: Option<String>,
    pub method: Option<MethodType>,
    /// Null unless it is an adapter.
    #[sqlx(json(nullable))]
    pub lora: Option<Lora>,
    pub quantization: Option<Quantization>,
    /// For an alias, the model that it now stands for.
    pub alias_of: Option<String>,
}

impl Model {
    fn base(name: String, created: Timestamp) -> Self {
        let owned_by = name
            .split('/')
            .find(|part| !part.is_empty() && !part.ends_with(':'))
            .unwrap_or_default()
            .to_owned();
        Self {
            id: name,
            object: ModelTag::Tag,
            created,
            owned_by,
            parent: None,
            job_id: None,
            method: None,
            lora: None,
            quantization: None,
            alias_of: None,
        }
    }
}

macro_rules! select_models {
    ($rest:literal) => {
        concat!(
            "SELECT names.id, alias_of, m.created_at AS created, p.name AS owned_by, base_model->>'name' AS parent,
                    job_id, method, lora, quantization
             FROM (SELECT id, NULL AS alias_of, id AS model_id FROM models WHERE project_id = $1
                   UNION ALL SELECT name, model_id, model_id FROM current_aliases WHERE project_id = $1) names
             JOIN models m ON m.id = model_id JOIN projects p ON p.id = m.project_id ",
            $rest
        )
    };
}

impl Service {
    /// Checkpoints, and base models that the project has not used, can be called but are not listed.
    pub async fn list_models(&self, caller: &Caller) -> Result<Page<Model>> {
        let own = sqlx::query_as(select_models!(
            "WHERE checkpoint_id IS NULL OR alias_of IS NOT NULL ORDER BY created DESC"
        ));
        let mut models: Vec<Model> = own.bind(&caller.project_id).fetch_all(self.db()).await?;
        let bases: Vec<(String, Timestamp)> = sqlx::query_as(
            "SELECT base_model->>'name', min(created_at) FROM (
                 SELECT base_model, created_at FROM models WHERE project_id = $1
                 UNION ALL SELECT base_model, created_at FROM deployments WHERE project_id = $1) used
             WHERE base_model->>'source' <> 'stored' GROUP BY 1 ORDER BY 2 DESC",
        )
        .bind(&caller.project_id)
        .fetch_all(self.db())
        .await?;
        models.extend(bases.into_iter().map(|(name, created)| Model::base(name, created)));
        Ok(Page::whole(models, |model| model.id.clone()))
    }

    pub async fn get_model(&self, caller: &Caller, name: &str) -> Result<Model> {
        if is_own(name) {
            let query =
                sqlx::query_as(select_models!("WHERE names.id = $2")).bind(&caller.project_id).bind(name);
            return query.fetch_optional(self.db()).await?.ok_or_else(|| no_such_model(name));
        }
        let cluster = Cluster::choose(self.db(), caller, None).await.ok();
        self.pin_base_model(&caller.project_id, name, cluster.as_ref()).await?;
        let first_seen = sqlx::query_scalar(
            "SELECT coalesce(min(created_at), now()) FROM base_models WHERE name = $1 AND coalesce(project_id, $2) = $2",
        );
        Ok(Model::base(
            name.to_owned(),
            first_seen.bind(name).bind(&caller.project_id).fetch_one(self.db()).await?,
        ))
    }

    /// A job's result takes the job's checkpoints and its copies of the weights with it. The janitor frees the bytes.
    pub async fn delete_model(&self, caller: &Caller, name: &str) -> Result<Deleted> {
        if !name.starts_with("ft:") {
            let message = "Only a tuned or imported model can be deleted. An alias goes with DELETE /v1/model_aliases/{name}.";
            return Err(Error::invalid("model_not_deletable", message).about("model"));
        }
        let mut tx = self.db().begin().await?;
        let (job_id, checkpoint_id): (Option<String>, Option<String>) =
            sqlx::query_as("SELECT job_id, checkpoint_id FROM models WHERE project_id = $1 AND id = $2")
                .bind(&caller.project_id)
                .bind(name)
                .fetch_optional(&mut *tx)
                .await?
                .ok_or_else(|| no_such_model(name))?;
        if let Some(job_id) = &job_id
            && !JobRow::lock(&mut tx, job_id).await?.status.is_final()
        {
            return Err(Error::conflict(
                "job_not_ended",
                "This checkpoint's job may still need it. Delete it once the job has ended.",
            ));
        }
        let whole_job = job_id.filter(|_| checkpoint_id.is_none());
        let doomed: Vec<String> =
            sqlx::query_scalar("SELECT id FROM models WHERE id = $1 OR job_id = $2 ORDER BY id FOR UPDATE")
                .bind(name)
                .bind(&whole_job)
                .fetch_all(&mut *tx)
                .await?;
        aliases::require_none_for(&mut tx, &doomed).await?;
        caller.audit(&mut tx, "model.deleted", name, json!({"models": doomed})).await?;
        sqlx::query(
            "WITH saved AS (DELETE FROM checkpoints WHERE id = $2 OR job_id = $3),
                  copies AS (DELETE FROM artifacts WHERE job_id = $3 AND path ~ '^(model|merged)/')
             DELETE FROM models WHERE id = $1",
        )
        .bind(name)
        .bind(checkpoint_id)
        .bind(whole_job)
        .execute(&mut *tx)
        .await?;
        self.commit_rerouting(tx).await?;
        Ok(Deleted::new("model", name))
    }
}
