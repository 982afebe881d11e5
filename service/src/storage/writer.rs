//! Writing an object of unknown length in a little memory.

use bytes::Bytes;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt, PutPayloadMut, path::Path};
use tokio::task::JoinSet;

use crate::Result;

const PARTS_IN_FLIGHT: usize = 2;

/// S3's smallest parts at first, so that many uploads fit in memory at once. Then larger ones, so that
/// its 10,000 parts reach 200 GB.
pub fn part_bytes(parts_sent: u32) -> usize {
    if parts_sent < 1000 { 5 << 20 } else { 22 << 20 }
}

/// Dropped before `finish`, as when a client hangs up, it leaves nothing behind.
pub struct Writer<'a> {
    store: &'a dyn ObjectStore,
    path: Path,
    buffer: PutPayloadMut,
    upload: Option<Box<dyn MultipartUpload>>,
    in_flight: JoinSet<object_store::Result<()>>,
    parts_sent: u32,
}

impl<'a> Writer<'a> {
    pub fn new(store: &'a dyn ObjectStore, path: Path) -> Self {
        Self { store, path, buffer: empty(), upload: None, in_flight: JoinSet::new(), parts_sent: 0 }
    }

    pub async fn write(&mut self, mut chunk: Bytes) -> Result<()> {
        while !chunk.is_empty() {
            let room = part_bytes(self.parts_sent) - self.buffer.content_length();
            // Copied, because a small slice can keep a whole network buffer alive.
            self.buffer.extend_from_slice(&chunk.split_to(room.min(chunk.len())));
            if self.buffer.content_length() == part_bytes(self.parts_sent) {
                self.send_part().await?;
            }
        }
        Ok(())
    }

    async fn send_part(&mut self) -> Result<()> {
        self.wait_until_in_flight(PARTS_IN_FLIGHT - 1).await?;
        let upload = match &mut self.upload {
            Some(upload) => upload,
            None => self.upload.insert(self.store.put_multipart(&self.path).await?),
        };
        self.in_flight.spawn(upload.put_part(std::mem::replace(&mut self.buffer, empty()).freeze()));
        self.parts_sent += 1;
        Ok(())
    }

    async fn wait_until_in_flight(&mut self, at_most: usize) -> Result<()> {
        while self.in_flight.len() > at_most
            && let Some(sent) = self.in_flight.join_next().await
        {
            sent??;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<()> {
        if self.upload.is_none() {
            self.store.put(&self.path, std::mem::take(&mut self.buffer).freeze()).await?;
        } else if !self.buffer.is_empty() {
            self.send_part().await?;
        }
        self.wait_until_in_flight(0).await?;
        if let Some(upload) = &mut self.upload {
            upload.complete().await?;
        }
        self.upload = None;
        Ok(())
    }
}

fn empty() -> PutPayloadMut {
    PutPayloadMut::new().with_block_size(256 << 10)
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        if let Some(mut upload) = self.upload.take() {
            tokio::spawn(async move { upload.abort().await });
        }
    }
}
