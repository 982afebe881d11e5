//! Several jobs side by side: their curves, their results and the settings that differ.

use std::collections::BTreeMap;

use askama::Template;
use axum::{extract::Query, response::Response, routing::get};
use serde_json::Value;
use tunery_service::{
    Error, RefusalKind,
    jobs::{progress::Progress, view::Job},
};

use super::{Routes, jobs::title};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

/// As many as there are colours.
pub const MOST_JOBS: usize = 8;
/// The fields of a job that were not asked for, but given or reached. Whatever else it has is a setting.
const NOT_SETTINGS: [&str; 19] = [
    "id",
    "object",
    "organization_id",
    "user_id",
    "name",
    "status",
    "status_detail",
    "queue_position",
    "preflight",
    "gpu_hours",
    "integrations",
    "error",
    "created_at",
    "finished_at",
    "fine_tuned_model",
    "samples",
    "result_files",
    "trained_tokens",
    "ephemeral",
];

pub fn routes() -> Routes {
    Routes::new().route("/jobs/compare", get(compare))
}

struct Compared {
    job: Job,
    progress: Progress,
}

impl Compared {
    fn loss(&self) -> Option<f64> {
        ["train_loss", "loss"].iter().find_map(|&name| self.progress.latest.get(name)?.as_f64())
    }

    fn validation_loss(&self) -> Option<f64> {
        self.progress.validation.as_ref()?.data.get("full_valid_loss")?.as_f64()
    }
}

struct Setting {
    name: String,
    /// Each job's.
    values: Vec<Option<String>>,
}

/// Nested fields get dotted names. What is null or empty counts as not set.
fn flatten(name: String, value: Value, found: &mut Vec<(String, String)>) {
    match value {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(inner, value)| flatten(format!("{name}.{inner}"), value, found));
        }
        Value::Null => {}
        Value::Array(items) if items.is_empty() => {}
        Value::String(text) => found.push((name, text)),
        other => found.push((name, other.to_string())),
    }
}

fn settings_of(job: &Job) -> Result<Vec<(String, String)>> {
    let (fields, mut found) = (serde_json::to_value(job).map_err(anyhow::Error::from)?, Vec::new());
    for (name, value) in fields.as_object().into_iter().flatten() {
        match (name.as_str(), value) {
            // The rest of it repeats `hyperparameters`.
            ("method", method) => flatten(name.clone(), method["type"].clone(), &mut found),
            ("hyperparameters", Value::Object(fields)) => {
                fields.iter().for_each(|(name, value)| flatten(name.clone(), value.clone(), &mut found));
            }
            (name, _) if NOT_SETTINGS.contains(&name) => {}
            _ => flatten(name.clone(), value.clone(), &mut found),
        }
    }
    Ok(found)
}

fn settings(jobs: &[Compared]) -> Result<Vec<Setting>> {
    let mut table = BTreeMap::new();
    for (place, compared) in jobs.iter().enumerate() {
        for (name, value) in settings_of(&compared.job)? {
            table.entry(name).or_insert_with(|| vec![None; jobs.len()])[place] = Some(value);
        }
    }
    Ok(table.into_iter().map(|(name, values)| Setting { name, values }).collect())
}

#[derive(Template)]
#[template(path = "compare.html")]
struct Comparison {
    frame: Frame,
    jobs: Vec<Compared>,
    missing: Vec<String>,
    has_too_many: bool,
    is_live: bool,
    different: Vec<Setting>,
    same: Vec<Setting>,
}

impl Comparison {
    /// A clone has its original's name, so the ends of their ids tell them apart.
    fn label(&self, one: &Compared) -> String {
        let (name, id) = (title(&one.job), &one.job.common().id);
        match self.jobs.iter().filter(|other| title(&other.job) == name).count() {
            1 => name.into(),
            _ => format!("{name} (…{})", &id[id.len() - 4..]),
        }
    }
}

async fn compare(reader: Reader, Query(pairs): Query<Vec<(String, String)>>) -> Result<Response> {
    let Reader { service, caller, .. } = &reader;
    let mut ids = Vec::new();
    for (name, id) in pairs {
        if name == "id" && ids.len() <= MOST_JOBS && !ids.contains(&id) {
            ids.push(id);
        }
    }
    let has_too_many = ids.len() > MOST_JOBS;
    ids.truncate(MOST_JOBS);
    let (mut jobs, mut missing) = (Vec::new(), Vec::new());
    for id in ids {
        match tokio::try_join!(service.get_job(caller, &id), service.job_progress(caller, &id)) {
            Ok((job, progress)) => jobs.push(Compared { job, progress }),
            Err(Error::Refused(refusal)) if refusal.kind == RefusalKind::NotFound => missing.push(id),
            Err(error) => return Err(error.into()),
        }
    }
    let is_shared = |setting: &Setting| setting.values.iter().all(|value| *value == setting.values[0]);
    let (same, different) = settings(&jobs)?.into_iter().partition(is_shared);
    render(Comparison {
        frame: reader.frame(Section::Jobs, "Compare jobs"),
        is_live: jobs.iter().any(|compared| !compared.job.common().status.is_final()),
        jobs,
        missing,
        has_too_many,
        different,
        same,
    })
}
