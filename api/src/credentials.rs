//! Where a request carries its credentials, and what ends its answer when they lapse.

use std::{
    sync::{Arc, OnceLock},
    task::Poll,
};

use axum::{
    body::{Body, HttpBody},
    extract::{Request, State},
    http::{StatusCode, header, request::Parts},
    middleware::Next,
    response::Response,
};
use futures::{FutureExt, StreamExt};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;
use tunery_protocol::secret::Secret;
use tunery_service::{
    Error, Service,
    access::{Caller, Role, request},
};

use crate::error::{ErrorBody, Result};

pub fn token(parts: &Parts, service: &Service) -> Result<Secret> {
    Ok(service.settings.access.token(&parts.method, &parts.headers)?)
}

pub fn chosen_project(parts: &Parts) -> Result<Option<&str>> {
    Ok(request::chosen_project(&parts.headers, parts.uri.query())?)
}

/// Who was let in, and the role that this took.
#[derive(Clone, Default)]
struct Admitted(Arc<OnceLock<(Caller, Role)>>);

pub fn note_admission(parts: &Parts, caller: &Caller, role: Role) {
    if let Some(admitted) = parts.extensions.get::<Admitted>() {
        _ = admitted.0.set((caller.clone(), role));
    }
}

/// Events and downloads can go on for hours, and must not outlive the access that began them.
pub async fn end_with_access(State(service): State<Service>, mut request: Request, next: Next) -> Response {
    let admitted = Admitted::default();
    request.extensions_mut().insert(admitted.clone());
    let response = next.run(request).await;
    let is_streamed = response.body().size_hint().exact().is_none();
    let Some((caller, role)) = admitted.0.get().filter(|_| is_streamed).cloned() else { return response };
    let kind = response.headers().get(header::CONTENT_TYPE);
    let has_events = kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
    // A task of its own: a client that stops reading would otherwise leave a query, and its connection, hanging.
    let mut lapse =
        Some(AbortOnDropHandle::new(tokio::spawn(async move { service.lapse(&caller, role).await })));
    response.map(|body| {
        let mut chunks = body.into_data_stream();
        Body::from_stream(futures::stream::poll_fn(move |context| {
            let Some(watching) = &mut lapse else { return Poll::Ready(None) };
            let Poll::Ready(reason) = watching.poll_unpin(context) else {
                return chunks.poll_next_unpin(context);
            };
            lapse = None;
            Poll::Ready(Some(match reason.unwrap_or_else(Error::from) {
                Error::Refused(refusal) if has_events => {
                    let error = ErrorBody::new(StatusCode::UNAUTHORIZED, refusal.code, refusal.message, None);
                    Ok(format!("event: error\ndata: {}\n\n", json!(error)).into())
                }
                reason => Err(axum::Error::new(reason)),
            }))
        }))
    })
}
