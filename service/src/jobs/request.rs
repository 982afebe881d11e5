//! A request for a fine-tune, as users write it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tunery_protocol::{
    fine_tune::MethodType,
    site::{Priority, Resources, SlurmWord},
};
use utoipa::ToSchema;

use super::hyperparameters::Choices;
use crate::{Error, Result, integrations::NewIntegration, text};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewFineTune {
    /// A Hugging Face model id with an optional `@revision`, a bucket prefix, a folder on the cluster, or a tuned
    /// model, checkpoint or alias whose weights to start from.
    pub model: String,
    pub training_file: String,
    pub validation_file: Option<String>,
    /// The id of another job's checkpoint. The new job goes on from that step, with that job's optimizer state,
    /// data order and settings.
    pub from_checkpoint: Option<String>,
    /// For people to know it by.
    pub name: Option<String>,
    pub seed: Option<u32>,
    /// Becomes part of the tuned model's name.
    pub suffix: Option<String>,
    pub experiment: Option<String>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub method: Option<Method>,
    /// The older place for `method.<type>.hyperparameters`.
    pub hyperparameters: Option<Choices>,
    pub compute: Option<Compute>,
    /// Answered by the model before and after tuning, as the job's `samples`.
    pub sample_prompts: Option<Vec<String>>,
    /// Also leave the base and the adapter as one model, under `merged/`.
    pub merge_weights: Option<bool>,
    /// End after preparation, with the job's `preflight` filled in.
    pub dry_run: Option<bool>,
    /// For a dry run: it is in no list of jobs, sends no webhook, and is deleted an hour after it ends.
    pub ephemeral: Option<bool>,
    /// Train on the valid records of a file that also has invalid ones.
    pub skip_invalid_records: Option<bool>,
    /// Without a validation file, set part of the training file aside. On unless `false`.
    pub hold_out: Option<bool>,
    /// MLflow servers that its settings and metrics are copied to.
    pub integrations: Option<Vec<NewIntegration>>,
}

/// Settings go under the key that `type` names.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Method {
    pub r#type: MethodType,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub supervised: Option<MethodSettings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dpo: Option<MethodSettings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pretraining: Option<MethodSettings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text_classification: Option<MethodSettings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_classification: Option<MethodSettings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text_to_image: Option<MethodSettings>,
}

impl Method {
    pub(super) fn new(r#type: MethodType, hyperparameters: Choices) -> Self {
        let mut method = Self { r#type, ..Self::default() };
        for (_, settings) in method.keys().into_iter().filter(|(key, _)| *key == r#type) {
            *settings = Some(MethodSettings { hyperparameters: Some(hyperparameters.clone()) });
        }
        method
    }

    fn keys(&mut self) -> [(MethodType, &mut Option<MethodSettings>); 6] {
        [
            (MethodType::Supervised, &mut self.supervised),
            (MethodType::Dpo, &mut self.dpo),
            (MethodType::Pretraining, &mut self.pretraining),
            (MethodType::TextClassification, &mut self.text_classification),
            (MethodType::ImageClassification, &mut self.image_classification),
            (MethodType::TextToImage, &mut self.text_to_image),
        ]
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MethodSettings {
    pub hyperparameters: Option<Choices>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Compute {
    pub cluster: Option<String>,
    pub priority: Option<Priority>,
    pub nodes: Option<u32>,
    /// 0 trains on CPU.
    pub gpus_per_node: Option<u32>,
    pub partition: Option<SlurmWord>,
    pub gpu_type: Option<SlurmWord>,
    pub cpus_per_node: Option<u32>,
    pub memory_gb: Option<u32>,
    /// For each attempt.
    pub time_limit_minutes: Option<u32>,
}

impl NewFineTune {
    /// Everything that can be judged without looking anything up.
    pub(super) fn check(&self) -> Result<()> {
        if let Some(seed) = self.seed {
            within("seed", seed, 0..=i32::MAX as u32)?;
        }
        if let Some(suffix) = &self.suffix {
            text::check_length("suffix", suffix, 64)?;
        }
        check_labels(&self.name, &self.experiment, &self.metadata)?;
        if self.ephemeral == Some(true) && self.dry_run != Some(true) {
            return Err(Error::invalid_value(
                "ephemeral",
                "only a dry run can be; set `dry_run`, or leave this out",
            ));
        }
        let prompts = self.sample_prompts.as_deref().unwrap_or_default();
        if prompts.len() > 16 || prompts.iter().any(|prompt| !(1..=8192).contains(&prompt.chars().count())) {
            return Err(Error::invalid_value(
                "sample_prompts",
                "give up to 16 texts of 1 to 8192 characters",
            ));
        }
        // With a checkpoint, the method may come from that.
        if self.from_checkpoint.is_none() {
            self.choices(self.method_type().unwrap_or_default())?;
        }
        Ok(())
    }

    pub(super) fn method_type(&self) -> Option<MethodType> {
        self.method.as_ref().map(|method| method.r#type)
    }

    pub(super) fn choices(&self, method: MethodType) -> Result<Choices> {
        let mut current = None;
        for (key, settings) in self.method.clone().unwrap_or_default().keys() {
            match settings.take() {
                Some(settings) if key == method => current = settings.hyperparameters,
                Some(_) => {
                    return Err(Error::invalid_value(
                        &format!("method.{key}"),
                        format!("`method.type` is {method}; change one of the two"),
                    ));
                }
                None => {}
            }
        }
        let (param, choices) = match (current, self.hyperparameters.clone()) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid_value(
                    "hyperparameters",
                    "they are also given under `method`; keep those",
                ));
            }
            (Some(choices), None) => (format!("method.{method}.hyperparameters"), choices),
            (None, choices) => ("hyperparameters".to_owned(), choices.unwrap_or_default()),
        };
        choices.check(&param, method).map(|()| choices)
    }
}

impl Compute {
    /// What is not given stays as it was.
    pub(crate) fn resources(&self, was: Resources) -> Result<Resources> {
        for (field, value, range) in [
            ("nodes", self.nodes, 1..=4096),
            ("gpus_per_node", self.gpus_per_node, 0..=64),
            ("cpus_per_node", self.cpus_per_node, 1..=4096),
            ("memory_gb", self.memory_gb, 1..=65_536),
            ("time_limit_minutes", self.time_limit_minutes, 1..=525_600),
        ] {
            value.map_or(Ok(()), |value| within(&format!("compute.{field}"), value, range))?;
        }
        Ok(Resources {
            nodes: self.nodes.unwrap_or(was.nodes),
            gpus_per_node: self.gpus_per_node.or(was.gpus_per_node),
            partition: self.partition.clone().or(was.partition),
            gpu_type: self.gpu_type.clone().or(was.gpu_type),
            cpus_per_node: self.cpus_per_node.or(was.cpus_per_node),
            memory_gb: self.memory_gb.or(was.memory_gb),
            time_limit_minutes: self.time_limit_minutes.or(was.time_limit_minutes),
        })
    }
}

pub(super) fn check_labels(
    name: &Option<String>,
    experiment: &Option<String>,
    metadata: &Option<BTreeMap<String, String>>,
) -> Result<()> {
    for (param, label) in [("name", name), ("experiment", experiment)] {
        label.as_ref().map_or(Ok(()), |label| text::check_length(param, label, 128))?;
    }
    let mut pairs = metadata.iter().flatten();
    if pairs.clone().count() > 16
        || pairs.any(|(key, value)| key.chars().count() > 64 || value.chars().count() > 512)
    {
        return Err(Error::invalid_value(
            "metadata",
            "use up to 16 keys of 64 characters, with values of 512",
        ));
    }
    Ok(())
}

pub(crate) fn within(param: &str, value: u32, range: std::ops::RangeInclusive<u32>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::invalid_value(param, format!("use {} to {}, not {value}", range.start(), range.end())))
}
