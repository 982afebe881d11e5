//! Every failure, in OpenAI's error body.

use std::any::Any;

use axum::{
    Json,
    http::{HeaderName, HeaderValue, Method, StatusCode, Uri, header},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use tunery_service::{Error, Refusal, RefusalKind};
use utoipa::ToSchema;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

/// Overrides the OpenAI client's habit of retrying every 409 and 5xx.
const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

#[derive(Debug)]
pub struct ApiError(pub Error);

impl<E: Into<Error>> From<E> for ApiError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

#[derive(Serialize, ToSchema)]
pub struct ErrorBody {
    #[schema(inline)]
    error: ErrorDetail,
}

#[derive(Serialize, ToSchema)]
struct ErrorDetail {
    /// The cause and the remedy.
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: &'static str,
}

impl ErrorBody {
    pub fn new(status: StatusCode, code: &'static str, message: String, param: Option<String>) -> Self {
        let r#type = if status.is_server_error() { "server_error" } else { "invalid_request_error" };
        Self { error: ErrorDetail { message, r#type, param, code } }
    }
}

fn respond(status: StatusCode, code: &'static str, message: String, param: Option<String>) -> Response {
    (status, Json(ErrorBody::new(status, code, message, param))).into_response()
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let Refusal { kind, code, message, param } = match self.0 {
            Error::Refused(refusal) => refusal,
            Error::Internal(cause) => {
                tracing::error!(error = format!("{cause:#}"), "a request failed");
                let message = "The service failed. Try again; if it persists, give the operator this response's \
                               x-request-id.";
                return respond(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message.into(), None);
            }
        };
        let hint = match kind {
            RefusalKind::Unauthenticated => Some((header::WWW_AUTHENTICATE, "Bearer")),
            RefusalKind::Conflict | RefusalKind::Exhausted | RefusalKind::Upstream => {
                Some((SHOULD_RETRY, "false"))
            }
            RefusalKind::Unavailable => Some((header::RETRY_AFTER, "2")),
            _ => None,
        };
        let mut response = respond(kind.status(), code, message, param);
        response.headers_mut().extend(hint.map(|(name, value)| (name, HeaderValue::from_static(value))));
        if let RefusalKind::Throttled(wait) = kind {
            let milliseconds = wait.as_millis() as u64 + 1;
            response.headers_mut().insert(header::RETRY_AFTER, milliseconds.div_ceil(1000).into());
            response.headers_mut().insert("retry-after-ms", milliseconds.into());
        }
        response
    }
}

pub async fn no_such_route(method: Method, uri: Uri) -> ApiError {
    let message = format!(
        "No route {method} {}. A client's base URL must end in /v1; /docs lists the routes.",
        uri.path()
    );
    Error::not_found("unknown_url", message).into()
}

pub async fn wrong_method(method: Method, uri: Uri) -> Response {
    let message = format!("{} does not take {method}. /docs lists what it takes.", uri.path());
    respond(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message, None)
}

pub fn panicked(_: Box<dyn Any + Send>) -> Response {
    ApiError::from(anyhow::anyhow!("the handler panicked")).into_response()
}

pub fn timed_out(after: std::time::Duration) -> Response {
    let message =
        format!("Next to nothing of the request's body came for {} seconds. Send it again.", after.as_secs());
    respond(StatusCode::REQUEST_TIMEOUT, "request_timeout", message, None)
}

pub fn needs_tls() -> Response {
    let message = "This service speaks HTTPS. Begin its address with https://.";
    let refusal = respond(StatusCode::BAD_REQUEST, "https_required", message.into(), None);
    ([(header::CONNECTION, "close")], refusal).into_response()
}
