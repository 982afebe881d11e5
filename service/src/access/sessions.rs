//! Sessions: a row that can be ended, a refresh token that stands for it, and short-lived access tokens.

use std::net::IpAddr;

use jsonwebtoken::errors::ErrorKind;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::FromRow;
use tunery_protocol::{content::Sha256, secret::Secret};
use utoipa::ToSchema;

use super::{Person, caller::unauthenticated, commit_access_change, signing::Claims, users::User};
use crate::{
    Database, Error, Result, Service, Transaction,
    audit::{self, Actor, Target},
    wire::{Deleted, Page, Timestamp, new_id, object_tag},
};

/// Beyond so many, a user's longest unused session ends.
const MOST_SESSIONS: i64 = 100;

/// Where a sign-in comes from.
pub struct Device {
    pub address: IpAddr,
    pub user_agent: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Method {
    Password,
    Link,
    Oidc,
}

object_tag!(SessionTag = "session");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Session {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: SessionTag,
    /// Whether it is the one that asks.
    pub current: bool,
    #[schema(inline)]
    pub method: Method,
    pub address: String,
    pub user_agent: Option<String>,
    pub created_at: Timestamp,
    /// To the minute.
    pub last_used_at: Timestamp,
    pub expires_at: Timestamp,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct SignedIn {
    pub user: User,
    /// Null if the user was signed in already.
    pub session: Option<SessionTokens>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct SessionTokens {
    pub id: String,
    /// A JWT, to use in place of an API key.
    pub access_token: Secret,
    /// Seconds for which that works.
    pub expires_in: u64,
    /// Gets new access tokens, until `expires_at`.
    pub refresh_token: Secret,
    pub expires_at: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct AccessClaims {
    sub: String,
    /// The hash of the refresh token. Only the hash of this is stored, so the signing key, which a copy of the
    /// database holds, is not enough to make a token.
    proof: Sha256,
}

impl Claims for AccessClaims {
    const AUDIENCE: &'static str = "tunery";
}

fn stored_hash(refresh_token: &Secret) -> Sha256 {
    Sha256::of(Sha256::of(refresh_token.expose()).as_str())
}

impl Service {
    /// Commits `tx`, in which the user has proved who they are.
    pub(super) async fn open_session(
        &self,
        mut tx: Transaction,
        user_id: &str,
        method: Method,
        device: &Device,
    ) -> Result<SignedIn> {
        sqlx::query(
            "DELETE FROM sessions WHERE expires_at <= now()
                 OR id IN (SELECT id FROM sessions WHERE user_id = $1 ORDER BY last_used_at DESC OFFSET $2)",
        )
        .bind(user_id)
        .bind(MOST_SESSIONS - 1)
        .execute(&mut *tx)
        .await?;
        let (id, refresh_token) = (new_id("session-"), Secret::generate("tunery-session-"));
        let expires_at = sqlx::query_scalar(
            "WITH seen AS (UPDATE users SET last_signed_in_at = now() WHERE id = $2)
             INSERT INTO sessions (id, user_id, sha256, method, address, user_agent, expires_at)
             VALUES ($1, $2, $3, $4, $5, left($6, 256), now() + $7) RETURNING expires_at",
        )
        .bind(&id)
        .bind(user_id)
        .bind(stored_hash(&refresh_token))
        .bind(method)
        .bind(device.address.to_string())
        .bind(&device.user_agent)
        .bind(self.settings.access.session_lifetime)
        .fetch_one(&mut *tx)
        .await?;
        let details = json!({"method": method, "session_id": id});
        audit::record(
            &mut *tx,
            Actor::User(user_id),
            "user.signed_in",
            Target::of_instance(user_id),
            details,
        )
        .await?;
        commit_access_change(tx).await?;
        let session =
            self.tokens(Person { user_id: user_id.to_owned(), session_id: id }, refresh_token, expires_at)?;
        Ok(SignedIn { user: self.database.find_user(user_id).await?, session: Some(session) })
    }

    /// A new access token. The refresh token stays, so that a browser's tabs cannot sign each other out.
    pub async fn refresh(&self, refresh_token: Secret) -> Result<SessionTokens> {
        let (session_id, user_id, expires_at) = sqlx::query_as(
            "SELECT s.id, user_id, expires_at FROM sessions s JOIN users u ON u.id = user_id
             WHERE sha256 = $1 AND expires_at > now() AND NOT disabled",
        )
        .bind(stored_hash(&refresh_token))
        .fetch_optional(self.db())
        .await?
        .ok_or_else(session_ended)?;
        self.tokens(Person { user_id, session_id }, refresh_token, expires_at)
    }

    fn tokens(&self, person: Person, refresh_token: Secret, expires_at: Timestamp) -> Result<SessionTokens> {
        let lifetime = self.settings.access.access_token_lifetime;
        let claims = AccessClaims { sub: person.user_id, proof: Sha256::of(refresh_token.expose()) };
        let access_token = self.access.signer.sign(claims, lifetime)?;
        Ok(SessionTokens {
            id: person.session_id,
            access_token,
            expires_in: lifetime.as_secs(),
            refresh_token,
            expires_at,
        })
    }

    /// What the session of this access token is stored under.
    pub(super) fn session_hash(&self, access_token: &Secret) -> Result<Sha256> {
        match self.access.signer.verify::<AccessClaims>(access_token) {
            Ok(claims) => Ok(Sha256::of(claims.proof.as_str())),
            Err(error) if matches!(error.kind(), ErrorKind::ExpiredSignature) => Err(unauthenticated(
                "token_expired",
                "This access token has expired. POST /v1/auth/refresh gives a new one.",
            )),
            Err(_) => {
                Err(unauthenticated("invalid_token", "This is not an access token of this service. Sign in."))
            }
        }
    }
}

impl Database {
    pub async fn list_sessions(&self, person: &Person) -> Result<Page<Session>> {
        let sessions = sqlx::query_as(
            "SELECT *, id = $2 AS current FROM sessions WHERE user_id = $1 AND expires_at > now() ORDER BY id DESC",
        );
        let sessions = sessions.bind(&person.user_id).bind(&person.session_id).fetch_all(&self.0).await?;
        Ok(Page::whole(sessions, |session: &Session| session.id.clone()))
    }

    pub async fn end_session(&self, person: &Person, id: &str) -> Result<Deleted> {
        let actor = Actor::User(&person.user_id);
        let mut tx = self.begin_access_change(actor).await?;
        let ended = sqlx::query("DELETE FROM sessions WHERE id = $1 AND user_id = $2");
        if ended.bind(id).bind(&person.user_id).execute(&mut *tx).await?.rows_affected() == 0 {
            let message = format!("You have no session {id}. GET /v1/sessions lists yours.");
            return Err(Error::not_found("session_not_found", message));
        }
        let target = Target::of_instance(&person.user_id);
        audit::record(&mut *tx, actor, "user.signed_out", target, json!({"session_id": id})).await?;
        commit_access_change(tx).await?;
        Ok(Deleted::new("session", id))
    }
}

/// Ends the user's sessions, and the links that would open another.
pub(super) async fn end_all(tx: &mut Transaction, user_id: &str, except: Option<&str>) -> Result<()> {
    sqlx::query(
        "WITH links AS (DELETE FROM links WHERE user_id = $1)
         DELETE FROM sessions WHERE user_id = $1 AND id IS DISTINCT FROM $2",
    )
    .bind(user_id)
    .bind(except)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

pub(super) fn session_ended() -> Error {
    unauthenticated("session_ended", "This session has ended. Sign in again.")
}
