//! Models: the lists of them, one model's page, and one deployment's.

mod deployment;
mod list;
pub mod mode;
mod model;

use axum::routing::get;

use super::Routes;

pub fn routes() -> Routes {
    Routes::new()
        .route("/models", get(list::show))
        .route("/models/{*id}", get(model::show))
        .route("/deployments/{id}", get(deployment::show))
}
