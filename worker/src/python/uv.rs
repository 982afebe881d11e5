//! Getting uv itself, from the wheel that the lock file pins, and running it on the site's network.

use std::{
    fs::{File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use serde::Deserialize;
use tokio::process::Command;
use tunery_protocol::content::Sha256;
use url::Url;

use super::sources;
use crate::{
    cache::{self, Cache, Notes},
    download,
    site::text,
};

/// Where uv puts a Python, if it has to fetch one.
pub const INTERPRETERS: &str = "python";

#[derive(Deserialize)]
struct Lock {
    package: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    version: Option<String>,
    #[serde(default)]
    wheels: Vec<Wheel>,
}

#[derive(Deserialize)]
struct Wheel {
    url: Url,
    hash: String,
}

pub fn locked_version(name: &str) -> anyhow::Result<String> {
    let lock: Lock = toml::from_str(sources::LOCK)?;
    let package = lock.package.into_iter().find(|package| package.name == name);
    package.and_then(|package| package.version).with_context(|| format!("{name} is not in the lock file"))
}

fn locked_wheel(architecture: &str) -> anyhow::Result<(Url, Sha256)> {
    let lock: Lock = toml::from_str(sources::LOCK)?;
    let platform = format!("manylinux_2_17_{architecture}");
    let wheel =
        (lock.package.into_iter().filter(|package| package.name == "uv").flat_map(|package| package.wheels))
            .find(|wheel| wheel.url.path().contains(&platform))
            .with_context(|| format!("there is no uv for {architecture}"))?;
    let sha256 =
        wheel.hash.trim_start_matches("sha256:").to_owned().try_into().map_err(anyhow::Error::msg)?;
    Ok((wheel.url, sha256))
}

pub async fn install(cache: &Cache, notes: Notes<'_>) -> anyhow::Result<PathBuf> {
    let (url, sha256) = locked_wheel(std::env::consts::ARCH)?;
    let folder = cache.path("uv").join(sha256.short());
    let (wheel, binary) = (folder.join("uv.whl"), folder.join("uv"));
    let fill = async {
        notes("Installing uv.".into());
        let fetch = async {
            let response = cache.network.get(on_mirror(cache, url).await?).await?;
            download::save(response, &wheel, Some(&sha256), notes).await
        };
        fetch.await.context("cannot download uv")?;
        let (from, to) = (wheel.clone(), binary.clone());
        tokio::task::spawn_blocking(move || extract(&from, &to)).await??;
        Ok(tokio::fs::remove_file(&wheel).await?)
    };
    cache::forget_if_purged(&folder).await?;
    cache.ensure(&folder, fill).await?;
    Ok(binary)
}

/// Where the site's mirror, if it has one, keeps this file of uv's.
async fn on_mirror(cache: &Cache, original: Url) -> anyhow::Result<Url> {
    let Some(index) = &cache.network.package_index else { return Ok(original) };
    let page = cache.network.get(format!("{}/uv/", index.as_str().trim_end_matches('/')).parse()?).await?;
    let (address, name) = (page.url().clone(), original.path().rsplit('/').next().unwrap_or_default());
    let html = page.text().await?;
    let mut links = html.split("href=").skip(1).filter_map(|rest| rest.split(['"', '\'', '#']).nth(1));
    let link =
        links.find(|link| link.ends_with(name)).with_context(|| format!("the package index lacks {name}"))?;
    let mut url = address.join(link)?;
    if url.origin() == index.origin() {
        _ = url.set_username(index.username()).and(url.set_password(index.password()));
    }
    Ok(url)
}

pub async fn command(cache: &Cache, notes: Notes<'_>) -> anyhow::Result<Command> {
    let mut uv = Command::new(install(cache, notes).await?);
    uv.args(["--color", "never"]).env_remove("VIRTUAL_ENV").envs(settings(cache).await?);
    Ok(uv)
}

/// uv's caches where compute nodes see them, and the site's proxy, mirror and authority.
pub async fn settings(cache: &Cache) -> anyhow::Result<Vec<(&'static str, String)>> {
    let network = &cache.network;
    let mut settings = vec![
        ("UV_CACHE_DIR", text(&cache.path("uv-cache"))?),
        ("UV_PYTHON_INSTALL_DIR", text(&cache.path(INTERPRETERS))?),
    ];
    if let Some(proxy) = &network.proxy {
        settings.extend(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, proxy.to_string())));
        settings.push(("NO_PROXY", network.no_proxy.join(",")));
    }
    settings.extend(network.package_index.as_ref().map(|index| ("UV_DEFAULT_INDEX", index.to_string())));
    if let Some(own) = &network.ca_file {
        // uv trusts this file alone, so the usual authorities go in too.
        let usual =
            ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"].map(PathBuf::from);
        let usual = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from).into_iter().chain(usual);
        let bundle = [
            usual.filter_map(|path| std::fs::read(path).ok()).next().unwrap_or_default(),
            std::fs::read(own)?,
        ]
        .join(&b'\n');
        let path = cache.path(format!("authorities-{}.pem", Sha256::of(&bundle).short()));
        if tokio::fs::read(&path).await.ok().as_ref() != Some(&bundle) {
            tokio::fs::write(&path, bundle).await?;
        }
        settings.push(("SSL_CERT_FILE", text(&path)?));
    }
    Ok(settings)
}

fn extract(wheel: &Path, to: &Path) -> anyhow::Result<()> {
    let mut archive = zip::ZipArchive::new(File::open(wheel)?)?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        if entry.name_raw().ends_with(b"/scripts/uv") {
            let mut binary = File::create(to)?;
            std::io::copy(&mut entry, &mut binary)?;
            binary.set_permissions(Permissions::from_mode(0o755))?;
            return Ok(binary.sync_all()?);
        }
    }
    anyhow::bail!("uv's wheel holds no uv")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_lock_file_pins_uv_for_both_server_architectures() {
        for architecture in ["x86_64", "aarch64"] {
            let (url, _) = super::locked_wheel(architecture).unwrap();
            assert!(url.path().contains("/uv-") && url.path().contains(architecture), "{url}");
        }
    }
}
