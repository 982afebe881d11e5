//! The two ways to run an attempt. Both find it again by its run folder alone.

mod local;
mod slurm;

use std::{ffi::OsString, path::PathBuf, time::Duration};

use async_trait::async_trait;
use tokio::{sync::watch, time::Instant};
use tunery_protocol::{
    run_folder::Outcome,
    site::{Capabilities, Inventory, Priority, Resources, SlurmWord},
};

pub use local::Local;
pub use slurm::Slurm;

use crate::run_folder::RunFolder;

/// Begins the reason of each node that we drain.
pub const DRAIN_MARK: &str = "tunery: ";

/// What a backend has found out about its cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Survey {
    /// Absent until the cluster has answered once.
    pub capabilities: Option<Capabilities>,
    pub inventory: Inventory,
}

/// A request with the profile's defaults filled in.
#[derive(Clone, Debug)]
pub struct Placement {
    pub nodes: u32,
    pub gpus_per_node: u32,
    pub cpus_per_node: u32,
    pub gpu_type: Option<SlurmWord>,
    pub memory_gb: Option<u32>,
    pub time_limit_minutes: Option<u32>,
    pub partition: Option<SlurmWord>,
    /// An index into the profile's partitions.
    pub shape: Option<usize>,
}

/// On whose behalf an attempt runs.
#[derive(Clone, Debug, Default)]
pub struct Requester {
    pub owner_id: Option<SlurmWord>,
    pub project: Option<SlurmWord>,
    pub key_id: Option<SlurmWord>,
    pub priority: Priority,
}

pub struct Launch {
    pub job_name: String,
    pub requester: Requester,
    pub placement: Placement,
    /// The supervisor's command line.
    pub supervisor: Vec<String>,
    /// In place of the site's.
    pub image: Option<String>,
    /// What a container must see to run it.
    pub shared_folders: Vec<PathBuf>,
}

#[derive(Debug)]
pub enum SubmitError {
    Refused {
        why: String,
        ground: Ground,
    },
    /// It may have been accepted, or may be later.
    Unclear(String),
}

/// What a refusal rests on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ground {
    Nodes,
    Request,
    /// Words that we do not know, such as those of a site's own plug-in.
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub slurm_job_id: Option<String>,
    pub state: State,
    /// When its allocation began, and when that ended or will.
    pub start: Option<f64>,
    pub end: Option<f64>,
}

impl From<State> for Sighting {
    fn from(state: State) -> Self {
        Self { slurm_job_id: None, state, start: None, end: None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Pending(Wait),
    Running,
    /// Suspended by the scheduler, completing, or a state that we do not know. None of them is final.
    Lingering,
    /// Never submitted, or ended and forgotten.
    Absent,
    Ended {
        failed: bool,
    },
    /// Ended by the cluster, for this cause.
    Interrupted(Outcome),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub detail: String,
    pub expected_start: Option<f64>,
    pub outlook: Outlook,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outlook {
    /// Freeing an allocation could help it start.
    Crowded,
    Other,
    /// No amount of waiting will start it.
    Never,
}

impl State {
    pub fn is_over(&self) -> bool {
        matches!(self, Self::Absent | Self::Ended { .. } | Self::Interrupted(_))
    }
}

#[async_trait]
pub trait Backend: Send + Sync {
    fn survey(&self) -> watch::Receiver<Survey>;

    /// Waits until the cluster is known. An error says why the request can never run.
    async fn place(&self, resources: &Resources, priority: Priority) -> Result<Placement, String>;

    /// Whether attempts are the worker's own children, which a shutdown must not leave behind.
    fn runs_children(&self) -> bool;

    /// How long after an attempt ends its files may still be invisible here.
    fn file_grace(&self) -> Duration;

    fn script(&self, launch: &Launch, excluded: &[SlurmWord]) -> String;

    /// What the scheduler says to a script, without running it.
    async fn rehearse(&self, script: &str) -> Result<String, SubmitError>;

    /// Runs the script, which is also in the folder. Gives the Slurm job id, if there is one.
    async fn submit(&self, folder: &RunFolder, script: &str) -> Result<Option<String>, SubmitError>;

    /// Waits until a submission may be repeated. Those that wait share one pace, however many they are.
    async fn turn_to_retry(&self);

    /// Waits for knowledge that is no older than `since` and differs from `known`.
    async fn observe(
        &self,
        folder: &RunFolder,
        since: Instant,
        known: Option<&Sighting>,
    ) -> anyhow::Result<Sighting>;

    /// Frees the allocation. Repeating it is harmless.
    async fn kill(&self, folder: &RunFolder) -> anyhow::Result<()>;

    async fn drain(&self, node: &SlurmWord, reason: &str) -> anyhow::Result<()>;
}

/// The only variables that the worker's children inherit, besides `extra`: none of its secrets.
fn inherited(extra: &[&'static str]) -> Vec<(&'static str, OsString)> {
    let names = ["PATH", "HOME", "USER", "LOGNAME", "LD_LIBRARY_PATH"].iter().chain(extra);
    names.filter_map(|&name| Some((name, std::env::var_os(name)?))).collect()
}

/// Paths come from the profile and from the system, neither of which can hold the one unquotable byte, NUL.
fn shell_words<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    shlex::Quoter::new().allow_nul(true).join(words).expect("every word can be quoted")
}
