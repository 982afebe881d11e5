//! What preparation found, for any method. A page that shows it links `preflight.css`.

use std::{cmp::Reverse, collections::BTreeMap};

use askama::Template;
use serde::Deserialize;
use tunery_service::jobs::view::JobCommon;

use crate::filters;

const LABELS_SHOWN: usize = 8;

/// Each method fills in its own part.
#[derive(Default, Deserialize, Template)]
#[serde(default)]
#[template(path = "preflight.html")]
pub struct Preflight {
    examples: Option<u64>,
    validation: Option<Validation>,
    steps: Option<u64>,
    tokens: Option<u64>,
    loss_tokens: Option<u64>,
    max_length: Option<u64>,
    truncated: Option<Affected>,
    dropped: Option<Affected>,
    enlarged: Option<Affected>,
    cropped: Option<Affected>,
    example: Option<Example>,
    classes: Option<u64>,
    labels: BTreeMap<String, u64>,
    head: Option<String>,
    resolution: Option<u64>,
    parameters: Option<u64>,
    trainable_parameters: Option<u64>,
    plan: Option<Plan>,
    memory: Option<Memory>,
    gpu_hours: Option<f64>,
    warnings: Vec<String>,
    #[serde(skip)]
    has_gpus: bool,
}

#[derive(Deserialize)]
struct Validation {
    examples: u64,
}

#[derive(Deserialize)]
struct Affected {
    count: u64,
}

#[derive(Deserialize)]
struct Example {
    record: u64,
    spans: Vec<Span>,
    rejected_spans: Option<Vec<Span>>,
}

#[derive(Deserialize)]
struct Span {
    text: String,
    trained: bool,
}

#[derive(Deserialize)]
struct Plan {
    strategy: String,
    activation_checkpointing: bool,
    micro_batch_size: u64,
    precision: String,
}

#[derive(Deserialize)]
struct Memory {
    needed_gb: f64,
    available_gb: Option<f64>,
}

impl Preflight {
    /// None until a fine-tune is prepared, and for a command.
    pub fn of(job: &JobCommon) -> Option<Self> {
        let found = Self::deserialize(job.preflight.as_ref()?)
            .inspect_err(|error| tracing::warn!(job = job.id, %error, "a preflight cannot be shown"));
        let has_gpus = job.compute.resources.gpus() > 0;
        found.ok().filter(|found| found.examples.is_some()).map(|found| Self { has_gpus, ..found })
    }

    fn losses(&self) -> impl Iterator<Item = (&'static str, u64)> {
        [
            ("Truncated", &self.truncated),
            ("Left out", &self.dropped),
            ("Enlarged", &self.enlarged),
            ("Cropped", &self.cropped),
        ]
        .into_iter()
        .filter_map(|(what, affected)| Some((what, affected.as_ref()?.count)))
    }

    fn commonest_labels(&self) -> Vec<(&String, &u64)> {
        let mut labels: Vec<_> = self.labels.iter().collect();
        labels.sort_by_key(|&(_, count)| Reverse(count));
        labels.truncate(LABELS_SHOWN);
        labels
    }
}
