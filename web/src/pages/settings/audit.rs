//! The audit log, filtered.

use std::collections::HashMap;

use askama::Template;
use axum::{extract::Query, response::Response};
use chrono::{Days, NaiveDate, NaiveTime};
use serde::Deserialize;
use tunery_service::{
    Error,
    audit::{AuditEvent, AuditFilter},
    wire::{Page, PageQuery},
};

use super::{Side, Subject, address, filled};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    reader::Reader,
};

const EVENTS_SHOWN: u32 = 50;
/// Each is the beginning of some actions' names.
const TARGETS: [&str; 18] = [
    "api_key",
    "cluster",
    "deployment",
    "environment",
    "file",
    "instance",
    "invitation",
    "job",
    "member",
    "model",
    "model_alias",
    "project",
    "secret",
    "snapshot",
    "upload",
    "user",
    "webhook_endpoint",
    "workspace",
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Choices {
    action: String,
    /// A user's address or id, or a key's id.
    who: String,
    target: String,
    /// Days in UTC, both included.
    from: String,
    to: String,
    /// Anything here shows an instance admin all projects, and what belongs to none.
    everywhere: String,
    after: Option<String>,
}

impl Choices {
    fn filters(&self) -> [(&'static str, &str); 5] {
        [
            ("action", &self.action),
            ("who", &self.who),
            ("target", &self.target),
            ("from", &self.from),
            ("to", &self.to),
        ]
    }

    fn is_filtered(&self) -> bool {
        self.filters().iter().any(|(_, value)| !value.is_empty())
    }

    fn address(&self) -> String {
        address("/settings/audit", &[&self.filters()[..], &[("everywhere", &self.everywhere)]].concat())
    }

    fn only(&self, name: &str, value: &str) -> String {
        address("/settings/audit", &[(name, value), ("everywhere", &self.everywhere)])
    }
}

#[derive(Template)]
#[template(path = "settings/audit.html")]
struct Log {
    frame: Frame,
    side: Side,
    choices: Choices,
    events: Page<AuditEvent>,
    emails: HashMap<String, String>,
}

impl Log {
    fn user<'a>(&'a self, event: &'a AuditEvent) -> Option<&'a String> {
        event.user_id.as_ref().map(|id| self.emails.get(id).unwrap_or(id))
    }

    /// What people call its target.
    fn target<'a>(&'a self, event: &'a AuditEvent) -> &'a str {
        let named = ["email", "name", "filename"].into_iter().find_map(|field| event.details[field].as_str());
        self.emails.get(&event.target_id).map(String::as_str).or(named).unwrap_or(&event.target_id)
    }

    fn details(event: &AuditEvent) -> Option<String> {
        event.details.as_object().filter(|fields| !fields.is_empty()).map(|_| format!("{:#}", event.details))
    }
}

pub async fn list(reader: Reader, Query(choices): Query<Choices>) -> Result<Response> {
    let (frame, side) = Subject::Audit.open(&reader)?;
    let (database, caller) = (&reader.service.database, &reader.caller);
    let (key_id, user_id) = match filled(&choices.who) {
        Some(key) if key.starts_with("key-") && !key.contains('@') => (Some(key), None),
        Some(user) => (None, Some(id_of(&reader, user).await?)),
        None => (None, None),
    };
    let filter = AuditFilter {
        project: choices.everywhere.is_empty().then(|| caller.project_id.clone()),
        action: filled(&choices.action),
        target_id: filled(&choices.target),
        user_id,
        key_id,
        start_time: midnight("from", &choices.from, Days::new(0))?,
        end_time: midnight("to", &choices.to, Days::new(1))?,
    };
    let page = PageQuery { after: choices.after.clone(), limit: Some(EVENTS_SHOWN) };
    let events = database.list_audit_events(caller, &filter, &page).await?;
    let mentioned: Vec<_> = events
        .data
        .iter()
        .flat_map(|event| [event.user_id.as_deref(), Some(&event.target_id)])
        .flatten()
        .collect();
    let emails = database.emails_of(caller, &mentioned).await?;
    render(Log { frame, side, choices, events, emails })
}

/// The address of someone whom the reader may not list finds nothing, like one that nobody has.
async fn id_of(reader: &Reader, address_or_id: String) -> Result<String> {
    let database = &reader.service.database;
    let user = match database.find_user(&address_or_id).await {
        Err(Error::Refused(_)) => return Ok(address_or_id),
        found => found?,
    };
    Ok(database.emails_of(&reader.caller, &[&user.id]).await?.into_keys().next().unwrap_or(address_or_id))
}

/// In Unix seconds.
fn midnight(field: &str, date: &str, later: Days) -> Result<Option<u32>> {
    let Some(date) = filled(date) else { return Ok(None) };
    let day = date.parse::<NaiveDate>().ok().and_then(|day| day.checked_add_days(later));
    let day = day.ok_or_else(|| Error::invalid_value(field, "give a date such as 2026-01-31"))?;
    Ok(Some(day.and_time(NaiveTime::MIN).and_utc().timestamp().clamp(0, u32::MAX.into()) as u32))
}
