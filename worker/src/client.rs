//! The worker's calls to the service. All are safe to repeat, and are repeated until it answers.

use std::{sync::Arc, time::Duration};

use futures::TryStreamExt;
use reqwest::{
    Body, Method, RequestBuilder, Response, StatusCode, Upgraded,
    header::{AUTHORIZATION, CONNECTION, HeaderMap, HeaderValue, UPGRADE},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::Mutex, time::Instant};
use tokio_util::io::ReaderStream;
use tunery_protocol::{
    content::{Content, RelativePath},
    secret::Secret,
    worker::{Identity, SYNC_SECONDS, SyncRequest, SyncResponse, WORKER_HEADER, codes, tunnel, version},
};
use url::Url;

use crate::{profile::Network, run_folder::RunFolder};

const CHUNK_BYTES: usize = 256 << 10;
const CONNECTIONS: usize = 8;
const REPORT_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("the service no longer wants this")]
    NotWanted,
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    SourceFailed(String),
    #[error("{0}")]
    LeaseHeld(String),
    #[error("{0}")]
    BadToken(String),
    #[error("{0}")]
    Incompatible(String),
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
    /// Bounds the small calls that are made at once.
    turns: tokio::sync::Semaphore,
}

impl Client {
    pub fn new(base: Url, token: &Secret, worker_id: &str, network: &Network) -> anyhow::Result<Self> {
        let mut authorization = HeaderValue::from_str(&format!("Bearer {}", token.expose()))?;
        authorization.set_sensitive(true);
        let mut headers = HeaderMap::from_iter([(AUTHORIZATION, authorization)]);
        headers.insert(WORKER_HEADER, worker_id.parse()?);
        headers.insert(version::HEADER, version::CURRENT.into());
        // No read timeout: it would count the whole of a long upload. Keepalive finds a dead peer.
        let http = network
            .client_for(&base)?
            .pool_max_idle_per_host(CONNECTIONS)
            .default_headers(headers)
            // Only HTTP/1.1 can be upgraded to a tunnel.
            .http1_only()
            .tcp_keepalive(Duration::from_secs(30))
            .build()?;
        anyhow::ensure!(
            matches!(base.scheme(), "http" | "https"),
            "the service's address must start with https://"
        );
        Ok(Self { http, base, turns: tokio::sync::Semaphore::new(CONNECTIONS) })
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

    /// Tried once, and takes no lease.
    pub async fn identity(&self) -> Result<Identity, CallError> {
        read(self.request(Method::GET, &["identity"]).timeout(Duration::from_secs(20))).await
    }

    /// Tried once.
    pub async fn open_tunnel(&self) -> Result<Upgraded, CallError> {
        let request = self
            .request(Method::GET, &["tunnel"])
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, tunnel::PROTOCOL);
        let response = tokio::time::timeout(REPORT_TIMEOUT, send(request))
            .await
            .map_err(|error| CallError::Unavailable(error.into()))?;
        Ok(response?.upgrade().await?)
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &[&str]) -> Result<T, CallError> {
        self.call(|| self.request(Method::GET, route)).await
    }

    /// An empty answer reads as `()`.
    pub async fn post<T: DeserializeOwned>(
        &self,
        route: &[&str],
        body: &(impl Serialize + Sync),
    ) -> Result<T, CallError> {
        self.call(|| self.request(Method::POST, route).json(body)).await
    }

    async fn call<T: DeserializeOwned>(&self, request: impl Fn() -> RequestBuilder) -> Result<T, CallError> {
        let mut backoff = Backoff::default();
        loop {
            let turn = self.turns.acquire().await;
            let answer = read(request().timeout(REPORT_TIMEOUT)).await;
            drop(turn);
            match answer {
                Ok(answer) => return Ok(answer),
                Err(error) => backoff.wait_out(error).await?,
            }
        }
    }

    /// Gives the size and hash of what the service stored.
    pub async fn upload(
        &self,
        route: &[&str],
        folder: &RunFolder,
        path: &RelativePath,
        pace: Option<&Arc<Pace>>,
    ) -> anyhow::Result<Content> {
        let mut backoff = Backoff::default();
        loop {
            let pace = pace.cloned();
            let chunks =
                ReaderStream::with_capacity(folder.open(path).await?, CHUNK_BYTES).and_then(move |chunk| {
                    let pace = pace.clone();
                    async move {
                        if let Some(pace) = pace {
                            pace.admit(chunk.len()).await;
                        }
                        Ok(chunk)
                    }
                });
            match read(self.request(Method::POST, route).body(Body::wrap_stream(chunks))).await {
                Ok(stored) => return Ok(stored),
                Err(error) => backoff.wait_out(error).await?,
            }
        }
    }

    pub async fn download(&self, route: &[&str]) -> Result<Response, CallError> {
        let mut backoff = Backoff::default();
        loop {
            match send(self.request(Method::GET, route)).await {
                Ok(response) => return Ok(response),
                Err(error) => backoff.wait_out(error).await?,
            }
        }
    }
}

/// A rate that several uploads share.
pub struct Pace {
    bytes_per_second: f64,
    free_at: Mutex<Instant>,
}

impl Pace {
    pub fn new(mb_per_second: f64) -> Self {
        Self { bytes_per_second: mb_per_second * 1e6, free_at: Mutex::new(Instant::now()) }
    }

    async fn admit(&self, bytes: usize) {
        let mut free_at = self.free_at.lock().await;
        // Timers fire a little late, and that much may be made up for.
        let earliest = Instant::now() - Duration::from_millis(20);
        *free_at = earliest.max(*free_at) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        tokio::time::sleep_until(*free_at).await;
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
    if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(response);
    }
    let body: serde_json::Value = response.json().await.unwrap_or_default();
    let message = body["error"]["message"].as_str().map_or_else(|| status.to_string(), str::to_owned);
    Err(match body["error"]["code"].as_str() {
        Some(codes::NOT_WANTED) => CallError::NotWanted,
        Some(codes::OBJECT_DAMAGED) => CallError::Damaged(message),
        Some(codes::SOURCE_FAILED) => CallError::SourceFailed(message),
        Some(codes::LEASE_HELD) => CallError::LeaseHeld(message),
        Some(codes::INCOMPATIBLE) => CallError::Incompatible(message),
        Some(_) if status == StatusCode::UNAUTHORIZED => CallError::BadToken(message),
        Some(_) if status.is_client_error() && status != StatusCode::REQUEST_TIMEOUT => {
            CallError::Refused(message)
        }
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
        if matches!(
            error,
            CallError::NotWanted | CallError::Damaged(_) | CallError::SourceFailed(_) | CallError::Refused(_)
        ) {
            return Err(error);
        }
        tracing::warn!(%error, "a call failed and will be repeated");
        self.wait().await;
        Ok(())
    }
}
