//! People's accounts.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgExecutor};
use tunery_protocol::secret::Secret;
use utoipa::ToSchema;

use super::{
    Caller, Identity, Person, Role, commit_access_change, keys,
    links::{self, Purpose, Subject},
    members, sessions,
};
use crate::{
    Database, Error, Result, Transaction,
    audit::{self, Actor, Target},
    error::on_constraint,
    text,
    wire::{Page, PageQuery, Timestamp, new_id, object_tag},
};

macro_rules! select_users {
    ($rest:literal) => {
        concat!(
            "SELECT *, password_hash IS NOT NULL AS has_password, (
                 SELECT coalesce(jsonb_agg(jsonb_build_object('id', p.id, 'name', p.name, 'role', role) ORDER BY m.created_at), '[]')
                 FROM members m JOIN projects p ON p.id = project_id WHERE user_id = u.id) AS projects
             FROM users u ",
            $rest
        )
    };
}

object_tag!(UserTag = "user");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct User {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: UserTag,
    pub email: String,
    /// Whether an instance admin or the identity provider has vouched for it.
    pub email_verified: bool,
    pub name: Option<String>,
    pub instance_admin: bool,
    pub disabled: bool,
    pub has_password: bool,
    /// The identity provider through which the user signs in.
    pub oidc_issuer: Option<String>,
    /// In the order of joining.
    #[sqlx(json)]
    pub projects: Vec<Membership>,
    pub last_signed_in_at: Option<Timestamp>,
    pub created_at: Timestamp,
    /// Sets the first password. It is given once, when the user is created.
    #[sqlx(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<Secret>,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct Membership {
    /// The project's.
    pub id: String,
    pub name: String,
    pub role: Role,
}

#[derive(Debug, Default, Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewUser {
    pub email: String,
    pub name: Option<String>,
    #[serde(default)]
    pub instance_admin: bool,
}

/// What is left out stays as it is.
#[derive(Debug, Default, Deserialize, Serialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UserChanges {
    pub email: Option<String>,
    pub name: Option<String>,
    pub instance_admin: Option<bool>,
    /// Disabling ends the user's sessions, keys and links for good. Their jobs go on.
    pub disabled: Option<bool>,
    /// Forgets the password and the identity provider's account, and ends the sessions and keys.
    pub reset_sign_in: bool,
    /// Disable the user even if that leaves a project without an owner.
    pub force: bool,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub name: String,
}

impl Database {
    pub async fn create_user(&self, actor: Actor<'_>, new: &NewUser) -> Result<User> {
        actor.require_to_last(None)?;
        let mut tx = self.begin_access_change(actor).await?;
        let id = insert(&mut tx, Some(actor), new, true).await?;
        let link =
            links::insert(&mut tx, actor, Subject::User(Purpose::SetPassword, &id), links::WELCOME).await?;
        tx.commit().await?;
        Ok(User { link: Some(link.url), ..self.find_user(&id).await? })
    }

    pub async fn list_users(&self, query: &PageQuery) -> Result<Page<User>> {
        let rows = query.rows(100)?;
        let users =
            sqlx::query_as(select_users!("WHERE $1::text IS NULL OR id < $1 ORDER BY id DESC LIMIT $2"));
        let users = users.bind(&query.after).bind(rows).fetch_all(&self.0).await?;
        Ok(Page::new(users, rows, |user: &User| user.id.clone()))
    }

    pub async fn find_user(&self, id_or_email: &str) -> Result<User> {
        find(&self.0, id_or_email).await
    }

    /// By id, for those of these users whom the caller could list: as members, or as an instance admin.
    pub async fn emails_of(&self, caller: &Caller, user_ids: &[&str]) -> Result<HashMap<String, String>> {
        let found: Vec<(String, String)> = sqlx::query_as(
            "SELECT id, email FROM users
             WHERE id = ANY($1) AND ($2 OR id IN (SELECT user_id FROM members WHERE project_id = $3))",
        )
        .bind(user_ids)
        .bind(caller.instance_admin)
        .bind(&caller.project_id)
        .fetch_all(&self.0)
        .await?;
        Ok(found.into_iter().collect())
    }

    /// A key learns nothing of its user's other projects.
    pub async fn own_user(&self, identity: &Identity) -> Result<User> {
        let id = identity.user_id.as_ref().ok_or_else(|| {
            Error::not_found(
                "user_not_found",
                "This key belongs to no user. Sign in, or use a key that a user made.",
            )
        })?;
        let mut user = self.find_user(id).await?;
        user.projects.retain(|project| identity.project_id.as_ref().is_none_or(|own| *own == project.id));
        Ok(user)
    }

    pub async fn change_profile(&self, person: &Person, profile: Profile) -> Result<User> {
        let changes = UserChanges { name: Some(profile.name), ..UserChanges::default() };
        self.change_user(Actor::User(&person.user_id), &person.user_id, &changes).await
    }

    pub async fn change_user(
        &self,
        actor: Actor<'_>,
        id_or_email: &str,
        changes: &UserChanges,
    ) -> Result<User> {
        let email = changes.email.as_deref().map(check_email).transpose()?;
        check_name(changes.name.as_deref())?;
        // A new address or a reset lets someone new claim the account.
        if changes.instance_admin == Some(true)
            || changes.disabled == Some(false)
            || email.is_some()
            || changes.reset_sign_in
        {
            actor.require_to_last(None)?;
        }
        let mut tx = self.begin_access_change(actor).await?;
        let User { id, email_verified, .. } = find(&mut *tx, id_or_email).await?;
        if changes.instance_admin == Some(true) && !email_verified && id != id_or_email {
            let message =
                "Any owner could have made an account with this address. Ask its holder for their user's id.";
            return Err(Error::conflict("email_not_verified", message));
        }
        let disables = changes.disabled == Some(true);
        let is_own = matches!(actor, Actor::Caller(Caller { user_id: Some(own), .. }) if *own == id);
        if is_own && (disables || changes.instance_admin == Some(false) || changes.reset_sign_in) {
            return Err(Error::conflict(
                "own_account",
                "That would lock you out. Have another instance admin do it.",
            ));
        }
        if disables && !changes.force {
            members::require_another_owner(&mut *tx, &id, None).await?;
        }
        sqlx::query(
            "UPDATE users SET email = coalesce($2, email), email_verified = email_verified OR $2 IS NOT NULL,
                 name = coalesce($3, name), instance_admin = coalesce($4, instance_admin), disabled = coalesce($5, disabled),
                 password_hash = CASE WHEN NOT $6 THEN password_hash END, oidc_issuer = CASE WHEN NOT $6 THEN oidc_issuer END,
                 oidc_subject = CASE WHEN NOT $6 THEN oidc_subject END
             WHERE id = $1",
        )
        .bind(&id)
        .bind(&email)
        .bind(&changes.name)
        .bind(changes.instance_admin)
        .bind(changes.disabled)
        .bind(changes.reset_sign_in)
        .execute(&mut *tx)
        .await
        .map_err(on_constraint("email_is_unique", email_taken()))?;
        let mut details = json!(changes);
        details.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        audit::record(&mut *tx, actor, "user.updated", Target::of_instance(&id), details).await?;
        if disables || changes.reset_sign_in {
            sessions::end_all(&mut tx, &id, None).await?;
        }
        if changes.reset_sign_in {
            // Whoever had the account could otherwise come back through a link that they made with it.
            sqlx::query("DELETE FROM links WHERE maker_user_id = $1").bind(&id).execute(&mut *tx).await?;
        }
        keys::revoke_those_of(&mut tx, actor, &id, changes.reset_sign_in).await?;
        links::discard_dead(&mut tx).await?;
        commit_access_change(tx).await?;
        self.find_user(&id).await
    }
}

/// Without an actor, it is the new user's own doing.
pub(super) async fn insert(
    tx: &mut Transaction,
    actor: Option<Actor<'_>>,
    new: &NewUser,
    email_verified: bool,
) -> Result<String> {
    let (id, email) = (new_id("user-"), check_email(&new.email)?);
    check_name(new.name.as_deref())?;
    sqlx::query(
        "INSERT INTO users (id, email, email_verified, name, instance_admin) VALUES ($1, $2, $3, $4, $5)",
    )
    .bind(&id)
    .bind(email)
    .bind(email_verified)
    .bind(&new.name)
    .bind(new.instance_admin)
    .execute(&mut **tx)
    .await
    .map_err(on_constraint("email_is_unique", email_taken()))?;
    let actor = actor.unwrap_or(Actor::User(&id));
    audit::record(&mut **tx, actor, "user.created", Target::of_instance(&id), json!(new)).await?;
    Ok(id)
}

pub(super) async fn look_up(db: impl PgExecutor<'_>, id_or_email: &str) -> Result<Option<User>> {
    let user = sqlx::query_as(select_users!("WHERE $1 IN (id, email)"));
    Ok(user.bind(plain_email(id_or_email)).fetch_optional(db).await?)
}

pub(super) async fn find(db: impl PgExecutor<'_>, id_or_email: &str) -> Result<User> {
    look_up(db, id_or_email).await?.ok_or_else(|| {
        Error::not_found("user_not_found", format!("No user {id_or_email}. GET /v1/users lists them."))
    })
}

/// Only ASCII is folded: Unicode's rules would make different mailboxes one.
pub(super) fn plain_email(email: &str) -> String {
    email.trim().to_ascii_lowercase()
}

pub(super) fn check_email(email: &str) -> Result<String> {
    let email = plain_email(email);
    let is_part = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c != '@' && !c.is_whitespace() && !c.is_control())
    };
    match email.split_once('@') {
        Some((mailbox, domain)) if is_part(mailbox) && is_part(domain) && email.len() <= 254 => Ok(email),
        _ => Err(Error::invalid_value("email", "give an address such as ada@example.org")),
    }
}

fn check_name(name: Option<&str>) -> Result<()> {
    name.map_or(Ok(()), |name| text::check_length("name", name, 128))
}

fn email_taken() -> Error {
    Error::conflict("email_taken", "Another user has this address. GET /v1/users/{address} shows who.")
        .about("email")
}
