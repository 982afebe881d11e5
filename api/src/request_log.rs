//! Gives each request an id, which its log lines and its response carry, and counts it.

use std::time::Instant;

use axum::{
    Extension,
    extract::{MatchedPath, Request, State},
    http::HeaderValue,
    middleware::Next,
    response::Response,
};
use tracing::{Instrument, field::Empty};
use tunery_service::{
    Service,
    audit::{ORIGIN, Origin},
};

use crate::client::{Client, Peer};

const METHODS: [&str; 7] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];

pub async fn trace(
    State(service): State<Service>,
    Extension(peer): Extension<Peer>,
    mut request: Request,
    next: Next,
) -> Response {
    let request_id = tunery_service::wire::new_id("req_");
    let client = Client::behind(peer, request.headers(), &service.settings.bounds.trusted_proxies);
    request.extensions_mut().insert(client);
    let (method, path) = (request.method(), request.uri().path());
    let routine = path.starts_with("/worker/")
        || path.starts_with("/internal/")
        || matches!(path, "/healthz" | "/readyz" | "/metrics");
    let span =
        tracing::info_span!("request", request_id, %method, path, client = %client.address, key = Empty);
    // A client chooses both method and path freely, and must not be able to make new series with them.
    let method = METHODS.into_iter().find(|known| method.as_str() == *known).unwrap_or("other");
    let route = request.extensions().get::<MatchedPath>().map_or("none", MatchedPath::as_str).to_owned();
    let started = Instant::now();
    let origin = Origin { request_id: request_id.clone(), address: client.address };
    let mut response = ORIGIN.scope(origin, next.run(request)).instrument(span.clone()).await;

    let (status, took) = (response.status().as_u16(), started.elapsed());
    service.counters.note_request(method, route, status, took);
    let ms = took.as_millis() as u64;
    if routine && status < 400 {
        tracing::debug!(parent: &span, status, ms, "answered");
    } else {
        tracing::info!(parent: &span, status, ms, "answered");
    }
    response.headers_mut().insert("x-request-id", HeaderValue::from_str(&request_id).expect("ids are ASCII"));
    response
}
