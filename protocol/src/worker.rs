//! What a worker and the service say to each other, under `/worker/v1`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    command::{Command, EnvironmentDefinition, Input},
    content::{Artifact, Content, Sha256},
    fine_tune::{Extras, Hyperparameters, MethodType, Sample},
    model::{BaseModel, Modality, Quantization},
    run_folder::{Cause, Feed, Manifest, Outcome, StopRequest},
    secret::Secret,
    site::{Capabilities, Priority, Resources, SlurmWord},
};

/// Names the worker in every request, so that one that has lost the lease can publish nothing.
/// The name is `FOLDER.HOST`: hashes of its work folder's path and of its host's name.
pub const WORKER_HEADER: &str = "tunery-worker";

/// Which workers a service works with. Both sides ignore fields that they do not know, so an optional field
/// needs no new version unless ignoring it would change what is trained. A new variant or route does.
pub mod version {
    /// In every request of a worker. Without it, the version is the first.
    pub const HEADER: &str = "tunery-protocol";
    pub const FIRST: u32 = 1;
    pub const CURRENT: u32 = 1;
    /// The oldest that the service still serves: at least that of the release before.
    pub const OLDEST: u32 = 1;
}

/// A worker's connection, upgraded to HTTP/2 in which the service asks and the worker answers.
pub mod tunnel {
    pub const PROTOCOL: &str = "tunery-tunnel";
    /// The id of the attempt that a request is for.
    pub const REPLICA_HEADER: &str = "tunery-replica";
    pub const PING: std::time::Duration = std::time::Duration::from_secs(15);
    pub const STREAM_WINDOW: u32 = 1 << 20;
    /// Far above a stream's, so that slow clients do not hold up the others.
    pub const CONNECTION_WINDOW: u32 = 1 << 30;
}

/// The longest that the service holds a request open.
pub const SYNC_SECONDS: u64 = 10;

/// How far behind the end of a log the worker may be before it skips ahead. The whole log becomes an artifact.
pub const LIVE_LOG_BYTES: u64 = 4 << 20;

/// Error codes that a worker acts on.
pub mod codes {
    pub const LEASE_HELD: &str = "lease_held";
    /// One side needs an upgrade. Until then the worker waits, as it does for a service that is away.
    pub const INCOMPATIBLE: &str = "worker_incompatible";
    /// The attempt has ended, or the checkpoint was dropped.
    pub const NOT_WANTED: &str = "not_wanted";
    /// The hub or the bucket behind the service failed.
    pub const SOURCE_FAILED: &str = "source_failed";
    pub const OBJECT_DAMAGED: &str = "object_damaged";
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Identity {
    pub cluster: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SyncRequest {
    /// Absent until the worker has reached Slurm.
    pub capabilities: Option<Capabilities>,
    /// The last answer's `revision`. The service waits for something newer.
    pub known_revision: Option<Sha256>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SyncResponse {
    pub cluster_id: SlurmWord,
    pub revision: Sha256,
    /// Absent if the revision is the known one.
    pub desired: Option<Desired>,
}

/// Everything that should exist on the cluster.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Desired {
    pub admission: Admission,
    pub assignments: Vec<Assignment>,
    /// Those that are to be stored come in the order in which they should be.
    pub checkpoints: Vec<KeptCheckpoint>,
}

/// What every submission must respect.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Admission {
    pub maintenance: bool,
    pub excluded_nodes: Vec<SlurmWord>,
}

/// What can change about an attempt while it lives. The rest is in its [`Brief`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Assignment {
    pub attempt_id: SlurmWord,
    /// The job or deployment that this is an attempt of.
    pub owner_id: SlurmWord,
    pub prepares: bool,
    pub serves: bool,
    /// Whether its job is a command.
    pub own_code: bool,
    pub priority: Priority,
    /// Whether the service was told that it is submitted. If so it must never be submitted again.
    pub submitted: bool,
    pub stop: Option<StopRequest>,
    /// How many checkpoints users have asked it for.
    pub saves_asked: u32,
    /// Its newest checkpoint that the service has been told of.
    pub saved_step: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct KeptCheckpoint {
    pub id: String,
    pub job_id: String,
    pub attempt_id: SlurmWord,
    pub step: u32,
    /// Whether it still has to go to object storage.
    pub store: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Brief {
    pub project: SlurmWord,
    /// The id of the key that created the job.
    pub submitter: Option<SlurmWord>,
    pub resources: Resources,
    pub work: Work,
    /// A job that has is worth more than the wait for a remedy, so no refusal fails it.
    pub has_trained: bool,
    /// Newest first. It goes on from the first that is whole.
    pub resume_points: Vec<ResumePoint>,
    /// What a command's last attempt left, which this one starts with.
    pub earlier_outputs: Vec<Artifact>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ResumePoint {
    pub manifest: Manifest,
    /// The attempt that wrote it, if this cluster should still have that copy.
    pub kept_by: Option<SlurmWord>,
    pub stored: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Work {
    Prepare {
        preparation: Preparation,
        hyperparameters: Hyperparameters,
        /// What training will ask for.
        resources: Resources,
        merge_weights: bool,
        /// For a dry run: put that to the scheduler as a test.
        rehearse: bool,
    },
    Train {
        preparation: Preparation,
        seed: u32,
        hyperparameters: Hyperparameters,
        /// The tuned model that it starts from, if any.
        start_from: Vec<Artifact>,
        /// How often the job has run out of memory. Each level has smaller micro-batches.
        memory_level: u32,
        extras: Extras,
        parent_model: Option<String>,
    },
    /// A command's preparation.
    Build {
        environment: Option<EnvironmentDefinition>,
        resources: Resources,
        rehearse: bool,
    },
    Command {
        command: Command,
    },
    Serve {
        base_model: BaseModel,
        serves: Modality,
        quantization: Option<Quantization>,
        secret: Secret,
        /// A pinned replica has none.
        idle_seconds: Option<u32>,
    },
}

impl Work {
    pub fn base_models(&self) -> Vec<&BaseModel> {
        match self {
            Self::Prepare { preparation, .. } | Self::Train { preparation, .. } => {
                vec![&preparation.base_model]
            }
            Self::Serve { base_model, .. } => vec![base_model],
            Self::Build { .. } => Vec::new(),
            Self::Command { command } => (command.inputs.values())
                .filter_map(
                    |input| if let Input::Model { base_model } = input { Some(base_model) } else { None },
                )
                .collect(),
        }
    }

    pub fn environment(&self) -> Option<&EnvironmentDefinition> {
        match self {
            Self::Build { environment, .. } | Self::Command { command: Command { environment, .. } } => {
                environment.as_ref()
            }
            _ => None,
        }
    }
}

/// Everything that tokenized data depends on, so also its cache key.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Preparation {
    pub method: MethodType,
    pub base_model: BaseModel,
    pub training: Content,
    pub validation: Option<Content>,
    /// Tar files of the records' pictures.
    pub pictures: Vec<Content>,
    pub max_length: Option<u32>,
    pub resolution: Option<u32>,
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
        resumed_from_step: Option<u32>,
    },
    Pending {
        detail: String,
        expected_start: Option<f64>,
        /// Whether freeing an allocation could help it start.
        blocked: bool,
    },
    Running {
        nodes: Vec<String>,
        /// Over all nodes. An exclusive allocation has more than it asked for.
        gpus: Option<u32>,
        allocated_at: f64,
    },
    /// When Slurm will end a replica.
    Deadline {
        at: f64,
    },
    /// It has left the cluster, and its results are being uploaded.
    Collecting {
        allocation: Option<Span>,
    },
}

/// Unix seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Span {
    pub from: f64,
    pub to: f64,
}

/// The whole lines that lie between two byte offsets of a feed.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Stretch {
    pub feed: Feed,
    pub from_offset: u64,
    pub to_offset: u64,
    pub text: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Delivery {
    pub attempt_id: SlurmWord,
    pub stretches: Vec<Stretch>,
}

/// Where each delivered feed must go on. A stretch that starts elsewhere is ignored, so each line lands
/// once. There are no offsets for an attempt that has ended.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Receipt {
    pub offsets: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum UploadResult {
    Stored,
    /// The cluster's copy is gone, or differs from its manifest.
    Damaged,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Ending {
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    pub message: Option<String>,
    /// When it held its nodes, if it ever did. Time in which they booted is not part of it.
    pub allocation: Option<Span>,
    pub unhealthy_nodes: Vec<UnhealthyNode>,
    /// Already uploaded: its logs, and its outputs if `collected`.
    pub artifacts: Vec<Artifact>,
    /// Whether `artifacts` has all of the job's outputs, as this attempt left them.
    pub collected: bool,
    #[schema(value_type = Option<Object>)]
    pub preflight: Option<serde_json::Value>,
    /// The revision that preparation read, which for a folder only the worker knows.
    pub base_revision: Option<String>,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct UnhealthyNode {
    pub name: SlurmWord,
    pub reason: String,
    pub exclude_seconds: u32,
    pub drained: bool,
}

impl Ending {
    pub fn new(outcome: Outcome) -> Self {
        Self {
            outcome,
            cause: None,
            message: None,
            allocation: None,
            unhealthy_nodes: Vec::new(),
            artifacts: Vec::new(),
            collected: false,
            preflight: None,
            base_revision: None,
            samples: Vec::new(),
        }
    }

    pub fn because(outcome: Outcome, cause: impl Into<Option<Cause>>, message: impl Into<String>) -> Self {
        Self { cause: cause.into(), message: Some(message.into()), ..Self::new(outcome) }
    }
}
