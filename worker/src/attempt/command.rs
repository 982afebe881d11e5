//! Staging a user's command: its code, its inputs, and the outputs that its last attempt left.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::ensure;
use futures::future::try_join_all;
use tunery_protocol::{
    command::{Code, Command, DEFAULT_OUTPUT, Input},
    content::{Artifact, Sha256},
    placeholders::{self, Placeholder, Syntax},
    run_folder::{Spec, Task, Watchdog},
    secret::Secret,
};

use super::Attempt;
use crate::{
    archive,
    backend::Placement,
    cache::{self, Notes},
    download,
    python::Python,
    run_folder::{CODE, RunFolder, SECRETS},
    site::text,
    trees,
};

const FETCHES_AT_ONCE: usize = 32;

/// Each input's path, by its name.
type InputPaths = BTreeMap<String, String>;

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
        let (mut paths, mut model_dirs) = (InputPaths::new(), model_dirs.iter());
        for (name, input) in &command.inputs {
            let path = match input {
                Input::Model { .. } => model_dirs.next().cloned().unwrap_or_default(),
                Input::Folder { path } => self.site().require_listed(path).await?,
                Input::File { file } => self.stage_input(name, input, notes).await?.join(&file.path),
                Input::Archive { .. } | Input::Files { .. } => self.stage_input(name, input, notes).await?,
            };
            paths.insert(name.clone(), text(&path)?);
        }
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

    /// An input is fetched once for the cluster. Each attempt gets its own folder of links to those files.
    async fn stage_input(&self, name: &str, input: &Input, notes: Notes<'_>) -> anyhow::Result<PathBuf> {
        let entry =
            self.site().work_dir.join("prepared").join(format!("input-{}", Sha256::of_json(input).short()));
        let (kept, own) = (entry.join("files"), self.folder.path.join("inputs").join(name));
        let fill = async {
            notes(format!("Fetching the input {name}."));
            RunFolder { path: entry.clone() }.remove().await?;
            tokio::fs::create_dir_all(&kept).await?;
            match input {
                Input::File { file } => _ = self.fetch(kept.join(&file.path), &file.content, notes).await?,
                Input::Files { files } => self.fetch_all(files, &|path| kept.join(path), notes).await?,
                Input::Archive { content } => {
                    let packed = self.fetch(entry.join("archive"), content, notes).await?;
                    archive::unpack(packed, kept.clone(), format!("the input {name}")).await?;
                }
                Input::Model { .. } | Input::Folder { .. } => {}
            }
            let kept = kept.clone();
            Ok(tokio::task::spawn_blocking(move || trees::protect(&kept)).await??)
        };
        cache::forget_if_purged(&entry).await?;
        self.site().cache.ensure(&entry, fill).await?;
        let _lock = cache::lock(&entry).await?;
        let (from, to) = (kept.clone(), own.clone());
        let written_at = tokio::task::spawn_blocking(move || trees::mirror(&from, &to)).await??;
        if written_at > cache::sealed_at(&entry).await? {
            cache::forget(&entry).await;
        }
        ensure!(
            !cache::forget_if_purged(&entry).await?,
            "the cluster's copy of the input {name} had been changed"
        );
        Ok(own)
    }

    async fn fetch_all(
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
