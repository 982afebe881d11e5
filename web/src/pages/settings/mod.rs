//! Settings: a page for each subject.

mod account;
mod audit;
mod environments;
mod keys;
mod limits;
mod members;
mod projects;
mod secrets;
mod subject;
mod usage;
mod users;
mod webhooks;

use askama::Template;
use axum::{response::Response, routing::get};
use tunery_service::{
    access::{Project, Role},
    wire::PageQuery,
};
use url::form_urlencoded;

use self::subject::{Side, Subject};
use super::Routes;
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    reader::Reader,
};

pub fn routes() -> Routes {
    Routes::new()
        .route("/settings", get(overview))
        .route("/settings/account", get(account::show))
        .route("/settings/audit", get(audit::list))
        .route("/settings/environments", get(environments::list))
        .route("/settings/environments/new", get(environments::define))
        .route("/settings/environments/{id}", get(environments::show))
        .route("/settings/keys", get(keys::list))
        .route("/settings/limits", get(limits::show))
        .route("/settings/members", get(members::list))
        .route("/settings/projects", get(projects::list))
        .route("/settings/secrets", get(secrets::list))
        .route("/settings/usage", get(usage::show))
        .route("/settings/users", get(users::list))
        .route("/settings/users/{id}", get(users::show))
        .route("/settings/webhooks", get(webhooks::list))
        .route("/settings/webhooks/{id}", get(webhooks::show))
}

#[derive(Template)]
#[template(path = "settings/overview.html")]
struct Overview {
    frame: Frame,
    side: Side,
    project: Project,
    role: Role,
}

async fn overview(reader: Reader) -> Result<Response> {
    let (frame, side) = Subject::Overview.open(&reader)?;
    let project = reader.service.database.find_project(&reader.caller.project_id).await?;
    render(Overview { frame, side, project, role: reader.caller.role })
}

/// A filter form sends its empty fields too.
fn filled(field: &str) -> Option<String> {
    Some(field.trim()).filter(|text| !text.is_empty()).map(str::to_owned)
}

/// It leaves out what is empty, and ends in `?` or `&`, as the pager wants.
fn address(path: &str, query: &[(&str, &str)]) -> String {
    let given = query.iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    format!("{path}?{query}{}", if query.is_empty() { "" } else { "&" })
}

fn first(rows: u32) -> PageQuery {
    PageQuery { after: None, limit: Some(rows) }
}
