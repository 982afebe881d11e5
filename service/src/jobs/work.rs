//! What a job's attempts are given to do, and what preparation gives back.

use anyhow::Context;
use sqlx::types::Json;
use tunery_protocol::{
    content::{Artifact, Content, Sha256},
    model::UNPINNED,
    run_folder::Level,
    worker::{Preparation, Work},
};

use super::{FineTune, JobError, JobRow, PICTURES, Spec, TRAINING, VALIDATION};
use crate::{Result, Transaction, models::MODEL_FOLDER, text};

impl FineTune {
    async fn preparation(&self, tx: &mut Transaction, job: &JobRow) -> Result<Preparation> {
        let inputs: Vec<(String, i64, Sha256)> = sqlx::query_as(
            "SELECT name, bytes, sha256 FROM job_inputs, LATERAL (SELECT * FROM blobs WHERE id = blob_id OFFSET 0) b
             WHERE job_id = $1 AND name ^@ ANY($2) ORDER BY sha256",
        )
        .bind(&job.id)
        .bind([TRAINING, VALIDATION, PICTURES])
        .fetch_all(&mut **tx)
        .await?;
        let named = |start: &'static str| {
            let own = inputs.iter().filter(move |(name, ..)| name.starts_with(start));
            own.map(|(_, bytes, sha256)| Content { bytes: *bytes as u64, sha256: sha256.clone() })
        };
        Ok(Preparation {
            method: self.method,
            base_model: self.base_model.clone(),
            training: named(TRAINING).next().context("an admitted job holds its records")?,
            validation: named(VALIDATION).next(),
            pictures: named(PICTURES).collect(),
            max_length: self.hyperparameters()?.max_length,
            resolution: self.hyperparameters()?.resolution,
        })
    }
}

impl JobRow {
    /// With what it waits for until then.
    pub(super) async fn work_to_prepare(&self, tx: &mut Transaction) -> Result<(Work, &'static str)> {
        let spec = match &self.spec {
            Spec::Command(spec) => return Ok((spec.build(self), "Waiting to build its environment.")),
            Spec::FineTune(spec) => spec,
        };
        let work = Work::Prepare {
            preparation: spec.preparation(tx, self).await?,
            hyperparameters: spec.hyperparameters()?.clone(),
            resources: self.resources.clone(),
            merge_weights: spec.extras.merge_weights,
            rehearse: spec.dry_run,
        };
        Ok((work, "Waiting to prepare the data."))
    }

    pub(super) async fn work_to_run(&self, tx: &mut Transaction) -> Result<Work> {
        let spec = match &self.spec {
            Spec::Command(spec) => return spec.run(tx, self).await,
            Spec::FineTune(spec) => spec,
        };
        Ok(Work::Train {
            preparation: spec.preparation(tx, self).await?,
            seed: spec.seed,
            hyperparameters: spec.hyperparameters()?.clone(),
            start_from: self.inputs_below(tx, MODEL_FOLDER).await?,
            memory_level: self.memory_level as u32,
            extras: spec.extras.clone(),
            parent_model: spec.parent_model.clone(),
        })
    }

    /// Named from `folder` on.
    pub(super) async fn inputs_below(&self, tx: &mut Transaction, folder: &str) -> Result<Vec<Artifact>> {
        Ok(sqlx::query_as(
            "SELECT substr(name, length($2) + 1) AS path, bytes, sha256 FROM job_inputs JOIN blobs ON blobs.id = blob_id
             WHERE job_id = $1 AND starts_with(name, $2) ORDER BY name",
        )
        .bind(&self.id)
        .bind(folder)
        .fetch_all(&mut **tx)
        .await?)
    }

    /// Gives the error with which the preflight refuses the job, if it does.
    pub(super) async fn accept_preflight(
        &mut self,
        tx: &mut Transaction,
        preflight: serde_json::Value,
        revision: Option<String>,
    ) -> Result<Option<JobError>> {
        let preflight = text::storable_json(preflight);
        for warning in preflight["warnings"].as_array().into_iter().flatten().filter_map(|w| w.as_str()) {
            self.note(tx, Level::Warn, warning).await?;
        }
        if let (Some(revision), Spec::FineTune(spec)) = (revision, &mut self.spec)
            && spec.base_model.revision == UNPINNED
        {
            spec.base_model.revision = text::storable(&revision);
        }
        sqlx::query("UPDATE jobs SET preflight = $2, spec = $3 WHERE id = $1")
            .bind(&self.id)
            .bind(&preflight)
            .bind(Json(&self.spec))
            .execute(&mut **tx)
            .await?;
        self.is_prepared = true;
        let said = if self.spec.is_command() { "The environment is ready." } else { "The data is prepared." };
        self.note(tx, Level::Info, said).await?;
        let refusal = &preflight["refusal"];
        Ok(refusal["message"].as_str().map(|message| JobError {
            param: refusal["param"].as_str().map(str::to_owned),
            ..JobError::new("preflight_refused", message)
        }))
    }
}
