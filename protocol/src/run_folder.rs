//! The files through which the worker and an attempt talk. See `docs/run-folder.md`.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    command::EnvironmentDefinition,
    content::{Artifact, Sha256},
    fine_tune::{Extras, Hyperparameters, MethodType},
    model::{Modality, Quantization},
    secret::Secret,
    site::SlurmWord,
};

pub const SPEC_VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub struct Spec {
    pub version: u32,
    pub command: Vec<String>,
    pub python: String,
    pub env: BTreeMap<String, String>,
    pub nodes: u32,
    pub processes_per_node: u32,
    pub gpus_per_node: u32,
    pub cpus_per_node: u32,
    pub node_address: Option<String>,
    pub resume_from: Option<PathBuf>,
    pub scratch_dir: Option<String>,
    pub time_limit_seconds: Option<u64>,
    pub suspend_margin_seconds: u32,
    pub telemetry_seconds: f64,
    pub watchdog: Option<Watchdog>,
    pub health: Option<Health>,
    pub task: Task,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Watchdog {
    /// How long loading, or saving, may show no progress.
    pub start_seconds: u32,
    pub stall_seconds: u32,
}

impl Default for Watchdog {
    fn default() -> Self {
        Self { start_seconds: 1800, stall_seconds: 600 }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    pub checks: Vec<HealthCheck>,
    pub min_scratch_gb: f64,
    pub infiniband_ports: Option<u32>,
    pub infiniband_gbps: Option<u32>,
    pub script: Option<String>,
    pub timeout_seconds: u32,
    pub all_reduce_gb_per_second: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HealthCheck {
    Gpus,
    Ecc,
    Xid,
    Nvlink,
    Infiniband,
    Scratch,
}

impl Default for Health {
    fn default() -> Self {
        use HealthCheck::*;
        Self {
            checks: vec![Gpus, Ecc, Xid, Nvlink, Infiniband, Scratch],
            min_scratch_gb: 1.0,
            infiniband_ports: None,
            infiniband_gbps: None,
            script: None,
            timeout_seconds: 60,
            all_reduce_gb_per_second: None,
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Task {
    Prepare {
        method: MethodType,
        model_dir: PathBuf,
        training_records: Option<PathBuf>,
        validation_records: Option<PathBuf>,
        images: Vec<PathBuf>,
        /// The same data from an earlier job. Only the preflight is then worked out.
        prepared_dir: Option<PathBuf>,
        hyperparameters: Hyperparameters,
        machine: Machine,
        merge_weights: bool,
    },
    Train {
        method: MethodType,
        model_dir: PathBuf,
        base_model: ModelRevision,
        prepared_dir: PathBuf,
        seed: u32,
        hyperparameters: Hyperparameters,
        machine: Machine,
        start_from: Option<PathBuf>,
        memory_level: u32,
        #[serde(flatten)]
        extras: Extras,
        provenance: Provenance,
    },
    Serve {
        serves: Modality,
        model_dir: PathBuf,
        quantization: Option<Quantization>,
        secret: Secret,
        idle_seconds: Option<u32>,
        max_adapters: u32,
        max_requests: u32,
        max_lora_rank: u32,
        vllm: Option<PathBuf>,
    },
    Probe {
        folders: Vec<PathBuf>,
    },
    Build {
        definition: EnvironmentDefinition,
        folder: PathBuf,
        uv: PathBuf,
        conda_cache: PathBuf,
        runtime_python: Option<PathBuf>,
        container_runtime: Option<ContainerRuntime>,
    },
    Command {
        working_dir: PathBuf,
        environment_dir: Option<PathBuf>,
        env: BTreeMap<String, String>,
        secrets_file: Option<PathBuf>,
        distributed: bool,
    },
}

impl Task {
    /// A user's command has none.
    pub fn python_module(&self) -> Option<&'static str> {
        match self {
            Self::Prepare { .. } => Some("tunery_runtime.prepare"),
            Self::Train { .. } => Some("tunery_runtime.train"),
            Self::Serve { .. } => Some("tunery_runtime.engine"),
            Self::Probe { .. } => Some("tunery_runtime.probe"),
            Self::Build { .. } => Some("tunery_runtime.environments"),
            Self::Command { .. } => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ContainerRuntime {
    Pyxis,
    Apptainer,
}

#[derive(Debug, Serialize)]
pub struct ModelRevision {
    pub name: String,
    pub revision: String,
}

/// What training runs on, as far as the profile tells.
#[derive(Debug, Serialize)]
pub struct Machine {
    pub nodes: u32,
    pub gpus_per_node: u32,
    pub gpu_type: Option<String>,
    pub gpu_memory_gb: Option<f64>,
    pub memory_gb: Option<u32>,
    pub max_gpus_per_node: Option<u32>,
    pub max_nodes: Option<u32>,
}

/// For the model card.
#[derive(Debug, Serialize)]
pub struct Provenance {
    pub parent_model: Option<String>,
    pub training_sha256: Sha256,
    pub validation_sha256: Option<Sha256>,
}

/// How an attempt is asked to stop. A cancel outranks a suspend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[cfg_attr(feature = "sql", derive(sqlx::Type), sqlx(type_name = "text", rename_all = "snake_case"))]
#[serde(rename_all = "snake_case")]
pub enum StopRequest {
    Suspend,
    Cancel,
}

pub type Metrics = serde_json::Map<String, serde_json::Value>;

/// One of the append-only files, which reach the service by byte offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Feed {
    Events,
    LaunchLog,
    Log { node: u32 },
    Telemetry { node: u32 },
}

impl Feed {
    pub fn path(self) -> String {
        match self {
            Self::Events => "events.jsonl".into(),
            Self::LaunchLog => "logs/launch.log".into(),
            Self::Log { node } => format!("logs/node-{node}.log"),
            Self::Telemetry { node } => format!("telemetry/node-{node}.jsonl"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Event {
    Metrics {
        time: f64,
        step: u32,
        values: Metrics,
    },
    Message {
        time: f64,
        level: Level,
        message: String,
    },
    Listening {
        address: String,
    },
    /// Loading is over.
    Training {
        time: f64,
    },
    /// Training stood still for `seconds` to save a checkpoint.
    Saved {
        seconds: f64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[cfg_attr(feature = "sql", derive(sqlx::Type), sqlx(type_name = "text", rename_all = "snake_case"))]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Info,
    Warn,
    Error,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Manifest {
    pub step: u32,
    #[serde(default)]
    pub life_state: i64,
    #[serde(default)]
    #[schema(value_type = Object)]
    pub metrics: Metrics,
    pub files: Vec<Artifact>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ExitRecord {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    /// Absent where the host's name is not one that Slurm could have given.
    #[serde(default, deserialize_with = "plain_name")]
    pub node: Option<SlurmWord>,
    /// Some of the outputs that the node saw, and the newest checkpoint that was still to be taken.
    #[serde(default)]
    pub outputs: Vec<String>,
    pub checkpoint: Option<u32>,
    pub ended_at: f64,
    pub message: Option<String>,
}

fn plain_name<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<SlurmWord>, D::Error> {
    Ok(Option::<String>::deserialize(input)?.and_then(|name| name.try_into().ok()))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[cfg_attr(feature = "sql", derive(sqlx::Type), sqlx(type_name = "text", rename_all = "snake_case"))]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Completed,
    Suspended,
    Preempted,
    TimeLimit,
    NodeFailure,
    OutOfMemory,
    Lost,
    Error,
    Cancelled,
}

/// What lay behind an outcome, where the outcome alone does not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[cfg_attr(feature = "sql", derive(sqlx::Type), sqlx(type_name = "text", rename_all = "snake_case"))]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Pause,
    Priority,
    Budget,
    UnhealthyNode,
    Hung,
    Killed,
    /// A node only lost touch with another.
    Peer,
    DiskFull,
    /// Files that it needed vanished from the cluster.
    Purged,
    /// It failed before a supervisor started.
    Launch,
    /// Slurm will never run it as asked.
    Refused,
}
