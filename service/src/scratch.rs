//! Temporary files for the dataset reader, which needs to seek.

use std::{
    fs::File,
    io::{Seek, SeekFrom},
    os::fd::AsRawFd,
    path::PathBuf,
};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use crate::{ByteStream, Error, Result, Service, blobs::Blob};

pub const BUFFER_BYTES: usize = 1 << 20;

/// A file with no name, so that not even `kill -9` leaves it behind.
pub struct Scratch(pub File);

impl Scratch {
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    pub fn into_stream(mut self) -> Result<ByteStream> {
        self.0.seek(SeekFrom::Start(0))?;
        let chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(self.0), BUFFER_BYTES);
        Ok(chunks.map_err(Error::from).boxed())
    }
}

impl Service {
    pub(crate) fn scratch(&self) -> Result<Scratch> {
        Ok(Scratch(tempfile::tempfile_in(&self.settings.scratch_dir)?))
    }

    pub(crate) async fn spool(&self, source: impl Stream<Item = Result<Bytes>>) -> Result<Scratch> {
        let mut file =
            tokio::io::BufWriter::with_capacity(BUFFER_BYTES, tokio::fs::File::from_std(self.scratch()?.0));
        let mut source = std::pin::pin!(source);
        while let Some(chunk) = source.try_next().await? {
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        Ok(Scratch(file.into_inner().into_std().await))
    }

    pub(crate) async fn spool_blob(&self, blob: &Blob) -> Result<Scratch> {
        self.spool(self.open_blob(blob).await?.body).await
    }
}
