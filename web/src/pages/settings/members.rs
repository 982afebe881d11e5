//! A project's members, and its open invitations.

use askama::Template;
use axum::{extract::Query, response::Response};
use tunery_service::{
    access::{Role, invitations::Invitation, members::ProjectMember},
    wire::{Page, PageQuery},
};

use super::{Side, Subject, first};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    reader::Reader,
};

const INVITATIONS_SHOWN: u32 = 200;

#[derive(Template)]
#[template(path = "settings/members.html")]
struct Members {
    frame: Frame,
    side: Side,
    members: Page<ProjectMember>,
    is_first: bool,
    /// For owners.
    invitations: Option<Page<Invitation>>,
    own_id: Option<String>,
}

impl Members {
    fn is_reader(&self, member: &ProjectMember) -> bool {
        self.own_id.as_ref() == Some(&member.id)
    }

    /// One page of a longer list cannot tell, and leaves it to the service to refuse.
    fn is_last_owner(&self, member: &ProjectMember) -> bool {
        let owns = |one: &ProjectMember| one.role == Role::Owner && !one.disabled;
        self.is_first
            && !self.members.has_more
            && owns(member)
            && self.members.data.iter().all(|other| other.id == member.id || !owns(other))
    }
}

pub async fn list(reader: Reader, Query(page): Query<PageQuery>) -> Result<Response> {
    let (frame, side) = Subject::Members.open(&reader)?;
    let (database, caller) = (&reader.service.database, &reader.caller);
    let invitations = if frame.is_owner {
        Some(database.list_invitations(caller, &first(INVITATIONS_SHOWN)).await?)
    } else {
        None
    };
    render(Members {
        frame,
        side,
        members: database.list_members(caller, &page).await?,
        is_first: page.after.is_none(),
        invitations,
        own_id: caller.user_id.clone().filter(|_| caller.is_session),
    })
}
