//! One module for each resource. One registration adds both a route and its OpenAPI entry.

mod access;
mod accountability;
mod auth;
mod clusters;
mod deployments;
mod environments;
mod files;
mod health;
mod inference;
mod job_records;
mod jobs;
mod limits;
mod members;
mod models;
mod secrets;
mod uploads;
mod users;
mod webhooks;
mod worker;
mod workspaces;

type Routes = utoipa_axum::router::OpenApiRouter<tunery_service::Service>;

pub fn all() -> Routes {
    Routes::new()
        .merge(access::routes())
        .merge(accountability::routes())
        .merge(auth::routes())
        .merge(clusters::routes())
        .merge(deployments::routes())
        .merge(environments::routes())
        .merge(files::routes())
        .merge(health::routes())
        .merge(inference::routes())
        .merge(jobs::routes())
        .merge(limits::routes())
        .merge(members::routes())
        .merge(models::routes())
        .merge(secrets::routes())
        .merge(uploads::routes())
        .merge(workspaces::routes())
        .merge(webhooks::routes())
        .merge(users::routes())
        .nest("/worker/v1", worker::routes())
}
