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
use tokio::{process::Command, sync::watch, time::Instant};
use tunery_protocol::{
    run_folder::Feed,
    site::{Capabilities, Capacity, Inventory, Node, Priority, Resources, SlurmWord},
};

use super::{Backend, Launch, Placement, Sighting, State, SubmitError, Survey, inherited, shell_words};
use crate::{
    Profile,
    run_folder::{NODES, RunFolder, SCRIPT},
};

/// The supervisor holds this file's lock as its standard input. Unlike a process id, a lock cannot be
/// reused by a stranger, and it exists from the moment of the fork.
const ALIVE: &str = "alive";
const PID: &str = "pid";
/// How long the supervisor gets to act on a cancel request, which lets it reap every descendant.
const PATIENCE: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(100);
const MIN_RUN_SECONDS: u32 = 30;

pub struct Local {
    default_cpus: u32,
    default_gpus: u32,
    survey: watch::Sender<Survey>,
}

impl Local {
    pub fn new(profile: &Profile) -> Self {
        let gpus = gpus_here();
        let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
        let capabilities = profile.amend(Capabilities {
            default_gpus_per_node: gpus.min(1),
            max_nodes: Some(1),
            max_gpus_per_node: Some(gpus).filter(|_| !profile.pretend_gpus),
            capacity: Capacity { jobs: Some(1), gpus: None, min_run_seconds: MIN_RUN_SECONDS },
            shares_gpus: true,
            ..Capabilities::default()
        });
        let node = Node {
            name: nix::unistd::gethostname().unwrap_or_default().display().to_string(),
            partitions: Vec::new(),
            state: "up".into(),
            reason: None,
            cpus,
            gpu_type: None,
            gpus,
            free_gpus: gpus,
        };
        Self {
            default_cpus: profile.default_cpus_per_node.unwrap_or(cpus),
            default_gpus: capabilities.default_gpus_per_node,
            survey: watch::Sender::new(Survey {
                capabilities: Some(capabilities),
                inventory: Inventory { nodes: vec![node], ..Inventory::default() },
            }),
        }
    }

    fn start(folder: &RunFolder) -> anyhow::Result<()> {
        let alive = File::create(folder.path.join(ALIVE))?;
        match alive.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(()),
            other => other?,
        }
        let log = File::options().create(true).append(true).open(folder.path.join(Feed::LaunchLog.path()))?;
        let mut command = Command::new("/bin/sh");
        command
            .arg(SCRIPT)
            .current_dir(&folder.path)
            .env_clear()
            // This machine has other work. A thread that spins takes the core from the one that it waits for.
            .env("OMP_WAIT_POLICY", "PASSIVE")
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
    fn survey(&self) -> watch::Receiver<Survey> {
        self.survey.subscribe()
    }

    async fn place(&self, resources: &Resources, _priority: Priority) -> Result<Placement, String> {
        Ok(Placement {
            nodes: 1,
            gpus_per_node: resources.gpus_per_node.unwrap_or(self.default_gpus),
            cpus_per_node: resources.cpus_per_node.unwrap_or(self.default_cpus),
            gpu_type: None,
            memory_gb: None,
            time_limit_minutes: resources.time_limit_minutes,
            partition: None,
            shape: None,
        })
    }

    fn runs_children(&self) -> bool {
        true
    }

    fn file_grace(&self) -> Duration {
        Duration::ZERO
    }

    fn script(&self, launch: &Launch, _excluded: &[SlurmWord]) -> String {
        let supervisor = shell_words(launch.supervisor.iter().map(String::as_str));
        format!(
            "#!/bin/sh\nset -e\necho $$ > {PID}\nuname -n > {NODES}\nexport TUNERY_LAUNCH_ID=$$\nexec {supervisor}\n"
        )
    }

    async fn rehearse(&self, _script: &str) -> Result<String, SubmitError> {
        Ok("This cluster has no scheduler to ask.".into())
    }

    async fn submit(&self, folder: &RunFolder, _: &str) -> Result<Option<String>, SubmitError> {
        Self::start(folder).map(|()| None).map_err(|error| SubmitError::Unclear(format!("{error:#}")))
    }

    async fn turn_to_retry(&self) {}

    async fn observe(
        &self,
        folder: &RunFolder,
        _: Instant,
        known: Option<&Sighting>,
    ) -> anyhow::Result<Sighting> {
        loop {
            let state = if is_alive(folder).await? {
                State::Running
            } else if folder.has(PID).await? {
                State::Ended { failed: !folder.is_claimed().await? }
            } else {
                State::Absent
            };
            if known.is_none_or(|known| known.state != state) {
                return Ok(state.into());
            }
            tokio::time::sleep(TICK).await;
        }
    }

    async fn drain(&self, _node: &SlurmWord, _reason: &str) -> anyhow::Result<()> {
        anyhow::bail!("only Slurm's nodes can be drained")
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
