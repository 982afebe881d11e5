//! Hyperparameters as users choose them.

use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned, de::Error as _};
use tunery_protocol::{
    fine_tune::{Hyperparameters, Lora, MethodType, Precision, Strategy},
    model::{Modality, Quantization},
};
use utoipa::ToSchema;

use super::request::within;
use crate::{Error, Result};

/// Each may also be `"auto"`, which means its default.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(as = HyperparameterChoices)]
pub struct Choices {
    #[serde(deserialize_with = "or_auto")]
    pub n_epochs: Option<u32>,
    #[serde(deserialize_with = "or_auto")]
    pub batch_size: Option<u32>,
    #[serde(deserialize_with = "or_auto")]
    pub learning_rate: Option<f64>,
    #[serde(deserialize_with = "or_auto")]
    pub learning_rate_multiplier: Option<f64>,
    #[serde(deserialize_with = "or_auto")]
    pub warmup_ratio: Option<f64>,
    #[serde(deserialize_with = "or_auto")]
    pub weight_decay: Option<f64>,
    #[serde(deserialize_with = "or_auto")]
    pub max_steps: Option<u32>,
    #[serde(deserialize_with = "or_auto")]
    pub eval_every_steps: Option<u32>,
    /// Stop after this many evaluations without a lower validation loss, and keep the best weights.
    #[serde(deserialize_with = "or_auto")]
    pub early_stopping_patience: Option<u32>,
    #[serde(deserialize_with = "or_auto")]
    pub checkpoint_every_steps: Option<u32>,
    #[serde(deserialize_with = "or_auto")]
    pub checkpoint_every_seconds: Option<u32>,
    /// `false` trains all weights.
    #[serde(deserialize_with = "lora_setting")]
    pub lora: Option<LoraSetting>,
    /// QLoRA: keep the base of a language model in four bits.
    #[serde(deserialize_with = "or_auto")]
    pub quantization: Option<Quantization>,
    #[serde(deserialize_with = "or_auto")]
    pub max_length: Option<u32>,
    /// For `dpo`.
    #[serde(deserialize_with = "or_auto")]
    pub beta: Option<f64>,
    /// For pictures, in pixels.
    #[serde(deserialize_with = "or_auto")]
    pub resolution: Option<u32>,
    #[serde(deserialize_with = "or_auto")]
    pub augment: Option<bool>,
    /// This and the rest override what the memory estimate chose, which `preflight.plan` shows.
    #[serde(deserialize_with = "or_auto")]
    pub strategy: Option<Strategy>,
    #[serde(deserialize_with = "or_auto")]
    pub activation_checkpointing: Option<bool>,
    /// Examples in one pass.
    #[serde(deserialize_with = "or_auto")]
    pub micro_batch_size: Option<u32>,
    #[serde(deserialize_with = "or_auto")]
    pub precision: Option<Precision>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(untagged)]
pub enum LoraSetting {
    Switch(bool),
    Adapter(LoraChoices),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LoraChoices {
    pub rank: Option<u32>,
    pub alpha: Option<f64>,
    pub dropout: Option<f64>,
}

fn or_auto<'de, D: Deserializer<'de>, T: DeserializeOwned>(input: D) -> Result<Option<T>, D::Error> {
    match serde_json::Value::deserialize(input)? {
        value if value == "auto" => Ok(None),
        value => {
            serde_json::from_value(value).map_err(|error| D::Error::custom(format!("{error} or \"auto\"")))
        }
    }
}

fn lora_setting<'de, D: Deserializer<'de>>(input: D) -> Result<Option<LoraSetting>, D::Error> {
    match serde_json::Value::deserialize(input)? {
        value if value == "auto" => Ok(None),
        serde_json::Value::Bool(on) => Ok(Some(LoraSetting::Switch(on))),
        value => Ok(Option::deserialize(value).map_err(D::Error::custom)?.map(LoraSetting::Adapter)),
    }
}

impl Choices {
    /// Whether the method has this setting.
    pub fn applies(field: &str, method: MethodType) -> bool {
        match field {
            "beta" => method == MethodType::Dpo,
            "quantization" => method.modality() == Modality::Text,
            "max_length" => !method.reads_pictures(),
            "resolution" | "augment" => method.reads_pictures(),
            _ => true,
        }
    }

    pub(super) fn lora_choices(&self) -> LoraChoices {
        if let Some(LoraSetting::Adapter(choices)) = &self.lora {
            choices.clone()
        } else {
            LoraChoices::default()
        }
    }

    pub(super) fn check(&self, param: &str, method: MethodType) -> Result<()> {
        let refuse =
            |field: &str, problem: &str| Err(Error::invalid_value(&format!("{param}.{field}"), problem));
        for (field, given) in [
            ("beta", self.beta.is_some()),
            ("quantization", self.quantization.is_some()),
            ("max_length", self.max_length.is_some()),
            ("resolution", self.resolution.is_some()),
            ("augment", self.augment.is_some()),
        ] {
            if given && !Self::applies(field, method) {
                return refuse(field, &format!("the method {method} has no such setting; leave it out"));
            }
        }
        self.check_ranges(param)?;
        if self.quantization.is_some() && self.adapter(method).is_none() {
            return refuse(
                "quantization",
                "a quantized base cannot be trained; use `lora`, or leave this out",
            );
        }
        if self.quantization.is_some() && self.strategy == Some(Strategy::Fsdp) {
            return refuse("strategy", "a quantized base is never sharded; leave out this or `quantization`");
        }
        // A job's own echo holds both, and sending it back must work.
        if let (Some(rate), Some(multiplier)) = (self.learning_rate, self.learning_rate_multiplier)
            && [0, u64::MAX]
                .iter()
                .all(|&steps| (self.default_rate(method, steps) * multiplier / rate - 1.0).abs() > 1e-9)
        {
            return refuse("learning_rate_multiplier", "it contradicts `learning_rate`; give one of the two");
        }
        Ok(())
    }

    fn check_ranges(&self, param: &str) -> Result<()> {
        let lora = self.lora_choices();
        for (field, value, range) in [
            ("n_epochs", self.n_epochs, 1..=1000),
            ("batch_size", self.batch_size, 1..=65_536),
            ("micro_batch_size", self.micro_batch_size, 1..=65_536),
            ("max_steps", self.max_steps, 0..=100_000_000),
            ("max_length", self.max_length, 2..=4_194_304),
            ("resolution", self.resolution, 8..=4096),
            ("eval_every_steps", self.eval_every_steps, 1..=100_000_000),
            ("early_stopping_patience", self.early_stopping_patience, 1..=1000),
            ("checkpoint_every_steps", self.checkpoint_every_steps, 1..=100_000_000),
            ("checkpoint_every_seconds", self.checkpoint_every_seconds, 1..=604_800),
            ("lora.rank", lora.rank, 1..=1024),
        ] {
            value.map_or(Ok(()), |value| within(&format!("{param}.{field}"), value, range))?;
        }
        for (field, value, most) in [
            ("learning_rate", self.learning_rate, 1.0),
            ("learning_rate_multiplier", self.learning_rate_multiplier, 1e6),
            ("beta", self.beta, 2.0),
            ("lora.alpha", lora.alpha, 65_536.0),
        ] {
            if let Some(value) = value.filter(|&value| value <= 0.0 || value > most) {
                let problem = format!("use a number above 0 and at most {most}, not {value}");
                return Err(Error::invalid_value(&format!("{param}.{field}"), problem));
            }
        }
        for (field, value) in [
            ("lora.dropout", lora.dropout),
            ("warmup_ratio", self.warmup_ratio),
            ("weight_decay", self.weight_decay),
        ] {
            if let Some(value) = value.filter(|value| !(0.0..1.0).contains(value)) {
                let problem = format!("use a number from 0 to below 1, not {value}");
                return Err(Error::invalid_value(&format!("{param}.{field}"), problem));
            }
        }
        Ok(())
    }
}

impl From<Lora> for LoraSetting {
    fn from(Lora { rank, alpha, dropout }: Lora) -> Self {
        Self::Adapter(LoraChoices { rank: Some(rank), alpha: Some(alpha), dropout: Some(dropout) })
    }
}

impl From<Hyperparameters> for Choices {
    fn from(resolved: Hyperparameters) -> Self {
        Self {
            n_epochs: Some(resolved.n_epochs),
            batch_size: Some(resolved.batch_size),
            learning_rate: Some(resolved.learning_rate),
            learning_rate_multiplier: Some(resolved.learning_rate_multiplier),
            warmup_ratio: Some(resolved.warmup_ratio),
            weight_decay: Some(resolved.weight_decay),
            max_steps: resolved.max_steps,
            eval_every_steps: resolved.eval_every_steps,
            early_stopping_patience: resolved.early_stopping_patience,
            checkpoint_every_steps: resolved.checkpoint_every_steps,
            checkpoint_every_seconds: Some(resolved.checkpoint_every_seconds),
            lora: Some(resolved.lora.map_or(LoraSetting::Switch(false), LoraSetting::from)),
            quantization: resolved.quantization,
            max_length: resolved.max_length,
            beta: resolved.beta,
            resolution: resolved.resolution,
            augment: resolved.augment,
            strategy: resolved.strategy,
            activation_checkpointing: resolved.activation_checkpointing,
            micro_batch_size: resolved.micro_batch_size,
            precision: resolved.precision,
        }
    }
}
