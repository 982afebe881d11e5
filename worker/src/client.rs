//! The worker's calls to the service. All are safe to repeat, and are repeated until it answers.

use std::time::Duration;

use reqwest::{
    Body, Method, RequestBuilder, Response, StatusCode,
    header::{AUTHORIZATION, HeaderMap, HeaderValue},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::io::ReaderStream;
use tunery_protocol::{
    content::{Content, RelativePath, Sha256},
    secret::Secret,
    worker::{SYNC_SECONDS, SyncRequest, SyncResponse, WORKER_HEADER, codes},
};
use url::Url;

use crate::{download, run_folder::RunFolder};

const REPORT_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("the service has ended this attempt")]
    AttemptOver,
    #[error("{0}")]
    LeaseHeld(String),
    #[error("{0}")]
    BadToken(String),
    #[error("the service refused: {0}")]
    Refused(String),
    #[error("the service is not available: {0:#}")]
    Unavailable(anyhow::Error),
}

impl From<reqwest::Error> for CallError {
    fn from(error: reqwest::Error) -> Self {
        Self::Unavailable(error.into())
    }
}

pub struct Client {
    http: reqwest::Client,
    base: Url,
}

impl Client {
    pub fn new(base: Url, token: &Secret, worker_id: &str) -> anyhow::Result<Self> {
        let mut authorization = HeaderValue::from_str(&format!("Bearer {}", token.expose()))?;
        authorization.set_sensitive(true);
        let mut headers = HeaderMap::from_iter([(AUTHORIZATION, authorization)]);
        headers.insert(WORKER_HEADER, worker_id.parse()?);
        // No read timeout: it would count the whole of a long upload. Keepalive finds a dead peer.
        let http = download::client_for(&base)
            .default_headers(headers)
            .tcp_keepalive(Duration::from_secs(30))
            .build()?;
        anyhow::ensure!(
            matches!(base.scheme(), "http" | "https"),
            "the service's address must start with https://"
        );
        Ok(Self { http, base })
    }

    fn request(&self, method: Method, route: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        url.path_segments_mut()
            .expect("an HTTP URL has a path")
            .pop_if_empty()
            .extend(["worker", "v1"])
            .extend(route);
        self.http.request(method, url)
    }

    /// Tried once: the reconciling loop decides what each failure means.
    pub async fn sync(&self, request: &SyncRequest) -> Result<SyncResponse, CallError> {
        let poll = self
            .request(Method::POST, &["sync"])
            .json(request)
            .timeout(Duration::from_secs(2 * SYNC_SECONDS));
        Ok(send(poll).await?.json().await?)
    }

    /// Posts to one of an attempt's routes. An empty answer reads as `()`.
    pub async fn report<T: DeserializeOwned>(
        &self,
        id: &str,
        route: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<T> {
        let mut backoff = Backoff::default();
        loop {
            let request =
                self.request(Method::POST, &["attempts", id, route]).json(body).timeout(REPORT_TIMEOUT);
            match read(request).await {
                Ok(answer) => return Ok(answer),
                Err(error) => backoff.wait_out(error).await?,
            }
        }
    }

    /// Gives the size and hash of what the service stored.
    pub async fn upload(&self, id: &str, folder: &RunFolder, path: &RelativePath) -> anyhow::Result<Content> {
        let mut backoff = Backoff::default();
        loop {
            let body = Body::wrap_stream(ReaderStream::with_capacity(folder.open(path).await?, 1 << 20));
            match read(self.request(Method::POST, &["attempts", id, "blobs"]).body(body)).await {
                Ok(stored) => return Ok(stored),
                Err(error) => backoff.wait_out(error).await?,
            }
        }
    }

    pub async fn open_input(&self, id: &str, sha256: &Sha256) -> anyhow::Result<Response> {
        let mut backoff = Backoff::default();
        loop {
            match send(self.request(Method::GET, &["attempts", id, "blobs", sha256.as_str()])).await {
                Ok(response) => return Ok(response),
                Err(error) => backoff.wait_out(error).await?,
            }
        }
    }
}

async fn read<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, CallError> {
    let body = send(request).await?.bytes().await?;
    serde_json::from_slice(if body.is_empty() { b"null" } else { &body })
        .map_err(|e| CallError::Unavailable(e.into()))
}

async fn send(request: RequestBuilder) -> Result<Response, CallError> {
    let response = request.send().await?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body: serde_json::Value = response.json().await.unwrap_or_default();
    let message = body["error"]["message"].as_str().map_or_else(|| status.to_string(), str::to_owned);
    Err(match body["error"]["code"].as_str() {
        Some(codes::ATTEMPT_OVER) => CallError::AttemptOver,
        Some(codes::LEASE_HELD) => CallError::LeaseHeld(message),
        Some(_) if status == StatusCode::UNAUTHORIZED => CallError::BadToken(message),
        Some(_) if status.is_client_error() => CallError::Refused(message),
        // Without our error body, this is a proxy speaking for a service that is away.
        _ => CallError::Unavailable(anyhow::anyhow!(message)),
    })
}

#[derive(Default)]
pub struct Backoff {
    pub tries: u32,
}

impl Backoff {
    pub async fn wait(&mut self) {
        tokio::time::sleep(Duration::from_millis(250 << self.tries.min(5))).await;
        self.tries += 1;
    }

    /// Returns the errors that repeating a call cannot cure.
    async fn wait_out(&mut self, error: CallError) -> Result<(), CallError> {
        if matches!(error, CallError::AttemptOver | CallError::Refused(_)) {
            return Err(error);
        }
        tracing::warn!(%error, "a call failed and will be repeated");
        self.wait().await;
        Ok(())
    }
}
