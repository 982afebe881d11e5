//! From a person at the provider to a user here, and who may get an account.

use serde::Deserialize;
use serde_json::{Value, json};

use super::OidcSettings;
use crate::{
    Error, Result, Transaction,
    access::{
        caller::forbidden,
        invitations, sessions,
        users::{self, NewUser},
    },
    audit::{self, Actor, Target},
    text,
};

/// Who gets an account by signing in, besides those who were invited or whom an instance admin has entered.
#[derive(Clone, Debug)]
pub enum Admission {
    Invited,
    Domains(Vec<String>),
    Anyone,
}

impl std::str::FromStr for Admission {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let domain =
            |item: &str| Some(item.strip_prefix('@').filter(|name| !name.is_empty())?.to_ascii_lowercase());
        match text {
            "invited" => Ok(Self::Invited),
            "anyone" => Ok(Self::Anyone),
            _ => (text.split([',', ' ']).filter(|item| !item.is_empty()).map(domain).collect::<Option<_>>())
                .map(Self::Domains)
                .ok_or("give `invited`, `anyone`, or domains such as @example.org,@cs.example.org"),
        }
    }
}

impl Admission {
    fn admits(&self, email: &str) -> bool {
        match self {
            Self::Invited => false,
            Self::Domains(domains) => {
                email.split_once('@').is_some_and(|(_, own)| domains.iter().any(|domain| domain == own))
            }
            Self::Anyone => true,
        }
    }
}

/// What the provider says of a person.
#[derive(Deserialize)]
pub(super) struct Account {
    pub sub: String,
    pub email: Option<String>,
    /// Some providers send it as text.
    pub email_verified: Option<Value>,
    name: Option<String>,
}

impl Account {
    fn verified_email(&self, trusting: bool) -> Option<String> {
        let verified = self.email_verified.as_ref().map_or(trusting, |said| *said == true || *said == "true");
        users::check_email(self.email.as_ref().filter(|_| verified)?).ok()
    }
}

/// An account is known by issuer and subject. The address counts only until it has them.
pub(super) async fn user_of(
    tx: &mut Transaction,
    settings: &OidcSettings,
    account: Account,
) -> Result<String> {
    let email = account.verified_email(settings.trust_email);
    let known: Option<String> =
        sqlx::query_scalar("SELECT id FROM users WHERE oidc_issuer = $1 AND oidc_subject = $2")
            .bind(&settings.issuer)
            .bind(&account.sub)
            .fetch_optional(&mut **tx)
            .await?;
    let id = match known {
        Some(id) => id,
        None => first_sign_in(tx, settings, &account, email.as_deref()).await?,
    };
    let user = users::find(&mut **tx, &id).await?;
    if user.disabled {
        return Err(forbidden("user_disabled", "Your account is disabled. Ask an instance admin."));
    }
    let Some(email) = email else { return Ok(id) };
    // Otherwise an address that has passed to someone else would still bring its invitations here.
    if users::look_up(&mut **tx, &email).await?.is_none() {
        sqlx::query("UPDATE users SET email = $2 WHERE id = $1")
            .bind(&id)
            .bind(&email)
            .execute(&mut **tx)
            .await?;
        audit::record(
            &mut **tx,
            Actor::User(&id),
            "user.updated",
            Target::of_instance(&id),
            json!({"email": email}),
        )
        .await?;
    } else if user.email != email {
        return Ok(id);
    }
    for invitation in invitations::open_for(tx, &email).await? {
        invitations::accept(tx, &invitation, &id).await?;
    }
    Ok(id)
}

async fn first_sign_in(
    tx: &mut Transaction,
    settings: &OidcSettings,
    account: &Account,
    email: Option<&str>,
) -> Result<String> {
    let email = email.ok_or_else(|| {
        forbidden(
            "email_not_verified",
            "The provider gives no verified address for you. Verify it there, and sign in again.",
        )
    })?;
    let id = match users::look_up(&mut **tx, email).await? {
        // Whoever holds the password need not be whoever holds the address.
        Some(user) if user.has_password || user.oidc_issuer.is_some() => {
            let message = format!(
                "An account for {email} signs in another way. Use that, or have an instance admin run \
                 `tuneryd admin reset-sign-in`."
            );
            return Err(Error::conflict("email_taken", message));
        }
        Some(user) => user.id,
        None if settings.admission.admits(email) || !invitations::open_for(tx, email).await?.is_empty() => {
            users::insert(tx, None, &NewUser { email: email.to_owned(), ..NewUser::default() }, true).await?
        }
        None => {
            let message = format!("{email} has no account here. Ask an owner of a project to invite you.");
            return Err(forbidden("not_invited", message));
        }
    };
    sqlx::query(
        "UPDATE users SET oidc_issuer = $2, oidc_subject = $3, email_verified = true,
             name = coalesce(name, nullif(left($4, 128), '')) WHERE id = $1",
    )
    .bind(&id)
    .bind(&settings.issuer)
    .bind(&account.sub)
    .bind(account.name.as_deref().map(text::storable))
    .execute(&mut **tx)
    .await?;
    sessions::end_all(tx, &id, None).await?;
    let details = json!({"issuer": settings.issuer, "subject": account.sub});
    audit::record(&mut **tx, Actor::User(&id), "user.identity_linked", Target::of_instance(&id), details)
        .await?;
    Ok(id)
}
