use axum::extract::State;
use tunery_service::{
    Service,
    access::{
        links::Link,
        passwords::PasswordChange,
        users::{NewUser, Profile, User, UserChanges},
    },
    audit::Actor,
    wire::{Page, PageQuery},
};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::Result,
    extract::{InPerson, InstanceAdmin, Json, Known, Path, Query, Visitor},
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create, list))
        .routes(routes!(me, change_me))
        .routes(routes!(change_password))
        .routes(routes!(retrieve, change))
        .routes(routes!(create_password_link))
        .routes(routes!(create_sign_in_link))
}

/// Create a user. The `link` that sets their password is never shown again.
#[utoipa::path(post, path = "/v1/users", responses((status = OK, body = User)))]
async fn create(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Json(new): Json<NewUser>,
) -> Result<Json<User>> {
    Ok(Json(service.database.create_user(Actor::Caller(&admin), &new).await?))
}

/// List all users.
#[utoipa::path(get, path = "/v1/users", params(PageQuery), responses((status = OK, body = Page<User>)))]
async fn list(
    State(service): State<Service>,
    _: InstanceAdmin,
    Query(page): Query<PageQuery>,
) -> Result<Json<Page<User>>> {
    Ok(Json(service.database.list_users(&page).await?))
}

/// Retrieve the user who is signed in, or whose key this is.
#[utoipa::path(get, path = "/v1/users/me", responses((status = OK, body = User)))]
async fn me(State(service): State<Service>, known: Known) -> Result<Json<User>> {
    Ok(Json(service.database.own_user(&known.0).await?))
}

/// Change your name.
#[utoipa::path(post, path = "/v1/users/me", responses((status = OK, body = User)))]
async fn change_me(
    State(service): State<Service>,
    person: InPerson,
    Json(profile): Json<Profile>,
) -> Result<Json<User>> {
    Ok(Json(service.database.change_profile(&person.0, profile).await?))
}

/// Change your password, which ends your other sessions.
#[utoipa::path(post, path = "/v1/users/me/password", responses((status = OK, body = User)))]
async fn change_password(
    State(service): State<Service>,
    InPerson(person): InPerson,
    visitor: Visitor,
    Json(change): Json<PasswordChange>,
) -> Result<Json<User>> {
    service.change_password(&person, &change, &visitor.0).await?;
    Ok(Json(service.database.find_user(&person.user_id).await?))
}

/// Retrieve a user, by id or address.
#[utoipa::path(get, path = "/v1/users/{id}", responses((status = OK, body = User)))]
async fn retrieve(
    State(service): State<Service>,
    _: InstanceAdmin,
    Path(id): Path<String>,
) -> Result<Json<User>> {
    Ok(Json(service.database.find_user(&id).await?))
}

/// Change, promote or disable a user.
#[utoipa::path(post, path = "/v1/users/{id}", responses((status = OK, body = User)))]
async fn change(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Path(id): Path<String>,
    Json(changes): Json<UserChanges>,
) -> Result<Json<User>> {
    Ok(Json(service.database.change_user(Actor::Caller(&admin), &id, &changes).await?))
}

/// Create a link that sets a user's password. It works once, within a day.
#[utoipa::path(post, path = "/v1/users/{id}/password_link", responses((status = OK, body = Link)))]
async fn create_password_link(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Path(id): Path<String>,
) -> Result<Json<Link>> {
    Ok(Json(service.database.create_password_link(Actor::Caller(&admin), &id).await?))
}

/// Create a link that signs a user in. It works once, within 15 minutes.
#[utoipa::path(post, path = "/v1/users/{id}/sign_in_link", responses((status = OK, body = Link)))]
async fn create_sign_in_link(
    State(service): State<Service>,
    admin: InstanceAdmin,
    Path(id): Path<String>,
) -> Result<Json<Link>> {
    Ok(Json(service.database.create_sign_in_link(Actor::Caller(&admin), &id).await?))
}
