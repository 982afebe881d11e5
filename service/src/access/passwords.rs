//! Signing in with a password, and changing it.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use argon2::{
    Argon2,
    password_hash::{PasswordHasher, PasswordVerifier, phc::PasswordHash},
};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Semaphore;
use tunery_protocol::secret::Secret;
use utoipa::ToSchema;

use super::{
    Person,
    caller::{FRESH_MINUTES, forbidden, sign_in_again, unauthenticated},
    commit_access_change,
    sessions::{self, Device, Method, SignedIn},
    throttle::{self, Guess},
    users,
};
use crate::{
    Error, Result, Service, Transaction,
    audit::{self, Actor, Target},
};

const LENGTHS: std::ops::RangeInclusive<usize> = 12..=1024;
/// Each takes a core and 19 MiB.
const HASHES_AT_ONCE: usize = 2;
const LONGEST_WAIT: Duration = Duration::from_secs(20);

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PasswordSignIn {
    pub email: String,
    pub password: Secret,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PasswordChange {
    /// Left out by a user who has none yet.
    pub current_password: Option<Secret>,
    pub new_password: Secret,
}

/// Argon2id, off the threads that answer requests.
pub(super) struct Hasher(Arc<Semaphore>);

impl Default for Hasher {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(HASHES_AT_ONCE)))
    }
}

impl Hasher {
    async fn hash(&self, password: &Secret) -> Result<Secret> {
        let password = password.clone();
        let hash =
            self.in_turn(move || Argon2::default().hash_password(password.expose().as_bytes())).await?;
        Ok(hash.map_err(anyhow::Error::msg)?.to_string().into())
    }

    /// Takes as long when there is no hash to compare with.
    async fn matches(&self, password: &Secret, hash: Option<&Secret>) -> Result<bool> {
        let Some(hash) = hash else { return self.hash(password).await.map(|_| false) };
        let (password, hash) =
            (password.clone(), PasswordHash::new(hash.expose()).map_err(anyhow::Error::msg)?);
        self.in_turn(move || Argon2::default().verify_password(password.expose().as_bytes(), &hash).is_ok())
            .await
    }

    async fn in_turn<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let turn = tokio::time::timeout(LONGEST_WAIT, self.0.clone().acquire_owned()).await;
        let turn =
            turn.map_err(|_| Error::unavailable("sign_in_busy", "Many are signing in at once. Try again."))?;
        // The thread keeps the turn, since it goes on when a client hangs up.
        let working = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        Ok(working.await?)
    }
}

impl Service {
    /// An unknown address, a disabled user and a wrong password get the same answer, after the same work.
    pub async fn sign_in(&self, given: &PasswordSignIn, device: &Device) -> Result<SignedIn> {
        self.require_passwords()?;
        let (user_id, tx) = self.prove_password(&users::plain_email(&given.email), &given.password, device).await?.ok_or_else(|| {
            let message = "The address or the password is wrong. If you have forgotten it, ask an instance admin for a link.";
            unauthenticated("invalid_credentials", message)
        })?;
        self.open_session(tx, &user_id, Method::Password, device).await
    }

    /// Ends the user's other sessions.
    pub async fn change_password(
        &self,
        person: &Person,
        change: &PasswordChange,
        device: &Device,
    ) -> Result<()> {
        self.require_passwords()?;
        let user = self.database.find_user(&person.user_id).await?;
        if !user.has_password && change.current_password.is_some() {
            let message = "You have no password. Leave out `current_password` to set your first.";
            return Err(Error::conflict("no_password", message));
        }
        let hash = self.hash_new_password(&change.new_password, "new_password").await?;
        let mut tx = match &change.current_password {
            Some(current) => {
                let wrong = forbidden("invalid_credentials", "That is not your password. Type it again.");
                let proof = self.prove_password(&user.email, current, device).await?;
                proof.ok_or(wrong.about("current_password"))?.1
            }
            None => self.admit_first_password(person).await?,
        };
        store(&mut tx, &user.id, &hash).await?;
        sessions::end_all(&mut tx, &user.id, Some(&person.session_id)).await?;
        commit_access_change(tx).await
    }

    /// A recent sign-in stands in for the present password. One who signs in through a provider gets none this
    /// way, since it would go on working when the provider shuts them out.
    async fn admit_first_password(&self, person: &Person) -> Result<Transaction> {
        let mut tx = self.database.begin_access_change(Actor::User(&person.user_id)).await?;
        let found: Option<(bool, bool, bool)> = sqlx::query_as(
            "SELECT password_hash IS NOT NULL, oidc_issuer IS NOT NULL, s.created_at >= now() - make_interval(mins => $2)
             FROM sessions s JOIN users u ON u.id = user_id WHERE s.id = $1",
        )
        .bind(&person.session_id)
        .bind(FRESH_MINUTES)
        .fetch_optional(&mut *tx)
        .await?;
        let (has_password, has_provider, is_fresh) = found.ok_or_else(sessions::session_ended)?;
        if has_password {
            let message = "`current_password` is required. Give the password that you have now.";
            Err(Error::invalid("missing_required_parameter", message).about("current_password"))
        } else if has_provider {
            let message = "You sign in through a provider. Only an instance admin's link can set a password.";
            Err(Error::conflict("no_password", message))
        } else if is_fresh {
            Ok(tx)
        } else {
            Err(sign_in_again())
        }
    }

    /// The user whose password this is, and a transaction in which it still is.
    async fn prove_password(
        &self,
        email: &str,
        password: &Secret,
        device: &Device,
    ) -> Result<Option<(String, Transaction)>> {
        let guess = Guess::count(self.db(), email, device.address).await?;
        let found: Option<(String, Option<Secret>)> = sqlx::query_as(
            "SELECT id, CASE WHEN NOT disabled THEN password_hash END FROM users WHERE email = $1",
        )
        .bind(email)
        .fetch_optional(self.db())
        .await?;
        let (user_id, hash) = found.map_or((None, None), |(id, hash)| (Some(id), hash));
        if !self.access.hasher.matches(password, hash.as_ref()).await? {
            // Not the address that was typed, which may be a password in the wrong field.
            let target = Target::of_instance(user_id.as_deref().unwrap_or("unknown"));
            audit::record(self.db(), Actor::Stranger, "user.sign_in_failed", target, json!({})).await?;
            return Ok(None);
        }
        guess.forgive(self.db()).await?;
        let mut tx = self.database.begin_access_change(Actor::Operator).await?;
        let still: Option<String> =
            sqlx::query_scalar("SELECT id FROM users WHERE id = $1 AND password_hash = $2 AND NOT disabled")
                .bind(user_id)
                .bind(hash)
                .fetch_optional(&mut *tx)
                .await?;
        Ok(still.map(|user_id| (user_id, tx)))
    }

    pub(super) async fn hash_new_password(&self, password: &Secret, param: &str) -> Result<Secret> {
        if !LENGTHS.contains(&password.expose().chars().count()) {
            let rule = format!(
                "use {} to {} characters; a few unrelated words do well",
                LENGTHS.start(),
                LENGTHS.end()
            );
            return Err(Error::invalid_value(param, rule));
        }
        self.access.hasher.hash(password).await
    }

    pub(super) fn require_passwords(&self) -> Result<()> {
        if self.settings.access.passwords {
            return Ok(());
        }
        let message = format!(
            "Passwords are off here. Sign in at {}v1/auth/oidc/start.",
            self.settings.access.public_url
        );
        Err(forbidden("passwords_disabled", message))
    }
}

pub(super) async fn store(tx: &mut Transaction, user_id: &str, hash: &Secret) -> Result<()> {
    let email: Option<String> =
        sqlx::query_scalar("UPDATE users SET password_hash = $2 WHERE id = $1 RETURNING email")
            .bind(user_id)
            .bind(hash)
            .fetch_optional(&mut **tx)
            .await?;
    throttle::clear(&mut **tx, &email.context("users are never deleted")?).await?;
    audit::record(
        &mut **tx,
        Actor::User(user_id),
        "user.password_set",
        Target::of_instance(user_id),
        json!({}),
    )
    .await
}
