//! Who is calling, and what they may do: projects, users, keys and sessions.

pub mod browser;
mod caller;
mod credentials;
pub mod invitations;
pub mod keys;
pub mod links;
pub mod members;
pub mod oidc;
pub mod passwords;
mod projects;
pub mod request;
pub mod sessions;
mod signing;
mod throttle;
pub mod users;

use std::time::Duration;

use tunery_protocol::secret::Secret;
use url::Url;

pub(crate) use self::credentials::{Credential, RECHECK, Standing};
pub use self::{
    caller::{Caller, Identity, Person, Role},
    projects::{DEFAULT_PROJECT, NewProject, Project, ProjectName},
};
use crate::{Database, Result, Transaction, audit::Actor, changes};

#[derive(Clone, Debug)]
pub struct AccessSettings {
    /// Where browsers reach the service. It has no path.
    pub public_url: Url,
    pub access_token_lifetime: Duration,
    pub session_lifetime: Duration,
    pub passwords: bool,
    pub oidc: Option<oidc::OidcSettings>,
}

/// What one API process holds.
pub(crate) struct Access {
    signer: signing::Signer,
    hasher: passwords::Hasher,
    discovery: oidc::Discovery,
}

impl Access {
    /// The first process to start makes the signing key.
    pub async fn open(database: &Database, settings: &AccessSettings) -> anyhow::Result<Self> {
        let key: Secret = sqlx::query_scalar(
            "INSERT INTO instance (signing_key, public_url) VALUES ($1, $2)
             ON CONFLICT (is_the_one) DO UPDATE SET public_url = $2 RETURNING signing_key",
        )
        .bind(Secret::generate(""))
        .bind(settings.public_url.as_str())
        .fetch_one(&database.0)
        .await?;
        Ok(Self {
            signer: signing::Signer::new(&key)?,
            hasher: Default::default(),
            discovery: Default::default(),
        })
    }
}

impl Database {
    /// Changes of access take turns. They are rare, and so none can slip past another: two owners who remove
    /// each other, or a key that is made while its user is being disabled.
    async fn begin_access_change(&self, actor: Actor<'_>) -> Result<Transaction> {
        let mut tx = self.0.begin().await?;
        sqlx::query("SELECT pg_advisory_xact_lock(hashtext('tunery access'))").execute(&mut *tx).await?;
        if let Actor::Caller(caller) = actor {
            credentials::confirm(&mut tx, caller).await?;
        }
        Ok(tx)
    }
}

/// Every API process forgets the callers that it remembers.
async fn commit_access_change(tx: Transaction) -> Result<()> {
    changes::commit_routes(tx).await
}
