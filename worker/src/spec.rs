//! How a task is launched on this site: the supervisor's spec, and its command line.

use tunery_protocol::run_folder::{SPEC_VERSION, Spec, Task};

use crate::{
    backend::{Backend, Launch, Placement, Requester},
    python::Python,
    run_folder::RunFolder,
    site::{Site, text},
};

impl Site {
    /// For a user's command, the caller fills in what that decides.
    pub fn spec(
        &self,
        backend: &dyn Backend,
        python: &Python,
        placement: &Placement,
        task: Task,
    ) -> anyhow::Result<Spec> {
        let (profile, executable) = (&self.profile, text(&python.executable)?);
        let mut ours = vec![("PYTHONPATH", text(&python.sources)?), ("PYTHONNOUSERSITE", "1".into())];
        if !matches!(task, Task::Command { .. }) {
            ours.extend([("HF_HUB_OFFLINE", "1".into()), ("PYTHONUTF8", "1".into())]);
        }
        let mut env = profile.env.clone();
        for (name, value) in ours {
            // The site's own modules come after the runtime's.
            let sites = env.get(name).filter(|_| name == "PYTHONPATH").map(|path| format!(":{path}"));
            env.insert(name.to_owned(), value + &sites.unwrap_or_default());
        }
        // Beside the worker there is neither another node to go to, nor the compute nodes' scratch.
        let on_node = !backend.runs_children();
        let is_cluster = on_node || self.slurm.is_none();
        let trains = matches!(task, Task::Train { .. } | Task::Probe { .. } | Task::Command { .. });
        let prepares = matches!(task, Task::Prepare { .. } | Task::Build { .. });
        let mut health = profile.health.clone().unwrap_or_default();
        health.script.take_if(|_| prepares);
        Ok(Spec {
            version: SPEC_VERSION,
            command: task
                .python_module()
                .map(|module| vec![executable.clone(), "-m".into(), module.into()])
                .unwrap_or_default(),
            python: executable,
            env,
            nodes: placement.nodes,
            processes_per_node: if trains { placement.gpus_per_node.max(1) } else { 1 },
            gpus_per_node: if profile.pretend_gpus { 0 } else { placement.gpus_per_node },
            cpus_per_node: placement.cpus_per_node,
            node_address: profile
                .node_address
                .clone()
                .filter(|_| is_cluster)
                .or((!on_node).then(|| "127.0.0.1".into())),
            resume_from: None,
            scratch_dir: profile.node_scratch.clone().filter(|_| is_cluster && !prepares),
            time_limit_seconds: placement.time_limit_minutes.map(|minutes| u64::from(minutes) * 60),
            suspend_margin_seconds: profile.checkpoints.suspend_margin_seconds,
            telemetry_seconds: if trains { profile.telemetry_seconds() } else { 0.0 },
            watchdog: Some(profile.watchdog).filter(|watchdog| !prepares && watchdog.stall_seconds > 0),
            health: Some(health).filter(|_| on_node),
            task,
        })
    }

    pub fn launch(
        &self,
        folder: &RunFolder,
        python: &Python,
        placement: Placement,
        requester: Requester,
    ) -> anyhow::Result<Launch> {
        let entry = python.sources.join("tunery_runtime/supervisor.py");
        Ok(Launch {
            job_name: folder.job_name(),
            requester,
            placement,
            supervisor: vec![text(&python.executable)?, text(&entry)?, text(&folder.path)?],
            image: python.image.as_deref().map(text).transpose()?,
            shared_folders: vec![self.work_dir.clone(), self.cache.root().to_owned()],
        })
    }
}
