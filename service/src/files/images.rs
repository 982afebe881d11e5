//! One picture of a dataset, read from its place in the archive that jobs get.

use std::ops::Range;

use futures::TryStreamExt;
use tunery_datasets::picture_index as index;

use super::FileRow;
use crate::{ByteStream, Error, Result, Service, access::Caller, blobs::Blob};

pub struct Image {
    /// Of a raster format, judged from the bytes.
    pub media_type: &'static str,
    pub bytes: u64,
    pub body: ByteStream,
}

impl Service {
    pub async fn open_image(&self, caller: &Caller, id: &str, image_hash: &str) -> Result<Image> {
        let missing = || {
            let message = format!("{id} has no such image. Give the `image_hash` of one of its records.");
            Error::not_found("image_not_found", message)
        };
        let file = FileRow::load(self.db(), &caller.project_id, id).await?;
        let hash = u64::from_str_radix(image_hash, 16).map_err(|_| missing())?;
        let album = Blob::load(self.db(), file.images_blob_id.ok_or_else(missing)?).await?;
        let footer = self.read_part(&album, index::footer(album.content.bytes)).await?;
        let bucket = index::bucket(album.content.bytes, &footer, hash).ok_or_else(missing)?;
        let entries = self.read_part(&album, bucket).await?;
        let (place, media_type) = index::picture(&entries, hash).ok_or_else(missing)?;
        let bytes = place.end - place.start;
        Ok(Image { media_type, bytes, body: self.storage.read(&album.object_key, Some(place)).await? })
    }

    async fn read_part(&self, blob: &Blob, range: Range<u64>) -> Result<Vec<u8>> {
        self.storage.read(&blob.object_key, Some(range)).await?.map_ok(Vec::from).try_concat().await
    }
}
