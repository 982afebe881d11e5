//! Getting uv itself, from the wheel that the lock file pins. That needs neither pip nor venv.

use std::{
    fs::{File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use serde::Deserialize;
use tunery_protocol::content::Sha256;
use url::Url;

use super::sources;
use crate::{
    cache::{Cache, Notes},
    download,
};

#[derive(Deserialize)]
struct Lock {
    package: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    #[serde(default)]
    wheels: Vec<Wheel>,
}

#[derive(Deserialize)]
struct Wheel {
    url: Url,
    hash: String,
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
        download::fetch(url, &wheel, Some(&sha256), notes).await.context("cannot download uv")?;
        let (from, to) = (wheel.clone(), binary.clone());
        tokio::task::spawn_blocking(move || extract(&from, &to)).await??;
        Ok(tokio::fs::remove_file(&wheel).await?)
    };
    cache.ensure(&folder, fill).await?;
    Ok(binary)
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
