//! Bytes in and out, as streams.

use axum::{
    body::{Body, HttpBody},
    extract::{FromRequest, Multipart, Request, multipart::Field},
    http::{HeaderValue, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use tunery_service::{ByteStream, Error, Service, blobs::Download};
use utoipa::ToSchema;

use crate::{
    error::{ApiError, Result},
    extract::broken_body,
};

/// Room for a form's boundaries and text fields.
const FORM_OVERHEAD: u64 = 64 << 10;
const TEXT_FIELD_BYTES: usize = 1024;

#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(pub Download);

impl IntoResponse for Binary {
    fn into_response(self) -> Response {
        let Download { content, body } = self.0;
        let headers = [
            (header::CONTENT_LENGTH, content.bytes.to_string()),
            (header::ETAG, format!("\"{}\"", content.sha256)),
        ];
        (headers, opaque(body)).into_response()
    }
}

/// Users' bytes must never run as a page of this origin.
pub fn opaque(body: ByteStream) -> Response {
    let headers =
        [(header::CONTENT_TYPE, "application/octet-stream"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    let body = body.inspect_err(|error| tracing::error!(%error, "a download broke off"));
    (headers, Body::from_stream(body)).into_response()
}

/// A multipart form that is refused at once if it announces more than a file may hold.
pub struct Form(Multipart);

impl FromRequest<Service> for Form {
    type Rejection = ApiError;

    async fn from_request(request: Request, service: &Service) -> Result<Self> {
        let announced =
            request.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
        service.check_file_size(announced.unwrap_or(0u64).saturating_sub(FORM_OVERHEAD))?;
        let form = Multipart::from_request(request, service).await.map_err(|_| {
            Error::invalid(
                "invalid_body",
                "Send a multipart form, such as curl's -F purpose=fine-tune -F file=@data.jsonl.",
            )
        })?;
        Ok(Self(form))
    }
}

impl Form {
    pub async fn next(&mut self) -> Result<Option<Field<'_>>> {
        Ok(self.0.next_field().await.map_err(broken_body)?)
    }
}

/// A request can be refused before its body is read, and its connection is then of no further use. A client
/// that is not told so sends its next request into the closed socket.
pub async fn close_after_refusal(request: Request, next: Next) -> Response {
    let has_body = !request.body().is_end_stream();
    let mut response = next.run(request).await;
    if has_body && !response.status().is_success() {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

pub fn chunks<E: std::fmt::Display>(
    body: impl Stream<Item = Result<Bytes, E>>,
) -> impl Stream<Item = Result<Bytes, Error>> {
    body.map_err(broken_body)
}

pub async fn text(mut field: Field<'_>) -> Result<String> {
    let mut bytes = Vec::new();
    while let Some(chunk) = field.chunk().await.map_err(broken_body)? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > TEXT_FIELD_BYTES {
            return Err(
                Error::invalid_value(field.name().unwrap_or_default(), "the value is too long").into()
            );
        }
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
