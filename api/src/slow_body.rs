//! Gives up on a request whose body has all but stopped. One that keeps coming may take any time.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::{
    body::{Body, HttpBody},
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use tokio::time::{Instant, Sleep};

use crate::error;

/// So many bytes must come for each `timeout` that we wait.
const PROGRESS: usize = 1024;

pub async fn time_out(State(timeout): State<Duration>, request: Request, next: Next) -> Response {
    if request.body().is_end_stream() {
        return next.run(request).await;
    }
    let gave_up = Arc::new(AtomicBool::new(false));
    let watched =
        |body| Watched { body, timeout, left: timeout, bytes: 0, wait: None, gave_up: gave_up.clone() };
    let response = next.run(request.map(|body| Body::new(watched(body)))).await;
    if gave_up.load(Relaxed) { error::timed_out(timeout) } else { response }
}

struct Watched {
    body: Body,
    timeout: Duration,
    /// Time in which the handler is busy, and does not ask for more, is not the client's.
    left: Duration,
    bytes: usize,
    wait: Option<Pin<Box<Sleep>>>,
    gave_up: Arc<AtomicBool>,
}

impl HttpBody for Watched {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let this = self.get_mut();
        let Poll::Ready(frame) = Pin::new(&mut this.body).poll_frame(cx) else {
            ready!(
                this.wait.get_or_insert_with(|| Box::pin(tokio::time::sleep(this.left))).as_mut().poll(cx)
            );
            this.gave_up.store(true, Relaxed);
            return Poll::Ready(Some(Err(axum::Error::new("it came too slowly"))));
        };
        if let Some(wait) = this.wait.take() {
            this.left = wait.deadline().saturating_duration_since(Instant::now());
        }
        this.bytes += frame.iter().flatten().filter_map(Frame::data_ref).map(Bytes::len).sum::<usize>();
        if this.bytes >= PROGRESS {
            (this.bytes, this.left) = (0, this.timeout);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
