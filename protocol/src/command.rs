//! A user's own command, with everything that it names resolved.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    content::{Artifact, Content, Sha256},
    model::BaseModel,
    site::SlurmWord,
};

/// The output that every command has: `./outputs`.
pub const DEFAULT_OUTPUT: &str = "outputs";

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Command {
    /// For a shell. It may hold placeholders, and so may the values of `env`.
    pub text: String,
    pub code: Option<Code>,
    /// Absent for the built-in runtime.
    pub environment: Option<EnvironmentDefinition>,
    pub inputs: BTreeMap<String, Input>,
    pub outputs: Vec<SlurmWord>,
    pub env: BTreeMap<String, String>,
    pub has_secrets: bool,
    #[serde(default, deserialize_with = "Distribution::with_any_fields")]
    pub distribution: Option<Distribution>,
    pub stall_minutes: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Code {
    Archive { content: Content },
    Snapshot { manifest: Sha256 },
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[schema(as = StagedInput)]
pub enum Input {
    File { file: Artifact },
    Archive { content: Content },
    Files { files: Vec<Artifact> },
    Model { base_model: BaseModel },
    Folder { path: String },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Distribution {
    pub r#type: DistributionType,
    /// One for each GPU unless given, and at least one.
    pub processes_per_node: Option<u32>,
}

impl Distribution {
    /// A user's unknown field is a mistake. A newer service's is not.
    fn with_any_fields<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Self>, D::Error> {
        #[derive(Deserialize)]
        struct Known {
            r#type: DistributionType,
            processes_per_node: Option<u32>,
        }
        let known = Option::<Known>::deserialize(input)?;
        Ok(known.map(|Known { r#type, processes_per_node }| Self { r#type, processes_per_node }))
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DistributionType {
    Pytorch,
}

/// Exactly one of the first five is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EnvironmentDefinition {
    /// The text of a `requirements.txt`.
    pub requirements: Option<String>,
    /// The text of a `pyproject.toml`.
    pub pyproject: Option<String>,
    /// The text of an `environment.yml`.
    pub conda: Option<String>,
    /// `docker://…`, or the path of an image on the cluster.
    pub image: Option<String>,
    /// Requirements to add to the built-in runtime.
    pub extra_packages: Option<Vec<String>>,
    /// Such as `3.11`. For `requirements` and `pyproject`.
    pub python: Option<String>,
}
