//! What a new job starts from: a base model, a tuned model's weights, or the whole state of a checkpoint.

use sqlx::types::Json;
use tunery_protocol::{
    fine_tune::{Lora, MethodType},
    model::{BaseModel, Modality},
};

use super::{
    FineTune, JobRow,
    hyperparameters::{Choices, LoraSetting},
    request::NewFineTune,
};
use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    clusters::Cluster,
    models::{self, MODEL_FOLDER, Tuned, no_such_model},
    wire::new_id,
};

const PARAM: &str = "from_checkpoint";

pub(super) enum Origin {
    /// An earlier result with all its weights is one of these too.
    Base(BaseModel),
    Adapter(Box<Tuned>),
    State {
        checkpoint_id: String,
        parent: Box<FineTune>,
    },
}

impl Service {
    pub(super) async fn find_origin(
        &self,
        caller: &Caller,
        new: &NewFineTune,
        cluster: &Cluster,
    ) -> Result<Origin> {
        if let Some(id) = &new.from_checkpoint {
            let found: Option<(Json<FineTune>, bool)> = sqlx::query_as(
                "SELECT spec, stored FROM checkpoints c JOIN jobs j ON j.id = c.job_id
                 WHERE project_id = $1 AND c.id = $2 AND kind = 'fine_tune'",
            )
            .bind(&caller.project_id)
            .bind(id)
            .fetch_optional(self.db())
            .await?;
            return match found {
                Some((Json(parent), true)) => {
                    Ok(Origin::State { checkpoint_id: id.clone(), parent: Box::new(parent) })
                }
                Some(_) => {
                    let message = "This checkpoint is only on its cluster so far. Pin it, and ask again once it is stored.";
                    Err(Error::conflict("checkpoint_not_stored", message).about(PARAM))
                }
                None => Err(super::checkpoints::no_such_checkpoint(id).about(PARAM)),
            };
        }
        if !models::is_own(&new.model) {
            return Ok(Origin::Base(
                self.pin_base_model(&caller.project_id, &new.model, Some(cluster)).await?,
            ));
        }
        let tuned = Tuned::find(self.db(), &caller.project_id, &new.model).await?;
        Ok(if tuned.lora.is_some() {
            Origin::Adapter(Box::new(tuned))
        } else {
            Origin::Base(tuned.into_layers().0)
        })
    }
}

/// A setting that what the job starts from has fixed.
fn fixed<T: PartialEq + serde::Serialize>(param: &str, given: Option<T>, inherited: T) -> Result<T> {
    if given.is_some_and(|given| given != inherited) {
        let value = serde_json::to_string(&inherited)?;
        return Err(Error::invalid_value(
            param,
            format!("what this job starts from was trained with {value}; use that"),
        ));
    }
    Ok(inherited)
}

fn hand_down_lora(choices: &mut Choices, parent: Option<&Lora>) -> Result<()> {
    let asked = choices.lora_choices();
    fixed(
        "lora",
        choices.lora.as_ref().map(|setting| !matches!(setting, LoraSetting::Switch(false))),
        parent.is_some(),
    )?;
    choices.lora = Some(match parent {
        Some(parent) => LoraSetting::from(Lora {
            rank: fixed("lora.rank", asked.rank, parent.rank)?,
            alpha: fixed("lora.alpha", asked.alpha, parent.alpha)?,
            dropout: asked.dropout.unwrap_or(parent.dropout),
        }),
        None => LoraSetting::Switch(false),
    });
    Ok(())
}

impl Origin {
    pub fn base_model(&self) -> &BaseModel {
        match self {
            Self::Base(base_model) => base_model,
            Self::Adapter(tuned) => &tuned.base_model,
            Self::State { parent, .. } => &parent.base_model,
        }
    }

    pub fn parent_model(&self) -> Option<String> {
        match self {
            Self::Base(base) => Some(base.name.clone()).filter(|name| models::is_own(name)),
            Self::Adapter(tuned) => Some(tuned.id.clone()),
            Self::State { parent, .. } => parent.parent_model.clone(),
        }
    }

    pub fn method(&self, new: &NewFineTune) -> Result<MethodType> {
        let asked = new.method_type();
        match self {
            Self::State { parent, .. } => fixed("method.type", asked, parent.method),
            // One adapter serves all three language methods.
            Self::Adapter(tuned)
                if tuned.modality() != Modality::Text
                    || asked.is_some_and(|method| method.modality() != Modality::Text) =>
            {
                fixed("method.type", asked, tuned.method.unwrap_or_default())
            }
            _ => Ok(asked.unwrap_or_default()),
        }
    }

    pub fn hand_down(&self, new: &NewFineTune, spec: &mut FineTune) -> Result<()> {
        let parent = match self {
            Self::Base(_) => return Ok(()),
            // The adapter is then merged into its base.
            Self::Adapter(_) if matches!(spec.choices.lora, Some(LoraSetting::Switch(false))) => {
                return Ok(());
            }
            Self::Adapter(tuned) => {
                spec.choices.quantization = spec.choices.quantization.or(tuned.quantization);
                return hand_down_lora(&mut spec.choices, tuned.lora.as_ref());
            }
            Self::State { parent, .. } => parent,
        };
        // All that decides which examples a step sees.
        fixed(
            "model",
            new.model.trim_end_matches('/').split('@').next(),
            parent.parent_model.as_deref().unwrap_or(parent.base_model.name.as_str()),
        )?;
        fixed("training_file", Some(&new.training_file), &parent.training_file)?;
        spec.validation_file =
            fixed("validation_file", new.validation_file.clone().map(Some), parent.validation_file.clone())?;
        spec.seed = fixed("seed", new.seed, parent.seed)?;
        spec.hold_out = fixed("hold_out", new.hold_out, parent.hold_out)?;
        spec.skip_invalid_records = parent.skip_invalid_records;
        let (was, own) = (
            parent.hyperparameters.as_ref().expect("a job with a checkpoint was admitted"),
            &mut spec.choices,
        );
        own.batch_size = Some(fixed("batch_size", own.batch_size, was.batch_size)?);
        own.max_length = fixed("max_length", own.max_length.map(Some), was.max_length)?;
        own.resolution = fixed("resolution", own.resolution.map(Some), was.resolution)?;
        own.quantization = fixed("quantization", own.quantization.map(Some), was.quantization)?;
        own.beta = own.beta.or(was.beta);
        own.augment = own.augment.or(was.augment);
        own.warmup_ratio.get_or_insert(was.warmup_ratio);
        own.weight_decay.get_or_insert(was.weight_decay);
        own.eval_every_steps = own.eval_every_steps.or(was.eval_every_steps);
        own.precision = own.precision.or(was.precision);
        if own.n_epochs.is_none() && own.max_steps.is_none() {
            (own.n_epochs, own.max_steps) = (Some(was.n_epochs), was.max_steps);
        }
        if own.learning_rate_multiplier.is_none() {
            own.learning_rate.get_or_insert(was.learning_rate);
        }
        own.checkpoint_every_steps = own.checkpoint_every_steps.or(was.checkpoint_every_steps);
        own.checkpoint_every_seconds.get_or_insert(was.checkpoint_every_seconds);
        hand_down_lora(own, was.lora.as_ref())
    }

    /// Gives the job its own hold on the files, so that it does not depend on where they came from.
    pub async fn copy_to(&self, tx: &mut Transaction, job: &JobRow) -> Result<()> {
        let base = self.base_model();
        let held = models::stored_files(tx, &job.project_id, base)
            .await?
            .ok_or_else(|| no_such_model(&base.name))?;
        if !held.paths.is_empty() {
            sqlx::query("INSERT INTO job_inputs (job_id, name, blob_id) SELECT $1, 'base/' || path, id FROM unnest($2::text[], $3::bigint[]) AS f (path, id)")
                .bind(&job.id)
                .bind(held.paths)
                .bind(held.blob_ids)
                .execute(&mut **tx)
                .await?;
        }
        let (statement, source, third, gone) = match self {
            Self::Base(_) => return Ok(()),
            Self::Adapter(tuned) => (
                "INSERT INTO job_inputs (job_id, name, blob_id)
                 SELECT $1, $3 || path, blob_id FROM model_files WHERE model_id = $2 AND NOT of_base",
                &tuned.id,
                MODEL_FOLDER.to_owned(),
                no_such_model(&tuned.id),
            ),
            Self::State { checkpoint_id, .. } => (
                "WITH copy AS (INSERT INTO checkpoints (id, job_id, step, manifest, stored)
                               SELECT $3, $1, step, manifest, true FROM checkpoints WHERE id = $2)
                 INSERT INTO checkpoint_files SELECT $3, path, blob_id FROM checkpoint_files WHERE checkpoint_id = $2",
                checkpoint_id,
                new_id("ftckpt_"),
                super::checkpoints::no_such_checkpoint(checkpoint_id).about(PARAM),
            ),
        };
        let copied = sqlx::query(statement).bind(&job.id).bind(source).bind(third).execute(&mut **tx).await?;
        if copied.rows_affected() == 0 { Err(gone) } else { Ok(()) }
    }
}
