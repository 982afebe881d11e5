//! Python environments, built by uv from the runtime's lock file.

mod sources;
mod uv;

use std::{
    collections::VecDeque,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, ensure};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};
use tunery_protocol::content::Sha256;

pub(crate) use self::sources::{LOCK, VERSION};
pub use self::uv::install as install_uv;
pub(crate) use self::uv::settings as uv_settings;
use crate::{
    cache::{self, Cache, Notes},
    profile::{PythonProfile, TorchBuild},
};

/// PyTorch publishes no CUDA 12 build of a later release.
const LAST_TORCH_FOR_CUDA_12: &str = "2.14.*";

#[derive(Clone, Copy)]
pub enum Environment<'a> {
    /// torch, transformers and the rest.
    Runtime(&'a PythonProfile),
    /// Apart from the runtime, since it pins a torch of its own.
    Vllm,
    /// Only what it takes to install programs from conda-forge, and to build users' environments.
    CondaInstaller,
}

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Python {
    pub executable: PathBuf,
    /// The runtime's code, for `PYTHONPATH`.
    pub sources: PathBuf,
    /// The environment's folder in the cache, unless it is ready-made.
    pub managed: Option<PathBuf>,
    /// The image that it lies in, if that is a job's own.
    pub image: Option<PathBuf>,
}

impl Python {
    pub(crate) async fn ready_made(cache: &Cache, executable: &Path) -> anyhow::Result<Self> {
        Ok(Self {
            executable: executable.to_owned(),
            sources: sources::unpack(cache).await?,
            managed: None,
            image: None,
        })
    }

    /// Of the build that unpacked its sources.
    pub(crate) fn runtime_version(&self) -> &str {
        self.sources.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// Whether the Python that uv installed has lost files. It and the environment are then built again.
    pub(crate) async fn forget_purged_interpreter(&self, cache: &Cache) -> anyhow::Result<bool> {
        let interpreters = cache.path(uv::INTERPRETERS);
        let Some(environment) = &self.managed else { return Ok(false) };
        if !(cache::is_complete(&interpreters).await? && cache::forget_if_purged(&interpreters).await?) {
            return Ok(false);
        }
        for folder in [&interpreters, environment] {
            tokio::fs::remove_dir_all(folder).await?;
        }
        Ok(true)
    }
}

impl Environment<'_> {
    pub async fn build(self, cache: &Cache, notes: Notes<'_>) -> anyhow::Result<Python> {
        if let Self::Runtime(PythonProfile { executable: Some(executable), .. }) = self {
            return Python::ready_made(cache, executable).await;
        }
        let own_torch = self.own_torch()?;
        let runtime = "tunery_runtime.prepare, tunery_runtime.train.loop, peft, timm";
        let (name, selection, imports): (_, &[&str], _) = match self {
            Self::Runtime(_) if own_torch.is_empty() => ("runtime", &[], runtime),
            Self::Runtime(_) => ("runtime", &["--prune", "torch", "--prune", "torchvision"], runtime),
            Self::Vllm => (
                "vllm",
                &["--project", "for-vllm"],
                "importlib.metadata as installed; installed.version('vllm')",
            ),
            Self::CondaInstaller => ("conda-installer", &["--only-group", "conda"], "rattler"),
        };
        let sources = sources::unpack(cache).await?;
        let lock = if matches!(self, Self::Vllm) { sources::VLLM_LOCK } else { sources::LOCK };
        let identity = Sha256::of([lock, &own_torch.join(" ")].concat());
        let folder = cache.path("envs").join(format!("{name}-{}", identity.short()));
        let executable = folder.join("bin/python");
        let fill = async {
            notes(format!("Installing the Python environment ({name}). This happens once."));
            let relay = |line: String| notes(format!("Installing the Python environment: {line}"));
            let place = folder.to_str().context("the cache's path is not UTF-8")?;
            let locked = format!("{place}/requirements.txt");
            // Through a requirements file with hashes, since the lock's own addresses would bypass a mirror.
            let mut steps = vec![
                vec!["venv", "--clear", "--force", place],
                [&["export", "--frozen", "--quiet", "--output-file", &locked], selection].concat(),
                vec!["pip", "install", "--python", place, "--no-deps", "--require-hashes", "-r", &locked],
            ];
            if !own_torch.is_empty() {
                steps.push(
                    ["pip", "install", "--python", place]
                        .into_iter()
                        .chain(own_torch.iter().map(String::as_str))
                        .collect(),
                );
            }
            for step in steps {
                let mut uv = uv::command(cache, notes).await?;
                run(uv.args(step).current_dir(&sources), &relay)
                    .await
                    .context("cannot build the Python environment")?;
            }

            // Proves the environment, and writes the bytecode that halves the start of every job.
            notes("Checking the Python environment.".into());
            let mut check = Command::new(&executable);
            check.args(["-c", &format!("import {imports}")]).env("PYTHONPATH", &sources);
            if let Err(error) = run(check.env_remove("PYTHONDONTWRITEBYTECODE"), &|_| ()).await {
                // A purge may have reached uv's own cache, and the next try must not copy from that.
                forget_packages(cache).await?;
                return Err(error.context("the Python environment is broken"));
            }
            if tokio::fs::try_exists(cache.path(uv::INTERPRETERS)).await? {
                cache::seal(&cache.path(uv::INTERPRETERS)).await?;
            }
            Ok(())
        };
        cache.ensure(&folder, fill).await?;
        Ok(Python { executable, sources, managed: Some(folder), image: None })
    }

    /// What `uv pip install` is given for a torch other than the locked one, which is built for CUDA 13.
    fn own_torch(self) -> anyhow::Result<Vec<String>> {
        let Self::Runtime(profile) = self else { return Ok(Vec::new()) };
        let (version, backend) = match profile.torch {
            TorchBuild::Cuda13 => return Ok(Vec::new()),
            TorchBuild::Cuda12 => (LAST_TORCH_FOR_CUDA_12.to_owned(), "cu126"),
            TorchBuild::Cpu => (uv::locked_version("torch")?, "cpu"),
        };
        let source = match &profile.torch_index {
            Some(index) => format!("--index={index}"),
            None => format!("--torch-backend={backend}"),
        };
        // Each torchvision works with one build of torch, and the index has the one that goes with this.
        Ok(vec![source, format!("torch=={version}"), "torchvision".into()])
    }
}

/// Empties uv's cache of packages. Environments keep their own links to the files.
pub(crate) async fn forget_packages(cache: &Cache) -> anyhow::Result<()> {
    run(uv::command(cache, &|_| ()).await?.args(["cache", "clean"]), &|_| ()).await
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
