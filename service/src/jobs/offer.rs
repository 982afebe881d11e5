//! What a new fine-tune can be made of: a dataset with its method and defaults, or an earlier job's request.

use sqlx::{FromRow, types::Json};
use tunery_datasets::Layout;
use tunery_protocol::{
    fine_tune::{Hyperparameters, MethodType},
    model::ModelSource,
    site::Priority,
};

use super::{
    Spec,
    admission::method_for,
    hyperparameters::Choices,
    request::{Compute, Method, NewFineTune},
};
use crate::{
    Error, Result, Service, access::Caller, files::FileStatus, integrations::NewIntegration, quotas::Quota,
    wire::Timestamp,
};

/// A dataset, as far as choosing one must know it.
#[derive(Debug, FromRow)]
pub struct Candidate {
    pub id: String,
    pub filename: String,
    pub status: FileStatus,
    pub status_details: Option<String>,
    pub created_at: Timestamp,
    #[sqlx(json(nullable))]
    pub layout: Option<Layout>,
    /// Those that can be trained on.
    #[sqlx(try_from = "i64")]
    pub records: u64,
    #[sqlx(try_from = "i64")]
    pub invalid_records: u64,
    #[sqlx(try_from = "i64")]
    characters: u64,
}

impl Candidate {
    /// The one that can train on it, if it has been read and is usable.
    pub fn method(&self) -> Option<MethodType> {
        self.layout.filter(|_| self.status == FileStatus::Processed).map(method_for)
    }

    /// What a job on it would train with.
    pub fn resolve(&self, choices: &Choices) -> Result<Hyperparameters> {
        let method = self.method().unwrap_or_default();
        choices.check("hyperparameters", method)?;
        Ok(choices.resolve(method, choices.examples(method, self.records, self.characters)))
    }
}

impl Service {
    /// The project's `newest` datasets and those `named`, newest first.
    pub async fn candidates(&self, caller: &Caller, newest: u32, named: &[&str]) -> Result<Vec<Candidate>> {
        Ok(sqlx::query_as(
            "SELECT id, filename, status, status_details, created_at, nullif(report->'layout', 'null') AS layout,
                    coalesce(valid_records - undesirable_records, 0) AS records,
                    coalesce(r.records - valid_records, 0) AS invalid_records,
                    coalesce((lengths->'total')::bigint, 0) AS characters
             FROM files LEFT JOIN jsonb_to_record(report)
                 AS r (records bigint, valid_records bigint, undesirable_records bigint, lengths jsonb) ON true
             WHERE project_id = $1 AND purpose = 'fine-tune' AND id = ANY ($3 || array(
                 SELECT id FROM files WHERE project_id = $1 AND purpose = 'fine-tune' ORDER BY id DESC LIMIT $2))
             ORDER BY id DESC",
        )
        .bind(&caller.project_id)
        .bind(i64::from(newest))
        .bind(named)
        .fetch_all(self.db())
        .await?)
    }

    pub async fn highest_priority(&self, caller: &Caller) -> Result<Priority> {
        Ok(Quota::load(self.db(), &caller.project_id).await?.max_priority)
    }

    /// A request that trains as this job did. Hyperparameters that it left to their defaults are left out again.
    pub async fn request_like(&self, caller: &Caller, id: &str) -> Result<NewFineTune> {
        let job = self.get_job(caller, id).await?;
        let spec = sqlx::query_scalar("SELECT spec FROM jobs WHERE id = $1").bind(id);
        let Json(spec) = spec.fetch_optional(self.db()).await?.ok_or_else(|| super::no_such_job(id))?;
        let Spec::FineTune(spec) = spec else {
            let message = format!(
                "{id} runs a command, so it is no pattern for a fine-tune. Start it again with `tunery run`."
            );
            return Err(Error::invalid("not_a_fine_tune", message));
        };
        let (job, base) = (job.common(), &spec.base_model);
        let resources = job.compute.resources.clone();
        let model = match base.source {
            ModelSource::Hub | ModelSource::PrivateHub => format!("{}@{}", base.name, base.revision),
            _ => base.name.clone(),
        };
        let integrations = job
            .integrations
            .iter()
            .map(|one| NewIntegration { r#type: one.r#type, mlflow: one.mlflow.clone() });
        Ok(NewFineTune {
            model: spec.parent_model.unwrap_or(model),
            training_file: spec.training_file,
            validation_file: spec.validation_file,
            from_checkpoint: spec.from_checkpoint,
            name: job.name.clone(),
            seed: Some(spec.seed),
            suffix: spec.suffix,
            experiment: job.experiment.clone(),
            metadata: job.metadata.clone(),
            method: Some(Method::new(spec.method, spec.choices)),
            hyperparameters: None,
            compute: Some(Compute {
                cluster: Some(job.compute.cluster.clone()),
                priority: Some(job.compute.priority),
                nodes: Some(resources.nodes),
                gpus_per_node: resources.gpus_per_node,
                partition: resources.partition,
                gpu_type: resources.gpu_type,
                cpus_per_node: resources.cpus_per_node,
                memory_gb: resources.memory_gb,
                time_limit_minutes: resources.time_limit_minutes,
            }),
            sample_prompts: Some(spec.extras.sample_prompts),
            merge_weights: Some(spec.extras.merge_weights),
            dry_run: None,
            ephemeral: None,
            skip_invalid_records: Some(spec.skip_invalid_records),
            hold_out: Some(spec.hold_out),
            integrations: Some(integrations.collect()),
        })
    }
}
