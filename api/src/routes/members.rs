use axum::extract::State;
use tunery_service::{
    Service,
    access::{
        invitations::{Invitation, NewInvitation},
        members::{NewMember, ProjectMember, Removal, RoleChange},
    },
    audit::Actor,
    wire::{Deleted, Page, PageQuery},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{Json, Path, ProjectOwner, ProjectViewer, Query},
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_members, add_member))
        .routes(routes!(change_role, remove_member))
        .routes(routes!(list_invitations, invite))
        .routes(routes!(withdraw_invitation))
}

/// List a project's members.
#[utoipa::path(get, path = "/v1/projects/{id}/members", params(("id" = String, Path), PageQuery),
    responses((status = OK, body = Page<ProjectMember>)))]
async fn list_members(
    State(service): State<Service>,
    caller: ProjectViewer,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<ProjectMember>>> {
    Ok(Json(service.database.list_members(&caller, &page).await?))
}

/// Add a user to a project.
#[utoipa::path(post, path = "/v1/projects/{id}/members", params(("id" = String, Path)),
    responses((status = OK, body = ProjectMember)))]
async fn add_member(
    State(service): State<Service>,
    owner: ProjectOwner,
    Json(new): Json<NewMember>,
) -> Result<Json<ProjectMember>> {
    Ok(Json(service.database.add_member(Actor::Caller(&owner), &owner.project_id, &new).await?))
}

/// Change a member's role.
#[utoipa::path(post, path = "/v1/projects/{id}/members/{user}", params(("id" = String, Path), ("user" = String, Path)),
    responses((status = OK, body = ProjectMember)))]
async fn change_role(
    State(service): State<Service>,
    owner: ProjectOwner,
    ids: Path<(String, String)>,
    Json(change): Json<RoleChange>,
) -> Result<Json<ProjectMember>> {
    let (_, user) = ids.0;
    Ok(Json(service.database.change_role(&owner, &user, change.role).await?))
}

/// Remove a member, which revokes their keys for the project. A user who is signed in can remove their own id.
#[utoipa::path(delete, path = "/v1/projects/{id}/members/{user}",
    params(("id" = String, Path), ("user" = String, Path), Removal), responses((status = OK, body = Deleted)))]
async fn remove_member(
    State(service): State<Service>,
    caller: ProjectViewer,
    ids: Path<(String, String)>,
    Query(removal): Query<Removal>,
) -> Result<Json<Deleted>> {
    let (_, user) = ids.0;
    Ok(Json(service.database.remove_member(&caller, &user, &removal).await?))
}

/// List a project's open invitations.
#[utoipa::path(get, path = "/v1/projects/{id}/invitations", params(("id" = String, Path), PageQuery),
    responses((status = OK, body = Page<Invitation>)))]
async fn list_invitations(
    State(service): State<Service>,
    owner: ProjectOwner,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<Invitation>>> {
    Ok(Json(service.database.list_invitations(&owner, &page).await?))
}

/// Invite someone to a project. The `link` is never shown again.
#[utoipa::path(post, path = "/v1/projects/{id}/invitations", params(("id" = String, Path)),
    responses((status = OK, body = Invitation)))]
async fn invite(
    State(service): State<Service>,
    owner: ProjectOwner,
    Json(new): Json<NewInvitation>,
) -> Result<Json<Invitation>> {
    Ok(Json(service.database.invite(&owner, &new).await?))
}

/// Withdraw an invitation.
#[utoipa::path(delete, path = "/v1/projects/{id}/invitations/{invitation}",
    params(("id" = String, Path), ("invitation" = String, Path)), responses((status = OK, body = Deleted)))]
async fn withdraw_invitation(
    State(service): State<Service>,
    owner: ProjectOwner,
    ids: Path<(String, String)>,
) -> Result<Json<Deleted>> {
    let (_, invitation) = ids.0;
    Ok(Json(service.database.withdraw_invitation(&owner, &invitation).await?))
}
