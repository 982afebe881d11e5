//! One job: how it stands, what can be done to it, and one of its tabs.

mod figures;
mod overview;
mod post_mortem;
mod records;
mod settings;
mod timeline;

use askama::Template;
use axum::{
    extract::{Path, Query},
    response::Response,
    routing::get,
};
use chrono::{TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use tunery_service::{
    attempts::{Attempt, AttemptState},
    jobs::{
        JobStatus,
        progress::Progress,
        view::{FineTuneJob, Job, JobCommon},
    },
    wire::Timestamp,
};

use self::post_mortem::PostMortem;
pub use self::post_mortem::cause_of;
use super::{
    Routes,
    jobs::{PRIORITIES, title},
};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

/// How long the page of a job that has ended waits for its last attempt's logs.
const AFTERMATH: TimeDelta = TimeDelta::minutes(10);

pub fn routes() -> Routes {
    Routes::new().route("/jobs/{id}", get(show))
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Tab {
    #[default]
    Overview,
    Logs,
    Attempts,
    Checkpoints,
    Artifacts,
    Events,
    Preflight,
    Settings,
}

#[derive(Deserialize)]
struct Choice {
    #[serde(default)]
    tab: Tab,
    after: Option<String>,
    attempt: Option<String>,
}

/// What the page and all of its tabs know.
struct Subject {
    frame: Frame,
    job: Job,
    attempts: Vec<Attempt>,
    progress: Progress,
}

impl Subject {
    fn common(&self) -> &JobCommon {
        self.job.common()
    }

    fn fine_tune(&self) -> Option<&FineTuneJob> {
        match &self.job {
            Job::FineTune(job) => Some(job),
            Job::Command(_) => None,
        }
    }

    fn is_dry_run(&self) -> bool {
        match &self.job {
            Job::FineTune(job) => job.dry_run,
            Job::Command(job) => job.settings.dry_run,
        }
    }

    fn has_ended(&self) -> bool {
        self.common().status.is_final()
    }

    /// In seconds, until its end.
    fn age(&self) -> f64 {
        timeline::seconds_between(
            self.common().created_at,
            self.common().finished_at.unwrap_or(Timestamp::now()),
        )
    }

    /// Whether anything can change without someone's doing.
    fn is_moving(&self) -> bool {
        let has_attempt = self.attempts.last().is_some_and(|last| last.state != AttemptState::Ended);
        match self.common().finished_at {
            Some(end) => has_attempt && Utc::now() - end.0 < AFTERMATH,
            None => has_attempt || self.common().status != JobStatus::Paused,
        }
    }

    fn tabs(&self) -> Vec<Tab> {
        let trains = !self.is_dry_run();
        let has_preflight = self.fine_tune().is_some() && self.common().preflight.is_some();
        [
            (Tab::Overview, true),
            (Tab::Logs, true),
            (Tab::Attempts, true),
            (Tab::Checkpoints, trains),
            (Tab::Artifacts, true),
            (Tab::Events, true),
            (Tab::Preflight, trains && has_preflight),
            (Tab::Settings, true),
        ]
        .into_iter()
        .filter_map(|(tab, applies)| applies.then_some(tab))
        .collect()
    }

    /// The address that downloads `path`, which lies below the job's `route`.
    fn download(&self, route: &str, path: &str) -> String {
        let Ok(path) = askama::filters::urlencode(path);
        self.frame.in_project(format!("/v1/jobs/{}/{route}/{path}", self.common().id))
    }
}

#[derive(Template)]
#[template(path = "job/page.html")]
struct JobPage<'a> {
    frame: &'a Frame,
    subject: &'a Subject,
    job: &'a JobCommon,
    post_mortem: Option<PostMortem>,
    tab: Tab,
    /// The tab, rendered.
    body: String,
}

fn html(part: impl Template) -> Result<String> {
    Ok(part.render().map_err(anyhow::Error::from)?)
}

async fn show(reader: Reader, Path(id): Path<String>, Query(choice): Query<Choice>) -> Result<Response> {
    let Reader { service, caller, .. } = &reader;
    // First, so that the stream, which goes on from here, tells of whatever the rest misses.
    let progress = service.job_progress(caller, &id).await?;
    let job = service.get_job(caller, &id).await?;
    let attempts = service.list_attempts(caller, &id).await?.data;
    let subject = &Subject { frame: reader.frame(Section::Jobs, title(&job)), job, attempts, progress };
    let body = match choice.tab {
        Tab::Overview => overview::tab(&reader, subject).await?,
        Tab::Logs => records::logs(subject)?,
        Tab::Attempts => timeline::tab(&reader, subject, choice.attempt.as_deref()).await?,
        Tab::Checkpoints => records::checkpoints(&reader, subject, choice.after).await?,
        Tab::Artifacts => records::artifacts(&reader, subject, choice.after).await?,
        Tab::Events => records::events(&reader, subject, choice.after).await?,
        Tab::Preflight => overview::preflight(subject)?,
        Tab::Settings => settings::tab(&reader, subject).await?,
    };
    let post_mortem = PostMortem::of(&reader, subject).await?;
    render(JobPage {
        frame: &subject.frame,
        subject,
        job: subject.common(),
        post_mortem,
        tab: choice.tab,
        body,
    })
}
