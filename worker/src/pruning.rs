//! Removes finished run folders and unused caches, by the profile's retention.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use tunery_protocol::run_folder::StopRequest;

use crate::{
    attempt::Staged,
    cache::{self, LOCK_EXTENSION},
    python,
    reconcile::Shift,
    run_folder::{RunFolder, SCRIPT, SECRETS},
    site::Site,
    trees,
};

const FINISHED: &str = "finished";
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);
/// Whatever the profile says: an entry is unclaimed between being staged and being listed in a run folder.
const LEAST_UNUSED: Duration = Duration::from_secs(5);

fn hours(hours: f64) -> Duration {
    Duration::from_secs_f64(hours * 3600.0)
}

impl Site {
    /// Takes a run folder out of use. A zombie on a lost node notices that, and exits.
    pub async fn retire(&self, folder: &RunFolder) -> anyhow::Result<()> {
        if self.profile.retention.run_folder_hours > 0.0 && folder.has(SCRIPT).await? {
            let kept = self.work_dir.join(FINISHED).join(folder.path.file_name().unwrap_or_default());
            tokio::fs::create_dir_all(self.work_dir.join(FINISHED)).await?;
            _ = tokio::fs::remove_file(folder.path.join(SECRETS)).await;
            // This also dates the folder.
            folder.request(StopRequest::Cancel).await?;
            if tokio::fs::rename(&folder.path, kept).await.is_ok() {
                return Ok(());
            }
        }
        // A last write, by Slurm or by a stop request, can make the first try fail.
        if folder.remove().await.is_err() {
            folder.remove().await?;
        }
        Ok(())
    }
}

impl Shift {
    pub async fn keep_pruning(&self) -> Infallible {
        let retention = &self.worker.site.profile.retention;
        let spans = [retention.run_folder_hours, retention.prepared_days * 24.0, retention.cache_days * 24.0];
        let shortest =
            spans.into_iter().filter(|&span| span > 0.0).map(hours).min().unwrap_or(LONGEST_INTERVAL);
        loop {
            if let Err(error) = self.prune().await {
                tracing::warn!(error = format!("{error:#}"), "cannot prune the work folder or the cache");
            }
            tokio::time::sleep((shortest / 4).clamp(LEAST_UNUSED / 2, LONGEST_INTERVAL)).await;
        }
    }

    async fn prune(&self) -> anyhow::Result<()> {
        let site = &self.worker.site;
        // Listed first, so that the assignments cover every folder in the list.
        let folders = RunFolder { path: self.runs.clone() }.folders_in("").await?;
        let desired = self.desired.borrow().clone();
        for name in folders {
            let folder = RunFolder { path: self.runs.join(&name) };
            if desired.assignments.iter().any(|live| live.attempt_id.as_str() == name.as_str()) {
                for entry in Staged::read(&folder).await?.iter().flat_map(Staged::cache_entries) {
                    cache::mark_used(entry).await;
                }
            } else if let Err(error) = self.clear_stray(&folder).await {
                tracing::warn!(error = format!("{error:#}"), folder = %name, "cannot clear a run folder");
            }
        }

        let (retention, work_dir, root) =
            (site.profile.retention.clone(), site.work_dir.clone(), site.cache.root().to_owned());
        let evicting = move || {
            let age = |path: &Path| path.metadata().ok()?.modified().ok()?.elapsed().ok();
            for folder in children(&work_dir.join(FINISHED)) {
                if age(&folder) > Some(hours(retention.run_folder_hours)) {
                    trees::open_up(&folder);
                    _ = std::fs::remove_dir_all(folder);
                }
            }
            evict_below(&work_dir.join("prepared"), retention.prepared_days, 0);
            evict_below(&root.join("runtime"), retention.cache_days, 0);
            evict_below(&root.join("models"), retention.cache_days, 2);
            evict_below(&root.join("envs"), retention.cache_days, 0)
        };
        if tokio::task::spawn_blocking(evicting).await? > 0 {
            python::forget_packages(&site.cache).await?;
        }
        Ok(())
    }

    /// What an earlier worker left of an attempt that is over.
    async fn clear_stray(&self, folder: &RunFolder) -> anyhow::Result<()> {
        let site = &self.worker.site;
        if folder.has(SCRIPT).await? {
            folder.request(StopRequest::Cancel).await?;
            site.beside.kill(folder).await?;
            site.cluster().kill(folder).await?;
        }
        site.retire(folder).await
    }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Entries may lie up to `depth` folders further down. Gives how many were removed.
fn evict_below(folder: &Path, unused_days: f64, depth: u32) -> usize {
    let evict = |path: PathBuf| match path.with_added_extension(LOCK_EXTENSION).is_file() {
        true => match cache::evict(&path, hours(unused_days * 24.0).max(LEAST_UNUSED)) {
            Ok(removed) => usize::from(removed),
            Err(error) => {
                tracing::warn!(%error, entry = %path.display(), "cannot remove an unused cache entry");
                0
            }
        },
        false if depth > 0 => evict_below(&path, unused_days, depth - 1),
        false => 0,
    };
    children(folder).filter(|path| path.is_dir()).map(evict).sum()
}
