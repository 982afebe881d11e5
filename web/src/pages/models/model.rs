//! One model: where it came from, its files, and how to call it.

use askama::Template;
use axum::{extract::Path, response::Response};
use tunery_service::{
    jobs::checkpoints::{Checkpoint, CheckpointFilter},
    models::{
        aliases::ModelAlias,
        profile::{Generation, ModelProfile},
        shelf::ShelvedModel,
    },
    wire::{Page, PageQuery},
};

use super::mode::Mode;
use crate::{
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

const RELATIVES_SHOWN: u32 = 10;

#[derive(Template)]
#[template(path = "models/model.html")]
struct Model {
    frame: Frame,
    /// As it was asked for, and so perhaps an alias.
    name: String,
    profile: ModelProfile,
    lineage: Vec<Generation>,
    checkpoints: Option<Page<Checkpoint>>,
    /// Of a base model: what was tuned from it.
    tunes: Option<Page<ShelvedModel>>,
    aliases: Vec<ModelAlias>,
    curl: String,
    python: String,
}

impl Model {
    fn own_aliases(&self) -> Vec<&ModelAlias> {
        self.aliases.iter().filter(|alias| alias.model == self.profile.id).collect()
    }

    fn deletion(&self) -> &'static str {
        match self.lineage.last() {
            Some(Generation { checkpoint_step: None, job_id: Some(_), .. }) => {
                "Delete this model? Its weights and its job's checkpoints go for good, and calls to it fail."
            }
            _ => "Delete this model? Its weights go for good, and calls to it fail.",
        }
    }
}

fn loss_of(checkpoint: &Checkpoint, metric: &str) -> Option<f64> {
    checkpoint.metrics.get(metric)?.as_f64()
}

pub async fn show(reader: Reader, Path(name): Path<String>) -> Result<Response> {
    let Reader { service, caller, .. } = &reader;
    let profile = service.profile_model(caller, &name).await?;
    let few = PageQuery { after: None, limit: Some(RELATIVES_SHOWN) };
    let (mut lineage, mut aliases, mut checkpoints, mut tunes) = (Vec::new(), Vec::new(), None, None);
    if profile.tuning.is_some() {
        lineage = service.trace_lineage(caller, &profile.id).await?;
        aliases = service.list_aliases(caller).await?.data;
        if let Some(job) = lineage.last().and_then(|own| own.job_id.as_ref()) {
            checkpoints =
                Some(service.list_checkpoints(caller, job, &CheckpointFilter::default(), &few).await?);
        }
    } else {
        tunes = Some(service.browse_models(caller, Some(&profile.base.name), &few).await?);
    }
    let (mode, url) =
        (Mode::all_for(&profile)[0], service.settings.access.public_url.as_str().trim_end_matches('/'));
    render(Model {
        frame: reader.frame(Section::Models, &name),
        curl: mode.curl(url, &name),
        python: mode.python(url, &name),
        name,
        profile,
        lineage,
        checkpoints,
        tunes,
        aliases,
    })
}
