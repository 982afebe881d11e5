//! What the project can call, a tab for each kind.

use askama::Template;
use axum::{extract::Query, response::Response};
use serde::{Deserialize, Serialize};
use tunery_service::{
    models::{
        aliases::ModelAlias,
        shelf::{ShelvedModel, UsedBase},
    },
    serving::deployments::Deployment,
    wire::{Page, PageQuery},
};

use super::deployment::state_of;
use crate::{
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

const PAGE_SIZE: u32 = 25;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Tab {
    #[default]
    Tuned,
    Bases,
    Aliases,
    Deployments,
}

const TABS: [(Tab, &str); 4] = [
    (Tab::Tuned, "Tuned"),
    (Tab::Bases, "Base"),
    (Tab::Aliases, "Aliases"),
    (Tab::Deployments, "Deployments"),
];

#[derive(Deserialize)]
pub struct Place {
    #[serde(default)]
    tab: Tab,
    /// Only the models that were tuned from this.
    base: Option<String>,
    after: Option<String>,
}

enum Listing {
    Tuned(Page<ShelvedModel>),
    Bases(Vec<UsedBase>),
    Aliases(Vec<ModelAlias>),
    Deployments(Page<Deployment>),
}

#[derive(Template)]
#[template(path = "models/list.html")]
struct List {
    frame: Frame,
    place: Place,
    listing: Listing,
}

pub async fn show(reader: Reader, Query(place): Query<Place>) -> Result<Response> {
    let Reader { service, caller, .. } = &reader;
    let page = PageQuery { after: place.after.clone(), limit: Some(PAGE_SIZE) };
    let listing = match place.tab {
        Tab::Tuned => Listing::Tuned(service.browse_models(caller, place.base.as_deref(), &page).await?),
        Tab::Bases => Listing::Bases(service.list_used_bases(caller).await?),
        Tab::Aliases => Listing::Aliases(service.list_aliases(caller).await?.data),
        Tab::Deployments => Listing::Deployments(service.list_deployments(caller, &page).await?),
    };
    render(List { frame: reader.frame(Section::Models, "Models"), place, listing })
}
