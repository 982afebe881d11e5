//! `tuneryd worker`: one cluster's worker, from its profile.

use std::path::PathBuf;

use anyhow::Context;
use tunery_worker::{
    AlreadyRunning, Profile, ServiceAccess, SiteConfig, Worker,
    cache::Cache,
    python::{self, Environment},
};

use crate::{
    cli::{InstallOptions, SiteOptions, WorkerOptions},
    console, signals,
};

/// What the profile says goes before flags and variables.
impl SiteOptions {
    pub fn access(&self, profile: &Profile) -> anyhow::Result<ServiceAccess> {
        let token = match &profile.token_file {
            Some(path) => {
                let text = std::fs::read_to_string(path)
                    .with_context(|| format!("cannot read {}", path.display()))?;
                text.trim().to_owned().into()
            }
            None => self.token.clone().context("set `token_file` in the profile, or TUNERY_CLUSTER_TOKEN")?,
        };
        let url =
            profile.url.clone().or(self.url.clone()).context("set `url` in the profile, or TUNERY_URL")?;
        Ok(ServiceAccess { url, token })
    }

    pub fn config(self, profile: Profile, work_dir: Option<PathBuf>) -> anyhow::Result<SiteConfig> {
        let work_dir = profile.work_dir.clone().or(work_dir);
        Ok(SiteConfig {
            hub_url: self.hub.hub_url,
            work_dir: work_dir
                .context("set `work_dir` in the profile, to a folder that compute nodes see")?,
            cache_dir: profile.cache_dir.clone().unwrap_or(self.cache.cache_dir),
            profile,
        })
    }
}

pub async fn run(options: WorkerOptions) -> anyhow::Result<()> {
    let profile = Profile::read(&options.profile)?;
    let access = options.site.access(&profile)?;
    match Worker::new(options.site.config(profile, None)?, access, signals::on_termination()?) {
        Err(error) if options.unless_running && error.is::<AlreadyRunning>() => Ok(()),
        worker => worker?.run(tokio::sync::oneshot::channel().0).await,
    }
}

pub async fn install(options: InstallOptions) -> anyhow::Result<()> {
    let profile = options.profile.as_deref().map(Profile::read).transpose()?.unwrap_or_default();
    let cache = Cache::new(profile.cache_dir.unwrap_or(options.cache.cache_dir), profile.network)?;
    let notes = |line: String| eprintln!("{line}");
    Environment::Runtime(&profile.python).build(&cache, &notes).await?;
    console::print(python::install_uv(&cache, &notes).await?.display())?;
    Ok(())
}
