//! Invitations to a project. The service sends no mail: the owner passes the link on.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::FromRow;
use tunery_protocol::secret::Secret;
use utoipa::ToSchema;

use super::{
    Caller, Role,
    links::{self, Subject},
    members, users,
};
use crate::{
    Database, Error, Result, Transaction,
    audit::{self, Actor, Target},
    wire::{Deleted, Page, PageQuery, Timestamp, object_tag},
};

const LONGEST_SECONDS: u32 = 30 * 86_400;

object_tag!(InvitationTag = "project.invitation");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Invitation {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: InvitationTag,
    pub email: String,
    pub role: Role,
    /// The user who made it.
    #[sqlx(rename = "maker_user_id")]
    pub invited_by: Option<String>,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
    /// Given once, when the invitation is created.
    #[sqlx(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<Secret>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewInvitation {
    pub email: String,
    #[serde(default)]
    pub role: Role,
    /// Seconds: 7 days if absent, and at most 30.
    pub expires_in: Option<u32>,
}

impl Database {
    /// It replaces any earlier invitation of this address to the project.
    pub async fn invite(&self, caller: &Caller, new: &NewInvitation) -> Result<Invitation> {
        Actor::Caller(caller).require_to_last(None)?;
        let email = users::check_email(&new.email)?;
        let lifetime = match new.expires_in {
            None => links::WELCOME,
            Some(seconds @ 1..=LONGEST_SECONDS) => Duration::from_secs(seconds.into()),
            Some(_) => {
                return Err(Error::invalid_value(
                    "expires_in",
                    format!("use 1 to {LONGEST_SECONDS} seconds"),
                ));
            }
        };
        let mut tx = self.begin_access_change(caller.into()).await?;
        let user = users::look_up(&mut *tx, &email).await?;
        if user.is_some_and(|user| user.projects.iter().any(|project| project.id == caller.project_id)) {
            let message = format!("{email} is in the project already. Change their role instead.");
            return Err(Error::conflict("already_a_member", message).about("email"));
        }
        let subject = Subject::Invitee { project_id: &caller.project_id, email: &email, role: new.role };
        let link = links::insert(&mut tx, caller.into(), subject, lifetime).await?;
        let target = Target::in_project(&caller.project_id, &link.id);
        audit::record(
            &mut *tx,
            caller,
            "invitation.created",
            target,
            json!({"email": email, "role": new.role}),
        )
        .await?;
        let made =
            sqlx::query_as("SELECT * FROM links WHERE id = $1").bind(&link.id).fetch_one(&mut *tx).await?;
        tx.commit().await?;
        Ok(Invitation { link: Some(link.url), ..made })
    }

    pub async fn list_invitations(&self, caller: &Caller, query: &PageQuery) -> Result<Page<Invitation>> {
        let rows = query.rows(100)?;
        let invitations = sqlx::query_as(
            "SELECT * FROM live_links WHERE project_id = $1 AND ($2::text IS NULL OR id < $2) ORDER BY id DESC LIMIT $3",
        )
        .bind(&caller.project_id)
        .bind(&query.after)
        .bind(rows)
        .fetch_all(&self.0)
        .await?;
        Ok(Page::new(invitations, rows, |invitation: &Invitation| invitation.id.clone()))
    }

    pub async fn withdraw_invitation(&self, caller: &Caller, id: &str) -> Result<Deleted> {
        let mut tx = self.begin_access_change(caller.into()).await?;
        let email: Option<String> =
            sqlx::query_scalar("DELETE FROM links WHERE id = $1 AND project_id = $2 RETURNING email")
                .bind(id)
                .bind(&caller.project_id)
                .fetch_optional(&mut *tx)
                .await?;
        let email = email.ok_or_else(|| {
            let message = format!(
                "No open invitation {id}. GET /v1/projects/{}/invitations lists them.",
                caller.project_id
            );
            Error::not_found("invitation_not_found", message)
        })?;
        let target = Target::in_project(&caller.project_id, id);
        audit::record(&mut *tx, caller, "invitation.withdrawn", target, json!({"email": email})).await?;
        tx.commit().await?;
        Ok(Deleted::new("project.invitation", id))
    }
}

pub(super) async fn open_for(tx: &mut Transaction, email: &str) -> Result<Vec<String>> {
    let ids = sqlx::query_scalar("SELECT id FROM live_links WHERE email = $1 ORDER BY id");
    Ok(ids.bind(email).fetch_all(&mut **tx).await?)
}

/// Spends an invitation that this transaction has found open.
pub(super) async fn accept(tx: &mut Transaction, id: &str, user_id: &str) -> Result<()> {
    let (project_id, role): (String, Role) =
        sqlx::query_as("DELETE FROM links WHERE id = $1 RETURNING project_id, role")
            .bind(id)
            .fetch_one(&mut **tx)
            .await?;
    let actor = Actor::User(user_id);
    audit::record(&mut **tx, actor, "invitation.accepted", Target::in_project(&project_id, id), json!({}))
        .await?;
    members::insert(tx, actor, &project_id, user_id, role).await?;
    Ok(())
}
