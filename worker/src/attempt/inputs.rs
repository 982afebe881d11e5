//! A command's inputs. What the cluster caches is shared with other jobs, so each attempt gets only links to it.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::ensure;
use tunery_protocol::{
    command::{Command, Input},
    content::Sha256,
    model::BaseModel,
};

use super::Attempt;
use crate::{
    archive,
    cache::{self, Notes},
    run_folder::RunFolder,
    site::text,
    trees,
};

/// Each input's path, by its name.
pub(super) type InputPaths = BTreeMap<String, String>;

impl Attempt {
    pub(super) async fn stage_inputs(
        &self,
        command: &Command,
        model_dirs: &[PathBuf],
        notes: Notes<'_>,
    ) -> anyhow::Result<InputPaths> {
        let (mut paths, mut model_dirs) = (InputPaths::new(), model_dirs.iter());
        for (name, input) in &command.inputs {
            let path = match input {
                Input::Model { base_model } => {
                    self.lend_model(name, base_model, model_dirs.next().cloned().unwrap_or_default()).await?
                }
                Input::Folder { path } => self.site().require_listed(path).await?,
                Input::File { file } => self.stage_files(name, input, notes).await?.join(&file.path),
                Input::Archive { .. } | Input::Files { .. } => self.stage_files(name, input, notes).await?,
            };
            paths.insert(name.clone(), text(&path)?);
        }
        Ok(paths)
    }

    fn input_dir(&self, name: &str) -> PathBuf {
        self.folder.path.join("inputs").join(name)
    }

    /// Fine-tunes and replicas read the same cached folder. One of the site's own is read in place.
    async fn lend_model(&self, name: &str, model: &BaseModel, kept: PathBuf) -> anyhow::Result<PathBuf> {
        if !kept.starts_with(self.site().cache.path("models")) {
            return Ok(kept);
        }
        let own = self.input_dir(name);
        let pairs: Vec<_> =
            model.files.iter().map(|file| (kept.join(&file.path), own.join(&file.path))).collect();
        tokio::task::spawn_blocking(move || {
            pairs.iter().try_for_each(|(file, twin)| trees::lend(file, twin))
        })
        .await??;
        Ok(own)
    }

    /// An input is fetched once for the cluster.
    async fn stage_files(&self, name: &str, input: &Input, notes: Notes<'_>) -> anyhow::Result<PathBuf> {
        let entry =
            self.site().work_dir.join("prepared").join(format!("input-{}", Sha256::of_json(input).short()));
        let (kept, own) = (entry.join("files"), self.input_dir(name));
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
}
