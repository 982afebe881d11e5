//! One-time links: to join a project, to set a password, or to sign in.

use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgExecutor};
use tunery_protocol::{content::Sha256, secret::Secret};
use utoipa::ToSchema;

use super::{
    Person, Role,
    caller::forbidden,
    commit_access_change, invitations, passwords,
    sessions::{self, Device, Method, SignedIn},
    users::{self, NewUser},
};
use crate::{
    Database, Error, Result, Service, Transaction,
    audit::{self, Actor, Target},
    wire::{Timestamp, new_id, object_tag},
};

/// Below the public URL, and before the token. A query, since paths are logged.
const ADDRESS: &str = "v1/auth/link?token=";
const FIRST_ADMIN: &str = "admin@localhost";
pub(super) const WELCOME: Duration = Duration::from_secs(7 * 86_400);
const RESET: Duration = Duration::from_secs(86_400);
const SIGN_IN: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
#[schema(as = LinkPurpose)]
pub enum Purpose {
    Invitation,
    SetPassword,
    SignIn,
}

object_tag!(LinkTag = "link");

#[derive(Debug, Serialize, ToSchema)]
pub struct Link {
    pub id: String,
    #[schema(inline)]
    pub object: LinkTag,
    #[serde(rename = "link")]
    pub url: Secret,
    pub expires_at: Timestamp,
}

/// What a link is for, as its holder may see it.
#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct LinkPreview {
    #[serde(skip)]
    id: String,
    /// For an invitation, the account that has its address.
    #[serde(skip)]
    user_id: Option<String>,
    #[serde(skip)]
    by_admin: bool,
    pub purpose: Purpose,
    pub email: String,
    /// The name of the project that it invites to.
    pub project: Option<String>,
    pub role: Option<Role>,
    /// Whether it sets a password. If not, an invitation needs its invitee to be signed in.
    pub needs_password: bool,
    pub expires_at: Timestamp,
}

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LinkUse {
    pub password: Option<Secret>,
    /// For an account that an invitation creates.
    pub name: Option<String>,
}

pub(super) enum Subject<'a> {
    User(Purpose, &'a str),
    Invitee { project_id: &'a str, email: &'a str, role: Role },
}

impl Database {
    /// The present password works until the link is used.
    pub async fn create_password_link(&self, actor: Actor<'_>, user: &str) -> Result<Link> {
        self.create_link(actor, user, Purpose::SetPassword, RESET).await
    }

    pub async fn create_sign_in_link(&self, actor: Actor<'_>, user: &str) -> Result<Link> {
        self.create_link(actor, user, Purpose::SignIn, SIGN_IN).await
    }

    /// For the oldest instance admin, who is made if there is none, until some admin has another way to sign in.
    pub async fn create_first_link(&self) -> Result<Option<Link>> {
        let mut tx = self.begin_access_change(Actor::Operator).await?;
        let (has_way_in, oldest, ever_had_one): (bool, Option<String>, bool) = sqlx::query_as(
            "SELECT count(*) FILTER (WHERE instance_admin AND NOT disabled
                        AND (password_hash IS NOT NULL OR oidc_issuer IS NOT NULL)) > 0,
                    min(id) FILTER (WHERE instance_admin AND NOT disabled), count(*) > 0
             FROM users WHERE instance_admin OR email = $1",
        )
        .bind(FIRST_ADMIN)
        .fetch_one(&mut *tx)
        .await?;
        let user_id = match oldest {
            Some(user_id) if !has_way_in => user_id,
            _ if ever_had_one => return Ok(None),
            _ => {
                let new = NewUser { email: FIRST_ADMIN.into(), name: None, instance_admin: true };
                users::insert(&mut tx, Some(Actor::Operator), &new, true).await?
            }
        };
        tx.commit().await?;
        self.create_sign_in_link(Actor::Operator, &user_id).await.map(Some)
    }

    async fn create_link(
        &self,
        actor: Actor<'_>,
        user: &str,
        purpose: Purpose,
        lifetime: Duration,
    ) -> Result<Link> {
        actor.require_to_last(None)?;
        let mut tx = self.begin_access_change(actor).await?;
        let user = users::find(&mut *tx, user).await?;
        if user.disabled {
            return Err(Error::conflict(
                "user_disabled",
                format!("{} is disabled. Enable the user first.", user.email),
            ));
        }
        let link = insert(&mut tx, actor, Subject::User(purpose, &user.id), lifetime).await?;
        let details = json!({"email": user.email, "purpose": purpose});
        audit::record(&mut *tx, actor, "user.link_created", Target::of_instance(&user.id), details).await?;
        tx.commit().await?;
        Ok(link)
    }

    /// Spends nothing, so a chat program's preview does no harm.
    pub async fn preview_link(&self, token: &Secret) -> Result<LinkPreview> {
        find(&self.0, token).await
    }
}

impl Service {
    /// Spends the link, and signs its holder in. One who is signed in and joins a project keeps that session.
    pub async fn use_link(
        &self,
        token: &Secret,
        given: LinkUse,
        person: Option<&Person>,
        device: &Device,
    ) -> Result<SignedIn> {
        let password_hash = match (find(self.db(), token).await?.needs_password, &given.password) {
            (true, password) => {
                self.require_passwords()?;
                let missing =
                    || Error::invalid("missing_required_parameter", "`password` is required. Choose one.");
                Some(
                    self.hash_new_password(
                        password.as_ref().ok_or_else(|| missing().about("password"))?,
                        "password",
                    )
                    .await?,
                )
            }
            (false, Some(_)) => {
                return Err(Error::invalid_value("password", "this link sets none; leave it out"));
            }
            (false, None) => None,
        };
        let mut tx = self.database.begin_access_change(Actor::Operator).await?;
        let link = find(&mut *tx, token).await?;
        let user_id = match (link.purpose, link.user_id) {
            // An invitation never opens an account that exists: any owner can make one for any address.
            (Purpose::Invitation, Some(user_id)) => {
                if person.is_none_or(|person| person.user_id != user_id) {
                    let message =
                        format!("{} has an account. Sign in to it, and use the link again.", link.email);
                    return Err(forbidden("sign_in_required", message));
                }
                invitations::accept(&mut tx, &link.id, &user_id).await?;
                commit_access_change(tx).await?;
                return Ok(SignedIn { user: self.database.find_user(&user_id).await?, session: None });
            }
            (Purpose::Invitation, None) => {
                let new = NewUser { email: link.email, name: given.name, instance_admin: false };
                let user_id = users::insert(&mut tx, None, &new, link.by_admin).await?;
                invitations::accept(&mut tx, &link.id, &user_id).await?;
                user_id
            }
            (_, user_id) => {
                sqlx::query("DELETE FROM links WHERE id = $1").bind(&link.id).execute(&mut *tx).await?;
                user_id.context("such a link names its user")?
            }
        };
        if let Some(hash) = password_hash {
            passwords::store(&mut tx, &user_id, &hash).await?;
            sessions::end_all(&mut tx, &user_id, None).await?;
        }
        self.open_session(tx, &user_id, Method::Link, device).await
    }
}

async fn find(db: impl PgExecutor<'_>, token: &Secret) -> Result<LinkPreview> {
    sqlx::query_as(
        "SELECT l.id, u.id AS user_id, by_admin, purpose, coalesce(l.email, u.email) AS email, p.name AS project, role,
             purpose = 'set_password' OR u.id IS NULL AS needs_password, expires_at
         FROM live_links l LEFT JOIN projects p ON p.id = project_id LEFT JOIN users u ON u.id = user_id OR u.email = l.email
         WHERE sha256 = $1",
    )
    .bind(Sha256::of(token.expose()))
    .fetch_optional(db)
    .await?
    .ok_or_else(|| Error::not_found("link_not_found", "This link was used, withdrawn or has expired. Ask for a new one."))
}

/// It replaces any earlier link for the same thing.
pub(super) async fn insert(
    tx: &mut Transaction,
    maker: Actor<'_>,
    subject: Subject<'_>,
    lifetime: Duration,
) -> Result<Link> {
    discard_dead(tx).await?;
    let public_url: Option<String> =
        sqlx::query_scalar("SELECT public_url FROM instance").fetch_optional(&mut **tx).await?;
    let public_url =
        public_url.context("the service has never run, so its address is unknown; start it first")?;
    let (purpose, user_id, project_id, email, role) = match subject {
        Subject::User(purpose, user_id) => (purpose, Some(user_id), None, None, None),
        Subject::Invitee { project_id, email, role } => {
            (Purpose::Invitation, None, Some(project_id), Some(email), Some(role))
        }
    };
    let maker = if let Actor::Caller(caller) = maker { Some(caller) } else { None };
    let (id, token) =
        (new_id(if user_id.is_some() { "link-" } else { "invite-" }), Secret::generate("tunery-link-"));
    let expires_at = sqlx::query_scalar(
        "WITH earlier AS (DELETE FROM links WHERE purpose = $2 AND (user_id = $4 OR project_id = $5 AND email = $6))
         INSERT INTO links (id, purpose, sha256, user_id, project_id, email, role, maker_key_id, maker_user_id, expires_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, now() + $10) RETURNING expires_at",
    )
    .bind(&id)
    .bind(purpose)
    .bind(Sha256::of(token.expose()))
    .bind(user_id)
    .bind(project_id)
    .bind(email)
    .bind(role)
    .bind(maker.filter(|maker| !maker.is_session).map(|maker| &maker.key_id))
    .bind(maker.and_then(|maker| maker.user_id.as_ref()))
    .bind(lifetime)
    .fetch_one(&mut **tx)
    .await?;
    Ok(Link {
        id,
        object: LinkTag::Tag,
        url: format!("{public_url}{ADDRESS}{}", token.expose()).into(),
        expires_at,
    })
}

/// So that a link does not come back to life when its maker is promoted again.
pub(super) async fn discard_dead(tx: &mut Transaction) -> Result<()> {
    sqlx::query("DELETE FROM links WHERE id NOT IN (SELECT id FROM live_links)").execute(&mut **tx).await?;
    Ok(())
}
