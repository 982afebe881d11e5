//! Home: what is going on in the project, or how to begin.

use askama::Template;
use axum::{response::Response, routing::get};
use tunery_service::{
    clusters::ClusterView,
    jobs::{
        JobStatus,
        view::{Job, JobFilter},
    },
    usage::{Usage, UsageQuery},
    wire::{Page, PageQuery},
};

use super::Routes;
use crate::{
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

const JOBS_SHOWN: u32 = 8;

pub fn routes() -> Routes {
    Routes::new().route("/", get(home))
}

#[derive(Template)]
#[template(path = "home.html")]
struct Home {
    frame: Frame,
    running: Page<Job>,
    clusters: Vec<ClusterView>,
    usage: Option<Usage>,
}

async fn home(reader: Reader) -> Result<Response> {
    let Reader { service, caller, .. } = &reader;
    let filter = JobFilter { status: Some(JobStatus::Running), ..JobFilter::default() };
    let month = UsageQuery {
        group_by: Some(String::new()),
        project: Some(caller.project_id.clone()),
        ..UsageQuery::default()
    };
    render(Home {
        frame: reader.frame(Section::Home, "Home"),
        running: service
            .list_jobs(caller, &filter, &PageQuery { after: None, limit: Some(JOBS_SHOWN) })
            .await?,
        clusters: service.database.list_clusters(caller).await?.data,
        usage: service.list_usage(caller, &month, &PageQuery::default()).await?.data.pop(),
    })
}
