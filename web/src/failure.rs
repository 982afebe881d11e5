//! Every failure, as a page.

use askama::Template;
use axum::{
    extract::Request,
    http::{Method, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use tunery_service::{Error, access::browser::wants_page};

use crate::{filters, frame::render, pages::sign_in};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

const MOST_ERROR_BYTES: usize = 64 << 10;

#[derive(Debug, Deserialize, Template)]
#[template(path = "failure.html")]
pub struct Failure {
    #[serde(skip)]
    status: StatusCode,
    code: String,
    message: String,
}

impl Failure {
    fn heading(&self) -> &'static str {
        match self.status {
            StatusCode::UNAUTHORIZED => "You are not signed in",
            StatusCode::FORBIDDEN => "You do not have access",
            StatusCode::NOT_FOUND => "Not found",
            StatusCode::TOO_MANY_REQUESTS => "Too many requests",
            status if status.is_server_error() => "Something went wrong",
            _ => "That did not work",
        }
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        match error.into() {
            Error::Refused(refusal) => {
                Self { status: refusal.kind.status(), code: refusal.code.into(), message: refusal.message }
            }
            Error::Internal(cause) => {
                tracing::error!(error = format!("{cause:#}"), "a page failed");
                let message =
                    "The service failed. Try again; if it persists, tell the operator when it happened.";
                Self {
                    status: StatusCode::INTERNAL_SERVER_ERROR,
                    code: "internal_error".into(),
                    message: message.into(),
                }
            }
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, render(&self).map_err(|unshown| unshown.message)).into_response()
    }
}

#[derive(Deserialize)]
struct ErrorBody {
    error: Failure,
}

/// Covers unknown and malformed addresses, downloads, and the return from an identity provider.
pub async fn as_page(request: Request, next: Next) -> Response {
    if request.method() != Method::GET || !wants_page(request.headers()) {
        return next.run(request).await;
    }
    let address = request.uri().clone();
    let response = next.run(request).await;
    let (status, kind) = (response.status(), response.headers().get(header::CONTENT_TYPE));
    if status.as_u16() < 400 || kind.is_some_and(|kind| kind.as_bytes().starts_with(b"text/html")) {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, MOST_ERROR_BYTES).await.unwrap_or_default();
    let failure = match serde_json::from_slice(&body) {
        Ok(ErrorBody { error }) => Failure { status, ..error },
        Err(_) => {
            Failure { status, code: "invalid_url".into(), message: String::from_utf8_lossy(&body).into() }
        }
    };
    if failure.code == "token_expired" {
        return sign_in::first(&address);
    }
    let (page_head, page) = failure.into_response().into_parts();
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.extend(page_head.headers);
    Response::from_parts(head, page)
}
