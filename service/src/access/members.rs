//! Who is in a project, and in which role.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgExecutor};
use utoipa::{IntoParams, ToSchema};

use super::{Caller, Role, commit_access_change, keys, links, users};
use crate::{
    Database, Error, Result, Transaction,
    audit::{self, Actor, Target},
    wire::{Deleted, Page, PageQuery, Timestamp, object_tag},
};

macro_rules! select_members {
    ($rest:literal) => {
        concat!(
            "SELECT id, email, email_verified, name, disabled, role, m.created_at
             FROM members m JOIN users u ON u.id = user_id WHERE project_id = $1 ",
            $rest
        )
    };
}

object_tag!(MemberTag = "project.member");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct ProjectMember {
    /// The user's.
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: MemberTag,
    pub email: String,
    pub email_verified: bool,
    pub name: Option<String>,
    pub disabled: bool,
    pub role: Role,
    pub created_at: Timestamp,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewMember {
    /// A user's id, or their address if that is verified.
    pub user: String,
    #[serde(default)]
    pub role: Role,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RoleChange {
    pub role: Role,
}

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Removal {
    /// Lets an instance admin remove the last owner.
    pub force: Option<bool>,
}

impl Database {
    pub async fn list_members(&self, caller: &Caller, query: &PageQuery) -> Result<Page<ProjectMember>> {
        let rows = query.rows(100)?;
        let members =
            sqlx::query_as(select_members!("AND ($2::text IS NULL OR id < $2) ORDER BY id DESC LIMIT $3"));
        let members =
            members.bind(&caller.project_id).bind(&query.after).bind(rows).fetch_all(&self.0).await?;
        Ok(Page::new(members, rows, |member: &ProjectMember| member.id.clone()))
    }

    pub async fn add_member(
        &self,
        actor: Actor<'_>,
        project_id: &str,
        new: &NewMember,
    ) -> Result<ProjectMember> {
        actor.require_to_last(None)?;
        let mut tx = self.begin_access_change(actor).await?;
        // Any owner can invite an address and take up the invitation, so only a verified one names a person.
        let user = users::look_up(&mut *tx, &new.user).await?;
        let user = user
            .filter(|user| !user.disabled && (user.email_verified || user.id == new.user))
            .ok_or_else(|| {
                let message =
                    format!("No user has the id or the verified address {}. Invite them instead.", new.user);
                Error::not_found("user_not_found", message).about("user")
            })?;
        if !insert(&mut tx, actor, project_id, &user.id, new.role).await? {
            let message = format!("{} is in the project already. Change their role instead.", user.email);
            return Err(Error::conflict("already_a_member", message).about("user"));
        }
        let member = find(&mut *tx, project_id, &user.id).await?;
        commit_access_change(tx).await?;
        Ok(member)
    }

    pub async fn change_role(&self, caller: &Caller, user: &str, role: Role) -> Result<ProjectMember> {
        let mut tx = self.begin_access_change(caller.into()).await?;
        let member = find(&mut *tx, &caller.project_id, user).await?;
        if role > member.role {
            Actor::Caller(caller).require_to_last(None)?;
        } else if role < member.role {
            require_another_owner(&mut *tx, &member.id, Some(&caller.project_id)).await?;
        }
        sqlx::query("UPDATE members SET role = $3 WHERE project_id = $1 AND user_id = $2")
            .bind(&caller.project_id)
            .bind(&member.id)
            .bind(role)
            .execute(&mut *tx)
            .await?;
        let details = json!({"email": member.email, "role": role, "former_role": member.role});
        audit::record(
            &mut *tx,
            caller,
            "member.updated",
            Target::in_project(&caller.project_id, &member.id),
            details,
        )
        .await?;
        links::discard_dead(&mut tx).await?;
        commit_access_change(tx).await?;
        Ok(ProjectMember { role, ..member })
    }

    /// Owners remove anyone. Whoever is signed in may leave, under their own id.
    pub async fn remove_member(&self, caller: &Caller, user: &str, removal: &Removal) -> Result<Deleted> {
        if !(caller.is_session && caller.user_id.as_deref() == Some(user)) {
            caller.require(Role::Owner)?;
        }
        let mut tx = self.begin_access_change(caller.into()).await?;
        let member = find(&mut *tx, &caller.project_id, user).await?;
        if removal.force == Some(true) {
            caller.require_instance_admin()?;
        } else {
            require_another_owner(&mut *tx, &member.id, Some(&caller.project_id)).await?;
        }
        // An invitation left over would be a way back in.
        sqlx::query(
            "WITH invited AS (DELETE FROM links WHERE project_id = $1 AND email = $3)
             DELETE FROM members WHERE project_id = $1 AND user_id = $2",
        )
        .bind(&caller.project_id)
        .bind(&member.id)
        .bind(&member.email)
        .execute(&mut *tx)
        .await?;
        let target = Target::in_project(&caller.project_id, &member.id);
        audit::record(&mut *tx, caller, "member.removed", target, json!({"email": member.email})).await?;
        keys::revoke_those_of(&mut tx, caller.into(), &member.id, false).await?;
        links::discard_dead(&mut tx).await?;
        commit_access_change(tx).await?;
        Ok(Deleted::new("project.member", &member.id))
    }
}

/// False if the user is in the project already, where their role stays as it is.
pub(super) async fn insert(
    tx: &mut Transaction,
    actor: Actor<'_>,
    project_id: &str,
    user_id: &str,
    role: Role,
) -> Result<bool> {
    let email: Option<String> = sqlx::query_scalar(
        "INSERT INTO members (project_id, user_id, role, created_at) VALUES ($1, $2, $3, clock_timestamp())
         ON CONFLICT DO NOTHING RETURNING (SELECT email FROM users WHERE id = $2)",
    )
    .bind(project_id)
    .bind(user_id)
    .bind(role)
    .fetch_optional(&mut **tx)
    .await?;
    let Some(email) = email else { return Ok(false) };
    let details = json!({"email": email, "role": role});
    audit::record(&mut **tx, actor, "member.added", Target::in_project(project_id, user_id), details).await?;
    Ok(true)
}

async fn find(db: impl PgExecutor<'_>, project_id: &str, user: &str) -> Result<ProjectMember> {
    let member = sqlx::query_as(select_members!("AND $2 IN (id, email)"));
    member.bind(project_id).bind(users::plain_email(user)).fetch_optional(db).await?.ok_or_else(|| {
        let message =
            format!("{user} is not in this project. GET /v1/projects/{project_id}/members lists who is.");
        Error::not_found("member_not_found", message)
    })
}

/// Refuses if the user is the only owner who can sign in: of this project, or else of any.
pub(super) async fn require_another_owner(
    db: impl PgExecutor<'_>,
    user_id: &str,
    project_id: Option<&str>,
) -> Result<()> {
    let orphaned: Vec<String> = sqlx::query_scalar(
        "SELECT p.name FROM projects p JOIN members ON project_id = p.id JOIN users u ON u.id = user_id
         WHERE role = 'owner' AND NOT disabled AND p.id = coalesce($2, p.id)
         GROUP BY p.name HAVING bool_and(user_id = $1) ORDER BY p.name",
    )
    .bind(user_id)
    .bind(project_id)
    .fetch_all(db)
    .await?;
    if orphaned.is_empty() {
        return Ok(());
    }
    let message = format!(
        "This is the last owner of {}. Make someone else an owner first; an instance admin can also remove or \
         disable them with `force`.",
        orphaned.join(", ")
    );
    Err(Error::conflict("last_owner", message))
}
