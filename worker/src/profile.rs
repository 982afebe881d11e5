//! A site's profile: one TOML file. `docs/clusters.md` describes each key.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::Deserialize;
use tunery_protocol::fine_tune::SlurmWord;
use url::Url;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub url: Option<Url>,
    pub token_file: Option<PathBuf>,
    pub backend: BackendKind,
    pub work_dir: Option<PathBuf>,
    pub cache_dir: Option<PathBuf>,
    pub node_address: Option<String>,
    pub default_gpus_per_node: Option<u32>,
    pub default_cpus_per_node: Option<u32>,
    /// GPUs are requested and ranks counted as usual, but the ranks compute on CPU.
    pub pretend_gpus: bool,
    pub max_running_jobs: Option<u32>,
    pub slurm: SlurmProfile,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendKind {
    #[default]
    Slurm,
    Local,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmProfile {
    pub partition: Option<SlurmWord>,
    pub account: Option<SlurmWord>,
    pub qos: Option<SlurmWord>,
    pub memory_gb: Option<u32>,
    pub time_limit_minutes: Option<u32>,
    /// Shell lines that run before the supervisor starts.
    pub setup: Vec<String>,
    pub poll_seconds: f64,
    /// How long the shared file system may hide a finished job's exit record.
    pub file_grace_seconds: u64,
}

impl Default for SlurmProfile {
    fn default() -> Self {
        Self {
            partition: None,
            account: None,
            qos: None,
            memory_gb: None,
            time_limit_minutes: None,
            setup: Vec::new(),
            poll_seconds: 5.0,
            file_grace_seconds: 90,
        }
    }
}

impl Profile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let about = || format!("cannot use the profile {}", path.display());
        let profile: Self =
            toml::from_str(&std::fs::read_to_string(path).with_context(about)?).with_context(about)?;
        ensure!(
            (0.1..=3600.0).contains(&profile.slurm.poll_seconds),
            "{}: poll_seconds must be 0.1 to 3600",
            about()
        );
        Ok(profile)
    }

    pub fn local() -> Self {
        Self { backend: BackendKind::Local, ..Self::default() }
    }
}
