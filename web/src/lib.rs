//! The portal. Its pages only read: every change goes from the browser to `/v1`, under the API's rules.

mod assets;
mod failure;
mod filters;
mod frame;
mod pages;
mod reader;

use axum::{Router, middleware};
use tunery_service::Service;

/// Ten invented facts, for a first fine-tune.
pub static SAMPLE_DATASET: &str = include_str!("../../examples/facts.jsonl");

pub fn router(service: Service) -> Router {
    pages::routes().merge(assets::routes()).with_state(service)
}

/// Shows a person who follows a link a page where `site` answers with an error in JSON.
pub fn with_error_pages(site: Router) -> Router {
    site.layer(middleware::from_fn(failure::as_page))
}
