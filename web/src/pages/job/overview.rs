//! The first tab: numbers, curves, samples, and where the time went.

use askama::Template;
use tunery_protocol::fine_tune::{MethodType, Sample};
use tunery_service::{
    jobs::{
        checkpoints::{Checkpoint, CheckpointFilter},
        view::JobCommon,
    },
    wire::PageQuery,
};

use super::{
    Subject,
    figures::{self, Figure},
    html,
    timeline::Timeline,
};
use crate::{failure::Result, filters, pages::preflight::Preflight, reader::Reader};

const ATTEMPTS_SHOWN: usize = 6;

#[derive(Template)]
#[template(path = "job/overview.html")]
struct Overview<'a> {
    subject: &'a Subject,
    job: &'a JobCommon,
    headlines: Vec<Figure>,
    scores: Vec<Figure>,
    samples: &'a [Sample],
    paints: bool,
    /// Until a job that paints has its final samples, the newest checkpoint with some.
    painted: Option<Checkpoint>,
    timeline: Timeline<'a>,
    /// A dry run's, rendered.
    preflight: Option<String>,
}

pub async fn tab(reader: &Reader, subject: &Subject) -> Result<String> {
    let job = subject.common();
    let samples = subject.fine_tune().map(|tune| tune.samples.as_slice()).unwrap_or_default();
    let paints = subject.fine_tune().is_some_and(|tune| tune.method.r#type == MethodType::TextToImage);
    let mut painted = None;
    if paints && samples.is_empty() {
        let (stored, page) = (CheckpointFilter::default(), PageQuery::default());
        let checkpoints = reader.service.list_checkpoints(&reader.caller, &job.id, &stored, &page).await?;
        painted = checkpoints.data.into_iter().find(|checkpoint| !subject.pictures(checkpoint).is_empty());
    }
    let timeline = Timeline::of(reader, subject, ATTEMPTS_SHOWN).await?;
    html(Overview {
        subject,
        job,
        headlines: figures::headlines(subject),
        scores: subject
            .progress
            .validation
            .as_ref()
            .map(|point| figures::scores(&point.data))
            .unwrap_or_default(),
        samples,
        paints,
        painted,
        timeline,
        preflight: subject.is_dry_run().then(|| preflight(subject)).transpose()?,
    })
}

#[derive(Template)]
#[template(path = "job/preflight.html")]
struct PreflightTab<'a> {
    subject: &'a Subject,
    findings: Option<Preflight>,
    /// A dry run's.
    script: Option<&'a str>,
    slurm_answer: Option<&'a str>,
}

pub fn preflight(subject: &Subject) -> Result<String> {
    let job = subject.common();
    let text = |pointer| job.preflight.as_ref()?.pointer(pointer)?.as_str().filter(|text| !text.is_empty());
    html(PreflightTab {
        subject,
        findings: Preflight::of(job),
        script: text("/script"),
        slurm_answer: text("/sbatch_test/answer"),
    })
}
