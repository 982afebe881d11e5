//! What a write that was cut off by `kill -9` leaves behind. It takes room, but is no object and is not listed.

use std::{io::ErrorKind, time::Duration};

use anyhow::Context;
use object_store::{
    path::Path,
    signer::{Method, SignedUrlOptions, Signer},
};
use reqwest::StatusCode;
use serde::Deserialize;
use tunery_protocol::content::Content;

use super::{ByteStream, Storage};
use crate::Result;

#[derive(Deserialize)]
struct Listing {
    #[serde(rename = "Upload", default)]
    uploads: Vec<Upload>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Upload {
    key: String,
    upload_id: String,
}

impl Storage {
    /// For a key whose last write may have been cut off. A small one has left nothing that is worth a request.
    pub async fn write_again(&self, key: &str, bytes: u64, chunks: ByteStream) -> Result<Content> {
        if self.folder.is_some() || bytes >= super::writer::part_bytes(0) as u64 {
            self.discard_leftovers(key).await?;
        }
        self.write(key, chunks).await
    }

    /// Nobody may be writing to this key.
    pub async fn discard_leftovers(&self, key: &str) -> Result<()> {
        if let Some(folder) = &self.folder {
            // object_store writes to the first of `KEY#1`, `KEY#2`… that is free.
            for draft in (1..).map(|number| folder.join(format!("{}#{number}", self.path(key)))) {
                match tokio::fs::remove_file(draft).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => break,
                    removed => removed?,
                }
            }
        }
        for id in self.unfinished_uploads(key).await.context("cannot list unfinished uploads")? {
            self.abort_direct_upload(key, &id).await?;
        }
        Ok(())
    }

    /// object_store has no call for this, but can sign one.
    async fn unfinished_uploads(&self, key: &str) -> anyhow::Result<Vec<String>> {
        let (Some(s3), path) = (&self.s3, self.path(key)) else { return Ok(Vec::new()) };
        let query = SignedUrlOptions::new().with_query([("uploads", ""), ("prefix", path.as_ref())]);
        let url = s3.signed_url_opts(Method::GET, &Path::default(), Duration::from_secs(60), &query).await?;
        let response = super::direct::send(Method::GET, url).await?;
        if matches!(response.status(), StatusCode::FORBIDDEN | StatusCode::NOT_IMPLEMENTED) {
            tracing::warn!(key, "unfinished uploads stay in the bucket; allow s3:ListBucketMultipartUploads");
            return Ok(Vec::new());
        }
        let text = async { response.error_for_status()?.text().await };
        let listing: Listing = quick_xml::de::from_str(&text.await.map_err(reqwest::Error::without_url)?)?;
        let ours = listing.uploads.into_iter().filter(|upload| upload.key == path.as_ref());
        Ok(ours.map(|upload| upload.upload_id).collect())
    }
}
