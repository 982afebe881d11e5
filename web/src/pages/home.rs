//! Home: what is going on in the project, or how to begin.

use std::collections::HashMap;

use askama::Template;
use axum::{response::Response, routing::get};
use tunery_service::{
    clusters::ClusterView,
    jobs::{
        JobStatus,
        overview::LatestStep,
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

const JOBS_SHOWN: u32 = 6;
/// The newest so many that wait are searched for those whose turn is nearest.
const QUEUE_SEARCHED: u32 = 30;

pub fn routes() -> Routes {
    Routes::new().route("/", get(home))
}

#[derive(Template)]
#[template(path = "home.html")]
struct Home {
    frame: Frame,
    running: Page<Job>,
    waiting: Vec<Job>,
    more_wait: bool,
    /// Paused or over.
    others: Vec<Job>,
    steps: HashMap<String, LatestStep>,
    clusters: Vec<ClusterView>,
    usage: Option<Usage>,
    has_dataset: bool,
}

impl Home {
    fn is_new(&self) -> bool {
        self.running.data.is_empty() && self.waiting.is_empty() && self.others.is_empty()
    }
}

async fn newest(reader: &Reader, status: Option<JobStatus>, limit: u32) -> tunery_service::Result<Page<Job>> {
    let (filter, page) =
        (JobFilter { status, ..JobFilter::default() }, PageQuery { after: None, limit: Some(limit) });
    reader.service.list_jobs(&reader.caller, &filter, &page).await
}

async fn home(reader: Reader) -> Result<Response> {
    let Reader { service, caller, .. } = &reader;
    let month = UsageQuery {
        group_by: Some(String::new()),
        project: Some(caller.project_id.clone()),
        ..UsageQuery::default()
    };
    let one = PageQuery { after: None, limit: Some(1) };
    let (running, queued, preparing, latest, clusters, mut usage, datasets) = tokio::try_join!(
        newest(&reader, Some(JobStatus::Running), JOBS_SHOWN),
        newest(&reader, Some(JobStatus::Queued), QUEUE_SEARCHED),
        newest(&reader, Some(JobStatus::ValidatingFiles), JOBS_SHOWN),
        newest(&reader, None, 3 * JOBS_SHOWN),
        service.database.list_clusters(caller),
        service.list_usage(caller, &month, &one),
        service.list_datasets(caller, "", &one),
    )?;
    let mut waiting: Vec<Job> = queued.data.into_iter().rev().chain(preparing.data).collect();
    waiting.sort_by_key(|job| (job.common().status != JobStatus::Queued, job.common().queue_position));
    let more_wait = waiting.len() > JOBS_SHOWN as usize || preparing.has_more;
    waiting.truncate(JOBS_SHOWN as usize);
    let is_at_rest = |job: &Job| job.common().status.is_final() || job.common().status == JobStatus::Paused;
    let ids: Vec<&str> = running.data.iter().map(|job| job.common().id.as_str()).collect();
    render(Home {
        frame: reader.frame(Section::Home, "Home"),
        steps: service.latest_steps(caller, &ids).await?,
        running,
        waiting,
        more_wait,
        others: latest.data.into_iter().filter(is_at_rest).take(JOBS_SHOWN as usize).collect(),
        clusters: clusters.data,
        usage: usage.data.pop(),
        has_dataset: !datasets.data.is_empty(),
    })
}
