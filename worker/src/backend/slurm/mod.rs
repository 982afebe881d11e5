//! Attempts as Slurm jobs, through the ordinary commands of a login node.

mod queue;
mod script;

use std::{process::Stdio, time::Duration};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use tokio::{process::Command, time::Instant};
use tunery_protocol::worker::Capabilities;

use self::queue::Queue;
use super::{Backend, Launch, Sighting, SubmitError, inherited, local};
use crate::{
    profile::SlurmProfile,
    run_folder::{RunFolder, SCRIPT},
};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);
const CPUS_PER_RANK: u32 = 4;

/// sbatch says nothing but prose about why it failed. These mean "not now", or "perhaps it worked".
const PASSING_TROUBLE: &[&str] = &[
    "timed out",
    "unable to contact",
    "connection",
    "zero bytes",
    "transport endpoint",
    "temporarily",
    "try again",
    "authentication",
    "maxsubmit",
    "grpsubmit",
    "standby mode",
    "inactive or drain",
];

pub struct Slurm {
    profile: SlurmProfile,
    /// The folder of Slurm's commands, which a job's bare PATH may lack.
    commands: String,
    shape: NodeShape,
    queue: Queue,
}

/// The nodes of the partition that jobs go to by default.
#[derive(Debug, PartialEq)]
struct NodeShape {
    fewest_cpus: u32,
    has_gpus: bool,
}

impl Slurm {
    pub async fn connect(profile: SlurmProfile) -> anyhow::Result<Self> {
        let nodes = run(command("sinfo").args(["-hN", "-O", "Partition:|,NodeHost:|,CPUs:|,Gres:"]))
            .await
            .context("cannot ask Slurm about its nodes; check that `sinfo` works in this shell")?;
        let path = std::env::var_os("PATH").unwrap_or_default();
        let folder = std::env::split_paths(&path).find(|folder| folder.join("srun").is_file());
        let commands =
            shlex::try_quote(&folder.context("srun is not on PATH")?.to_string_lossy())?.into_owned();
        let gpuless_host = nix::unistd::gethostname()?.into_string().ok().filter(|_| local::gpus_here() == 0);
        let partition = profile.partition.as_ref().map(ToString::to_string);
        let shape = NodeShape::parse(&nodes, partition.as_deref(), gpuless_host.as_deref());
        Ok(Self {
            queue: Queue::watch(Duration::from_secs_f64(profile.poll_seconds)),
            profile,
            commands,
            shape,
        })
    }
}

impl NodeShape {
    /// A node that is this very machine has no GPU if we see none, whatever a test cluster declares.
    fn parse(sinfo: &str, partition: Option<&str>, gpuless_host: Option<&str>) -> Self {
        let short = |host: &str| host.split('.').next().map(str::to_owned);
        let nodes: Vec<_> = (sinfo.lines())
            .filter_map(|line| <[&str; 4]>::try_from(line.splitn(4, '|').collect::<Vec<_>>()).ok())
            .filter(|[name, ..]| {
                partition.map_or(name.ends_with('*'), |wanted| name.trim_end_matches('*') == wanted)
            })
            .collect();
        let is_real = |host| gpuless_host.is_none_or(|ours| short(ours) != short(host));
        Self {
            fewest_cpus: nodes
                .iter()
                .filter_map(|[_, _, cpus, _]| cpus.parse().ok())
                .min()
                .unwrap_or(CPUS_PER_RANK),
            has_gpus: nodes.iter().any(|[_, host, _, gres]| gres.contains("gpu") && is_real(host)),
        }
    }
}

/// The worker's own `SLURM_*` and `SBATCH_*` variables would silently change a job, so they stay behind.
fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(inherited(&["SLURM_CONF", "SLURM_CONF_SERVER", "KRB5CCNAME"]));
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

async fn run(command: &mut Command) -> anyhow::Result<String> {
    let output = tokio::time::timeout(COMMAND_TIMEOUT, command.output()).await.context("it timed out")??;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{}",
        if complaint.is_empty() { output.status.to_string() } else { complaint.trim().into() }
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[async_trait]
impl Backend for Slurm {
    fn capabilities(&self) -> Capabilities {
        Capabilities { default_gpus_per_node: self.shape.has_gpus.into(), ..Capabilities::default() }
    }

    fn default_cpus(&self, gpus_per_node: u32) -> u32 {
        (CPUS_PER_RANK * gpus_per_node.max(1)).min(self.shape.fewest_cpus)
    }

    fn runs_children(&self) -> bool {
        false
    }

    fn file_grace(&self) -> Duration {
        Duration::from_secs(self.profile.file_grace_seconds)
    }

    fn script(&self, launch: &Launch) -> String {
        script::render(&self.profile, &self.commands, launch)
    }

    async fn submit(&self, folder: &RunFolder) -> Result<Option<String>, SubmitError> {
        let mut sbatch = command("sbatch");
        sbatch.args(["--parsable", "--chdir"]).arg(&folder.path).arg(folder.path.join(SCRIPT));
        let answer = run(&mut sbatch).await.map_err(|error| {
            let said = format!("{error:#}");
            if PASSING_TROUBLE.iter().any(|sign| said.to_lowercase().contains(sign)) {
                SubmitError::Unclear(said)
            } else {
                SubmitError::Refused(format!("Slurm refused the job: {said}"))
            }
        })?;
        // Site plug-ins print notices first, and a federation adds `;cluster`.
        let id = answer.lines().rev().find_map(|line| line.split(';').next()?.trim().parse::<u64>().ok());
        id.map(|id| Some(id.to_string()))
            .ok_or_else(|| SubmitError::Unclear(format!("sbatch said {answer:?}")))
    }

    async fn observe(&self, folder: &RunFolder, since: Instant) -> anyhow::Result<Sighting> {
        Ok(self.queue.look_up(&folder.job_name(), since))
    }

    async fn kill(&self, folder: &RunFolder) -> anyhow::Result<()> {
        run(command("scancel").args(["--me", "--name", &folder.job_name()]))
            .await
            .map(drop)
            .context("scancel failed")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_get_a_gpu_by_default_only_where_the_partition_has_real_ones() {
        let sinfo = "cpu*|c1|2|(null)\na100|g1.lab|96|gpu:a100:8(S:0-1)\na100|g2.lab|48|gpu:a100:8\nfake|login|64|gpu:8\n";
        let shape = |partition| NodeShape::parse(sinfo, partition, Some("login.lab"));
        assert_eq!(shape(None), NodeShape { fewest_cpus: 2, has_gpus: false });
        assert_eq!(shape(Some("a100")), NodeShape { fewest_cpus: 48, has_gpus: true });
        assert!(!shape(Some("fake")).has_gpus);
    }
}
