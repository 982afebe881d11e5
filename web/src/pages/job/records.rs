//! The tabs that list what a job has said and left behind.

use askama::Template;
use serde_json::{Value, json};
use tunery_protocol::{content::Artifact, run_folder::Level};
use tunery_service::{
    jobs::{
        JobStatus,
        checkpoints::{Checkpoint, CheckpointFilter},
        events::JobEvent,
        results::JobArtifact,
        view::JobCommon,
    },
    wire::{Page, PageQuery},
};

use super::{Subject, html};
use crate::{failure::Result, filters, reader::Reader};

const ROWS: u32 = 100;
const CHECKPOINTS: u32 = 20;
/// A command's checkpoint may have thousands.
const CHECKPOINT_FILES: usize = 40;
const PREVIEWS: usize = 24;
const PREVIEW_BYTES: u64 = 4 << 20;

#[derive(Template)]
#[template(path = "job/logs.html")]
struct Logs<'a> {
    subject: &'a Subject,
    sources: Value,
}

pub fn logs(subject: &Subject) -> Result<String> {
    let sources =
        subject.attempts.iter().map(|attempt| json!({"number": attempt.number, "nodes": attempt.nodes}));
    html(Logs { subject, sources: sources.collect() })
}

#[derive(Template)]
#[template(path = "job/events.html")]
struct Events<'a> {
    job: &'a JobCommon,
    page: Page<JobEvent>,
    is_first: bool,
}

pub async fn events(reader: &Reader, subject: &Subject, after: Option<String>) -> Result<String> {
    let (job, query) = (subject.common(), PageQuery { after, limit: Some(ROWS) });
    let page = reader.service.list_messages(&reader.caller, &job.id, &query).await?;
    html(Events { job, page, is_first: query.after.is_none() })
}

#[derive(Template)]
#[template(path = "job/checkpoints.html")]
struct Checkpoints<'a> {
    subject: &'a Subject,
    job: &'a JobCommon,
    page: Page<Checkpoint>,
    is_first: bool,
}

pub async fn checkpoints(reader: &Reader, subject: &Subject, after: Option<String>) -> Result<String> {
    let (job, query) = (subject.common(), PageQuery { after, limit: Some(CHECKPOINTS) });
    let all = CheckpointFilter { all: true };
    let page = reader.service.list_checkpoints(&reader.caller, &job.id, &all, &query).await?;
    html(Checkpoints { subject, job, page, is_first: query.after.is_none() })
}

fn score(checkpoint: &Checkpoint, metrics: &[&str]) -> Option<f64> {
    metrics.iter().find_map(|&metric| checkpoint.metrics.get(metric)?.as_f64())
}

pub struct Picture {
    pub address: String,
    pub caption: String,
}

impl Subject {
    fn checkpoint_file(&self, checkpoint: &Checkpoint, file: &Artifact) -> String {
        self.download(&format!("checkpoints/{}/files", checkpoint.id), file.path.as_str())
    }

    /// A recipe draws the Nth of the sample prompts as `samples/N.png`.
    pub(super) fn pictures(&self, checkpoint: &Checkpoint) -> Vec<Picture> {
        let prompts = self.fine_tune().map(|tune| tune.sample_prompts.as_slice()).unwrap_or_default();
        let picture = |file: &Artifact| {
            let index: usize =
                file.path.as_str().strip_prefix("samples/")?.strip_suffix(".png")?.parse().ok()?;
            let caption = prompts.get(index).cloned().unwrap_or_else(|| file.path.to_string());
            Some(Picture { address: self.checkpoint_file(checkpoint, file), caption })
        };
        checkpoint.files.iter().filter(|_| checkpoint.stored).filter_map(picture).take(PREVIEWS).collect()
    }
}

#[derive(Template)]
#[template(path = "job/artifacts.html")]
struct Artifacts<'a> {
    subject: &'a Subject,
    job: &'a JobCommon,
    page: Page<JobArtifact>,
    previews: Vec<Picture>,
    is_first: bool,
}

pub async fn artifacts(reader: &Reader, subject: &Subject, after: Option<String>) -> Result<String> {
    let (job, query) = (subject.common(), PageQuery { after, limit: Some(ROWS) });
    let page = reader.service.list_artifacts(&reader.caller, &job.id, &query).await?;
    let is_picture = |file: &&JobArtifact| {
        let name = file.id.to_lowercase();
        file.artifact.content.bytes <= PREVIEW_BYTES
            && [".png", ".jpg", ".jpeg", ".webp", ".gif"].iter().any(|end| name.ends_with(end))
    };
    let preview = |file: &JobArtifact| Picture {
        address: subject.download("artifacts", &file.id),
        caption: file.id.clone(),
    };
    let previews = page.data.iter().filter(is_picture).take(PREVIEWS).map(preview).collect();
    html(Artifacts { subject, job, page, previews, is_first: query.after.is_none() })
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
