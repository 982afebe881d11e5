//! What a worker and the service say to each other, under `/worker/v1`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    content::{Artifact, Content, Sha256},
    fine_tune::{BaseModel, Hyperparameters, MethodType, Resources},
    run_folder::{Event, Manifest, Outcome, StopRequest},
    secret::Secret,
};

/// Names the worker in every request, so that one that has lost the lease can publish nothing.
/// The name is `FOLDER.HOST`: hashes of its work folder's path and of its host's name.
pub const WORKER_HEADER: &str = "tunery-worker";

/// The longest that the service holds a sync open.
pub const SYNC_SECONDS: u64 = 10;

/// Error codes that a worker acts on.
pub mod codes {
    pub const LEASE_HELD: &str = "lease_held";
    pub const ATTEMPT_OVER: &str = "attempt_over";
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SyncRequest {
    pub capabilities: Capabilities,
    /// The last answer's `revision`. The service waits for something newer.
    pub known_revision: Option<Sha256>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Capabilities {
    pub default_gpus_per_node: u32,
    pub max_nodes: Option<u32>,
    pub max_gpus_per_node: Option<u32>,
    /// How many jobs may train at once. Without it, the cluster's scheduler decides.
    pub max_running_jobs: Option<u32>,
    /// Whether attempts use the same GPUs, with no scheduler to keep them apart.
    pub shares_gpus: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SyncResponse {
    pub cluster_id: String,
    pub revision: Sha256,
    /// Everything that should exist on the cluster.
    pub assignments: Vec<Assignment>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Assignment {
    pub attempt_id: String,
    /// The job or deployment that this is an attempt of.
    pub owner_id: String,
    /// Whether the service was told that it is submitted. If so it must never be submitted again.
    pub submitted: bool,
    pub stop: Option<StopRequest>,
    pub resources: Resources,
    pub work: Work,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Work {
    Prepare(Preparation),
    Train {
        preparation: Preparation,
        seed: u32,
        hyperparameters: Hyperparameters,
        resume_from: Option<Manifest>,
    },
    Serve {
        base_model: BaseModel,
        secret: Secret,
        idle_seconds: u32,
    },
}

/// Everything that tokenized data depends on, so also its cache key.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Preparation {
    pub method: MethodType,
    pub base_model: BaseModel,
    pub training: Content,
    pub validation: Option<Content>,
    pub max_length: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "phase", rename_all = "snake_case")]
pub enum Progress {
    Staging {
        detail: String,
    },
    Submitted {
        slurm_job_id: Option<String>,
        script: String,
    },
    Pending {
        detail: String,
        /// Whether freeing an allocation could help it start.
        blocked: bool,
    },
    Running {
        nodes: Vec<String>,
    },
}

/// The events that lie between two byte offsets of the attempt's event file.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct EventBatch {
    pub from_offset: u64,
    pub to_offset: u64,
    pub events: Vec<Event>,
}

/// Where the next batch must start. A batch that starts elsewhere is ignored, so each event lands once.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct EventOffset {
    pub offset: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Ending {
    pub outcome: Outcome,
    pub message: Option<String>,
    /// Already uploaded. Logs always; results only when the attempt completed.
    pub artifacts: Vec<Artifact>,
    #[schema(value_type = Option<Object>)]
    pub preflight: Option<serde_json::Value>,
}

impl Ending {
    pub fn new(outcome: Outcome, message: Option<String>) -> Self {
        Self { outcome, message, artifacts: Vec::new(), preflight: None }
    }
}
