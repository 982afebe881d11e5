//! What only S3 offers: presigned requests, so that clients can send parts straight to the bucket.

use std::time::Duration;

use anyhow::Context;
use object_store::{
    ObjectStoreExt,
    aws::AmazonS3,
    multipart::{MultipartStore, PartId},
    path::Path,
    signer::{Method, SignedUrlOptions, Signer},
};
use url::Url;

use super::{Storage, ignore_missing};
use crate::{Error, Result};

/// A signed request without a body. Its address is a credential, so errors leave that out.
pub async fn send(method: Method, url: Url) -> anyhow::Result<reqwest::Response> {
    let request = crate::outbound::patient_client().build()?.request(method, url);
    Ok(request.header("content-length", 0).send().await.map_err(reqwest::Error::without_url)?)
}

/// object_store has no call for this, but a signed PUT of the bucket's own address is that call.
pub async fn create_bucket(s3: &AmazonS3) -> anyhow::Result<()> {
    let url = s3.signed_url(Method::PUT, &Path::default(), Duration::from_secs(60)).await?;
    let response = send(Method::PUT, url).await?;
    if response.status() != reqwest::StatusCode::CONFLICT {
        let created = response.error_for_status().map_err(reqwest::Error::without_url);
        created.context("the bucket does not exist and could not be created; create it first")?;
    }
    Ok(())
}

impl Storage {
    fn s3(&self) -> Result<&AmazonS3> {
        self.s3.as_ref().ok_or_else(|| {
            Error::invalid_value(
                "direct",
                "this service does not store in S3; send the parts through the API",
            )
        })
    }

    pub async fn begin_direct_upload(&self, key: &str) -> Result<String> {
        Ok(self.s3()?.create_multipart(&self.path(key)).await?)
    }

    pub async fn sign_part(&self, key: &str, id: &str, number: u32, valid: Duration) -> Result<Url> {
        let options = SignedUrlOptions::new()
            .with_query([("partNumber", number.to_string()), ("uploadId", id.to_owned())]);
        Ok(self.s3()?.signed_url_opts(Method::PUT, &self.path(key), valid, &options).await?)
    }

    /// Joins the parts and gives the object's size. Repeating it is harmless.
    pub async fn finish_direct_upload(&self, key: &str, id: &str, etags: &[String]) -> Result<u64> {
        let parts = etags.iter().map(|etag| PartId { content_id: etag.clone() }).collect();
        let joined = self.s3()?.complete_multipart(&self.path(key), &id.to_owned(), parts).await;
        match (self.store.head(&self.path(key)).await, joined) {
            (Ok(object), _) => Ok(object.size),
            // The bucket answers, so it was the parts that it refused.
            (Err(object_store::Error::NotFound { .. }), Err(refusal)) => {
                tracing::info!(%refusal, "the bucket refused to join an upload");
                Err(Error::invalid_value(
                    "part_ids",
                    "the bucket refused these parts; give each one's ETag, in order",
                ))
            }
            (Err(error), _) => Err(error.into()),
        }
    }

    pub async fn abort_direct_upload(&self, key: &str, id: &str) -> Result<()> {
        ignore_missing(self.s3()?.abort_multipart(&self.path(key), &id.to_owned()).await)
    }
}
