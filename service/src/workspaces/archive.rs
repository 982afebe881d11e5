//! A snapshot as a tar archive, put together from its packs as it is sent.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use tunery_protocol::content::{Hasher, Sha256};

use super::snapshots::{Manifest, Packed, SnapshotFile};
use crate::{ByteStream, Result, Service, storage};

/// Files that lie within this much of a pack are fetched in one read.
const READ_BYTES: u64 = 4 << 20;
/// Files with the same content share their bytes, so a read may give far more than it took.
const FILES_AT_ONCE: usize = 256;
const BLOCK: u64 = 512;
/// Fixed, and late enough for zip files and wheels that are built from the code.
const MODIFIED: u64 = 1_577_836_800;

impl Packed {
    fn end(&self) -> u64 {
        self.start + self.file.bytes
    }
}

impl Service {
    /// Each file is checked against its hash. The stream fails rather than end after a damaged one.
    pub(crate) async fn snapshot_archive(&self, project_id: &str, manifest: &Sha256) -> Result<ByteStream> {
        let Manifest { packs, mut files } = self.read_manifest(project_id, manifest).await?;
        files.sort_by_key(|packed| (packed.pack, packed.start));
        let mut reads: Vec<(Sha256, Vec<Packed>)> = Vec::new();
        for packed in files {
            match reads.last_mut() {
                Some((_, near))
                    if near[0].pack == packed.pack
                        && near.len() < FILES_AT_ONCE
                        && packed.file.bytes <= READ_BYTES / 64
                        && near[0].file.bytes <= READ_BYTES
                        && packed.end() - near[0].start <= READ_BYTES =>
                {
                    near.push(packed)
                }
                _ => reads.push((packs[packed.pack].clone(), vec![packed])),
            }
        }
        let (service, project_id) = (self.clone(), project_id.to_owned());
        let entries = stream::iter(reads)
            .then(move |(pack, files)| service.clone().entries(project_id.clone(), pack, files));
        Ok(entries.try_flatten().chain(stream::iter([Ok(zeros(2 * BLOCK))])).boxed())
    }

    async fn entries(self, project_id: String, pack: Sha256, mut files: Vec<Packed>) -> Result<ByteStream> {
        let key = self.find_blob(&project_id, &pack).await?.object_key;
        let range = files[0].start..files.iter().map(Packed::end).max().unwrap_or_default();
        let bytes = if range.is_empty() {
            stream::empty().boxed()
        } else {
            self.storage.read(&key, Some(range.clone())).await?
        };
        if files.len() == 1 {
            return entry(files.remove(0).file, bytes, key);
        }
        let bytes = Bytes::from(bytes.map_ok(Vec::from).try_concat().await?);
        if bytes.len() as u64 != range.end - range.start {
            return Err(storage::damaged(key));
        }
        let cut = move |packed: Packed| {
            let own =
                bytes.slice((packed.start - range.start) as usize..(packed.end() - range.start) as usize);
            entry(packed.file, stream::iter([Ok(own)]).boxed(), key.clone())
        };
        // As one chunk, since each costs the receiver a read.
        let joined = stream::iter(files).map(cut).try_flatten().map_ok(Vec::from).try_concat().await?;
        Ok(stream::iter([Ok(joined.into())]).boxed())
    }
}

fn entry(file: SnapshotFile, bytes: ByteStream, key: String) -> Result<ByteStream> {
    let (mut header, mut builder) = (tar::Header::new_gnu(), tar::Builder::new(Vec::new()));
    header.set_size(file.bytes);
    header.set_mode(if file.executable { 0o755 } else { 0o644 });
    header.set_mtime(MODIFIED);
    // With no data, this writes the headers alone, a long name's among them.
    builder.append_data(&mut header, &file.path, std::io::empty())?;
    let (head, mut hasher) = (Bytes::from(std::mem::take(builder.get_mut())), Hasher::default());
    let checked = bytes.map_ok(Some).chain(stream::iter([Ok(None)])).map(move |chunk| match chunk? {
        Some(chunk) => {
            hasher.update(&chunk);
            Ok(chunk)
        }
        None if std::mem::take(&mut hasher).finish().sha256 == file.sha256 => {
            Ok(zeros(file.bytes.next_multiple_of(BLOCK) - file.bytes))
        }
        None => Err(storage::damaged(&key)),
    });
    Ok(stream::iter([Ok(head)]).chain(checked).boxed())
}

fn zeros(count: u64) -> Bytes {
    vec![0; count as usize].into()
}
