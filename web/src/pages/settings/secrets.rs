//! A project's secrets, by name. No value is ever shown.

use askama::Template;
use axum::{extract::Query, response::Response};
use tunery_service::{
    secrets::ProjectSecret,
    wire::{Page, PageQuery},
};

use super::{Side, Subject};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    reader::Reader,
};

#[derive(Template)]
#[template(path = "settings/secrets.html")]
struct Secrets {
    frame: Frame,
    side: Side,
    secrets: Page<ProjectSecret>,
    is_first: bool,
    can_seal: bool,
}

pub async fn list(reader: Reader, Query(page): Query<PageQuery>) -> Result<Response> {
    let (frame, side) = Subject::Secrets.open(&reader)?;
    let Reader { service, caller, .. } = &reader;
    render(Secrets {
        frame,
        side,
        secrets: service.list_secrets(caller, &page).await?,
        is_first: page.after.is_none(),
        can_seal: service.settings.secret_key.is_some(),
    })
}
