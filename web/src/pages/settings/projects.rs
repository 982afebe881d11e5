//! Every project, for instance admins.

use askama::Template;
use axum::{extract::Query, response::Response};
use tunery_service::{
    access::Project,
    wire::{Page, PageQuery},
};

use super::{Side, Subject};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    reader::Reader,
};

#[derive(Template)]
#[template(path = "settings/projects.html")]
struct Projects {
    frame: Frame,
    side: Side,
    projects: Page<Project>,
    is_first: bool,
}

pub async fn list(reader: Reader, Query(page): Query<PageQuery>) -> Result<Response> {
    let (frame, side) = Subject::Projects.open(&reader)?;
    let projects = reader.service.database.list_projects(&reader.caller, &page).await?;
    render(Projects { frame, side, projects, is_first: page.after.is_none() })
}
