//! The worker's side of a run folder. An attempt wrote most of it, so nothing in it is trusted.

use std::{
    io::{self, ErrorKind, SeekFrom},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use nix::libc;
use serde::de::DeserializeOwned;
use tokio::{
    fs::{self, File},
    io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt},
};
use tunery_protocol::{
    content::RelativePath,
    run_folder::{Event, ExitRecord, StopRequest},
    worker::EventBatch,
};

/// Written last, just before submission: while it is missing, nothing can have been submitted.
pub const SCRIPT: &str = "script.sh";
pub const LAUNCH_LOG: &str = "logs/launch.log";
pub const NODES: &str = "nodes";
const EVENT_BATCH_BYTES: u64 = 1 << 20;
const SMALL_FILE_BYTES: u64 = 16 << 20;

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
        self.has("claim").await
    }

    /// Opens a plain file that really lies inside the folder, wherever links along its path lead.
    pub async fn open(&self, name: impl AsRef<Path>) -> anyhow::Result<File> {
        let path = self.path.join(name);
        let file = fs::OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(&path)
            .await;
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        let real = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).await?;
        let plain = real.starts_with(&self.path) && file.metadata().await?.is_file();
        ensure!(plain, "{} is not a plain file of the run folder", path.display());
        Ok(file)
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
        let mut file = File::create_new(&draft).await?;
        file.write_all(contents.as_ref()).await?;
        file.flush().await?;
        file.sync_all().await?;
        fs::rename(draft, path).await
    }

    pub async fn request(&self, stop: StopRequest) -> io::Result<()> {
        self.write("request", if stop == StopRequest::Cancel { "cancel" } else { "suspend" }).await
    }

    /// The whole lines from `offset` on. A half-written last line waits for the next call.
    pub async fn events(&self, offset: u64) -> anyhow::Result<Option<EventBatch>> {
        let bytes = self
            .read_range("events.jsonl", SeekFrom::Start(offset), EVENT_BATCH_BYTES)
            .await?
            .unwrap_or_default();
        let length = match bytes.iter().rposition(|&byte| byte == b'\n') {
            Some(newline) => newline + 1,
            // A line too long for any batch must not hold up those behind it.
            None if bytes.len() as u64 == EVENT_BATCH_BYTES => bytes.len(),
            None => return Ok(None),
        };
        let parse = |line: &[u8]| {
            serde_json::from_slice::<Event>(line)
                .inspect_err(|error| tracing::warn!(%error, "skipped an event"))
                .ok()
        };
        let events = bytes[..length].split_inclusive(|&byte| byte == b'\n').filter_map(parse).collect();
        Ok(Some(EventBatch { from_offset: offset, to_offset: offset + length as u64, events }))
    }

    /// One for each node that has ended.
    pub async fn exit_records(&self) -> anyhow::Result<Vec<ExitRecord>> {
        let mut records = Vec::new();
        for path in self.files_below("exit").await? {
            if path.as_str().ends_with(".json") {
                records.extend(self.read_json(&path).await?);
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
            let path =
                format!("{name}/{}", entry.file_name().display()).try_into().map_err(anyhow::Error::msg)?;
            entries.push((path, entry.file_type().await?));
        }
        Ok(entries)
    }

    pub async fn remove(&self) -> io::Result<()> {
        fs::remove_dir_all(&self.path)
            .await
            .or_else(|error| if is_missing(&error) { Ok(()) } else { Err(error) })
    }
}

fn is_missing(error: &io::Error) -> bool {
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

    #[tokio::test]
    async fn each_event_is_read_once_wherever_the_file_is_cut() {
        let root = tempfile::tempdir().unwrap();
        let folder = folder_in(&root);
        let line =
            |step| format!("{{\"type\":\"metrics\",\"time\":1.5,\"step\":{step},\"values\":{{\"é\":1}}}}\n");
        let text = [line(1), "not an event\n".into(), line(2), line(3)].concat().into_bytes();
        for stride in [1, 7, 64, text.len()] {
            let (mut offset, mut steps) = (0, Vec::new());
            for written in (0..text.len()).step_by(stride).chain([text.len()]) {
                std::fs::write(folder.path.join("events.jsonl"), &text[..written]).unwrap();
                if let Some(batch) = folder.events(offset).await.unwrap() {
                    offset = batch.to_offset;
                    steps.extend(batch.events.iter().map(|event| match event {
                        Event::Metrics { step, .. } => *step,
                        other => panic!("{other:?}"),
                    }));
                }
            }
            assert_eq!(steps, [1, 2, 3], "written {stride} bytes at a time");
        }
    }
}
