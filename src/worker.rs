//! `tuneryd worker`: one cluster's worker, from its profile.

use anyhow::Context;
use tunery_worker::{
    Config, Profile, Worker,
    cache::Cache,
    python::{self, Environment},
};

use crate::{
    cli::{CacheOptions, WorkerOptions},
    signals,
};

pub async fn run(options: WorkerOptions) -> anyhow::Result<()> {
    let profile = Profile::read(&options.profile)?;
    let token = match &profile.token_file {
        Some(path) => {
            let text =
                std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
            text.trim().to_owned().into()
        }
        None => options.token.context("set `token_file` in the profile, or TUNERY_CLUSTER_TOKEN")?,
    };
    let config = Config {
        service_url: profile
            .url
            .clone()
            .or(options.url)
            .context("set `url` in the profile, or TUNERY_URL")?,
        token,
        hub_url: options.hub.hub_url,
        work_dir: profile
            .work_dir
            .clone()
            .context("set `work_dir` in the profile, to a folder that compute nodes see")?,
        cache_dir: profile.cache_dir.clone().unwrap_or(options.cache.cache_dir),
        profile,
    };
    let (connected, _) = tokio::sync::oneshot::channel();
    Worker::new(config, signals::on_termination()?).await?.run(connected).await
}

pub async fn install(options: CacheOptions) -> anyhow::Result<()> {
    let (cache, notes) = (Cache::new(options.cache_dir)?, |line: String| eprintln!("{line}"));
    Environment::Runtime.build(&cache, &notes).await?;
    println!("{}", python::install_uv(&cache, &notes).await?.display());
    Ok(())
}
