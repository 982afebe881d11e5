//! The pages for someone who is not signed in yet: the form, and one-time links.

use askama::Template;
use axum::{
    extract::{Query, State},
    http::{HeaderMap, Uri},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use serde::Deserialize;
use tunery_protocol::secret::Secret;
use tunery_service::{
    Error, Service,
    access::{
        browser::Cookie,
        links::{LinkPreview, Purpose},
        sessions::SessionTokens,
    },
};
use url::{Position, form_urlencoded};

use super::Routes;
use crate::{failure::Result, filters, frame::render};

pub fn routes() -> Routes {
    Routes::new().route("/sign-in", get(sign_in)).route("/link", get(link))
}

/// Sends a browser to sign in, or to have its access token renewed, and then back to `address`.
pub fn first(address: &Uri) -> Response {
    let address = address.path_and_query().map_or("/", |address| address.as_str());
    let query = form_urlencoded::Serializer::new(String::new()).append_pair("return_to", address).finish();
    Redirect::to(&format!("/sign-in?{query}")).into_response()
}

#[derive(Deserialize)]
struct Arrival {
    return_to: Option<String>,
    /// Asks even someone who has a session.
    again: Option<String>,
}

#[derive(Template)]
#[template(path = "sign_in.html")]
struct SignIn {
    return_to: String,
    passwords: bool,
    oidc: bool,
}

async fn sign_in(
    State(service): State<Service>,
    headers: HeaderMap,
    Query(arrival): Query<Arrival>,
) -> Result<Response> {
    let site = &service.settings.access;
    let return_to = arrival.return_to.and_then(|path| site.own_address(&path));
    let return_to = return_to.as_ref().map_or("/", |address| &address[Position::BeforePath..]);
    match session(&service, &headers).await?.filter(|_| arrival.again.is_none()) {
        Some(session) => Ok((site.session_cookies(Some(&session)), Redirect::to(return_to)).into_response()),
        None => render(SignIn {
            return_to: return_to.into(),
            passwords: site.passwords,
            oidc: site.oidc.is_some(),
        }),
    }
}

/// The browser's session, with a new access token.
async fn session(service: &Service, headers: &HeaderMap) -> Result<Option<SessionTokens>> {
    let Some(token) = service.settings.access.read_cookie(headers, Cookie::Refresh) else { return Ok(None) };
    match service.refresh(token).await {
        Err(Error::Refused(_)) => Ok(None),
        renewed => Ok(Some(renewed?)),
    }
}

#[derive(Deserialize)]
struct Token {
    token: Secret,
}

#[derive(Template)]
#[template(path = "link.html")]
struct Link {
    token: Secret,
    link: LinkPreview,
    must_sign_in: bool,
}

/// Looking spends nothing, so a mail scanner does no harm.
async fn link(
    State(service): State<Service>,
    headers: HeaderMap,
    Query(Token { token }): Query<Token>,
) -> Result<Response> {
    let link = service.database.preview_link(&token).await?;
    let session = session(&service, &headers).await?;
    let signed_in_as = match &session {
        Some(session) => {
            Some(service.database.own_user(&service.identify(&session.access_token).await?).await?.email)
        }
        None => None,
    };
    let must_sign_in = link.purpose == Purpose::Invitation
        && !link.needs_password
        && signed_in_as.as_ref() != Some(&link.email);
    let cookies = service.settings.access.session_cookies(session.as_ref());
    Ok((cookies, render(Link { token, link, must_sign_in })?).into_response())
}
