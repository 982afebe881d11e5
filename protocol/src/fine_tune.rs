//! A fine-tune with every default resolved.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::content::{RelativePath, Sha256};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MethodType {
    #[default]
    Supervised,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Hyperparameters {
    pub n_epochs: u32,
    /// Examples per optimizer step, over all ranks.
    pub batch_size: u32,
    pub learning_rate: f64,
    pub learning_rate_multiplier: f64,
    pub max_steps: Option<u32>,
    pub max_length: u32,
    pub checkpoint_every_steps: Option<u32>,
    pub lora: Lora,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Lora {
    pub rank: u32,
    pub alpha: f64,
    pub dropout: f64,
}

/// A model on the hub, pinned to one commit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct BaseModel {
    pub name: RelativePath,
    pub revision: RelativePath,
    pub files: Vec<HubFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HubFile {
    pub path: RelativePath,
    /// The hub publishes this for large files only.
    pub sha256: Option<Sha256>,
}

/// What one attempt asks of its cluster. What is absent is left to the cluster's profile.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Resources {
    pub nodes: u32,
    pub gpus_per_node: Option<u32>,
    pub partition: Option<SlurmWord>,
    pub gpu_type: Option<SlurmWord>,
    pub cpus_per_node: Option<u32>,
    pub memory_gb: Option<u32>,
    pub time_limit_minutes: Option<u32>,
}

impl Resources {
    pub fn one_node(gpus: u32) -> Self {
        Self {
            nodes: 1,
            gpus_per_node: Some(gpus),
            partition: None,
            gpu_type: None,
            cpus_per_node: None,
            memory_gb: None,
            time_limit_minutes: None,
        }
    }
}

/// A name that is safe inside an `#SBATCH` line: the only form in which users' text gets there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String")]
pub struct SlurmWord(String);

impl TryFrom<String> for SlurmWord {
    type Error = &'static str;

    fn try_from(word: String) -> Result<Self, Self::Error> {
        if is_plain_name(&word) { Ok(Self(word)) } else { Err(PLAIN_NAME_RULE) }
    }
}

impl std::fmt::Display for SlurmWord {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

pub const PLAIN_NAME_RULE: &str =
    "use 1 to 64 letters, digits, dots, dashes and underscores, starting with a letter or a digit";

pub fn is_plain_name(name: &str) -> bool {
    name.len() <= 64
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}
