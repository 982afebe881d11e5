//! The form for a new fine-tune. Its script keeps the dataset and the dry run in the address, so what follows from
//! those is live like any other part of a page.

mod draft;
mod fields;

use askama::Template;
use axum::{
    extract::Query,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::get,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tunery_protocol::{fine_tune::MethodType, site::Priority};
use tunery_service::{
    Error,
    clusters::ClusterView,
    files::FileStatus,
    jobs::{JobStatus, hyperparameters::Choices, offer::Candidate, view::Job},
    models::suggestions::Suggestion,
};

use self::{draft::Draft, fields::Kind};
use super::{Routes, jobs::PRIORITIES, preflight::Preflight};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

const DATASETS_LISTED: u32 = 100;

pub fn routes() -> Routes {
    Routes::new().route("/jobs/new", get(form))
}

#[derive(Deserialize)]
struct Asked {
    file: Option<String>,
    model: Option<String>,
    clone: Option<String>,
    checkpoint: Option<String>,
    /// The id of a dry run.
    preflight: Option<String>,
    /// As JSON, the hyperparameters on which others' defaults depend.
    given: Option<String>,
}

#[derive(Template)]
#[template(path = "tune/refusal.html")]
struct Refusal {
    frame: Frame,
}

#[derive(Template)]
#[template(path = "tune/form.html")]
struct Form {
    frame: Frame,
    draft: Draft,
    cloned: Option<String>,
    datasets: Vec<Candidate>,
    given: Choices,
    suggestions: Vec<Suggestion>,
    allowed_models: Vec<String>,
    clusters: Vec<ClusterView>,
    highest_priority: Priority,
    dry_run: Option<Job>,
}

async fn form(reader: Reader, Query(asked): Query<Asked>) -> Result<Response> {
    let Reader { service, caller, project, .. } = &reader;
    let frame = reader.frame(Section::Jobs, "New fine-tune");
    if !frame.can_change {
        return Ok((StatusCode::FORBIDDEN, render(Refusal { frame })?).into_response());
    }
    let mut draft = match &asked.clone {
        Some(id) => Draft::of(&service.request_like(caller, id).await?)?,
        None => Draft::blank(),
    };
    draft.set("training_file", asked.file);
    draft.set("model", asked.model);
    draft.set("from_checkpoint", asked.checkpoint);
    let (training, validation) = (draft.text("training_file"), draft.text("validation_file"));

    // An instance admin is shown clusters that this project may not use.
    let mut clusters = service.database.list_clusters(caller).await?.data;
    clusters.retain(|cluster| cluster.projects.as_ref().is_none_or(|names| names.contains(&project.name)));
    let dry_run = match &asked.preflight {
        // It is deleted after a while, and the form must outlive it.
        Some(id) => match service.get_job(caller, id).await {
            Err(Error::Refused(_)) => None,
            found => Some(found?),
        },
        None => None,
    };
    let mut form = Form {
        frame,
        draft,
        cloned: asked.clone,
        datasets: service.candidates(caller, DATASETS_LISTED, &[&training, &validation]).await?,
        given: asked.given.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default(),
        suggestions: Vec::new(),
        allowed_models: service.allowed_models().to_vec(),
        clusters,
        highest_priority: service.highest_priority(caller).await?,
        dry_run,
    };
    if let Some(method) = form.method() {
        form.suggestions = service.suggest_models(caller, method).await?;
    }
    render(form)
}

impl Form {
    fn dataset(&self, field: &str) -> Option<&Candidate> {
        self.datasets.iter().find(|dataset| *self.draft.get(field) == dataset.id)
    }

    fn method(&self) -> Option<MethodType> {
        self.dataset("training_file")?.method()
    }

    fn shows(&self, field: &fields::Field) -> bool {
        field.applies(self.method().unwrap_or_default())
    }

    /// What the script must know of the chosen dataset.
    fn offer(&self) -> Value {
        let Some((dataset, method)) = self.dataset("training_file").zip(self.method()) else {
            return json!({});
        };
        let usual = dataset.resolve(&Choices::default()).ok();
        let lacking =
            [fields::COMMON, fields::ADAPTER].into_iter().flatten().filter(|field| !self.shows(field));
        let prompts = (method == MethodType::ImageClassification).then_some("sample_prompts");
        json!({
            "method": method,
            "lacks": lacking.map(|field| field.name).chain(prompts).collect::<Vec<_>>(),
            "usesLora": usual.as_ref().is_some_and(|usual| usual.lora.is_some()),
            "defaults": dataset.resolve(&self.given).ok().or(usual),
            "model": self.suggestions.iter().find(|model| !model.is_own).map(|model| &model.id),
        })
    }

    fn is_being_read(&self) -> bool {
        self.dataset("training_file").is_some_and(|dataset| dataset.status == FileStatus::Uploaded)
    }

    fn has_lost_cluster(&self) -> bool {
        let chosen = self.draft.get("compute.cluster");
        chosen.is_string() && self.clusters.iter().all(|cluster| *chosen != cluster.name)
    }

    fn priority(&self) -> Priority {
        let usual = Priority::default().min(self.highest_priority);
        Priority::deserialize(self.draft.get("compute.priority")).unwrap_or(usual)
    }

    /// Those that the quota allows, and a clone's own even if it does not.
    fn priorities(&self) -> impl Iterator<Item = (Priority, bool)> {
        let all = PRIORITIES.into_iter().map(|priority| (priority, priority <= self.highest_priority));
        all.filter(|&(priority, is_allowed)| is_allowed || priority == self.priority())
    }

    fn status_of(&self, job: &Job) -> &'static str {
        match job.common().status {
            JobStatus::Succeeded => "done",
            status if status.is_final() => "failed",
            _ => "waiting",
        }
    }
}

/// What the script must know of a cluster. Where its profile lists no partitions, a job may name any that Slurm has.
fn hardware(cluster: &ClusterView) -> Value {
    let mut types: Vec<_> = cluster.nodes.iter().filter_map(|node| node.gpu_type.as_ref()).collect();
    types.sort();
    types.dedup();
    json!({
        "capabilities": cluster.capabilities,
        "partitions": cluster.partitions.iter().map(|partition| &partition.name).collect::<Vec<_>>(),
        "gpuTypes": types,
        "obstacle": cluster.status_detail,
    })
}

fn describe(method: &MethodType) -> (&'static str, &'static str) {
    match method {
        MethodType::Supervised => {
            ("Supervised fine-tuning", "A language model learns to give these answers.")
        }
        MethodType::Dpo => {
            ("Preference tuning (DPO)", "A language model learns to prefer the chosen answers.")
        }
        MethodType::Pretraining => {
            ("Continued pretraining", "A language model learns to continue these texts.")
        }
        MethodType::TextClassification => ("Text classification", "A model learns to give a text its label."),
        MethodType::ImageClassification => {
            ("Image classification", "A model learns to give a picture its label.")
        }
        MethodType::TextToImage => {
            ("Text to image", "Stable Diffusion learns to draw what the captions describe.")
        }
    }
}
