//! The inference gateway: finds a replica, brings it the weights, and relays its answer.

use std::time::Duration;

use axum::{
    body::Body,
    http::{StatusCode, header},
    response::Response,
};
use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt};
use reqwest::{Method, RequestBuilder};
use serde_json::json;
use tokio::time::Instant;
use tunery_protocol::content::Sha256;
use tunery_service::{Error, RefusalKind, Service, models::ServedModel, replicas::Replica};
use url::Url;

use crate::error::{ErrorBody, Result};

const WEIGHTS_HEADER: &str = "tunery-weights";
const WEIGHTS_NOT_LOADED: StatusCode = StatusCode::FAILED_DEPENDENCY;
/// Between tries at a replica that does not answer, while its worker notices that it is gone.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Gateway {
    service: Service,
    http: reqwest::Client,
}

enum Failure {
    Unreachable(reqwest::Error),
    Final(Error),
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        Self::Unreachable(error.without_url())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Gateway {
    pub fn new(service: Service) -> reqwest::Result<Self> {
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(5))
            .read_timeout(Duration::from_secs(600))
            .build()?;
        Ok(Self { service, http })
    }

    pub async fn relay(&self, model: &ServedModel, route: &[&str], body: Bytes) -> Result<Response> {
        let deadline = Instant::now() + self.service.settings.cold_start_wait;
        loop {
            let replica = self.service.await_replica(model, deadline).await?;
            let cause = match self.ask(&replica, model, route, &body).await {
                Ok(answer) => return Ok(answer),
                Err(Failure::Final(error)) => return Err(error.into()),
                Err(Failure::Unreachable(cause)) => anyhow::Error::from(cause),
            };
            if Instant::now() >= deadline || self.service.shutdown.is_cancelled() {
                let message = format!(
                    "The model's replica at {} does not answer ({cause:#}). Try again; if it persists, the operator \
                     should check that the API can reach the compute nodes.",
                    replica.address
                );
                return Err(Error::unavailable("replica_unreachable", message).into());
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn ask(
        &self,
        replica: &Replica,
        model: &ServedModel,
        route: &[&str],
        body: &Bytes,
    ) -> Result<Response, Failure> {
        let key = (!model.weights.is_empty()).then(|| Sha256::of_json(&model.weights));
        let question = || {
            let mut request = self.request(replica, Method::POST, route.iter().copied())?;
            if let Some(key) = &key {
                request = request.header(WEIGHTS_HEADER, key.as_str());
            }
            Ok::<_, Error>(request.header(header::CONTENT_TYPE, "application/json").body(body.clone()))
        };
        let mut answer = question()?.send().await?;
        if let (WEIGHTS_NOT_LOADED, Some(key)) = (answer.status(), &key) {
            self.bring_weights(replica, model, key).await?;
            answer = question()?.send().await?;
        }
        let answer = unless_passing(answer)?;

        let mut response = Response::new(Body::empty());
        *response.status_mut() = answer.status();
        for name in [header::CONTENT_TYPE, header::CACHE_CONTROL, header::RETRY_AFTER] {
            response.headers_mut().extend(answer.headers().get(&name).map(|value| (name, value.clone())));
        }
        let content_type = answer.headers().get(header::CONTENT_TYPE);
        *response.body_mut() =
            if content_type.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream")) {
                Body::from_stream(whole_frames(answer.bytes_stream()).map(Ok::<_, std::convert::Infallible>))
            } else {
                answer.bytes().await?.into()
            };
        Ok(response)
    }

    async fn bring_weights(
        &self,
        replica: &Replica,
        model: &ServedModel,
        key: &Sha256,
    ) -> Result<(), Failure> {
        for file in &model.weights {
            let route = ["weights", key.as_str(), "files"].into_iter().chain(file.path.as_str().split('/'));
            let stored = self.service.open_weights(model, file).await?.body;
            let upload = self.request(replica, Method::PUT, route)?.body(reqwest::Body::wrap_stream(stored));
            accepted(upload.send().await?).await?;
        }
        let load = self.request(replica, Method::POST, ["weights", key.as_str(), "load"])?;
        accepted(load.json(&json!({"files": model.weights})).send().await?).await
    }

    fn request<'a>(
        &self,
        replica: &Replica,
        method: Method,
        route: impl IntoIterator<Item = &'a str>,
    ) -> Result<RequestBuilder, Error> {
        let mut url = Url::parse(&format!("http://{}", replica.address)).map_err(anyhow::Error::from)?;
        url.path_segments_mut().expect("an HTTP URL has a path").clear().extend(route);
        Ok(self.http.request(method, url).bearer_auth(replica.secret.expose()))
    }
}

/// A replica that is stopping, has been replaced, or has just evicted the weights is worth another try.
fn unless_passing(response: reqwest::Response) -> reqwest::Result<reqwest::Response> {
    match response.status() {
        WEIGHTS_NOT_LOADED | StatusCode::UNAUTHORIZED | StatusCode::SERVICE_UNAVAILABLE => {
            response.error_for_status()
        }
        _ => Ok(response),
    }
}

async fn accepted(response: reqwest::Response) -> Result<(), Failure> {
    let response = unless_passing(response)?;
    if response.status().is_success() {
        return Ok(());
    }
    let body: serde_json::Value = response.json().await.unwrap_or_default();
    let message =
        format!("The model could not be loaded. {}", body["error"]["message"].as_str().unwrap_or_default());
    Err(Error::refused(RefusalKind::Upstream, "model_failed_to_load", message).into())
}

/// Passes on complete events only. A stream that breaks off ends in an error frame, since to a client
/// a quiet end looks like a finished answer.
fn whole_frames<E>(upstream: impl Stream<Item = Result<Bytes, E>>) -> impl Stream<Item = Bytes> {
    let mut unsent = BytesMut::new();
    upstream.map(Some).chain(futures::stream::iter([None])).scan(false, move |ended, chunk| {
        let frames = match chunk {
            _ if *ended => None,
            Some(Ok(chunk)) => {
                unsent.extend_from_slice(&chunk);
                let whole = unsent.windows(2).rposition(|pair| pair == b"\n\n").map_or(0, |at| at + 2);
                let frames = unsent.split_to(whole).freeze();
                *ended = frames.ends_with(b"data: [DONE]\n\n");
                Some(frames)
            }
            Some(Err(_)) | None => {
                *ended = true;
                let message = "The model's replica stopped in the middle of its answer. Ask again.".into();
                let error = ErrorBody::new(StatusCode::BAD_GATEWAY, "replica_lost", message, None);
                Some(format!("data: {}\n\n", json!(error)).into())
            }
        };
        std::future::ready(frames)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn relayed(chunks: Vec<Result<&'static str, ()>>) -> String {
        let upstream = futures::stream::iter(chunks).map(|chunk| chunk.map(Bytes::from));
        String::from_utf8(whole_frames(upstream).collect::<Vec<_>>().await.concat()).unwrap()
    }

    #[tokio::test]
    async fn a_finished_stream_passes_unchanged_however_it_is_cut_up() {
        let chunks = vec![Ok("data: {\"a\""), Ok(":1}\n"), Ok("\ndata: [DO"), Ok("NE]\n\n")];
        assert_eq!(relayed(chunks).await, "data: {\"a\":1}\n\ndata: [DONE]\n\n");
    }

    #[tokio::test]
    async fn a_stream_that_breaks_off_ends_in_an_error_and_no_half_frame() {
        for tail in [vec![], vec![Err(())]] {
            let text = relayed([vec![Ok("data: 1\n\ndata: {\"hal")], tail].concat()).await;
            assert!(text.starts_with("data: 1\n\ndata: {\"error\":") && text.ends_with("}\n\n"), "{text}");
        }
    }
}
