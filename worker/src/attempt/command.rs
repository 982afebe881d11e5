//! Staging a user's command: its code, its inputs, and the outputs that its last attempt left.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use futures::future::try_join_all;
use tunery_protocol::{
    command::{Code, Command, DEFAULT_OUTPUT},
    content::Artifact,
    placeholders::{self, Placeholder, Syntax},
    run_folder::{Spec, Task, Watchdog},
    secret::Secret,
};

use super::{Attempt, inputs::InputPaths};
use crate::{
    archive,
    backend::Placement,
    cache::Notes,
    download,
    python::Python,
    run_folder::{CODE, RunFolder, SECRETS},
    site::text,
};

const FETCHES_AT_ONCE: usize = 32;

/// Where an artifact lies in the run folder.
fn place_of_output(artifact: &str) -> PathBuf {
    let is_default = Path::new(artifact).starts_with(DEFAULT_OUTPUT);
    Path::new(if is_default { CODE } else { "outputs" }).join(artifact)
}

impl Attempt {
    pub(super) async fn stage_command(
        &self,
        command: &Command,
        earlier_outputs: &[Artifact],
        model_dirs: &[PathBuf],
        notes: Notes<'_>,
    ) -> anyhow::Result<InputPaths> {
        if let Some(code) = &command.code {
            notes("Fetching the code.".into());
            self.stage_code(code, notes).await?;
        }
        self.stage_outputs(command, earlier_outputs, notes).await?;
        let paths = self.stage_inputs(command, model_dirs, notes).await?;
        if command.has_secrets {
            let secrets: BTreeMap<String, Secret> =
                self.client().get(&["attempts", self.id.as_str(), "secrets"]).await?;
            self.folder.write(SECRETS, serde_json::to_vec(&secrets)?).await?;
        }
        Ok(paths)
    }

    async fn stage_code(&self, code: &Code, notes: Notes<'_>) -> anyhow::Result<()> {
        let packed = self.folder.path.join("code.archive");
        match code {
            Code::Archive { content } => _ = self.fetch(packed.clone(), content, notes).await?,
            Code::Snapshot { .. } => {
                let _turn = self.shift.downloads.acquire().await;
                let response = self.client().download(&["attempts", self.id.as_str(), "snapshot"]).await?;
                download::save(response, &packed, None, notes).await?;
            }
        }
        archive::unpack(packed, self.folder.path.join(CODE), "the code".into()).await
    }

    async fn stage_outputs(
        &self,
        command: &Command,
        earlier: &[Artifact],
        notes: Notes<'_>,
    ) -> anyhow::Result<()> {
        // What came with the code may hold links, and is among the earlier outputs if it is still wanted.
        let default = RunFolder { path: self.folder.path.join(place_of_output(DEFAULT_OUTPUT)) };
        match tokio::fs::symlink_metadata(&default.path).await {
            Ok(found) if !found.is_dir() => tokio::fs::remove_file(&default.path).await?,
            Ok(_) if !earlier.is_empty() => default.remove().await?,
            _ => {}
        }
        for name in command.outputs.iter().map(|name| name.as_str()).chain([DEFAULT_OUTPUT]) {
            tokio::fs::create_dir_all(self.folder.path.join(place_of_output(name))).await?;
        }
        if !earlier.is_empty() {
            notes("Putting back what the last attempt left in its outputs.".into());
        }
        self.fetch_all(earlier, &|path| self.folder.path.join(place_of_output(path)), notes).await
    }

    pub(super) async fn fetch_all(
        &self,
        files: &[Artifact],
        place: &(dyn Fn(&str) -> PathBuf + Sync),
        notes: Notes<'_>,
    ) -> anyhow::Result<()> {
        for some in files.chunks(FETCHES_AT_ONCE) {
            try_join_all(some.iter().map(|file| self.fetch(place(file.path.as_str()), &file.content, notes)))
                .await?;
        }
        Ok(())
    }

    pub(super) fn command_spec(
        &self,
        command: &Command,
        inputs: &InputPaths,
        python: &Python,
        placement: &Placement,
    ) -> anyhow::Result<Spec> {
        let (site, run) = (self.site(), &self.folder.path);
        let path_of = |placeholder: Placeholder<'_>| match placeholder {
            Placeholder::Input(name) => inputs.get(name).cloned(),
            Placeholder::Output(name) => text(&run.join(place_of_output(name))).ok(),
        };
        let fill = |text: &str, syntax| {
            placeholders::fill(text, syntax, path_of)
                .map_err(|unknown| anyhow::anyhow!("{unknown} is unknown"))
        };
        let env = command.env.iter().map(|(name, value)| Ok((name.clone(), fill(value, Syntax::Plain)?)));
        let environment_dir = command.environment.as_ref().map(|definition| site.environment_dir(definition));
        let task = Task::Command {
            working_dir: run.join(CODE),
            environment_dir: environment_dir.clone(),
            env: env.collect::<anyhow::Result<_>>()?,
            secrets_file: command.has_secrets.then(|| run.join(SECRETS)),
            distributed: command.distribution.is_some(),
        };
        let mut spec = site.spec(&*self.backend, python, placement, task)?;
        spec.command = vec!["bash".into(), "-c".into(), fill(&command.text, Syntax::Shell)?];
        spec.processes_per_node = command
            .distribution
            .map_or(1, |asked| asked.processes_per_node.unwrap_or(spec.processes_per_node));
        spec.watchdog = command
            .stall_minutes
            .map(|minutes| Watchdog { start_seconds: minutes * 60, stall_seconds: minutes * 60 });
        if let Some(folder) = environment_dir {
            if python.image.is_none() {
                spec.python = text(&folder.join("bin/python"))?;
            }
            // That check needs torch, which the user's environment may lack.
            spec.health.iter_mut().for_each(|health| health.all_reduce_gb_per_second = None);
        }
        Ok(spec)
    }
}
