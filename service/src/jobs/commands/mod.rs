//! Jobs that run a user's own command.

mod create;
mod inputs;
pub mod request;
mod work;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tunery_protocol::{
    command::{Distribution, EnvironmentDefinition},
    content::Sha256,
    model::BaseModel,
    site::SlurmWord,
};
use utoipa::ToSchema;

use self::request::CommandInput;
use crate::{Error, Result, clusters::Cluster};

/// The name of a code archive among the job's inputs.
const CODE: &str = "code";

/// The request, with its defaults resolved.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CommandSettings {
    pub command: String,
    pub code: Option<String>,
    /// `name@version`, or `runtime`.
    pub environment: String,
    pub inputs: BTreeMap<String, CommandInput>,
    pub outputs: Vec<SlurmWord>,
    pub env: BTreeMap<String, String>,
    /// Each variable, and the name of its secret.
    pub secrets: BTreeMap<String, String>,
    pub distribution: Option<Distribution>,
    pub stall_minutes: Option<u32>,
    pub dry_run: bool,
}

/// The stored form of a command job. Fields may be added only with a default.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CommandSpec {
    pub settings: CommandSettings,
    pub snapshot_manifest: Option<Sha256>,
    pub environment_id: Option<String>,
    definition: Option<EnvironmentDefinition>,
    /// By the input's name.
    base_models: BTreeMap<String, BaseModel>,
}

impl CommandSpec {
    /// Refuses a cluster that lacks a folder or a container runtime that the job needs.
    pub fn check_place(&self, cluster: &Cluster) -> Result<()> {
        for (name, input) in &self.settings.inputs {
            if let Some(folder) = &input.folder {
                cluster
                    .require_listed(folder, "folder_not_found")
                    .map_err(|error| error.about(&format!("inputs.{name}")))?;
            }
        }
        let Some(image) = self.definition.as_ref().and_then(|definition| definition.image.as_ref()) else {
            return Ok(());
        };
        if cluster.capabilities.as_ref().is_some_and(|offer| !offer.runs_images) {
            let problem = format!(
                "the cluster {} runs no images; use another kind of environment, or ask its admin for `slurm.container`",
                cluster.name
            );
            return Err(Error::invalid_value("environment", problem));
        }
        if image.starts_with('/') {
            cluster.require_listed(image, "image_not_found").map_err(|error| error.about("environment"))?;
        }
        Ok(())
    }
}
