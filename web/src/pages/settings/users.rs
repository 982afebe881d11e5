//! Every user, for instance admins.

use askama::Template;
use axum::{
    extract::{Path, Query},
    response::Response,
};
use tunery_service::{
    access::users::User,
    wire::{Page, PageQuery},
};

use super::{Side, Subject};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    reader::Reader,
};

#[derive(Template)]
#[template(path = "settings/users.html")]
struct Users {
    frame: Frame,
    side: Side,
    users: Page<User>,
    is_first: bool,
    passwords_are_on: bool,
}

pub async fn list(reader: Reader, Query(page): Query<PageQuery>) -> Result<Response> {
    let (frame, side) = Subject::Users.open(&reader)?;
    render(Users {
        frame,
        side,
        users: reader.service.database.list_users(&page).await?,
        is_first: page.after.is_none(),
        passwords_are_on: reader.service.settings.access.passwords,
    })
}

#[derive(Template)]
#[template(path = "settings/user.html")]
struct OneUser {
    frame: Frame,
    side: Side,
    user: User,
    /// Nobody can lock themselves out.
    is_reader: bool,
    passwords_are_on: bool,
}

pub async fn show(reader: Reader, Path(id): Path<String>) -> Result<Response> {
    let (frame, side) = Subject::Users.open(&reader)?;
    let user = reader.service.database.find_user(&id).await?;
    render(OneUser {
        frame: Frame { title: user.email.clone(), ..frame },
        side,
        is_reader: reader.caller.user_id.as_ref() == Some(&user.id),
        user,
        passwords_are_on: reader.service.settings.access.passwords,
    })
}
