//! Downloads: through the site's proxy, verified, and whole or not at all.

use std::{path::Path, time::Duration};

use anyhow::{Context, ensure};
use tokio::io::AsyncWriteExt;
use tunery_protocol::content::{Hasher, Sha256};
use url::{Host, Url};

use crate::profile::Network;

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

impl Network {
    /// Goes through the profile's proxy, or else that of the environment, except towards this machine.
    pub fn client_for(&self, url: &Url) -> anyhow::Result<reqwest::ClientBuilder> {
        let mut builder = reqwest::Client::builder().connect_timeout(Duration::from_secs(15));
        if let Some(path) = &self.ca_file {
            let read = || anyhow::Ok(reqwest::Certificate::from_pem_bundle(&std::fs::read(path)?)?);
            let certificates =
                read().with_context(|| format!("cannot read network.ca_file, {}", path.display()))?;
            ensure!(
                !certificates.is_empty(),
                "network.ca_file, {}, holds no PEM certificate",
                path.display()
            );
            builder = builder.tls_certs_merge(certificates);
        }
        let here = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        Ok(match &self.proxy {
            _ if here => builder.no_proxy(),
            Some(proxy) => {
                let exceptions = reqwest::NoProxy::from_string(&self.no_proxy.join(","));
                builder.proxy(reqwest::Proxy::all(proxy.clone())?.no_proxy(exceptions))
            }
            None => builder,
        })
    }

    pub async fn get(&self, url: Url) -> anyhow::Result<reqwest::Response> {
        Ok(self
            .client_for(&url)?
            .read_timeout(STALL_LIMIT)
            .build()?
            .get(url)
            .send()
            .await?
            .error_for_status()?)
    }
}

pub async fn save(
    mut response: reqwest::Response,
    to: &Path,
    sha256: Option<&Sha256>,
    notes: Notes<'_>,
) -> anyhow::Result<()> {
    let name = to.file_name().context("a download needs a name")?.display().to_string();
    let total = response.content_length().map(|bytes| format!(" of {}", bytes >> 20)).unwrap_or_default();
    // Users' files may have any name, and one of any length.
    let partial = to.with_file_name(format!("{}.partial", Sha256::of(&name).short()));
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
