//! Calls to models. A request's other fields go to the engine, which refuses those that it cannot honour.

use axum::{Extension, extract::DefaultBodyLimit, response::Response};
use serde::{Deserialize, de::IgnoredAny};
use tunery_protocol::model::Modality;
use tunery_service::Error;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{self, ModelCaller, RawBody},
    gateway::{Gateway, Question},
    openapi::ServerSentEvent,
};

const REQUEST_BYTES: usize = 32 << 20;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(chat))
        .routes(routes!(complete))
        .routes(routes!(classify))
        .routes(routes!(generate))
        .layer(DefaultBodyLimit::max(REQUEST_BYTES))
}

#[derive(Deserialize, ToSchema)]
struct ChatRequest {
    model: String,
    #[schema(value_type = Vec<Object>)]
    messages: Vec<IgnoredAny>,
}

#[derive(Deserialize, ToSchema)]
struct CompletionRequest {
    model: String,
    /// A text, token ids, or a list of either.
    #[serde(rename = "prompt")]
    #[schema(value_type = Value)]
    _prompt: IgnoredAny,
}

#[derive(Deserialize, ToSchema)]
struct ClassificationRequest {
    model: String,
    /// A text or an image as a data URL, or a list of them.
    #[serde(rename = "input")]
    #[schema(value_type = Value)]
    _input: IgnoredAny,
}

#[derive(Deserialize, ToSchema)]
struct ImageRequest {
    model: String,
    #[serde(rename = "prompt")]
    _prompt: String,
}

/// Answer a conversation, at once or as a stream. The first request for a model starts its replica.
#[utoipa::path(post, path = "/v1/chat/completions", request_body = ChatRequest,
    responses((status = OK, content((Object = "application/json"), (inline(ServerSentEvent) = "text/event-stream")))))]
async fn chat(
    Extension(gateway): Extension<Gateway>,
    ModelCaller(caller): ModelCaller,
    RawBody(body): RawBody,
) -> Result<Response> {
    let ChatRequest { model, messages } = extract::parse(&body)?;
    if messages.is_empty() {
        return Err(Error::invalid_value("messages", "give at least one message").into());
    }
    gateway
        .relay(
            &caller,
            Question { model: &model, modality: Modality::Text, path: "/v1/chat/completions", body },
        )
        .await
}

/// Continue a text, at once or as a stream.
#[utoipa::path(post, path = "/v1/completions", request_body = CompletionRequest,
    responses((status = OK, content((Object = "application/json"), (inline(ServerSentEvent) = "text/event-stream")))))]
async fn complete(
    Extension(gateway): Extension<Gateway>,
    ModelCaller(caller): ModelCaller,
    RawBody(body): RawBody,
) -> Result<Response> {
    let CompletionRequest { model, .. } = extract::parse(&body)?;
    gateway
        .relay(&caller, Question { model: &model, modality: Modality::Text, path: "/v1/completions", body })
        .await
}

/// Label texts or images.
#[utoipa::path(post, path = "/v1/classifications", request_body = ClassificationRequest,
    responses((status = OK, body = Object)))]
async fn classify(
    Extension(gateway): Extension<Gateway>,
    ModelCaller(caller): ModelCaller,
    RawBody(body): RawBody,
) -> Result<Response> {
    let ClassificationRequest { model, .. } = extract::parse(&body)?;
    gateway
        .relay(
            &caller,
            Question { model: &model, modality: Modality::Classes, path: "/v1/classifications", body },
        )
        .await
}

/// Make pictures from a prompt.
#[utoipa::path(post, path = "/v1/images/generations", request_body = ImageRequest,
    responses((status = OK, body = Object)))]
async fn generate(
    Extension(gateway): Extension<Gateway>,
    ModelCaller(caller): ModelCaller,
    RawBody(body): RawBody,
) -> Result<Response> {
    let ImageRequest { model, .. } = extract::parse(&body)?;
    gateway
        .relay(
            &caller,
            Question { model: &model, modality: Modality::Images, path: "/v1/images/generations", body },
        )
        .await
}
