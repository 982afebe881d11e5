//! The `[slurm]` table of a profile.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, ensure};
use serde::Deserialize;
use tunery_protocol::{
    run_folder::ContainerRuntime,
    site::{Priority, Shape, SlurmWord},
};

/// The worker depends on these, so a profile can neither set nor omit them.
const RESERVED: &[&str] = &[
    "job-name",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "requeue",
    "no-requeue",
    "output",
    "error",
    "open-mode",
    "chdir",
    "export",
    "array",
    "wait",
    "wrap",
    "clusters",
    "exclude",
];
const OPTIONAL: &[&str] = &["comment", "cpus-per-task", "time", "partition", "account", "qos"];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmProfile {
    /// Goes before each Slurm command, such as `ssh login1`.
    pub prefix: String,
    pub partition: Option<SlurmWord>,
    pub partitions: Vec<PartitionProfile>,
    pub prepare_partition: Option<SlurmWord>,
    pub account: Option<SlurmWord>,
    pub account_by_project: BTreeMap<SlurmWord, SlurmWord>,
    pub qos: Option<SlurmWord>,
    pub qos_by_priority: BTreeMap<Priority, SlurmWord>,
    pub gpu_flag: GpuFlag,
    pub memory_flag: MemoryFlag,
    pub memory_gb: Option<u32>,
    pub time_limit_minutes: Option<u32>,
    pub exclude: Vec<String>,
    pub directives: Vec<String>,
    pub omit: Vec<String>,
    /// Shell lines that run before the supervisor starts.
    pub setup: Vec<String>,
    pub mpi: Option<SlurmWord>,
    pub srun_options: Vec<String>,
    pub container: Option<Container>,
    pub poll_seconds: f64,
    pub max_submitted_jobs: Option<u32>,
    /// How long the shared file system may hide a finished job's exit record.
    pub file_grace_seconds: u64,
}

impl Default for SlurmProfile {
    fn default() -> Self {
        Self {
            prefix: String::new(),
            partition: None,
            partitions: Vec::new(),
            prepare_partition: None,
            account: None,
            account_by_project: BTreeMap::new(),
            qos: None,
            qos_by_priority: BTreeMap::new(),
            gpu_flag: GpuFlag::Gres,
            memory_flag: MemoryFlag::Mem,
            memory_gb: None,
            time_limit_minutes: None,
            exclude: Vec::new(),
            directives: Vec::new(),
            omit: Vec::new(),
            setup: Vec::new(),
            mpi: None,
            srun_options: Vec::new(),
            container: None,
            poll_seconds: 5.0,
            max_submitted_jobs: None,
            file_grace_seconds: 90,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PartitionProfile {
    pub name: SlurmWord,
    pub gpu_type: Option<SlurmWord>,
    pub gpus_per_node: u32,
    pub gpu_memory_gb: Option<f64>,
    pub cpus_per_node: Option<u32>,
    pub memory_gb: Option<u32>,
    pub max_nodes: Option<u32>,
    pub max_time_minutes: Option<u32>,
    #[serde(default)]
    pub priorities: Vec<Priority>,
    pub qos: Option<SlurmWord>,
    #[serde(default)]
    pub directives: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GpuFlag {
    Gres,
    /// For sites whose gres.conf names no type.
    UntypedGres,
    GpusPerNode,
    Gpus,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemoryFlag {
    Mem,
    MemPerCpu,
    MemPerGpu,
    None,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Container {
    pub runtime: ContainerRuntime,
    /// Without it, only commands that bring an image run in a container.
    pub image: Option<String>,
    /// An interpreter inside the image that has the runtime's libraries.
    pub python: Option<PathBuf>,
    /// `SOURCE:TARGET[:FLAGS]`.
    #[serde(default)]
    pub mounts: Vec<String>,
    #[serde(default)]
    pub options: Vec<String>,
}

impl PartitionProfile {
    pub(crate) fn shape(&self) -> Shape {
        Shape {
            partition: self.name.clone(),
            gpu_type: self.gpu_type.clone(),
            gpus_per_node: self.gpus_per_node,
            cpus_per_node: self.cpus_per_node,
            memory_gb: self.memory_gb,
            max_nodes: self.max_nodes,
            max_time_minutes: self.max_time_minutes,
            priorities: self.priorities.clone(),
        }
    }
}

impl SlurmProfile {
    pub(crate) fn prefix_words(&self) -> anyhow::Result<Vec<String>> {
        shlex::split(&self.prefix).context("slurm.prefix has a quote that is not closed")
    }

    pub(super) fn check(&self) -> anyhow::Result<()> {
        let lacks_image = |container: &Container| container.python.is_some() && container.image.is_none();
        ensure!(
            !self.container.as_ref().is_some_and(lacks_image),
            "slurm.container.python needs slurm.container.image"
        );
        self.prefix_words()?;
        ensure!(
            self.partition.is_none() || self.partitions.is_empty(),
            "give slurm.partition or [[slurm.partitions]], not both: the first of the list is the default"
        );
        for name in &self.omit {
            ensure!(
                OPTIONAL.contains(&name.as_str()),
                "slurm.omit takes {}, not {name}",
                OPTIONAL.join(", ")
            );
        }
        for nodes in &self.exclude {
            ensure!(
                !nodes.is_empty() && !nodes.contains(char::is_whitespace),
                "{nodes:?} is not a list of nodes"
            );
        }
        let own_directives = self.partitions.iter().map(|partition| &partition.directives[..]);
        own_directives.chain([&[][..]]).try_for_each(|own| self.check_directives(own))
    }

    fn check_directives(&self, of_partition: &[String]) -> anyhow::Result<()> {
        let mut memory_flags = 0;
        for directive in self.directives.iter().chain(of_partition) {
            ensure!(!directive.contains(char::is_control), "the directive {directive:?} must be one line");
            let name = directive.strip_prefix("--").and_then(|rest| rest.split(['=', ' ']).next());
            let name = name.with_context(|| format!("write the directive {directive} in its long form"))?;
            ensure!(!RESERVED.contains(&name), "the worker decides --{name}; remove it from the directives");
            if ["mem", "mem-per-cpu", "mem-per-gpu"].contains(&name) {
                memory_flags += 1;
                ensure!(
                    self.memory_flag == MemoryFlag::None,
                    "with {directive}, set slurm.memory_flag to \"none\""
                );
                ensure!(memory_flags == 1, "Slurm takes only one memory flag; remove {directive}");
            }
        }
        Ok(())
    }
}
