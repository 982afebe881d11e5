//! What a request may do.

use serde::{Deserialize, Serialize};
use sqlx::FromRow;
use utoipa::ToSchema;

use crate::{Error, RefusalKind, Result, audit::Actor, wire::Timestamp};

/// For so long after signing in, a session can give access that outlasts it.
pub(super) const FRESH_MINUTES: i32 = 15;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, sqlx::Type,
)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Role {
    Viewer,
    #[default]
    Member,
    Owner,
}

/// A valid API key or session, before a project is chosen.
#[derive(Clone, Debug, FromRow)]
pub struct Identity {
    pub key_id: String,
    pub(super) user_id: Option<String>,
    pub(super) instance_admin: bool,
    /// A key's own project, and its role there. A session has neither.
    pub(super) project_id: Option<String>,
    pub(super) role: Option<Role>,
    pub(super) horizon: Option<Timestamp>,
}

/// A valid API key or session, in one project.
#[derive(Clone, Debug)]
pub struct Caller {
    /// The id of the key or the session.
    pub key_id: String,
    /// A key made by a user acts for that user.
    pub user_id: Option<String>,
    pub project_id: String,
    pub role: Role,
    pub instance_admin: bool,
    pub is_session: bool,
    /// No access that it gives may last beyond this.
    pub(super) horizon: Option<Timestamp>,
}

/// A user who is signed in. A key never is, whoever owns it.
#[derive(Clone, Debug)]
pub struct Person {
    pub user_id: String,
    pub session_id: String,
}

impl Identity {
    pub fn person(self) -> Result<Person> {
        match (self.user_id, self.project_id) {
            (Some(user_id), None) => Ok(Person { user_id, session_id: self.key_id }),
            _ => Err(forbidden(
                "session_required",
                "An API key cannot do this. Sign in, with POST /v1/auth/sign_in.",
            )),
        }
    }

    pub(super) fn in_project(self, project_id: String, role: Role) -> Caller {
        let Self { key_id, user_id, instance_admin, horizon, .. } = self;
        Caller {
            key_id,
            user_id,
            project_id,
            role,
            instance_admin,
            is_session: self.project_id.is_none(),
            horizon,
        }
    }
}

impl Caller {
    pub fn require(&self, role: Role) -> Result<()> {
        if self.role >= role {
            return Ok(());
        }
        let (holder, remedy) =
            if self.is_session { ("you have", "that role") } else { ("the key has", "another key") };
        let message = format!(
            "This needs the role {role:?}, and {holder} {:?}. Ask an owner of the project for {remedy}.",
            self.role
        );
        Err(forbidden("insufficient_role", message))
    }

    pub fn require_instance_admin(&self) -> Result<()> {
        if self.instance_admin {
            return Ok(());
        }
        Err(forbidden(
            "insufficient_role",
            "Only an instance admin can do this. Ask the operator of this service.",
        ))
    }

    /// Owners manage a project's keys, and users their own. A viewer's key changes nothing at all.
    pub fn require_key_management(&self) -> Result<()> {
        self.require(match (self.is_session, &self.user_id) {
            (true, _) => Role::Viewer,
            (false, Some(_)) => Role::Member,
            (false, None) => Role::Owner,
        })
    }

    pub(super) fn identity(&self) -> Identity {
        let Self { key_id, user_id, project_id, role, instance_admin, is_session, horizon } = self.clone();
        let (project_id, role) = (!is_session).then_some((project_id, role)).unzip();
        Identity { key_id, user_id, instance_admin, project_id, role, horizon }
    }
}

impl Actor<'_> {
    /// Refuses to give access that ends later than the giver's own. Accounts and memberships have no end.
    pub fn require_to_last(self, until: Option<Timestamp>) -> Result<()> {
        let Self::Caller(Caller { horizon: Some(horizon), is_session, .. }) = self else { return Ok(()) };
        if until.is_some_and(|until| until.0 <= horizon.0) {
            Ok(())
        } else if *is_session {
            Err(sign_in_again())
        } else {
            let message = format!(
                "This key expires at {}, and cannot give access that lasts longer. Sign in, or use a key without an end.",
                horizon.0.format("%F %R UTC")
            );
            Err(forbidden("outlives_key", message))
        }
    }
}

pub(super) fn sign_in_again() -> Error {
    let message = format!(
        "This gives access that outlasts your session. Sign in again, and repeat it within {FRESH_MINUTES} minutes."
    );
    forbidden("sign_in_again", message)
}

pub(super) fn forbidden(code: &'static str, message: impl Into<String>) -> Error {
    Error::refused(RefusalKind::Forbidden, code, message)
}

pub(super) fn unauthenticated(code: &'static str, message: impl Into<String>) -> Error {
    Error::refused(RefusalKind::Unauthenticated, code, message)
}
