use axum::{
    Extension,
    extract::{DefaultBodyLimit, State},
    response::Response,
};
use serde::{Deserialize, de::IgnoredAny};
use tunery_service::{Error, Service, models::Model, wire::Page};
use utoipa::ToSchema;
use utoipa_axum::{router::UtoipaMethodRouterExt, routes};

use super::Routes;
use crate::{
    error::Result,
    extract::{self, Json, Member, Path, RawBody, Viewer},
    gateway::Gateway,
};

const REQUEST_BYTES: usize = 8 << 20;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list))
        .routes(routes!(retrieve))
        .routes(routes!(complete).layer(DefaultBodyLimit::max(REQUEST_BYTES)))
}

/// List the project's tuned models, and the base models that it has used.
#[utoipa::path(get, path = "/v1/models", responses((status = OK, body = Page<Model>)))]
async fn list(State(service): State<Service>, caller: Viewer) -> Result<Json<Page<Model>>> {
    Ok(Json(service.list_models(&caller).await?))
}

/// Retrieve a model.
#[utoipa::path(get, path = "/v1/models/{*model}", params(("model" = String, Path)), responses((status = OK, body = Model)))]
async fn retrieve(State(service): State<Service>, caller: Viewer, name: Path<String>) -> Result<Json<Model>> {
    Ok(Json(service.get_model(&caller, &name.0).await?))
}

/// OpenAI's request. Its other fields go to the engine, which refuses those that it cannot honour.
#[derive(Deserialize, ToSchema)]
struct ChatRequest {
    model: String,
    #[schema(value_type = Vec<Object>)]
    messages: Vec<IgnoredAny>,
}

/// Answer a conversation, at once or as a stream. The first request for a model starts its replica.
#[utoipa::path(post, path = "/v1/chat/completions", request_body = ChatRequest,
    responses((status = OK, content((Object = "application/json"), (String = "text/event-stream")))))]
async fn complete(
    State(service): State<Service>,
    Extension(gateway): Extension<Gateway>,
    caller: Member,
    RawBody(body): RawBody,
) -> Result<Response> {
    let request: ChatRequest = extract::parse(&body)?;
    if request.messages.is_empty() {
        return Err(Error::invalid_value("messages", "give at least one message").into());
    }
    let model = service.served_model(&caller, &request.model).await?;
    gateway.relay(&model, &["v1", "chat", "completions"], body).await
}
