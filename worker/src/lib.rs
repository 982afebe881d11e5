//! One cluster: stage, submit, observe, collect. Safe to kill at any line and start again.

mod archive;
mod attempt;
mod backend;
mod base_models;
pub mod cache;
mod checkpoints;
mod client;
mod courier;
pub mod doctor;
mod download;
mod environments;
mod gate;
pub mod profile;
mod pruning;
pub mod python;
mod reconcile;
mod run_folder;
mod site;
mod spec;
mod tenancy;
mod trees;
mod tunnel;

use std::os::unix::ffi::OsStrExt;

use tokio_util::sync::CancellationToken;
use tunery_protocol::{content::Sha256, secret::Secret};
use url::Url;

pub use profile::{BackendKind, Profile};
pub use site::SiteConfig;
pub use tenancy::AlreadyRunning;

use crate::{client::Client, site::Site, tenancy::Tenancy};

pub struct ServiceAccess {
    pub url: Url,
    pub token: Secret,
}

pub struct Worker {
    site: Site,
    client: Client,
    shutdown: CancellationToken,
    tenancy: Tenancy,
}

impl Worker {
    pub fn new(
        config: SiteConfig,
        service: ServiceAccess,
        shutdown: CancellationToken,
    ) -> anyhow::Result<Self> {
        // Locked first: cron starts a worker every minute, and those that find one must not bother Slurm.
        let work_dir = site::create_private(&config.work_dir)?;
        let tenancy = Tenancy::take(work_dir.clone())?;

        // The same folder on the same host is the same worker, so a restart need not wait out its own lease.
        let host = nix::unistd::gethostname()?;
        let [folder, host] = [work_dir.as_os_str(), &host].map(|name| Sha256::of(name.as_bytes()));
        let id = format!("{}.{}", folder.short(), host.short());
        let client = Client::new(service.url, &service.token, &id, &config.profile.network)?;
        Ok(Self { site: Site::open(config)?, client, shutdown, tenancy })
    }
}
