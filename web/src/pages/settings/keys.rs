//! A project's API keys: all of them for an owner, and their own for anyone else.

use std::collections::HashMap;

use askama::Template;
use axum::{extract::Query, response::Response};
use chrono::{TimeDelta, Utc};
use tunery_service::{
    access::{Caller, keys::ApiKey},
    audit::Actor,
    wire::{Page, PageQuery},
};

use super::{Side, Subject};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    reader::Reader,
};

const LIFETIMES: [(&str, i64); 5] =
    [("In a day", 1), ("In 7 days", 7), ("In 30 days", 30), ("In 90 days", 90), ("In a year", 365)];

#[derive(Template)]
#[template(path = "settings/keys.html")]
struct Keys {
    frame: Frame,
    side: Side,
    keys: Page<ApiKey>,
    is_first: bool,
    emails: HashMap<String, String>,
    caller: Caller,
}

impl Keys {
    fn holder<'a>(&'a self, key: &'a ApiKey) -> &'a str {
        key.user_id.as_ref().map_or("No user", |id| self.emails.get(id).unwrap_or(id))
    }

    /// Of the keys that are listed: none that is stronger than the reader, unless it is the user's own.
    fn can_revoke(&self, key: &ApiKey) -> bool {
        let caller = &self.caller;
        caller.instance_admin
            || (caller.is_session && key.user_id == caller.user_id)
            || (!key.instance_admin && (key.role <= caller.role || key.id == caller.key_id))
    }

    fn is_old_session(&self) -> bool {
        self.caller.is_session && Actor::Caller(&self.caller).require_to_last(None).is_err()
    }

    fn has_expired(key: &ApiKey) -> bool {
        key.expires_at.is_some_and(|end| end.0 <= Utc::now())
    }

    fn endings() -> [(&'static str, i64); 5] {
        LIFETIMES.map(|(name, days)| (name, (Utc::now() + TimeDelta::days(days)).timestamp()))
    }
}

pub async fn list(reader: Reader, Query(page): Query<PageQuery>) -> Result<Response> {
    let (frame, side) = Subject::Keys.open(&reader)?;
    let Reader { service, caller, .. } = reader;
    // An instance admin would be given every project's.
    let mut in_project = caller.clone();
    in_project.instance_admin = false;
    let keys = service.database.list_keys(&in_project, &page).await?;
    let holders: Vec<_> = keys.data.iter().filter_map(|key| key.user_id.as_deref()).collect();
    let emails = service.database.emails_of(&caller, &holders).await?;
    render(Keys { frame, side, keys, is_first: page.after.is_none(), emails, caller })
}
