//! The worker's side of a run folder. An attempt wrote most of it, so nothing in it is trusted.

use std::{
    io::{self, ErrorKind, SeekFrom},
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::Context;
use nix::libc;
use serde::de::DeserializeOwned;
use tokio::{
    fs::{self, File},
    io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt},
};
use tunery_protocol::{
    command::DEFAULT_OUTPUT,
    content::{Content, Hasher, RelativePath},
    run_folder::{ExitRecord, Manifest, StopRequest},
};

use crate::trees;

/// Written when staging is done.
pub const SPEC: &str = "spec.json";
/// Written just before submission: while it is missing, nothing can have been submitted.
pub const SCRIPT: &str = "script.sh";
/// The script's first act, so also the sign that nodes were allocated and up.
pub const NODES: &str = "nodes";
/// How many Slurm gave the first node.
pub const GPUS: &str = "gpus";
pub const CLAIM: &str = "claim";
pub const REQUEST: &str = "request";
pub const MANIFEST: &str = "manifest.json";
/// A command's working folder.
pub const CODE: &str = "code";
pub const SECRETS: &str = "secrets.json";
const LONGEST_PATH: usize = 1000;
const SMALL_FILE_BYTES: u64 = 16 << 20;

/// Also used for a checkpoint's folder, which came out of a run folder.
#[derive(Clone)]
pub struct RunFolder {
    pub path: PathBuf,
}

impl RunFolder {
    /// The attempt's name on the cluster.
    pub fn job_name(&self) -> String {
        format!("tunery-{}", self.path.file_name().unwrap_or_default().display())
    }

    pub async fn has(&self, name: &str) -> io::Result<bool> {
        fs::try_exists(self.path.join(name)).await
    }

    pub async fn is_claimed(&self) -> io::Result<bool> {
        self.has(CLAIM).await
    }

    pub async fn modified(&self, name: &str) -> io::Result<Option<SystemTime>> {
        match fs::symlink_metadata(self.path.join(name)).await {
            Err(error) if is_missing(&error) => Ok(None),
            metadata => metadata?.modified().map(Some),
        }
    }

    /// When the attempt last wrote anything that it writes all along.
    pub async fn last_activity(&self) -> anyhow::Result<Option<SystemTime>> {
        let mut latest = self.modified(NODES).await?;
        for folder in ["logs", "telemetry"] {
            for path in self.files_below(folder).await? {
                latest = latest.max(self.modified(path.as_str()).await?);
            }
        }
        Ok(latest.max(self.modified("events.jsonl").await?))
    }

    /// Opens a plain file that really lies inside the folder, wherever links along its path lead.
    /// `None` if it has no more than `read_already` bytes.
    pub fn open_beyond(
        &self,
        name: &Path,
        read_already: Option<u64>,
    ) -> io::Result<Option<(std::fs::File, u64)>> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = std::fs::File::options().read(true).custom_flags(flags).open(self.path.join(name))?;
        let metadata = file.metadata()?;
        if read_already.is_some_and(|bytes| metadata.len() <= bytes) {
            return Ok(None);
        }
        let real = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        if real.starts_with(&self.path) && metadata.is_file() {
            Ok(Some((file, metadata.len())))
        } else {
            Err(io::Error::other("it is not a plain file of the run folder"))
        }
    }

    pub async fn open(&self, name: impl AsRef<Path>) -> anyhow::Result<File> {
        let (folder, own_name) = (self.clone(), name.as_ref().to_owned());
        let opened = tokio::task::spawn_blocking(move || folder.open_beyond(&own_name, None)).await?;
        let opened = opened.with_context(|| format!("cannot open {}", self.path.join(name).display()))?;
        Ok(opened.expect("no length was asked for").0.into())
    }

    pub async fn hash(&self, name: impl AsRef<Path>) -> anyhow::Result<Content> {
        let mut file = self.open(name).await?.into_std().await;
        let hashing = move || {
            let (mut hasher, mut buffer) = (Hasher::default(), vec![0; 1 << 20]);
            while let read @ 1.. = io::Read::read(&mut file, &mut buffer)? {
                hasher.update(&buffer[..read]);
            }
            Ok(hasher.finish())
        };
        tokio::task::spawn_blocking(hashing).await?
    }

    /// Whether every file of the manifest is here, unchanged. A file system that is away is an error, not a no.
    pub async fn matches(&self, manifest: &Manifest) -> anyhow::Result<bool> {
        let present = self.files_below("").await?;
        for file in &manifest.files {
            if present.binary_search(&file.path).is_err() || self.hash(&file.path).await? != file.content {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn read_range(
        &self,
        name: impl AsRef<Path>,
        from: SeekFrom,
        most: u64,
    ) -> anyhow::Result<Option<Vec<u8>>> {
        let mut file = match self.open(name).await {
            Err(error) if error.downcast_ref().is_some_and(is_missing) => return Ok(None),
            other => other?,
        };
        // Seeking back past the start fails, and leaves the position at the start.
        _ = file.seek(from).await;
        let mut bytes = Vec::new();
        file.take(most).read_to_end(&mut bytes).await?;
        Ok(Some(bytes))
    }

    pub async fn read_text(&self, name: impl AsRef<Path>) -> anyhow::Result<Option<String>> {
        let bytes = self.read_range(name, SeekFrom::Start(0), SMALL_FILE_BYTES).await?;
        Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    pub async fn read_json<T: DeserializeOwned>(&self, name: impl AsRef<Path>) -> anyhow::Result<Option<T>> {
        let text = self.read_text(name.as_ref()).await?;
        let value = text.map(|text| serde_json::from_str(&text)).transpose();
        value.with_context(|| format!("cannot understand {}", name.as_ref().display()))
    }

    pub async fn tail(&self, name: &str) -> anyhow::Result<String> {
        let bytes = self.read_range(name, SeekFrom::End(-2000), 2000).await?;
        Ok(String::from_utf8_lossy(&bytes.unwrap_or_default()).trim().to_owned())
    }

    pub async fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> io::Result<()> {
        let path = self.path.join(name);
        let draft = path.with_added_extension("draft");
        _ = fs::remove_file(&draft).await;
        let mode = if name == SECRETS { 0o600 } else { 0o666 };
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&draft).await?;
        file.write_all(contents.as_ref()).await?;
        file.flush().await?;
        file.sync_all().await?;
        fs::rename(draft, path).await
    }

    pub async fn request(&self, stop: StopRequest) -> io::Result<()> {
        self.write(REQUEST, if stop == StopRequest::Cancel { "cancel" } else { "suspend" }).await
    }

    /// One for each node that has ended. One that cannot be understood counts as missing.
    pub async fn exit_records(&self) -> anyhow::Result<Vec<ExitRecord>> {
        let mut records = Vec::new();
        for path in self.files_below("exit").await? {
            if path.as_str().ends_with(".json") {
                let Some(text) = self.read_text(&path).await? else { continue };
                match serde_json::from_str(&text) {
                    Ok(record) => records.push(record),
                    Err(error) => tracing::warn!(%error, %path, "an exit record is passed over"),
                }
            }
        }
        Ok(records)
    }

    /// The folders directly inside `name`.
    pub async fn folders_in(&self, name: &str) -> anyhow::Result<Vec<RelativePath>> {
        Ok(self
            .entries(name)
            .await?
            .into_iter()
            .filter(|(_, kind)| kind.is_dir())
            .map(|(path, _)| path)
            .collect())
    }

    /// Every plain file below `name`, in order. Links are left out.
    pub async fn files_below(&self, name: &str) -> anyhow::Result<Vec<RelativePath>> {
        let (mut files, mut unvisited) = (Vec::new(), self.entries(name).await?);
        while let Some((path, kind)) = unvisited.pop() {
            if kind.is_dir() {
                unvisited.extend(self.entries(path.as_str()).await?);
            } else if kind.is_file() {
                files.push(path);
            }
        }
        files.sort();
        Ok(files)
    }

    async fn entries(&self, name: &str) -> anyhow::Result<Vec<(RelativePath, std::fs::FileType)>> {
        let folder = self.path.join(name);
        match fs::symlink_metadata(&folder).await {
            Ok(metadata) if metadata.is_dir() => {}
            Err(error) if !is_missing(&error) => return Err(error.into()),
            _ => return Ok(Vec::new()),
        }
        let (mut listing, mut entries) = (fs::read_dir(folder).await?, Vec::new());
        while let Some(entry) = listing.next_entry().await? {
            // A command may give a file any name. The supervisor tells its owner of those that are left out.
            let path = Path::new(name).join(entry.file_name()).into_os_string().into_string().ok();
            let Some(Ok(path)) = path.filter(|path| path.len() <= LONGEST_PATH).map(RelativePath::try_from)
            else {
                continue;
            };
            // A file can be renamed between the listing and this look at it.
            match entry.file_type().await {
                Err(error) if is_missing(&error) => {}
                kind => entries.push((path, kind?)),
            }
        }
        Ok(entries)
    }

    /// A command's own, and those of any task, in order.
    pub async fn outputs(&self) -> anyhow::Result<Vec<RelativePath>> {
        match self.list_outputs().await {
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::PermissionDenied) => {
                self.open_up().await;
                self.list_outputs().await
            }
            other => other,
        }
    }

    async fn list_outputs(&self) -> anyhow::Result<Vec<RelativePath>> {
        let has_code = self.folders_in("").await?.iter().any(|name| name.as_str() == CODE);
        let own =
            if has_code { self.files_below(&format!("{CODE}/{DEFAULT_OUTPUT}")).await? } else { Vec::new() };
        Ok([own, self.files_below("outputs").await?].concat())
    }

    /// A command may have taken away its own permissions.
    pub async fn open_up(&self) {
        let path = self.path.clone();
        _ = tokio::task::spawn_blocking(move || trees::open_up(&path)).await;
    }

    pub async fn remove(&self) -> io::Result<()> {
        let removed = match fs::remove_dir_all(&self.path).await {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                self.open_up().await;
                fs::remove_dir_all(&self.path).await
            }
            other => other,
        };
        removed.or_else(|error| if is_missing(&error) { Ok(()) } else { Err(error) })
    }
}

pub fn is_missing(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn folder_in(root: &tempfile::TempDir) -> RunFolder {
        let path = root.path().canonicalize().unwrap().join("run");
        std::fs::create_dir_all(path.join("outputs")).unwrap();
        RunFolder { path }
    }

    #[tokio::test]
    async fn no_link_leads_out_of_the_folder() {
        let root = tempfile::tempdir().unwrap();
        let folder = folder_in(&root);
        std::fs::write(root.path().join("token"), "secret").unwrap();
        std::fs::write(folder.path.join("outputs/honest"), "fine").unwrap();
        symlink(root.path().join("token"), folder.path.join("outputs/file")).unwrap();
        symlink(root.path(), folder.path.join("outputs/folder")).unwrap();
        symlink(root.path(), folder.path.join("logs")).unwrap();

        let listed = folder.files_below("outputs").await.unwrap();
        assert_eq!(listed.iter().map(RelativePath::as_str).collect::<Vec<_>>(), ["outputs/honest"]);
        assert_eq!(folder.files_below("logs").await.unwrap(), []);
        assert!(folder.open("outputs/file").await.is_err());
        assert!(folder.open("outputs/folder/token").await.is_err());
        assert_eq!(folder.tail("outputs/honest").await.unwrap(), "fine");
    }
}
