//! Extractors of who is calling. A handler's signature states who may call it.

use std::ops::Deref;

use axum::{
    extract::{FromRequestParts, RawPathParams},
    http::{header, request::Parts},
};
use tunery_protocol::worker::{WORKER_HEADER, version};
use tunery_service::{
    Error, Service,
    access::{Caller, Identity, Person, Role, request::bearer, sessions::Device},
    clusters::Worker,
    limits::rates::Lane,
};

use crate::{
    client::Client,
    credentials::{self, chosen_project},
    error::{ApiError, Result},
};

async fn admit(parts: &Parts, service: &Service, caller: &Caller, role: Role, lane: Lane) -> Result<()> {
    tracing::Span::current().record("key", &caller.key_id);
    service.admit_request(caller, lane).await?;
    credentials::note_admission(parts, caller, role);
    Ok(caller.require(role)?)
}

async fn in_chosen_project(parts: &mut Parts, service: &Service) -> Result<Caller> {
    Ok(service.authenticate(&credentials::token(parts, service)?, chosen_project(parts)?).await?)
}

/// The route's first parameter names the project.
async fn in_named_project(parts: &mut Parts, service: &Service) -> Result<Caller> {
    let token = credentials::token(parts, service)?;
    let params = RawPathParams::from_request_parts(parts, service).await;
    let params = params.map_err(|problem| {
        Error::invalid("invalid_url", format!("{problem}. /docs describes this route."))
    })?;
    Ok(service.authenticate(&token, params.iter().next().map(|(_, project)| project)).await?)
}

macro_rules! caller_with {
    ($name:ident, $find:ident, $role:expr $(, $check:path)?) => {
        pub struct $name(Caller);

        impl Deref for $name {
            type Target = Caller;

            fn deref(&self) -> &Caller {
                &self.0
            }
        }

        impl FromRequestParts<Service> for $name {
            type Rejection = ApiError;

            async fn from_request_parts(parts: &mut Parts, service: &Service) -> Result<Self> {
                let caller = $find(parts, service).await?;
                admit(parts, service, &caller, $role, Lane::Api).await?;
                $($check(&caller)?;)?
                Ok(Self(caller))
            }
        }
    };
}
caller_with!(Viewer, in_chosen_project, Role::Viewer);
caller_with!(Member, in_chosen_project, Role::Member);
caller_with!(Owner, in_chosen_project, Role::Owner);
caller_with!(InstanceAdmin, in_chosen_project, Role::Viewer, Caller::require_instance_admin);
caller_with!(KeyManager, in_chosen_project, Role::Viewer, Caller::require_key_management);
caller_with!(ProjectViewer, in_named_project, Role::Viewer);
caller_with!(ProjectOwner, in_named_project, Role::Owner);

/// A member, known from memory where possible: calls to models are too many to look each key up.
pub struct ModelCaller(pub Caller);

impl FromRequestParts<Service> for ModelCaller {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, service: &Service) -> Result<Self> {
        let caller = service.recognise(&credentials::token(parts, service)?, chosen_project(parts)?).await?;
        admit(parts, service, &caller, Role::Member, Lane::Models).await?;
        Ok(Self(caller))
    }
}

/// Any key or session, even that of a user who is in no project.
pub struct Known(pub Identity);

impl FromRequestParts<Service> for Known {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, service: &Service) -> Result<Self> {
        let identity = service.identify(&credentials::token(parts, service)?).await?;
        tracing::Span::current().record("key", &identity.key_id);
        Ok(Self(identity))
    }
}

/// A session, and never a key.
pub struct InPerson(pub Person);

impl FromRequestParts<Service> for InPerson {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, service: &Service) -> Result<Self> {
        Ok(Self(Known::from_request_parts(parts, service).await?.0.person()?))
    }
}

/// Anyone at all, but for a page of another site, which could sign its reader in as someone else.
pub struct Visitor(pub Device);

impl FromRequestParts<Service> for Visitor {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, service: &Service) -> Result<Self> {
        if !parts.method.is_safe() {
            service.settings.access.refuse_foreign_page(&parts.headers)?;
        }
        let client = parts.extensions.get::<Client>().expect("the request log has noted the client");
        let user_agent = parts.headers.get(header::USER_AGENT).and_then(|name| name.to_str().ok());
        Ok(Self(Device { address: client.address, user_agent: user_agent.map(str::to_owned) }))
    }
}

/// Whoever has the metrics token, or an instance admin.
pub struct Monitor;

impl FromRequestParts<Service> for Monitor {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, service: &Service) -> Result<Self> {
        if !bearer(&parts.headers).is_ok_and(|token| service.is_metrics_token(&token)) {
            InstanceAdmin::from_request_parts(parts, service).await?;
        }
        Ok(Self)
    }
}

pub struct ClusterWorker(pub Worker);

impl FromRequestParts<Service> for ClusterWorker {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, service: &Service) -> Result<Self> {
        let header = |name: &str| parts.headers.get(name).and_then(|value| value.to_str().ok());
        let id = header(WORKER_HEADER).unwrap_or_default();
        let protocol = header(version::HEADER).map_or(version::FIRST, |text| text.parse().unwrap_or(0));
        let worker = service.database.authenticate_worker(&bearer(&parts.headers)?, id).await?;
        service.database.require_compatible(&worker, protocol).await?;
        Ok(Self(worker))
    }
}
