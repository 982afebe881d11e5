//! Python environments and base models, shared by every worker and data folder of one Unix user.
//!
//! An entry is a folder with a `.lock` file beside it, whose time is that of the entry's last use.

use std::{
    fs::{File, TryLockError},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::Context;

pub use crate::download::Notes;
use crate::{profile::Network, run_folder::is_missing};

/// Holds the number of files that the entry had when it was filled.
const COMPLETE: &str = ".complete";
pub(crate) const LOCK_EXTENSION: &str = "lock";

pub struct Cache {
    root: PathBuf,
    pub(crate) network: Network,
}

impl Cache {
    pub fn new(root: PathBuf, network: Network) -> anyhow::Result<Self> {
        let usable = std::fs::create_dir_all(&root).and_then(|()| root.canonicalize());
        let root =
            usable.with_context(|| format!("cannot create {}; set TUNERY_CACHE_DIR", root.display()))?;
        Ok(Self { root, network })
    }

    pub fn root(&self) -> &Path {
        &self.root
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
        mark_used(folder).await;
        if !is_complete(folder).await? {
            let _lock = lock(folder).await?;
            if !is_complete(folder).await? {
                fill.await?;
                seal(folder).await?;
            }
        }
        Ok(())
    }
}

pub(crate) async fn seal(folder: &Path) -> io::Result<()> {
    tokio::fs::write(folder.join(COMPLETE), count_files(folder).await?.to_string()).await
}

pub(crate) async fn sealed_at(folder: &Path) -> io::Result<SystemTime> {
    tokio::fs::metadata(folder.join(COMPLETE)).await?.modified()
}

/// Its next use fills it again.
pub(crate) async fn forget(folder: &Path) {
    _ = tokio::fs::remove_file(folder.join(COMPLETE)).await;
}

pub(crate) async fn is_complete(folder: &Path) -> io::Result<bool> {
    tokio::fs::try_exists(folder.join(COMPLETE)).await
}

/// Whether the entry lacks files, in which case its next use fills it again.
pub(crate) async fn forget_if_purged(folder: &Path) -> anyhow::Result<bool> {
    let expected = match tokio::fs::read_to_string(folder.join(COMPLETE)).await {
        Err(error) if is_missing(&error) => return Ok(true),
        text => text?.parse().unwrap_or(0),
    };
    let purged = count_files(folder).await? < expected;
    if purged {
        tracing::warn!(folder = %folder.display(), "files have been purged from the cache");
        forget(folder).await;
    }
    Ok(purged)
}

async fn count_files(folder: &Path) -> io::Result<u64> {
    fn count(folder: &Path) -> io::Result<u64> {
        std::fs::read_dir(folder)?.try_fold(0, |sum, entry| {
            let entry = entry?;
            let is_ours = entry.file_name() == COMPLETE || entry.file_name() == "__pycache__";
            Ok(sum
                + if is_ours {
                    0
                } else if entry.file_type()?.is_dir() {
                    count(&entry.path())?
                } else {
                    1
                })
        })
    }
    let folder = folder.to_owned();
    tokio::task::spawn_blocking(move || count(&folder)).await?
}

/// Does nothing for a folder that is no entry, or one that belongs to someone else.
pub(crate) async fn mark_used(folder: &Path) {
    let path = folder.with_added_extension(LOCK_EXTENSION);
    let touch = move || File::options().write(true).open(path)?.set_modified(SystemTime::now());
    _ = tokio::task::spawn_blocking(touch).await;
}

/// Removes an entry unless someone is filling it or has just used it. The lock file stays: others may be
/// waiting on it.
pub(crate) fn evict(folder: &Path, unused_for: Duration) -> io::Result<bool> {
    let lock = File::options().write(true).open(folder.with_added_extension(LOCK_EXTENSION))?;
    if !folder.exists()
        || lock.try_lock().is_err()
        || lock.metadata()?.modified()?.elapsed().unwrap_or_default() < unused_for
    {
        return Ok(false);
    }
    _ = std::fs::remove_file(folder.join(COMPLETE));
    std::fs::remove_dir_all(folder).map(|()| true)
}

/// Polls rather than blocks, so that a cancel or a shutdown need not wait for another's download.
pub(crate) async fn lock(folder: &Path) -> anyhow::Result<File> {
    tokio::fs::create_dir_all(folder.parent().context("a cache entry has a parent")?).await?;
    let file = tokio::fs::File::create(folder.with_added_extension(LOCK_EXTENSION)).await?.into_std().await;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(250)).await,
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
}
