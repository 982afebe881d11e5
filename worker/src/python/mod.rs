//! Python environments, built by uv from the runtime's lock file.

mod sources;
mod uv;

use std::{collections::VecDeque, path::PathBuf, process::Stdio};

use anyhow::{Context, ensure};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};
use tunery_protocol::content::Sha256;

pub(crate) use self::sources::VERSION;
pub use self::uv::install as install_uv;
use crate::cache::{Cache, Notes};

#[derive(Clone, Copy)]
pub enum Environment {
    /// torch, transformers and the rest.
    Runtime,
    /// Only what it takes to install programs from conda-forge.
    CondaInstaller,
}

pub struct Python {
    pub executable: PathBuf,
    /// The runtime's code, for `PYTHONPATH`.
    pub sources: PathBuf,
}

impl Environment {
    pub async fn build(self, cache: &Cache, notes: Notes<'_>) -> anyhow::Result<Python> {
        let (name, selection, imports): (_, &[&str], _) = match self {
            Self::Runtime => ("runtime", &[], "tunery_runtime.prepare, tunery_runtime.train.loop, peft"),
            Self::CondaInstaller => ("conda-installer", &["--only-group", "conda"], "rattler"),
        };
        let sources = sources::unpack(cache).await?;
        let folder = cache.path("envs").join(format!("{name}-{}", Sha256::of(sources::LOCK).short()));
        let executable = folder.join("bin/python");
        let fill = async {
            let mut sync = Command::new(uv::install(cache, notes).await?);
            sync.args(["sync", "--frozen", "--color", "never"]).args(selection).current_dir(&sources);
            sync.env("UV_PROJECT_ENVIRONMENT", &folder).env("UV_CACHE_DIR", cache.path("uv-cache"));
            // If uv has to fetch a Python, compute nodes must see that too.
            sync.env("UV_PYTHON_INSTALL_DIR", cache.path("python")).env_remove("VIRTUAL_ENV");
            notes(format!("Installing the Python environment ({name}). This happens once."));
            let relay = |line: String| notes(format!("Installing the Python environment: {line}"));
            run(&mut sync, &relay).await.context("cannot build the Python environment")?;

            // Proves the environment, and writes the bytecode that halves the start of every job.
            notes("Checking the Python environment.".into());
            let mut check = Command::new(&executable);
            check.args(["-c", &format!("import {imports}")]).env("PYTHONPATH", &sources);
            run(check.env_remove("PYTHONDONTWRITEBYTECODE"), &|_| ())
                .await
                .context("the Python environment is broken")
        };
        cache.ensure(&folder, fill).await?;
        Ok(Python { executable, sources })
    }
}

/// Runs a command, passing on what it says about its progress. A failure carries its last lines.
pub async fn run(command: &mut Command, notes: Notes<'_>) -> anyhow::Result<()> {
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let mut lines = BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n');
    let mut last = VecDeque::new();
    while let Some(line) = lines.next_segment().await? {
        let line = String::from_utf8_lossy(&line).into_owned();
        if !line.starts_with(' ') && !line.is_empty() {
            notes(line.clone());
        }
        last.push_back(line);
        if last.len() > 20 {
            last.pop_front();
        }
    }
    let status = child.wait().await?;
    ensure!(status.success(), "{status}\n{}", Vec::from(last).join("\n"));
    Ok(())
}
