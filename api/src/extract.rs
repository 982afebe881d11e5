//! Extractors. Bad input is refused in OpenAI's words.

use axum::{
    extract::{FromRequest, FromRequestParts, Request},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tunery_service::{Error, RefusalKind};

pub use crate::callers::*;
use crate::error::{ApiError, Result};

/// A JSON body, whatever its declared type: `curl -d` declares a form.
pub struct Json<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        parse(&RawBody::from_request(request, state).await?.0).map(Self)
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }
}

pub struct RawBody(pub Bytes);

impl<S: Send + Sync> FromRequest<S> for RawBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        match Bytes::from_request(request, state).await {
            Ok(body) => Ok(Self(body)),
            Err(rejection) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => {
                let message = "The request body is too large. Send data as a file, with POST /v1/files.";
                Err(Error::refused(RefusalKind::TooLarge, "body_too_large", message).into())
            }
            Err(rejection) => Err(broken_body(rejection).into()),
        }
    }
}

pub fn broken_body(error: impl std::fmt::Display) -> Error {
    Error::invalid("invalid_body", format!("The request body could not be read ({error}). Send it again."))
}

/// An error names the field at fault, by its path.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    crate::nesting::check(body)?;
    let not_json = |error| Error::invalid("invalid_json", format!("The body is not valid JSON: {error}."));
    let mut reader = serde_json::Deserializer::from_slice(body);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let (path, error) = (error.path().to_string(), error.into_inner());
        if !error.is_data() {
            return not_json(error);
        }
        let said = error.to_string();
        let problem = said.rsplit_once(" at line ").map_or(&*said, |(problem, _)| problem);
        let missing = problem.strip_prefix("missing field `").and_then(|field| field.strip_suffix('`'));
        match (missing, path.as_str()) {
            (Some(field), parent) => {
                let param = if parent == "." { field.to_owned() } else { format!("{parent}.{field}") };
                Error::invalid("missing_required_parameter", format!("`{param}` is required. Add it."))
                    .about(&param)
            }
            (None, ".") => {
                Error::invalid("invalid_json", format!("The body must be a JSON object: {problem}."))
            }
            (None, param) => Error::invalid_value(param, in_plain_words(problem)),
        }
    })?;
    reader.end().map_err(not_json)?;
    Ok(value)
}

/// For a body that may be left out.
pub fn parse_or_default<T: DeserializeOwned + Default>(body: &[u8]) -> Result<T> {
    if body.is_empty() { Ok(T::default()) } else { parse(body) }
}

fn in_plain_words(problem: &str) -> String {
    let whole = "expected a whole number, 0 or more,";
    let plain = [("expected u32", whole), ("expected u64", whole), ("expected f64", "expected a number")];
    let problem = plain.iter().fold(problem.to_owned(), |text, (rust, words)| text.replace(rust, words));
    problem.replace("unknown variant", "unknown value").trim_end_matches(',').to_owned()
}

#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Query), rejection(BadUrl))]
pub struct Query<T>(pub T);

#[derive(FromRequestParts)]
#[from_request(via(axum::extract::Path), rejection(BadUrl))]
pub struct Path<T>(pub T);

pub struct BadUrl(String);

impl<E: std::error::Error> From<E> for BadUrl {
    fn from(rejection: E) -> Self {
        Self(rejection.to_string())
    }
}

impl IntoResponse for BadUrl {
    fn into_response(self) -> Response {
        ApiError(Error::invalid("invalid_url", format!("{}. /docs describes this route.", self.0)))
            .into_response()
    }
}
