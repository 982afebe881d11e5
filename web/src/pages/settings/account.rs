//! The reader's own name, address, password and sessions.

use askama::Template;
use axum::response::Response;
use tunery_service::access::{Person, sessions::Session, users::User};

use super::{Side, Subject};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    reader::Reader,
};

/// A user agent names others beside its own, so the most particular come first.
const BROWSERS: [(&str, &str); 5] = [
    ("Edg/", "Edge"),
    ("OPR/", "Opera"),
    ("Firefox/", "Firefox"),
    ("Chrome/", "Chrome"),
    ("Safari/", "Safari"),
];
const SYSTEMS: [(&str, &str); 6] = [
    ("Android", "Android"),
    ("iPhone", "iOS"),
    ("iPad", "iPadOS"),
    ("Windows", "Windows"),
    ("Macintosh", "macOS"),
    ("Linux", "Linux"),
];

#[derive(Template)]
#[template(path = "settings/account.html")]
struct Account {
    frame: Frame,
    side: Side,
    user: User,
    sessions: Vec<Session>,
    passwords_are_on: bool,
}

impl Account {
    fn can_set_password(&self) -> bool {
        self.passwords_are_on && (self.user.has_password || self.user.oidc_issuer.is_none())
    }

    /// An address that comes from a provider would go back at the next sign-in.
    fn can_set_address(&self) -> bool {
        self.frame.is_admin && self.user.oidc_issuer.is_none()
    }

    fn device(session: &Session) -> String {
        let agent = session.user_agent.as_deref().unwrap_or("Unknown");
        let named = |known: &[(&str, &'static str)]| {
            known.iter().find(|(mark, _)| agent.contains(mark)).map(|one| one.1)
        };
        match (named(&BROWSERS), named(&SYSTEMS)) {
            (Some(browser), Some(system)) => format!("{browser} on {system}"),
            _ => agent.to_owned(),
        }
    }
}

pub async fn show(reader: Reader) -> Result<Response> {
    let (frame, side) = Subject::Account.open(&reader)?;
    let Reader { service, caller, .. } = reader;
    let person = Person { user_id: caller.user_id.unwrap_or_default(), session_id: caller.key_id };
    render(Account {
        frame,
        side,
        user: service.database.find_user(&person.user_id).await?,
        sessions: service.database.list_sessions(&person).await?.data,
        passwords_are_on: service.settings.access.passwords,
    })
}
