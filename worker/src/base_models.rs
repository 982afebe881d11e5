//! Getting a base model onto the cluster, or finding it there.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use anyhow::Context;
use tunery_protocol::{
    content::{Hasher, RelativePath, Sha256},
    model::{BaseModel, ModelFile, ModelSource, UNPINNED, is_model_file},
    site::SlurmWord,
};

use crate::{
    Worker,
    cache::{self, Notes},
    download,
    site::{Site, Unusable},
};

/// A folder's revision covers this much of each file, at each of `SAMPLES` places.
const SAMPLE_BYTES: u64 = 64 << 10;
const SAMPLES: u64 = 16;

impl Worker {
    /// Looks for each file every time, because scratch file systems purge them one by one.
    /// `index` is its place among the attempt's base models.
    pub(crate) async fn base_model(
        &self,
        attempt: &SlurmWord,
        index: usize,
        model: &BaseModel,
        notes: Notes<'_>,
    ) -> anyhow::Result<PathBuf> {
        let site = &self.site;
        let entry = match model.source {
            ModelSource::Folder => {
                let (folder, revision) = site.listed_folder(&model.name).await?;
                let changed = format!(
                    "the files in {} have changed since revision {}; put them back, or start a new job",
                    model.name, model.revision
                );
                anyhow::ensure!(model.revision == UNPINNED || model.revision == revision, Unusable(changed));
                return Ok(folder);
            }
            ModelSource::Hub | ModelSource::PrivateHub => {
                let entry =
                    RelativePath::try_from(format!("{}/{}", model.name, model.revision)).map_err(Unusable)?;
                if let Some(folder) = site.in_readable_cache(model).await {
                    return Ok(folder);
                }
                entry.to_string()
            }
            ModelSource::Bucket | ModelSource::Stored => {
                format!("_relayed/{}", Sha256::of_json(&(&model.name, &model.revision)).short())
            }
        };
        let folder = site.cache.path("models").join(entry);
        cache::mark_used(&folder).await;
        if holds(&folder, model).await? {
            return Ok(folder);
        }
        let _lock = cache::lock(&folder).await?;
        for file in &model.files {
            let to = folder.join(&file.path);
            if !tokio::fs::try_exists(&to).await? {
                notes(format!("Downloading {} of {}.", file.path, model.name));
                let fetch = async {
                    download::save(
                        self.open(attempt, index, model, file).await?,
                        &to,
                        file.sha256.as_ref(),
                        notes,
                    )
                    .await
                };
                fetch.await.with_context(|| format!("cannot download {} of {}", file.path, model.name))?;
            }
        }
        Ok(folder)
    }

    async fn open(
        &self,
        attempt: &SlurmWord,
        index: usize,
        model: &BaseModel,
        file: &ModelFile,
    ) -> anyhow::Result<reqwest::Response> {
        let path = file.path.as_str().split('/');
        if model.source != ModelSource::Hub {
            let index = index.to_string();
            let route: Vec<_> =
                ["attempts", attempt.as_str(), "base_models", &index].into_iter().chain(path).collect();
            return Ok(self.client.download(&route).await?);
        }
        let mut url = self.site.hub_url.clone();
        (url.path_segments_mut().ok().context("HF_ENDPOINT must be an HTTP address")?)
            .pop_if_empty()
            .extend(model.name.split('/').chain(["resolve", &model.revision]).chain(path));
        self.site.cache.network.get(url).await
    }
}

impl Site {
    /// A model that one of the readable folders holds, as a Hugging Face cache, is read in place.
    async fn in_readable_cache(&self, model: &BaseModel) -> Option<PathBuf> {
        let entry = format!("models--{}/snapshots/{}", model.name.replace('/', "--"), model.revision);
        for root in &self.profile.readable_folders {
            for folder in [root.join(&entry), root.join("hub").join(&entry)] {
                if holds(&folder, model).await.unwrap_or(false) {
                    return Some(folder);
                }
            }
        }
        None
    }

    /// A folder below one that the admin listed, and its revision.
    pub async fn listed_folder(&self, name: &str) -> anyhow::Result<(PathBuf, String)> {
        let (folder, roots) = (PathBuf::from(name), self.profile.readable_folders.clone());
        let missing = Unusable(format!(
            "there is no model in {name} that this cluster's `readable_folders` open; check the path"
        ));
        tokio::task::spawn_blocking(move || {
            let is_listed = |path: &Path| Self::is_listed(&roots, path);
            let is_model = ["config.json", "model_index.json"].iter().any(|name| folder.join(name).is_file());
            anyhow::ensure!(is_model && is_listed(&folder), missing);
            let mut hasher = Hasher::default();
            for path in model_files(&folder)? {
                let outside = format!(
                    "{} is a link out of this cluster's `readable_folders`; copy the file there",
                    path.display()
                );
                anyhow::ensure!(is_listed(&path), Unusable(outside));
                hasher.update(path.strip_prefix(&folder)?.as_os_str().as_encoded_bytes());
                hasher.update(&samples(&path)?);
            }
            Ok((folder, hasher.finish().sha256.short().to_owned()))
        })
        .await?
    }
}

/// All that the libraries might read, in order.
fn model_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let children = |folder: &Path| {
        std::fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()
    };
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let (mut files, is_pipeline) = (children(folder)?, folder.join("model_index.json").exists());
    let is_part = |name: String| name == "additional_chat_templates" || is_pipeline && !name.starts_with('.');
    for part in files.clone().iter().filter(|path| path.is_dir() && is_part(name(path))) {
        files.extend(children(part)?);
    }
    files.retain(|path| is_model_file(&name(path)) && !path.is_dir());
    files.sort();
    Ok(files)
}

/// Its size and some of its bytes: reading whole weights at each start would take minutes.
fn samples(path: &Path) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let bytes = file.metadata()?.len();
    let mut samples = format!("\0{bytes}\0").into_bytes();
    for start in (0..bytes).step_by((bytes / SAMPLES).max(SAMPLE_BYTES) as usize) {
        file.seek(SeekFrom::Start(start))?;
        file.by_ref().take(SAMPLE_BYTES).read_to_end(&mut samples)?;
    }
    Ok(samples)
}

pub async fn holds(folder: &Path, model: &BaseModel) -> io::Result<bool> {
    for file in &model.files {
        if !tokio::fs::try_exists(folder.join(&file.path)).await? {
            return Ok(false);
        }
    }
    Ok(true)
}
