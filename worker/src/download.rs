//! Saving a download: verified, and whole or not at all.

use std::{path::Path, time::Duration};

use anyhow::{Context, ensure};
use tokio::io::AsyncWriteExt;
use tunery_protocol::content::{Hasher, Sha256};
use url::{Host, Url};

const STALL_LIMIT: Duration = Duration::from_secs(300);
const PROGRESS_STEP_BYTES: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{name} arrived with the wrong SHA-256, {received}")]
pub struct WrongHash {
    name: String,
    received: Sha256,
}

/// Receives sentences on how long work is going.
pub type Notes<'a> = &'a (dyn Fn(String) + Sync);

/// Honours the site's proxy variables, except towards this machine.
pub fn client_for(url: &Url) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder().connect_timeout(Duration::from_secs(15));
    match url.host() {
        Some(Host::Ipv4(address)) if address.is_loopback() => builder.no_proxy(),
        Some(Host::Ipv6(address)) if address.is_loopback() => builder.no_proxy(),
        Some(Host::Domain("localhost")) => builder.no_proxy(),
        _ => builder,
    }
}

pub async fn fetch(url: Url, to: &Path, sha256: Option<&Sha256>, notes: Notes<'_>) -> anyhow::Result<()> {
    let response = client_for(&url).read_timeout(STALL_LIMIT).build()?.get(url).send().await?;
    save(response.error_for_status()?, to, sha256, notes).await
}

pub async fn save(
    mut response: reqwest::Response,
    to: &Path,
    sha256: Option<&Sha256>,
    notes: Notes<'_>,
) -> anyhow::Result<()> {
    let name = to.file_name().context("a download needs a name")?.display().to_string();
    let total = response.content_length().map(|bytes| format!(" of {}", bytes >> 20)).unwrap_or_default();
    let partial = to.with_added_extension("partial");
    tokio::fs::create_dir_all(to.parent().context("a download needs a folder")?).await?;
    let mut file = tokio::io::BufWriter::with_capacity(1 << 20, tokio::fs::File::create(&partial).await?);
    let mut hasher = Hasher::default();
    while let Some(chunk) =
        tokio::time::timeout(STALL_LIMIT, response.chunk()).await.context("the download stalled")??
    {
        let before = hasher.bytes();
        hasher.update(&chunk);
        file.write_all(&chunk).await?;
        if hasher.bytes() / PROGRESS_STEP_BYTES > before / PROGRESS_STEP_BYTES {
            notes(format!("Downloading {name}: {}{total} MiB.", hasher.bytes() >> 20));
        }
    }
    file.flush().await?;
    file.get_ref().sync_all().await?;
    let received = hasher.finish().sha256;
    ensure!(sha256.is_none_or(|expected| *expected == received), WrongHash { name, received });
    Ok(tokio::fs::rename(partial, to).await?)
}
