//! Attempts as plain processes on the worker's own machine.

use std::{
    fs::{File, TryLockError},
    io::ErrorKind,
    time::Duration,
};

use async_trait::async_trait;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{process::Command, time::Instant};
use tunery_protocol::worker::Capabilities;

use super::{Backend, Launch, Sighting, State, SubmitError, inherited};
use crate::run_folder::{LAUNCH_LOG, NODES, RunFolder, SCRIPT};

/// The supervisor holds this file's lock as its standard input. Unlike a process id, a lock cannot be
/// reused by a stranger, and it exists from the moment of the fork.
const ALIVE: &str = "alive";
const PID: &str = "pid";
/// How long the supervisor gets to act on a cancel request, which lets it reap every descendant.
const PATIENCE: Duration = Duration::from_secs(3);

pub struct Local {
    gpus: u32,
    cpus: u32,
}

impl Local {
    pub fn new() -> Self {
        Self {
            gpus: gpus_here(),
            cpus: std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32),
        }
    }

    fn start(folder: &RunFolder) -> anyhow::Result<()> {
        let alive = File::create(folder.path.join(ALIVE))?;
        match alive.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(()),
            other => other?,
        }
        let log = File::options().create(true).append(true).open(folder.path.join(LAUNCH_LOG))?;
        let mut command = Command::new("/bin/sh");
        command
            .arg(SCRIPT)
            .current_dir(&folder.path)
            .env_clear()
            .envs(inherited(&["TMPDIR", "CUDA_VISIBLE_DEVICES"]));
        // Its own process group keeps a Ctrl-C at the terminal from reaching it before the worker does.
        let mut child = command.stdin(alive).stdout(log.try_clone()?).stderr(log).process_group(0).spawn()?;
        tokio::spawn(async move { child.wait().await });
        Ok(())
    }
}

pub(super) fn gpus_here() -> u32 {
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|index| index.parse::<u32>().is_ok());
    let devices = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let present = devices.filter(|device| device.file_name().to_str().is_some_and(is_gpu)).count();
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").map(|list| list.split_terminator(',').count());
    present.min(visible.unwrap_or(present)) as u32
}

async fn is_alive(folder: &RunFolder) -> anyhow::Result<bool> {
    let file = match tokio::fs::File::open(folder.path.join(ALIVE)).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        other => other?.into_std().await,
    };
    match file.try_lock_shared() {
        // Unlocked by hand: a child being forked meanwhile would keep the lock until its exec.
        Ok(()) => Ok(file.unlock().map(|()| false)?),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

#[async_trait]
impl Backend for Local {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            default_gpus_per_node: self.gpus.min(1),
            max_nodes: Some(1),
            max_gpus_per_node: Some(self.gpus),
            max_running_jobs: Some(1),
            shares_gpus: true,
        }
    }

    fn default_cpus(&self, _gpus_per_node: u32) -> u32 {
        self.cpus
    }

    fn runs_children(&self) -> bool {
        true
    }

    fn file_grace(&self) -> Duration {
        Duration::ZERO
    }

    fn script(&self, launch: &Launch) -> String {
        let supervisor = &launch.supervisor;
        format!(
            "#!/bin/sh\nset -e\necho $$ > {PID}\nuname -n > {NODES}\nexport TUNERY_LAUNCH_ID=$$\nexec {supervisor}\n"
        )
    }

    async fn submit(&self, folder: &RunFolder) -> Result<Option<String>, SubmitError> {
        Self::start(folder)
            .map(|()| None)
            .map_err(|error| SubmitError::Refused(format!("Cannot start: {error:#}")))
    }

    async fn observe(&self, folder: &RunFolder, _since: Instant) -> anyhow::Result<Sighting> {
        let state = if is_alive(folder).await? {
            State::Running
        } else if folder.has(PID).await? {
            State::Ended { failed: !folder.is_claimed().await? }
        } else {
            State::Absent
        };
        Ok(Sighting { slurm_job_id: None, state })
    }

    async fn kill(&self, folder: &RunFolder) -> anyhow::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while is_alive(folder).await? {
            if Instant::now() > deadline {
                let pid = folder.read_text(PID).await?.and_then(|pid| pid.trim().parse::<i32>().ok());
                // The ranks die with their supervisor.
                return Ok(pid
                    .filter(|&pid| pid > 1)
                    .map_or(Ok(()), |pid| kill(Pid::from_raw(pid), Signal::SIGKILL))?);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }
}
