//! The batch script. Users' text enters it only as numbers and as checked names.

use tunery_protocol::{
    run_folder::{ContainerRuntime, Feed},
    site::SlurmWord,
};

use crate::{
    Profile,
    backend::{Launch, Placement, Requester, shell_words},
    profile::{Container, GpuFlag, MemoryFlag, SlurmProfile},
    run_folder::{GPUS, NODES},
};

/// `commands` is the folder of Slurm's commands, which a job's bare PATH may lack.
pub fn render(profile: &Profile, commands: &str, launch: &Launch, excluded: &[SlurmWord]) -> String {
    let mut lines = vec!["#!/bin/bash".to_owned()];
    lines.extend(
        directives(&profile.slurm, launch, excluded).iter().map(|directive| format!("#SBATCH {directive}")),
    );
    // Slurm kills the job's steps when this shell ends, so it must outlive a warning.
    lines.push("trap : TERM USR1".into());
    lines.push("export TUNERY_STARTED_AT=$(date +%s) TUNERY_LAUNCH_ID=$SLURM_JOB_ID".into());
    lines.push(format!("export PATH=$PATH:{}", shell_words([commands])));
    lines.push(format!("scontrol show hostnames > {NODES}"));
    lines.push(format!("echo \"$SLURM_GPUS_ON_NODE\" > {GPUS}"));
    // Not `set -e`, which sites' own start-up files seldom survive.
    lines.extend(profile.slurm.setup.iter().map(|line| format!("{{ {}\n}} || exit", line.trim())));
    lines.push(srun(profile, launch));
    lines.join("\n") + "\n"
}

fn directives(slurm: &SlurmProfile, launch: &Launch, excluded: &[SlurmWord]) -> Vec<String> {
    let (placement, Requester { owner_id, project, key_id, priority }) =
        (&launch.placement, &launch.requester);
    let shape = placement.shape.map(|index| &slurm.partitions[index]);
    let comment: Vec<_> = [owner_id, project, key_id].into_iter().flatten().map(SlurmWord::as_str).collect();
    let account =
        project.as_ref().and_then(|name| slurm.account_by_project.get(name)).or(slurm.account.as_ref());
    let qos = shape
        .and_then(|shape| shape.qos.as_ref())
        .or(slurm.qos_by_priority.get(priority))
        .or(slurm.qos.as_ref());
    let avoided: Vec<_> =
        slurm.exclude.iter().map(String::as_str).chain(excluded.iter().map(SlurmWord::as_str)).collect();
    let text = |word: Option<&SlurmWord>| word.map(ToString::to_string).unwrap_or_default();
    let ours = [
        ("job-name", launch.job_name.clone()),
        ("comment", comment.join(":")),
        ("nodes", placement.nodes.to_string()),
        ("ntasks-per-node", "1".into()),
        ("cpus-per-task", placement.cpus_per_node.to_string()),
        gpus(slurm.gpu_flag, placement).unwrap_or_default(),
        memory(slurm.memory_flag, placement).unwrap_or_default(),
        ("time", placement.time_limit_minutes.map(|minutes| minutes.to_string()).unwrap_or_default()),
        ("partition", text(placement.partition.as_ref())),
        ("account", text(account)),
        ("qos", text(qos)),
        ("exclude", avoided.join(",")),
        ("export", "NONE".into()),
        ("output", Feed::LaunchLog.path()),
        ("open-mode", "append".into()),
    ];
    let ours =
        ours.into_iter().filter(|(name, value)| !value.is_empty() && !slurm.omit.iter().any(|o| o == name));
    let sites = slurm.directives.iter().chain(shape.into_iter().flat_map(|shape| &shape.directives)).cloned();
    // The service queues the next attempt itself. A requeue could revive a cancelled job.
    ours.map(|(name, value)| format!("--{name}={value}"))
        .chain(["--no-requeue".into()])
        .chain(sites)
        .collect()
}

fn gpus(flag: GpuFlag, placement: &Placement) -> Option<(&'static str, String)> {
    let count = Some(placement.gpus_per_node).filter(|&count| count > 0)?;
    let kind = placement.gpu_type.as_ref().map(|name| format!("{name}:")).unwrap_or_default();
    match flag {
        GpuFlag::Gres => Some(("gres", format!("gpu:{kind}{count}"))),
        GpuFlag::UntypedGres => Some(("gres", format!("gpu:{count}"))),
        GpuFlag::GpusPerNode => Some(("gpus-per-node", format!("{kind}{count}"))),
        // Slurm may spread a total unevenly, so this form is kept to jobs of one node.
        GpuFlag::Gpus if placement.nodes == 1 => Some(("gpus", format!("{kind}{count}"))),
        GpuFlag::Gpus => gpus(GpuFlag::GpusPerNode, placement),
        GpuFlag::None => None,
    }
}

fn memory(flag: MemoryFlag, placement: &Placement) -> Option<(&'static str, String)> {
    let gb = placement.memory_gb?;
    let share = |parts: u32| format!("{}M", (gb * 1024 / parts).max(1));
    match flag {
        MemoryFlag::MemPerCpu => Some(("mem-per-cpu", share(placement.cpus_per_node))),
        MemoryFlag::MemPerGpu if placement.gpus_per_node > 0 => {
            Some(("mem-per-gpu", share(placement.gpus_per_node)))
        }
        MemoryFlag::Mem | MemoryFlag::MemPerGpu => Some(("mem", format!("{gb}G"))),
        MemoryFlag::None => None,
    }
}

fn srun(profile: &Profile, launch: &Launch) -> String {
    let slurm = &profile.slurm;
    let quoted = |words: &[String]| words.iter().map(|word| shell_words([word.as_str()])).collect::<Vec<_>>();
    let mut words = vec!["srun --export=ALL --kill-on-bad-exit=1".to_owned()];
    // Given again because srun does not inherit it in 22.05 and 23.02.
    words.push(if slurm.omit.iter().any(|name| name == "cpus-per-task") {
        "--whole".into()
    } else {
        format!("--cpus-per-task={}", launch.placement.cpus_per_node)
    });
    words.extend(slurm.mpi.iter().map(|mpi| format!("--mpi={mpi}")));
    words.extend(quoted(&slurm.srun_options));
    if let Some(container) = &slurm.container
        && let Some(image) = launch.image.as_ref().or(container.image.as_ref())
    {
        let (image, mounts) = (shell_words([image.as_str()]), mounts(profile, container, launch));
        let options = quoted(&container.options);
        match container.runtime {
            ContainerRuntime::Pyxis => {
                words.push(format!(
                    "--container-image={image} --container-mounts={mounts} --no-container-mount-home"
                ));
                words.extend(options);
            }
            ContainerRuntime::Apptainer => {
                words.push(format!("apptainer exec --no-home --bind {mounts}"));
                words.extend((launch.placement.gpus_per_node > 0).then(|| "--nv".to_owned()));
                words.extend(options.into_iter().chain([image]));
            }
        }
    }
    words.extend(quoted(&launch.supervisor));
    words.join(" ")
}

/// Both runtimes take `SOURCE:TARGET[:ro],…`. Every folder has the same path inside as outside.
fn mounts(profile: &Profile, container: &Container, launch: &Launch) -> String {
    let shared = launch.shared_folders.iter().map(|path| format!("{0}:{0}", path.display()));
    let readable = profile.readable_folders.iter().map(|path| format!("{0}:{0}:ro", path.display()));
    let fixed: Vec<_> = shared.chain(readable).chain(container.mounts.iter().cloned()).collect();
    let scratch = profile.node_scratch.as_ref().map(|path| format!("\",{path}:{path}\"")).unwrap_or_default();
    shell_words([fixed.join(",").as_str()]) + &scratch
}
