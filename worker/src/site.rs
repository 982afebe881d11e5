//! One cluster's folders, back ends and Pythons.

use std::{
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use tunery_protocol::{
    run_folder::Machine,
    site::{Priority, Resources},
};
use url::Url;

use crate::{
    BackendKind, Profile,
    backend::{Backend, Local, Slurm, Survey},
    cache::{Cache, Notes},
    python::{Environment, Python},
};

/// Something that an attempt needs cannot be had, and trying again will not help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unusable(pub String);

pub struct SiteConfig {
    pub hub_url: Url,
    /// Run folders, checkpoints and tokenized data. Compute nodes must see it, and `cache_dir`, at the same path.
    pub work_dir: PathBuf,
    pub cache_dir: PathBuf,
    pub profile: Profile,
}

pub struct Site {
    pub profile: Arc<Profile>,
    pub cache: Cache,
    pub hub_url: Url,
    pub work_dir: PathBuf,
    pub slurm: Option<Arc<Slurm>>,
    /// Runs processes on the worker's own machine.
    pub beside: Arc<dyn Backend>,
}

impl Site {
    pub fn open(config: SiteConfig) -> anyhow::Result<Self> {
        let (profile, work_dir) = (Arc::new(config.profile), create_private(&config.work_dir)?);
        Ok(Self {
            cache: Cache::new(config.cache_dir, profile.network.clone())?,
            hub_url: profile.network.hub_url.clone().unwrap_or(config.hub_url),
            slurm: match profile.backend {
                BackendKind::Slurm => Some(Arc::new(Slurm::connect(profile.clone(), &work_dir)?)),
                BackendKind::Local => None,
            },
            beside: Arc::new(Local::new(&profile)),
            profile,
            work_dir,
        })
    }

    /// Where training and replicas run.
    pub fn cluster(&self) -> Arc<dyn Backend> {
        self.slurm.clone().map_or(self.beside.clone(), |slurm| slurm)
    }

    pub fn prepares_on_cluster(&self) -> bool {
        self.slurm.is_some() && self.profile.slurm.prepare_partition.is_some()
    }

    pub async fn python(&self, backend: &dyn Backend, notes: Notes<'_>) -> anyhow::Result<Python> {
        let container = self.profile.slurm.container.as_ref().filter(|_| !backend.runs_children());
        match container.and_then(|container| container.python.as_ref()) {
            Some(inside) => Python::ready_made(&self.cache, inside).await,
            None => Environment::Runtime(&self.profile.python).build(&self.cache, notes).await,
        }
    }

    /// Whether this is below a folder that the admin listed, wherever links lead. It blocks.
    pub fn is_listed(roots: &[PathBuf], path: &Path) -> bool {
        let real = path.canonicalize();
        real.is_ok_and(|real| {
            roots.iter().filter_map(|root| root.canonicalize().ok()).any(|root| real.starts_with(root))
        })
    }

    pub async fn require_listed(&self, path: &str) -> anyhow::Result<PathBuf> {
        let (path, roots) = (PathBuf::from(path), self.profile.readable_folders.clone());
        let missing = Unusable(format!(
            "there is no {} that this cluster's `readable_folders` open; check the path",
            path.display()
        ));
        Ok(tokio::task::spawn_blocking(move || Self::is_listed(&roots, &path).then_some(path))
            .await?
            .ok_or(missing)?)
    }

    /// If vLLM serves language models on this cluster's GPUs: its command, and its entry in the cache.
    pub async fn vllm(&self, notes: Notes<'_>) -> anyhow::Result<Option<(PathBuf, Option<PathBuf>)>> {
        Ok(match &self.profile.serving.vllm {
            _ if !self.profile.uses_vllm() => None,
            Some(command) => Some((command.clone(), None)),
            None => {
                let python = Environment::Vllm.build(&self.cache, notes).await?;
                Some((python.executable.with_file_name("vllm"), python.managed))
            }
        })
    }

    /// What a job with these resources would train on. A request that fits nowhere is refused later.
    pub async fn machine(&self, resources: &Resources, priority: Priority) -> Machine {
        let cluster = self.cluster();
        let placed = cluster.place(resources, priority).await.ok();
        let Survey { capabilities, inventory } = cluster.survey().borrow().clone();
        let (capabilities, placed) = (capabilities.unwrap_or_default(), placed.as_ref());
        let shape = placed.and_then(|placed| self.profile.slurm.partitions.get(placed.shape?));
        let partition = inventory.partition(placed.and_then(|placed| placed.partition.as_ref()));
        let nodes = inventory.nodes.iter().filter(|node| {
            node.gpus > 0 && partition.is_some_and(|partition| node.partitions.contains(&partition.name))
        });
        let mut types: Vec<_> = nodes.clone().map(|node| node.gpu_type.clone()).collect();
        types.dedup();
        let only_type = if let [only] = &types[..] { only.clone() } else { None };
        Machine {
            nodes: resources.nodes,
            gpus_per_node: placed.map(|placed| placed.gpus_per_node).or(resources.gpus_per_node).unwrap_or(0),
            gpu_type: placed.and_then(|placed| Some(placed.gpu_type.as_ref()?.to_string())).or(only_type),
            gpu_memory_gb: shape.and_then(|shape| shape.gpu_memory_gb).or(self.profile.gpu_memory_gb),
            memory_gb: placed.and_then(|placed| placed.memory_gb),
            max_gpus_per_node: (shape.map(|shape| shape.gpus_per_node).or(capabilities.max_gpus_per_node))
                .or(nodes.map(|node| node.gpus).max()),
            max_nodes: (shape.and_then(|shape| shape.max_nodes).or(capabilities.max_nodes))
                .or(partition.map(|partition| partition.max_nodes_per_job.unwrap_or(partition.nodes))),
        }
    }
}

/// Run folders hold users' data and replicas' secrets.
pub fn create_private(work_dir: &Path) -> anyhow::Result<PathBuf> {
    let created = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(work_dir);
    created
        .and_then(|()| work_dir.canonicalize())
        .with_context(|| format!("cannot create {}", work_dir.display()))
}

pub fn text(path: &Path) -> anyhow::Result<String> {
    Ok(path.to_str().with_context(|| format!("the path {} is not UTF-8", path.display()))?.to_owned())
}
