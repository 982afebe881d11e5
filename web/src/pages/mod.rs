mod clusters;
mod compare;
mod datasets;
mod home;
mod job;
mod jobs;
mod models;
mod playground;
mod preflight;
mod settings;
pub mod sign_in;
mod tune;

pub type Routes = axum::Router<tunery_service::Service>;

pub fn routes() -> Routes {
    Routes::new()
        .merge(clusters::routes())
        .merge(compare::routes())
        .merge(datasets::routes())
        .merge(home::routes())
        .merge(job::routes())
        .merge(jobs::routes())
        .merge(models::routes())
        .merge(playground::routes())
        .merge(settings::routes())
        .merge(sign_in::routes())
        .merge(tune::routes())
}
