//! A site's profile: one TOML file. `docs/profile.md` describes each key.

mod slurm;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, ensure};
use serde::Deserialize;
use tunery_protocol::{
    run_folder::{Health, Watchdog},
    site::{Capabilities, Capacity},
};
use url::Url;

pub use self::slurm::{Container, GpuFlag, MemoryFlag, PartitionProfile, SlurmProfile};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub url: Option<Url>,
    pub token_file: Option<PathBuf>,
    pub backend: BackendKind,
    pub work_dir: Option<PathBuf>,
    pub cache_dir: Option<PathBuf>,
    pub readable_folders: Vec<PathBuf>,
    /// May hold `$VARIABLES`, which the node expands.
    pub node_scratch: Option<String>,
    pub node_address: Option<String>,
    pub default_gpus_per_node: Option<u32>,
    pub default_cpus_per_node: Option<u32>,
    /// Of one GPU, for the memory estimate, where a partition does not say.
    pub gpu_memory_gb: Option<f64>,
    /// GPUs are requested and ranks counted as usual, but the ranks compute on CPU.
    pub pretend_gpus: bool,
    pub max_preparations: Option<u32>,
    pub telemetry_seconds: Option<f64>,
    pub env: BTreeMap<String, String>,
    pub capacity: CapacityProfile,
    pub checkpoints: CheckpointProfile,
    pub network: Network,
    pub python: PythonProfile,
    pub serving: Serving,
    pub health: Option<Health>,
    pub unhealthy_nodes: UnhealthyNodes,
    pub watchdog: Watchdog,
    pub retention: Retention,
    pub slurm: SlurmProfile,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendKind {
    #[default]
    Slurm,
    Local,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CapacityProfile {
    pub jobs: Option<u32>,
    pub gpus: Option<u32>,
    pub min_run_seconds: Option<u32>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CheckpointProfile {
    pub upload_mb_per_second: Option<f64>,
    pub suspend_margin_seconds: u32,
    /// How long a command gets to suspend before it is killed. One that never asks would go on for ever.
    pub command_grace_seconds: u32,
}

impl Default for CheckpointProfile {
    fn default() -> Self {
        Self { upload_mb_per_second: None, suspend_margin_seconds: 180, command_grace_seconds: 600 }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub proxy: Option<Url>,
    pub no_proxy: Vec<String>,
    pub ca_file: Option<PathBuf>,
    pub package_index: Option<Url>,
    pub hub_url: Option<Url>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PythonProfile {
    pub executable: Option<PathBuf>,
    pub torch: TorchBuild,
    pub torch_index: Option<Url>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TorchBuild {
    #[default]
    Cuda13,
    Cuda12,
    Cpu,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Serving {
    /// For language models on GPUs.
    pub engine: Option<Engine>,
    /// A ready-made `vllm` command.
    pub vllm: Option<PathBuf>,
    pub max_lora_rank: u32,
    pub max_adapters: u32,
    pub max_requests: u32,
}

impl Default for Serving {
    fn default() -> Self {
        Self { engine: None, vllm: None, max_lora_rank: 128, max_adapters: 16, max_requests: 64 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Engine {
    Vllm,
    Builtin,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UnhealthyNodes {
    pub exclude_minutes: f64,
    pub drain: bool,
    pub max_drained: u32,
}

impl Default for UnhealthyNodes {
    fn default() -> Self {
        Self { exclude_minutes: 60.0, drain: false, max_drained: 4 }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub run_folder_hours: f64,
    pub prepared_days: f64,
    pub cache_days: f64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { run_folder_hours: 0.0, prepared_days: 7.0, cache_days: 30.0 }
    }
}

impl Profile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || Self::parse(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("cannot use the profile {}", path.display()))
    }

    pub(crate) fn parse(text: &str) -> anyhow::Result<Self> {
        let profile: Self = toml::from_str(text)?;
        profile.check().and_then(|()| profile.slurm.check()).map(|()| profile)
    }

    fn check(&self) -> anyhow::Result<()> {
        let Self { retention, capacity, .. } = self;
        let count = |count: Option<u32>| count.map(f64::from);
        for (key, value, range) in [
            ("slurm.poll_seconds", Some(self.slurm.poll_seconds), 0.1..=3600.0),
            ("slurm.max_submitted_jobs", count(self.slurm.max_submitted_jobs), 1.0..=1e6),
            ("max_preparations", count(self.max_preparations), 1.0..=1000.0),
            ("default_cpus_per_node", count(self.default_cpus_per_node), 1.0..=4096.0),
            ("default_gpus_per_node", count(self.default_gpus_per_node), 0.0..=64.0),
            ("gpu_memory_gb", self.gpu_memory_gb, 1e-6..=1e6),
            ("serving.max_lora_rank", count(Some(self.serving.max_lora_rank)), 1.0..=512.0),
            ("serving.max_adapters", count(Some(self.serving.max_adapters)), 1.0..=10_000.0),
            ("serving.max_requests", count(Some(self.serving.max_requests)), 1.0..=4096.0),
            ("telemetry_seconds", self.telemetry_seconds, 0.0..=3600.0),
            ("capacity.jobs", count(capacity.jobs), 1.0..=1e6),
            ("checkpoints.upload_mb_per_second", self.checkpoints.upload_mb_per_second, 0.001..=1e6),
            ("unhealthy_nodes.exclude_minutes", Some(self.unhealthy_nodes.exclude_minutes), 0.1..=1e6),
            ("retention.run_folder_hours", Some(retention.run_folder_hours), 0.0..=1e6),
            ("retention.prepared_days", Some(retention.prepared_days), 0.0..=1e6),
            ("retention.cache_days", Some(retention.cache_days), 0.0..=1e6),
        ] {
            let (least, most) = (range.start(), range.end());
            ensure!(value.is_none_or(|value| range.contains(&value)), "{key} must be {least} to {most}");
        }
        let single = [&self.work_dir, &self.cache_dir, &self.python.executable, &self.serving.vllm]
            .into_iter()
            .flatten();
        for path in single.chain(&self.readable_folders) {
            ensure!(path.is_absolute(), "{} must be an absolute path, written out in full", path.display());
        }
        let unsafe_in_quotes = |text: &String| text.contains(['"', '`', '\\', '\n', ',', ':']);
        ensure!(
            !self.node_scratch.as_ref().is_some_and(unsafe_in_quotes),
            "node_scratch must be a plain path"
        );
        for name in self.env.keys() {
            ensure!(!name.is_empty() && !name.contains('='), "{name:?} in [env] is not a variable's name");
        }
        Ok(())
    }

    pub(crate) fn telemetry_seconds(&self) -> f64 {
        self.telemetry_seconds.unwrap_or(10.0)
    }

    /// How long a training job's nodes may write nothing at all. Only telemetry makes them write all along.
    pub(crate) fn longest_silence(&self) -> Option<Duration> {
        let (Watchdog { start_seconds, stall_seconds }, sampling) = (self.watchdog, self.telemetry_seconds());
        let seconds = f64::from(start_seconds) + f64::from(stall_seconds) + sampling;
        (stall_seconds > 0 && sampling > 0.0).then(|| Duration::from_secs_f64(seconds))
    }

    /// The locked vLLM needs real GPUs with CUDA 13, and runs outside any image that brings its own Python.
    pub(crate) fn uses_vllm(&self) -> bool {
        let own_python = self.python.executable.is_some()
            || self.slurm.container.as_ref().is_some_and(|container| container.python.is_some());
        let can_install = !self.pretend_gpus && self.python.torch == TorchBuild::Cuda13 && !own_python;
        self.serving
            .engine
            .map_or(self.serving.vllm.is_some() || can_install, |engine| engine == Engine::Vllm)
    }

    /// What the profile says goes before what a backend found.
    pub(crate) fn amend(&self, found: Capabilities) -> Capabilities {
        let default_gpus_per_node = self.default_gpus_per_node.unwrap_or(found.default_gpus_per_node);
        let has_gpus =
            default_gpus_per_node.max(found.default_gpus_per_node) > 0 || self.serving.vllm.is_some();
        Capabilities {
            default_gpus_per_node,
            max_lora_rank: (has_gpus && self.uses_vllm()).then_some(self.serving.max_lora_rank),
            capacity: Capacity {
                jobs: self.capacity.jobs.or(found.capacity.jobs),
                gpus: self.capacity.gpus,
                min_run_seconds: self.capacity.min_run_seconds.unwrap_or(found.capacity.min_run_seconds),
            },
            rations_uploads: self.checkpoints.upload_mb_per_second.is_some(),
            runs_images: self.backend == BackendKind::Slurm && self.slurm.container.is_some(),
            readable_folders: self.readable_folders.iter().map(|path| path.display().to_string()).collect(),
            ..found
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_named() {
        for (text, named) in [
            ("workdir = '/x'", "workdir"),
            ("work_dir = '~/tunery'", "absolute"),
            ("[health]\nchecks = ['gpu']", "gpu"),
            ("retention.cache_days = nan", "retention.cache_days"),
            ("slurm.account = 'a b'", "letters"),
            ("slurm.directives = ['--requeue']", "--requeue"),
            ("slurm.directives = ['-J mine']", "long form"),
            ("slurm.directives = [\"--exclusive\\nrm x\"]", "one line"),
            ("slurm.directives = ['--mem-per-gpu=8G']", "memory_flag"),
            ("slurm.memory_flag = 'none'\nslurm.directives = ['--mem=0', '--mem-per-cpu=1G']", "one memory"),
            ("slurm.omit = ['job-name']", "job-name"),
            ("slurm.prefix = 'ssh \"login'", "quote"),
        ] {
            let error = format!("{:#}", Profile::parse(text).unwrap_err());
            assert!(error.contains(named), "{text}: {error}");
        }
    }
}
