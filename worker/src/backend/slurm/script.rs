//! The batch script. Users' text enters it only as numbers and as checked names.

use crate::{
    backend::Launch,
    profile::SlurmProfile,
    run_folder::{LAUNCH_LOG, NODES},
};

pub fn render(profile: &SlurmProfile, commands: &str, launch: &Launch) -> String {
    let Launch { resources, gpus_per_node: gpus, cpus_per_node: cpus, .. } = launch;
    let gpu_type = resources.gpu_type.as_ref().map(|name| format!("{name}:")).unwrap_or_default();
    let directives = [
        Some(format!("--job-name={}", launch.folder.job_name())),
        Some(format!("--comment={}", launch.owner_id)),
        Some(format!("--nodes={}", resources.nodes)),
        Some("--ntasks-per-node=1".into()),
        Some(format!("--cpus-per-task={cpus}")),
        (*gpus > 0).then(|| format!("--gres=gpu:{gpu_type}{gpus}")),
        resources.memory_gb.or(profile.memory_gb).map(|gb| format!("--mem={gb}G")),
        resources
            .time_limit_minutes
            .or(profile.time_limit_minutes)
            .map(|minutes| format!("--time={minutes}")),
        resources.partition.as_ref().or(profile.partition.as_ref()).map(|name| format!("--partition={name}")),
        profile.account.as_ref().map(|name| format!("--account={name}")),
        profile.qos.as_ref().map(|name| format!("--qos={name}")),
        // The service queues the next attempt itself. A requeue could revive a cancelled job.
        Some("--no-requeue".into()),
        Some("--export=NONE".into()),
        Some(format!("--output={LAUNCH_LOG}")),
        Some("--open-mode=append".into()),
    ];
    let mut lines = vec!["#!/bin/bash".to_owned()];
    lines.extend(directives.into_iter().flatten().map(|directive| format!("#SBATCH {directive}")));
    lines.push("set -e".into());
    // Slurm kills the job's steps when this shell ends, so it must outlive a warning.
    lines.push("trap : TERM USR1".into());
    lines.push(format!("export PATH=$PATH:{commands}"));
    lines.push(format!("scontrol show hostnames > {NODES}"));
    lines.extend(profile.setup.iter().cloned());
    lines.push("export TUNERY_LAUNCH_ID=$SLURM_JOB_ID".into());
    // srun is given the CPU count again because 22.05 and 23.02 do not pass it on.
    lines.push(format!(
        "srun --export=ALL --kill-on-bad-exit=1 --cpus-per-task={cpus} {}\n",
        launch.supervisor
    ));
    lines.join("\n")
}
