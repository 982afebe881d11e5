//! Python environments and base models, shared by every worker and data folder of one Unix user.

use std::{
    fs::{File, TryLockError},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use tunery_protocol::fine_tune::BaseModel;
use url::Url;

use crate::download;
pub use crate::download::Notes;

const COMPLETE: &str = ".complete";

pub struct Cache {
    root: PathBuf,
}

impl Cache {
    pub fn new(root: PathBuf) -> anyhow::Result<Self> {
        let usable = std::fs::create_dir_all(&root).and_then(|()| root.canonicalize());
        Ok(Self {
            root: usable
                .with_context(|| format!("cannot create {}; set TUNERY_CACHE_DIR", root.display()))?,
        })
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(name)
    }

    /// Runs `fill` unless the folder is complete, one process at a time. It fills the folder in place, since
    /// environments cannot be moved, and must cope with what an interrupted run left there.
    pub async fn ensure(
        &self,
        folder: &Path,
        fill: impl Future<Output = anyhow::Result<()>>,
    ) -> anyhow::Result<()> {
        let marker = folder.join(COMPLETE);
        if !tokio::fs::try_exists(&marker).await? {
            let _lock = lock(folder).await?;
            if !tokio::fs::try_exists(&marker).await? {
                fill.await?;
                tokio::fs::write(marker, "").await?;
            }
        }
        Ok(())
    }

    /// Looks for each file every time, because scratch file systems purge them one by one.
    pub(crate) async fn base_model(
        &self,
        hub: &Url,
        model: &BaseModel,
        notes: Notes<'_>,
    ) -> anyhow::Result<PathBuf> {
        let folder = self.path("models").join(&model.name).join(&model.revision);
        let _lock = lock(&folder).await?;
        for file in &model.files {
            let to = folder.join(&file.path);
            if tokio::fs::try_exists(&to).await? {
                continue;
            }
            notes(format!("Downloading {} of {}.", file.path, model.name));
            let mut url = hub.clone();
            let route = [model.name.as_str(), "resolve", model.revision.as_str(), file.path.as_str()];
            (url.path_segments_mut().ok().context("HF_ENDPOINT must be an HTTP address")?)
                .pop_if_empty()
                .extend(route.iter().flat_map(|part| part.split('/')));
            (download::fetch(url, &to, file.sha256.as_ref(), notes).await)
                .with_context(|| format!("cannot download {} of {}", file.path, model.name))?;
        }
        Ok(folder)
    }
}

/// Polls rather than blocks, so that a cancel or a shutdown need not wait for another's download.
async fn lock(folder: &Path) -> anyhow::Result<File> {
    tokio::fs::create_dir_all(folder.parent().context("a cache entry has a parent")?).await?;
    let file = tokio::fs::File::create(folder.with_added_extension("lock")).await?.into_std().await;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(100)).await,
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
}
