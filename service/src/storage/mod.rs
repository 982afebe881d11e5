//! Object storage: a local folder, S3, Azure or GCS.

mod connect;
mod direct;
mod leftovers;
mod writer;

use std::{ops::Range, path::PathBuf, sync::Arc};

use anyhow::Context;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, aws::AmazonS3, path::Path};
use tunery_protocol::{
    content::{Content, Hasher},
    worker::codes,
};

pub use connect::connect;

use crate::{Error, Result, StorageSettings};

pub type ByteStream = BoxStream<'static, Result<Bytes>>;

const WRITE_CHECK: &str = "write-check";

pub struct Storage {
    store: Arc<dyn ObjectStore>,
    s3: Option<AmazonS3>,
    folder: Option<PathBuf>,
    prefix: Path,
}

impl Storage {
    /// Opens the store and proves that it takes writes, creating an S3 bucket that is missing.
    pub async fn open(settings: &StorageSettings) -> anyhow::Result<Self> {
        let storage = connect(&settings.url, settings.instance_credentials)?;
        let probe = async || storage.store.put(&storage.path(WRITE_CHECK), "".into()).await;
        let mut written = probe().await;
        if let (Err(object_store::Error::NotFound { .. }), Some(s3)) = (&written, &storage.s3) {
            direct::create_bucket(s3).await?;
            written = probe().await;
        }
        written
            .with_context(|| format!("cannot write to {}; check the address and the keys", settings.url))?;
        Ok(storage)
    }

    fn path(&self, key: &str) -> Path {
        self.prefix.parts().chain(Path::from(key).parts()).collect()
    }

    /// Stores a stream of any length in constant memory. If the stream fails, nothing is left behind.
    pub async fn write(&self, key: &str, source: impl Stream<Item = Result<Bytes>>) -> Result<Content> {
        let (mut hasher, mut writer) = (Hasher::default(), writer::Writer::new(&*self.store, self.path(key)));
        let mut source = std::pin::pin!(source);
        while let Some(chunk) = source.try_next().await? {
            hasher.update(&chunk);
            writer.write(chunk).await?;
        }
        writer.finish().await?;
        Ok(hasher.finish())
    }

    pub async fn read(&self, key: &str, range: Option<Range<u64>>) -> Result<ByteStream> {
        let read = self.read_object(&self.path(key), GetOptions::new().with_range(range)).await;
        // A bucket or a folder that is missing as a whole is an outage, and no reason to give an object up.
        if matches!(read, Err(Error::Refused(_))) {
            self.store.head(&self.path(WRITE_CHECK)).await?;
        }
        read
    }

    /// If storage returns other bytes than these, the stream fails before its last chunk.
    pub async fn read_verified(&self, key: &str, expected: &Content) -> Result<ByteStream> {
        let chunks = self.read(key, None).await?;
        let (key, expected, mut hasher) = (key.to_owned(), expected.clone(), Hasher::default());
        let mut whole = expected.bytes == 0;
        let body = chunks.map_ok(Some).chain(futures::stream::iter([Ok(None)])).map(move |chunk| {
            let Some(chunk) = chunk? else {
                return if whole { Ok(Bytes::new()) } else { Err(damaged(&key)) };
            };
            hasher.update(&chunk);
            if whole && !chunk.is_empty() {
                return Err(damaged(&key));
            }
            if !whole && hasher.bytes() >= expected.bytes {
                whole = std::mem::take(&mut hasher).finish() == expected;
                if !whole {
                    return Err(damaged(&key));
                }
            }
            Ok(chunk)
        });
        Ok(body.boxed())
    }

    pub async fn read_small(&self, key: &str) -> Result<Option<Bytes>> {
        match self.store.get(&self.path(key)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.bytes().await?)),
        }
    }

    pub async fn write_small(&self, key: &str, bytes: impl Into<Bytes>) -> Result<Content> {
        self.write(key, futures::stream::iter([Ok(bytes.into())])).await
    }

    pub async fn size(&self, key: &str) -> Result<Option<u64>> {
        match self.store.head(&self.path(key)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.size)),
        }
    }

    /// The keys of all objects below `folder`, named from there.
    pub fn keys_below(&self, folder: &str) -> BoxStream<'static, Result<String>> {
        let folder = self.path(folder);
        let objects = self.store.list(Some(&folder)).map_err(Error::from);
        let name = move |object: object_store::ObjectMeta| {
            object.location.prefix_match(&folder).into_iter().flatten().collect::<Path>().to_string()
        };
        objects.map_ok(name).boxed()
    }

    /// The key of something that it holds, unless it is empty.
    pub async fn any_key(&self) -> Result<Option<String>> {
        self.keys_below("").try_filter(|key| std::future::ready(key != WRITE_CHECK)).try_next().await
    }

    /// A file below the prefix, if it is still the version that was listed.
    pub async fn read_version(&self, name: &str, e_tag: Option<String>) -> Result<ByteStream> {
        self.read_object(&self.path(name), GetOptions::new().with_if_match(e_tag)).await
    }

    pub async fn read_object(&self, path: &Path, options: GetOptions) -> Result<ByteStream> {
        match self.store.get_opts(path, options).await {
            Err(object_store::Error::NotFound { .. } | object_store::Error::Precondition { .. }) => {
                Err(damaged(path))
            }
            other => Ok(other?.into_stream().map_err(Error::from).boxed()),
        }
    }

    /// The object at the store's prefix, or else all those below it: each with its name.
    pub async fn list(
        &self,
        at_most: usize,
    ) -> object_store::Result<Vec<(String, object_store::ObjectMeta)>> {
        let objects = match self.store.head(&self.prefix).await {
            Ok(object) if self.prefix.filename().is_some() => vec![object],
            _ => self.store.list(Some(&self.prefix)).take(at_most).try_collect().await?,
        };
        let name = |path: &Path| match path.as_ref().strip_prefix(self.prefix.as_ref()) {
            Some(below) if !below.is_empty() => below.trim_start_matches('/').to_owned(),
            _ => path.filename().unwrap_or_default().to_owned(),
        };
        Ok(objects.into_iter().map(|object| (name(&object.location), object)).collect())
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        ignore_missing(self.store.delete(&self.path(key)).await)
    }
}

fn ignore_missing(result: object_store::Result<()>) -> Result<()> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(()),
        other => Ok(other?),
    }
}

/// Asking again cannot bring the bytes back, so this is a refusal and not a fault to wait out.
pub fn damaged(key: impl std::fmt::Display) -> Error {
    tracing::error!(%key, "a stored object is missing or damaged");
    let message = "The stored bytes are missing or damaged. Upload the file again, and tell the operator.";
    Error::conflict(codes::OBJECT_DAMAGED, message)
}
