//! The files through which the worker and an attempt talk. See `docs/run-folder.md`.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    content::{Artifact, RelativePath},
    fine_tune::{Hyperparameters, MethodType},
    secret::Secret,
};

pub const SPEC_VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub struct Spec {
    pub version: u32,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub nodes: u32,
    pub processes_per_node: u32,
    pub gpus_per_node: u32,
    pub cpus_per_node: u32,
    pub node_address: Option<String>,
    pub resume_from: Option<PathBuf>,
    pub task: Task,
}

#[derive(Debug, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Task {
    Prepare {
        method: MethodType,
        model_dir: PathBuf,
        training_records: PathBuf,
        validation_records: Option<PathBuf>,
        max_length: u32,
    },
    Train {
        method: MethodType,
        model_dir: PathBuf,
        base_model: ModelRevision,
        prepared_dir: PathBuf,
        seed: u32,
        hyperparameters: Hyperparameters,
    },
    Serve {
        model_dir: PathBuf,
        secret: Secret,
        idle_seconds: u32,
    },
}

impl Task {
    pub fn python_module(&self) -> &'static str {
        match self {
            Self::Prepare { .. } => "tunery_runtime.prepare",
            Self::Train { .. } => "tunery_runtime.train",
            Self::Serve { .. } => "tunery_runtime.engine",
        }
    }
}

#[derive(Debug, Serialize)]
pub struct ModelRevision {
    pub name: RelativePath,
    pub revision: RelativePath,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = AttemptEvent)]
pub enum Event {
    Metrics {
        time: f64,
        step: u32,
        #[schema(value_type = Object)]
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
    pub ended_at: f64,
    pub message: Option<String>,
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
