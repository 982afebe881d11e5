//! Signing in and out. A route with `security(())` needs no credentials.

use axum::{
    extract::State,
    http::HeaderMap,
    response::{IntoResponse, Redirect, Response},
};
use serde::{Deserialize, Serialize};
use tunery_protocol::secret::Secret;
use tunery_service::{
    Error, RefusalKind, Service,
    access::{
        browser::{Cookie, wants_page},
        links::{LinkPreview, LinkUse},
        oidc::{Callback, Departure, FLOW_LIFETIME},
        passwords::PasswordSignIn,
        sessions::{Session, SignedIn},
    },
    wire::{Deleted, Page},
};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use crate::{
    error::{ApiError, Result},
    extract::{self, InPerson, Json, Path, Query, RawBody, Visitor},
};

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(methods))
        .routes(routes!(sign_in))
        .routes(routes!(refresh))
        .routes(routes!(sign_out))
        .routes(routes!(preview_link, use_link))
        .routes(routes!(begin_oidc))
        .routes(routes!(finish_oidc))
        .routes(routes!(list_sessions))
        .routes(routes!(end_session))
}

#[derive(Serialize, ToSchema)]
struct SignInMethods {
    password: bool,
    oidc: bool,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Refresh {
    /// A browser leaves it out, and sends its cookie.
    refresh_token: Option<Secret>,
}

#[derive(Serialize, ToSchema)]
struct Refreshed {
    /// Null for a browser, which gets it as a cookie that its scripts cannot read.
    access_token: Option<Secret>,
    expires_in: u64,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct LinkQuery {
    #[param(value_type = String)]
    token: Secret,
}

fn with_cookies(service: &Service, signed_in: SignedIn) -> Response {
    (service.settings.access.session_cookies(signed_in.session.as_ref()), Json(signed_in)).into_response()
}

/// Say how users can sign in.
#[utoipa::path(get, path = "/v1/auth/methods", security(()), responses((status = OK, body = SignInMethods)))]
async fn methods(State(service): State<Service>) -> Json<SignInMethods> {
    let site = &service.settings.access;
    Json(SignInMethods { password: site.passwords, oidc: site.oidc.is_some() })
}

/// Sign in with a password. The tokens also come as cookies.
#[utoipa::path(post, path = "/v1/auth/sign_in", security(()), responses((status = OK, body = SignedIn)))]
async fn sign_in(
    State(service): State<Service>,
    visitor: Visitor,
    Json(given): Json<PasswordSignIn>,
) -> Result<Response> {
    Ok(with_cookies(&service, service.sign_in(&given, &visitor.0).await?))
}

/// Get a new access token for a session.
#[utoipa::path(post, path = "/v1/auth/refresh", security(()), request_body = Option<Refresh>,
    responses((status = OK, body = Refreshed)))]
async fn refresh(State(service): State<Service>, headers: HeaderMap, body: RawBody) -> Result<Response> {
    let site = &service.settings.access;
    if let Refresh { refresh_token: Some(token) } = extract::parse_or_default(&body.0)? {
        let session = service.refresh(token).await?;
        let refreshed =
            Refreshed { access_token: Some(session.access_token), expires_in: session.expires_in };
        return Ok(Json(refreshed).into_response());
    }
    let token = site.read_cookie(&headers, Cookie::Refresh).ok_or_else(|| {
        let message = "No `refresh_token` was sent, and no cookie. Sign in.";
        Error::refused(RefusalKind::Unauthenticated, "missing_refresh_token", message)
    })?;
    site.require_own_page(&headers)?;
    let session = service.refresh(token).await?;
    let refreshed = Refreshed { access_token: None, expires_in: session.expires_in };
    Ok((site.session_cookies(Some(&session)), Json(refreshed)).into_response())
}

/// End this session.
#[utoipa::path(post, path = "/v1/auth/sign_out", responses((status = OK, body = Deleted)))]
async fn sign_out(State(service): State<Service>, InPerson(person): InPerson) -> Result<Response> {
    let (ended, mut headers) =
        (service.database.end_session(&person, &person.session_id).await?, HeaderMap::new());
    service.settings.access.clear_cookies(&mut headers, &[Cookie::Access, Cookie::Refresh]);
    Ok((headers, Json(ended)).into_response())
}

/// See what a one-time link is for, without spending it. A browser is sent to the portal's page for it.
#[utoipa::path(get, path = "/v1/auth/link", security(()), params(LinkQuery),
    responses((status = OK, body = LinkPreview), (status = SEE_OTHER)))]
async fn preview_link(
    State(service): State<Service>,
    headers: HeaderMap,
    Query(link): Query<LinkQuery>,
) -> Result<Response> {
    let preview = service.database.preview_link(&link.token).await?;
    Ok(if wants_page(&headers) {
        Redirect::to(&format!("/link?token={}", link.token.expose())).into_response()
    } else {
        Json(preview).into_response()
    })
}

/// Use a one-time link. Someone who has an account must be signed in to it to accept an invitation.
#[utoipa::path(post, path = "/v1/auth/link", security(()), params(LinkQuery), request_body = Option<LinkUse>,
    responses((status = OK, body = SignedIn)))]
async fn use_link(
    State(service): State<Service>,
    visitor: Visitor,
    person: Result<InPerson, ApiError>,
    Query(link): Query<LinkQuery>,
    body: RawBody,
) -> Result<Response> {
    let (given, person) = (extract::parse_or_default(&body.0)?, person.ok().map(|person| person.0));
    Ok(with_cookies(&service, service.use_link(&link.token, given, person.as_ref(), &visitor.0).await?))
}

/// Send a browser to the identity provider.
#[utoipa::path(get, path = "/v1/auth/oidc/start", security(()), params(Departure), responses((status = SEE_OTHER)))]
async fn begin_oidc(State(service): State<Service>, Query(departure): Query<Departure>) -> Result<Response> {
    let ((url, flow), mut headers) = (service.begin_oidc(&departure).await?, HeaderMap::new());
    service.settings.access.set_cookie(&mut headers, Cookie::OidcFlow, &flow, FLOW_LIFETIME.as_secs());
    Ok((headers, Redirect::to(url.as_str())).into_response())
}

/// Take a browser back from the identity provider, and give it a session's cookies.
#[utoipa::path(get, path = "/v1/auth/oidc/callback", security(()), params(Callback), responses((status = SEE_OTHER)))]
async fn finish_oidc(
    State(service): State<Service>,
    visitor: Visitor,
    headers: HeaderMap,
    Query(callback): Query<Callback>,
) -> Result<Response> {
    let site = &service.settings.access;
    let flow = site.read_cookie(&headers, Cookie::OidcFlow);
    let (signed_in, return_to) = service.finish_oidc(flow, callback, &visitor.0).await?;
    let mut cookies = site.session_cookies(signed_in.session.as_ref());
    site.clear_cookies(&mut cookies, &[Cookie::OidcFlow]);
    Ok((cookies, Redirect::to(&return_to)).into_response())
}

/// List your sessions.
#[utoipa::path(get, path = "/v1/sessions", responses((status = OK, body = Page<Session>)))]
async fn list_sessions(State(service): State<Service>, person: InPerson) -> Result<Json<Page<Session>>> {
    Ok(Json(service.database.list_sessions(&person.0).await?))
}

/// End one of your sessions.
#[utoipa::path(delete, path = "/v1/sessions/{id}", responses((status = OK, body = Deleted)))]
async fn end_session(
    State(service): State<Service>,
    person: InPerson,
    Path(id): Path<String>,
) -> Result<Json<Deleted>> {
    Ok(Json(service.database.end_session(&person.0, &id).await?))
}
