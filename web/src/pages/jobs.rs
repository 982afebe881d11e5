//! The project's jobs, filtered and paged.

use std::collections::HashMap;

use askama::Template;
use axum::{extract::Query, response::Response, routing::get};
use serde::{Deserialize, Deserializer, de::IntoDeserializer};
use tunery_protocol::site::Priority;
use tunery_service::{
    jobs::{
        JobStatus,
        overview::{Choice, FilterChoices, LatestStep},
        view::{Job, JobFilter},
    },
    wire::{Page, PageQuery},
};
use url::form_urlencoded::Serializer;

use super::{Routes, compare::MOST_JOBS};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

const PAGE_SIZE: u32 = 25;
pub const PRIORITIES: [Priority; 4] = [Priority::Low, Priority::Normal, Priority::High, Priority::Urgent];
const STATUSES: [JobStatus; 7] = [
    JobStatus::ValidatingFiles,
    JobStatus::Queued,
    JobStatus::Running,
    JobStatus::Paused,
    JobStatus::Succeeded,
    JobStatus::Failed,
    JobStatus::Cancelled,
];

pub fn routes() -> Routes {
    Routes::new().route("/jobs", get(jobs))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Asked {
    #[serde(deserialize_with = "unless_blank")]
    status: Option<JobStatus>,
    #[serde(deserialize_with = "unless_blank")]
    experiment: Option<String>,
    #[serde(deserialize_with = "unless_blank")]
    owner: Option<String>,
    #[serde(deserialize_with = "unless_blank")]
    cluster: Option<String>,
    #[serde(deserialize_with = "unless_blank")]
    after: Option<String>,
}

/// A form sends the fields that were left empty too.
fn unless_blank<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Option<T>, D::Error> {
    let text = Some(String::deserialize(input)?).filter(|text| !text.is_empty());
    text.map(|text| T::deserialize(text.into_deserializer())).transpose()
}

impl Asked {
    fn has_status(&self, status: &JobStatus) -> bool {
        self.status == Some(*status)
    }

    fn is_filtered(&self) -> bool {
        self.status.is_some() || self.experiment.is_some() || self.owner.is_some() || self.cluster.is_some()
    }

    /// Of the first page, ready for one more parameter.
    fn address(&self) -> String {
        let status = serde_json::json!(self.status);
        let (experiment, owner, cluster) =
            (self.experiment.as_deref(), self.owner.as_deref(), self.cluster.as_deref());
        let fields =
            [("status", status.as_str()), ("experiment", experiment), ("owner", owner), ("cluster", cluster)];
        let set = fields.into_iter().filter_map(|(name, value)| Some((name, value?)));
        let query = Serializer::new(String::new()).extend_pairs(set).finish();
        format!("/jobs?{query}{}", if query.is_empty() { "" } else { "&" })
    }
}

#[derive(Template)]
#[template(path = "jobs.html")]
struct Jobs {
    frame: Frame,
    asked: Asked,
    choices: FilterChoices,
    page: Page<Job>,
    owners: HashMap<String, String>,
    steps: HashMap<String, LatestStep>,
}

/// What people know a job by. OpenAI's clients can give only a suffix.
pub fn title(job: &Job) -> &str {
    let suffix = match job {
        Job::FineTune(job) => job.suffix.as_ref(),
        Job::Command(_) => None,
    };
    job.common().name.as_ref().or(suffix).unwrap_or(&job.common().id)
}

/// What a job works on.
pub fn subject(job: &Job) -> &str {
    match job {
        Job::FineTune(job) => &job.model,
        Job::Command(job) => job.settings.command.lines().next().unwrap_or_default(),
    }
}

/// A filter that is in force must show, even if no job has its value.
fn offer(choices: &mut Vec<Choice>, value: Option<&String>) {
    if let Some(value) = value.filter(|&value| choices.iter().all(|choice| choice.value != *value)) {
        choices.push(Choice { value: value.clone(), label: value.clone() });
    }
}

async fn jobs(reader: Reader, Query(asked): Query<Asked>) -> Result<Response> {
    let Reader { service, caller, .. } = &reader;
    let filter = JobFilter {
        status: asked.status,
        experiment: asked.experiment.clone(),
        user_id: asked.owner.clone(),
        cluster: asked.cluster.clone(),
        ..JobFilter::default()
    };
    let paging = PageQuery { after: asked.after.clone(), limit: Some(PAGE_SIZE) };
    let (page, mut choices) =
        tokio::try_join!(service.list_jobs(caller, &filter, &paging), service.job_filter_choices(caller))?;
    if caller.user_id.is_some() {
        choices.owners.insert(0, Choice { value: "me".into(), label: "Me".into() });
    }
    offer(&mut choices.owners, asked.owner.as_ref());
    offer(&mut choices.clusters, asked.cluster.as_ref());
    let ids: Vec<&str> = page.data.iter().map(|job| job.common().id.as_str()).collect();
    let (owners, steps) =
        tokio::try_join!(service.job_owners(caller, &ids), service.latest_steps(caller, &ids))?;
    render(Jobs { frame: reader.frame(Section::Jobs, "Jobs"), asked, choices, page, owners, steps })
}
