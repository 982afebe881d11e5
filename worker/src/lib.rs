//! One cluster: stage, submit, observe, collect. Safe to kill at any line and start again.

mod attempt;
mod backend;
pub mod cache;
mod client;
mod download;
mod profile;
pub mod python;
mod reconcile;
mod run_folder;

use std::{
    fs::File,
    os::unix::{ffi::OsStrExt, fs::DirBuilderExt},
    path::PathBuf,
    sync::Arc,
};

use anyhow::Context;
use tokio_util::sync::CancellationToken;
use tunery_protocol::{content::Sha256, secret::Secret};
use url::Url;

pub use profile::{BackendKind, Profile};

use crate::{backend::Backend, cache::Cache, client::Client};

pub struct Config {
    pub service_url: Url,
    pub token: Secret,
    pub hub_url: Url,
    /// Run folders and tokenized data. Compute nodes must see it, and `cache_dir`, at the same path.
    pub work_dir: PathBuf,
    pub cache_dir: PathBuf,
    pub profile: Profile,
}

pub struct Worker {
    client: Client,
    cache: Cache,
    hub_url: Url,
    work_dir: PathBuf,
    profile: Profile,
    /// Where training and replicas run.
    cluster: Arc<dyn Backend>,
    /// Where preparation runs.
    beside: Arc<dyn Backend>,
    shutdown: CancellationToken,
    _only_worker_here: File,
}

impl Worker {
    pub async fn new(config: Config, shutdown: CancellationToken) -> anyhow::Result<Self> {
        // Run folders hold users' data and replicas' secrets.
        (std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&config.work_dir))
            .with_context(|| format!("cannot create {}", config.work_dir.display()))?;
        let work_dir = config.work_dir.canonicalize()?;
        let lock = File::create(work_dir.join("worker.lock"))?;
        lock.try_lock().with_context(|| format!("another worker is using {}", work_dir.display()))?;

        // The same folder on the same host is the same worker, so a restart need not wait out its own lease.
        let host = nix::unistd::gethostname()?;
        let [folder, host] = [work_dir.as_os_str(), &host].map(|name| Sha256::of(name.as_bytes()));
        let id = format!("{}.{}", folder.short(), host.short());
        let beside: Arc<dyn Backend> = Arc::new(backend::Local::new());
        Ok(Self {
            client: Client::new(config.service_url, &config.token, &id)?,
            cache: Cache::new(config.cache_dir)?,
            cluster: match config.profile.backend {
                BackendKind::Local => beside.clone(),
                BackendKind::Slurm => Arc::new(backend::Slurm::connect(config.profile.slurm.clone()).await?),
            },
            beside,
            hub_url: config.hub_url,
            work_dir,
            profile: config.profile,
            shutdown,
            _only_worker_here: lock,
        })
    }
}
