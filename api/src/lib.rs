//! The HTTP API: routes, extractors, OpenAPI and the inference gateway.

mod callers;
mod client;
mod credentials;
mod error;
mod extract;
mod gateway;
mod nesting;
mod openapi;
mod request_log;
mod routes;
mod slow_body;
mod transfer;

use axum::{
    Extension, Router,
    extract::Request,
    middleware::{self, Next},
};
use tower_http::catch_panic::CatchPanicLayer;
use tunery_service::Service;
use utoipa_swagger_ui::{Config, SwaggerUi};

pub use client::{Client, Peer};
pub use openapi::document;

/// The whole site: the API, its documentation, and `pages`. Other API processes reach this one at `own_url`.
pub fn router(service: Service, pages: Router, own_url: String) -> Router {
    let docs = SwaggerUi::new("/docs")
        .url("/openapi.json", document())
        // Otherwise the page sends the document's address to an online validator.
        .config(Config::from("/openapi.json").validator_url("none"));
    Router::from(routes::all())
        .layer(middleware::from_fn_with_state(service.clone(), credentials::end_with_access))
        .merge(gateway::internal_routes())
        .layer(Extension(gateway::Gateway::new(service.clone(), own_url)))
        .with_state(service.clone())
        .merge(docs)
        .merge(pages)
        .fallback(error::no_such_route)
        .method_not_allowed_fallback(error::wrong_method)
        .layer(CatchPanicLayer::custom(error::panicked))
        .layer(middleware::from_fn_with_state(service.settings.bounds.client_timeout, slow_body::time_out))
        .layer(middleware::from_fn(transfer::close_after_refusal))
        .layer(middleware::from_fn_with_state(service, request_log::trace))
}

/// What a port with TLS answers in plain HTTP: only the requests that other API processes forward.
pub fn for_peers_only(site: Router) -> Router {
    Router::new().fallback_service(site).layer(middleware::from_fn(async |request: Request, next: Next| {
        if request.uri().path().starts_with(gateway::FORWARDING) {
            next.run(request).await
        } else {
            error::needs_tls()
        }
    }))
}
