//! Gives each request an id, which its log lines and its response carry.

use std::time::Instant;

use axum::{
    Extension,
    extract::{Request, State},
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
        || matches!(path, "/healthz" | "/readyz");
    let span =
        tracing::info_span!("request", request_id, %method, path, client = %client.address, key = Empty);
    let started = Instant::now();
    let origin = Origin { request_id: request_id.clone(), address: client.address };
    let mut response = ORIGIN.scope(origin, next.run(request)).instrument(span.clone()).await;

    let (status, ms) = (response.status().as_u16(), started.elapsed().as_millis() as u64);
    if routine && status < 400 {
        tracing::debug!(parent: &span, status, ms, "answered");
    } else {
        tracing::info!(parent: &span, status, ms, "answered");
    }
    response.headers_mut().insert("x-request-id", HeaderValue::from_str(&request_id).expect("ids are ASCII"));
    response
}
