//! The playground: a model beside its base. The page only sets the stage, and its scripts make the calls.

use askama::Template;
use axum::{
    extract::Query,
    response::{IntoResponse, Response},
    routing::get,
};
use serde::Deserialize;
use tunery_protocol::model::{Modality, ModelSource};
use tunery_service::{
    Error,
    access::Role,
    models::{profile::ModelProfile, shelf::ShelvedModel},
    wire::PageQuery,
};

use super::{Routes, models::mode::Mode};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

pub fn routes() -> Routes {
    Routes::new().route("/playground", get(playground))
}

#[derive(Deserialize)]
struct Choice {
    #[serde(default)]
    model: String,
    mode: Option<Mode>,
}

#[derive(Template)]
#[template(path = "playground/page.html")]
struct Playground<'a> {
    frame: Frame,
    name: &'a str,
    /// Why that name is of no use.
    problem: Option<String>,
    stage: Option<Stage>,
    recent: Vec<ShelvedModel>,
    /// Aliases and base models.
    other_names: Vec<String>,
}

struct Stage {
    mode: Mode,
    modes: Vec<Mode>,
    sides: Vec<Side>,
}

struct Side {
    role: &'static str,
    name: String,
    /// The `model` of its requests.
    called: String,
    /// The `model` of the deployment that answers them.
    served_by: String,
}

impl Stage {
    fn new(name: &str, profile: ModelProfile, asked: Option<Mode>) -> Self {
        let modes = Mode::all_for(&profile);
        let ModelProfile { id, modality, base, tuning, .. } = profile;
        let side = |role, name: &str, called: &str, served_by: &str| Side {
            role,
            name: name.to_owned(),
            called: called.to_owned(),
            served_by: served_by.to_owned(),
        };
        let mut sides = Vec::new();
        match tuning {
            None => sides.push(side("Base model", name, name, &base.name)),
            Some(tuning) => {
                // A classifier's base has not got its labels.
                if modality != Modality::Classes {
                    // On the revision that was tuned, which also lets an adapter and its base share a replica.
                    let pinned = match base.source {
                        ModelSource::Hub | ModelSource::PrivateHub => {
                            format!("{}@{}", base.name, base.revision)
                        }
                        _ => base.name.clone(),
                    };
                    sides.push(side("Base model", &base.name, &pinned, &base.name));
                }
                sides.push(side(
                    "Tuned model",
                    name,
                    name,
                    if tuning.lora.is_some() { &base.name } else { &id },
                ));
            }
        }
        Self { mode: asked.filter(|mode| modes.contains(mode)).unwrap_or(modes[0]), modes, sides }
    }
}

async fn playground(reader: Reader, Query(choice): Query<Choice>) -> Result<Response> {
    let Reader { service, caller, .. } = &reader;
    caller.require(Role::Member)?;
    let name = choice.model.trim();
    let (mut stage, mut refusal) = (None, None);
    if !name.is_empty() {
        match service.profile_model(caller, name).await {
            Ok(profile) => stage = Some(Stage::new(name, profile, choice.mode)),
            Err(Error::Refused(why)) => refusal = Some(why),
            Err(fault) => return Err(fault.into()),
        }
    }
    let aliases = service.list_aliases(caller).await?.data.into_iter().map(|alias| alias.id);
    let bases = service.list_used_bases(caller).await?.into_iter().map(|base| base.name);
    let page = render(Playground {
        frame: reader.frame(Section::Playground, "Playground"),
        name,
        // The remedy that follows is for the API's callers.
        problem: refusal.as_ref().and_then(|why| why.message.split(" GET /v1").next()).map(str::to_owned),
        stage,
        recent: service.browse_models(caller, None, &PageQuery::default()).await?.data,
        other_names: aliases.chain(bases).collect(),
    })?;
    Ok((refusal.map(|why| why.kind.status()).unwrap_or_default(), page).into_response())
}
