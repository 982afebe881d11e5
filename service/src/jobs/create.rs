//! Creating a fine-tune.

use tunery_protocol::{
    fine_tune::{Extras, MethodType},
    run_folder::Level,
};

use super::{
    FineTune, Spec, TRAINING, VALIDATION,
    admission::Datasets,
    request::NewFineTune,
    submission::{Labels, Repetition, Submission},
    view::Job,
};
use crate::{Error, Result, Service, access::Caller, chores, clusters::Cluster, models};

impl FineTune {
    /// What can be judged only once it is known what the job starts from.
    fn check(&self, cluster: &Cluster) -> Result<()> {
        let (method, adapter) = (self.method, self.choices.adapter(self.method));
        if let Some(is_pipeline) =
            models::is_pipeline(&self.base_model).filter(|&is| is != (method == MethodType::TextToImage))
        {
            let problem = if is_pipeline {
                "it is a diffusion pipeline, so set `method.type` to text_to_image"
            } else {
                "text_to_image needs a Stable Diffusion pipeline in diffusers' layout"
            };
            return Err(Error::invalid_value("model", problem));
        }
        if method == MethodType::ImageClassification && !self.extras.sample_prompts.is_empty() {
            return Err(Error::invalid_value(
                "sample_prompts",
                "an image classifier takes no text; leave them out",
            ));
        }
        if self.extras.merge_weights && adapter.is_none() {
            return Err(Error::invalid_value(
                "merge_weights",
                "without `lora` the result is one whole model already; leave it out",
            ));
        }
        if self.choices.early_stopping_patience.is_some() && self.validation_file.is_none() && !self.hold_out
        {
            return Err(Error::invalid_value(
                "early_stopping_patience",
                "it needs validation; give a `validation_file`, or leave `hold_out` on",
            ));
        }
        adapter
            .filter(|_| self.choices.quantization.is_none())
            .map_or(Ok(()), |lora| cluster.admit_rank(method.modality(), lora.rank))
    }
}

impl Service {
    pub async fn create_fine_tune(
        &self,
        caller: &Caller,
        new: NewFineTune,
        repetition: &Repetition,
    ) -> Result<Job> {
        new.check()?;
        let submission = self.receive_submission(caller, repetition, &new).await?;
        self.answer(&submission, self.insert_job(&submission, new).await).await
    }

    async fn insert_job(&self, submission: &Submission<'_>, mut new: NewFineTune) -> Result<String> {
        let caller = submission.caller;
        let place = self.find_place(caller, new.compute.take()).await?;
        let origin = self.find_origin(caller, &new, &place.cluster).await?;
        let method = origin.method(&new)?;
        let mut spec = FineTune {
            base_model: origin.base_model().clone(),
            parent_model: origin.parent_model(),
            from_checkpoint: new.from_checkpoint.clone(),
            method,
            choices: new.choices(method)?,
            extras: Extras {
                sample_prompts: new.sample_prompts.clone().unwrap_or_default(),
                merge_weights: new.merge_weights.unwrap_or(false),
            },
            hyperparameters: None,
            training_file: new.training_file.clone(),
            validation_file: new.validation_file.clone(),
            seed: new.seed.unwrap_or_else(|| rand::random::<u32>() >> 1),
            suffix: new.suffix.clone(),
            dry_run: new.dry_run.unwrap_or(false),
            ephemeral: new.ephemeral.unwrap_or(false),
            skip_invalid_records: new.skip_invalid_records.unwrap_or(false),
            hold_out: new.hold_out.unwrap_or(true),
        };
        origin.hand_down(&new, &mut spec)?;
        spec.check(&place.cluster)?;
        let integrations = self
            .check_integrations(&caller.project_id, new.integrations.as_deref(), new.experiment.as_deref())
            .await?;

        let mut tx = self.db().begin().await?;
        if let Some(id) = submission.lock(&mut tx).await? {
            return Ok(id);
        }
        let datasets = Datasets::load(&mut tx, &caller.project_id, &spec).await?;
        if let Some(datasets) = &datasets {
            spec.hyperparameters = Some(spec.choices.resolve(method, datasets.training.examples));
        }
        let labels = Labels { name: new.name, experiment: new.experiment, metadata: new.metadata };
        let mut job = submission.insert(&mut tx, &place, labels, &Spec::FineTune(Box::new(spec))).await?;
        integrations.attach(&mut tx, &job.id).await?;
        let spec = job.fine_tune()?;
        origin.copy_to(&mut tx, &job).await?;
        let (model, revision) = (&spec.base_model.name, &spec.base_model.revision);
        job.note(&mut tx, Level::Info, &format!("Created the job, on {model} at revision {revision}."))
            .await?;
        if let Some(datasets) = datasets.filter(|_| !spec.needs_records_read()) {
            job.admit(&mut tx, datasets.into()).await?;
        } else {
            job.set_input(&mut tx, TRAINING, &spec.training_file, None).await?;
            if let Some(file_id) = &spec.validation_file {
                job.set_input(&mut tx, VALIDATION, file_id, None).await?;
            }
            chores::enqueue(&mut tx, chores::Kind::AdmitJob, &job.id).await?;
        }
        tx.commit().await?;
        Ok(job.id)
    }
}
