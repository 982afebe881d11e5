//! Finding PostgreSQL's programs on this machine, or installing them from conda-forge.

use std::path::{Path, PathBuf};

use anyhow::Context;
use tokio::process::Command;
use tunery_worker::{
    cache::Cache,
    python::{self, Environment},
};

use crate::console::say;

const OLDEST_VERSION: u32 = 15;
const INSTALLED_VERSION: u32 = 18;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Source {
    /// This machine's PostgreSQL if it has one, else conda-forge's.
    Auto,
    CondaForge,
}

/// The folder with `postgres` and `initdb`. An existing database needs its own major version.
pub async fn find(source: Source, version: Option<u32>, cache: &Cache) -> anyhow::Result<PathBuf> {
    if source == Source::Auto {
        let mut found = Vec::new();
        for folder in system_folders() {
            found.extend(version_in(&folder).await.map(|major| (major, folder)));
        }
        found.retain(|&(major, _)| version.map_or(major >= OLDEST_VERSION, |needed| major == needed));
        if let Some((_, folder)) = found.into_iter().max_by_key(|&(major, _)| major) {
            return Ok(folder);
        }
    }
    install(version.unwrap_or(INSTALLED_VERSION), cache).await
}

fn system_folders() -> Vec<PathBuf> {
    let children = |parent| {
        std::fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path().join("bin"))
    };
    let path = std::env::var_os("PATH").unwrap_or_default();
    // Debian keeps them in /usr/lib/postgresql/N/bin, and the RPMs in /usr/pgsql-N/bin.
    let folders = std::env::split_paths(&path).chain(children("/usr")).chain(children("/usr/lib/postgresql"));
    folders.filter(|folder| folder.join("initdb").is_file()).collect()
}

/// Asked as the account that will run it, which may not be able to reach it.
async fn version_in(folder: &Path) -> Option<u32> {
    let output =
        super::as_owner(Command::new(folder.join("postgres")).arg("--version")).output().await.ok()?;
    let said = String::from_utf8(output.stdout).ok()?;
    said.split_whitespace().nth(2)?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

async fn install(version: u32, cache: &Cache) -> anyhow::Result<PathBuf> {
    let prefix = cache.path(format!("postgresql-{version}"));
    let bin = prefix.join("bin");
    let notes = |line: String| say!("{line}");
    let fill = async {
        let python = Environment::CondaInstaller.build(cache, &notes).await?;
        notes(format!("Installing PostgreSQL {version} from conda-forge."));
        let mut installer = Command::new(python.executable);
        installer.args(["-m", "tunery_runtime.conda_forge"]).env("PYTHONPATH", python.sources);
        installer.arg(&prefix).arg(cache.path("conda")).arg(format!("postgresql {version}.*"));
        // The installer's library is known to crash now and then, and a second run finishes the job.
        if python::run(&mut installer, &|_| ()).await.is_err() {
            python::run(&mut installer, &|_| ())
                .await
                .context("cannot install PostgreSQL; install it, or set DATABASE_URL")?;
        }
        version_in(&bin).await.map(drop).with_context(|| {
            format!(
                "{} does not run. As root, TUNERY_CACHE_DIR must be a folder that others can enter",
                bin.display()
            )
        })
    };
    cache.ensure(&prefix, fill).await?;
    Ok(bin)
}
