//! The two ways to run an attempt. Both find it again by its run folder alone.

mod local;
mod slurm;

use std::{ffi::OsString, time::Duration};

use async_trait::async_trait;
use tokio::time::Instant;
use tunery_protocol::{fine_tune::Resources, run_folder::Outcome, worker::Capabilities};

pub use local::Local;
pub use slurm::Slurm;

use crate::run_folder::RunFolder;

pub struct Launch<'a> {
    pub folder: &'a RunFolder,
    /// The job or deployment, for whoever reads the cluster's queue.
    pub owner_id: &'a str,
    pub resources: &'a Resources,
    pub gpus_per_node: u32,
    pub cpus_per_node: u32,
    /// The supervisor's command line, quoted for the shell.
    pub supervisor: String,
}

#[derive(Debug)]
pub enum SubmitError {
    /// It can never run as asked.
    Refused(String),
    /// It may have been accepted, or may be later.
    Unclear(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub slurm_job_id: Option<String>,
    pub state: State,
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    /// Nothing fresh is known. This never means that the attempt has ended.
    Unknown,
    Pending {
        detail: String,
        blocked: bool,
    },
    Running,
    /// Never submitted, or ended and forgotten.
    Absent,
    Ended {
        failed: bool,
    },
    /// Ended by the cluster, for this cause.
    Interrupted(Outcome),
}

impl State {
    pub fn is_over(&self) -> bool {
        matches!(self, Self::Absent | Self::Ended { .. } | Self::Interrupted(_))
    }
}

#[async_trait]
pub trait Backend: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    fn default_cpus(&self, gpus_per_node: u32) -> u32;

    /// Whether attempts are the worker's own children, which a shutdown must not leave behind.
    fn runs_children(&self) -> bool;

    /// How long after an attempt ends its files may still be invisible here.
    fn file_grace(&self) -> Duration;

    fn script(&self, launch: &Launch) -> String;

    /// Runs the folder's script. Gives the Slurm job id, if there is one.
    async fn submit(&self, folder: &RunFolder) -> Result<Option<String>, SubmitError>;

    /// Returns at once, with knowledge no older than `since`.
    async fn observe(&self, folder: &RunFolder, since: Instant) -> anyhow::Result<Sighting>;

    /// Frees the allocation. Repeating it is harmless.
    async fn kill(&self, folder: &RunFolder) -> anyhow::Result<()>;
}

/// The only variables that the worker's children inherit, besides `extra`: none of its secrets.
fn inherited(extra: &[&'static str]) -> Vec<(&'static str, OsString)> {
    let names = ["PATH", "HOME", "USER", "LOGNAME", "LD_LIBRARY_PATH"].iter().chain(extra);
    names.filter_map(|&name| Some((name, std::env::var_os(name)?))).collect()
}
