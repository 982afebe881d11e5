//! The subjects, and who may open each. The side navigation and the pages ask the same question.

use tunery_service::{
    Error, RefusalKind,
    access::{Caller, Role},
};

use crate::{
    failure::Result,
    frame::{Frame, Section},
    reader::Reader,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Overview,
    Members,
    Keys,
    Secrets,
    Webhooks,
    Environments,
    Limits,
    Usage,
    Audit,
    Account,
    Users,
    Projects,
}
use Subject::*;

const GROUPS: [(&str, &[Subject]); 3] = [
    ("Project", &[Overview, Members, Keys, Secrets, Webhooks, Environments, Limits, Usage, Audit]),
    ("You", &[Account]),
    ("Instance", &[Users, Projects]),
];

pub struct Side {
    pub current: Subject,
    /// Only what the reader may open.
    pub groups: Vec<(&'static str, Vec<Subject>)>,
}

pub struct Listing {
    pub address: &'static str,
    pub name: &'static str,
    pub summary: &'static str,
}

impl Subject {
    /// What the API asks of the same reads.
    fn admit(self, caller: &Caller) -> Result<(), Error> {
        match self {
            Overview | Members | Environments | Limits | Usage => Ok(()),
            Keys => caller.require_key_management(),
            Secrets | Webhooks => caller.require(Role::Member),
            Audit => caller.require(Role::Owner),
            Users | Projects => caller.require_instance_admin(),
            Account if caller.is_session => Ok(()),
            Account => {
                let message = "An API key has no account to show. Sign in.";
                Err(Error::refused(RefusalKind::Forbidden, "session_required", message))
            }
        }
    }

    pub fn open(self, reader: &Reader) -> Result<(Frame, Side)> {
        self.admit(&reader.caller)?;
        let may_open = |subject: &Self| subject.admit(&reader.caller).is_ok();
        let groups = (GROUPS.iter())
            .map(|(name, subjects)| (*name, subjects.iter().copied().filter(may_open).collect::<Vec<_>>()))
            .filter(|(_, subjects)| !subjects.is_empty())
            .collect();
        let title = if self == Overview { "Settings" } else { self.listing().name };
        Ok((reader.frame(Section::Settings, title), Side { current: self, groups }))
    }

    pub fn listing(self) -> Listing {
        let (address, name, summary) = match self {
            Overview => ("/settings", "Overview", "This project, and what you can see and set."),
            Members => ("/settings/members", "Members", "Who is in this project, and what each may do."),
            Keys => ("/settings/keys", "API keys", "How programs, the SDK and the command line get in."),
            Secrets => {
                ("/settings/secrets", "Secrets", "Tokens for gated models, imports and your own code.")
            }
            Webhooks => ("/settings/webhooks", "Webhooks", "Events, posted to your server or to Slack."),
            Environments => {
                ("/settings/environments", "Environments", "The software that your own code runs in.")
            }
            Limits => {
                ("/settings/limits", "Quotas and storage", "What this project uses, against its limits.")
            }
            Usage => ("/settings/usage", "Usage", "GPU-hours, tokens and storage, by day, user and cluster."),
            Audit => ("/settings/audit", "Audit log", "Who changed what, and when."),
            Account => ("/settings/account", "Your account", "Your name, password and sessions."),
            Users => ("/settings/users", "Users", "Everyone who has an account on this service."),
            Projects => ("/settings/projects", "Projects", "Every project on this service."),
        };
        Listing { address, name, summary }
    }
}

impl Side {
    pub fn is_at(&self, subject: &Subject) -> bool {
        self.current == *subject
    }
}
