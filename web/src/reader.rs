//! Who is looking at a page, and in which project.

use axum::{
    extract::{FromRequestParts, RawPathParams},
    http::{header, request::Parts},
    response::{IntoResponse, Response},
};
use tunery_service::{
    Error, RefusalKind, Service,
    access::{Caller, ProjectName, Role, browser::Cookie, request::chosen_project},
    limits::rates::Lane,
};

use crate::{
    failure::Failure,
    frame::{Frame, Section},
    pages::sign_in,
};

/// At least a viewer.
pub struct Reader {
    pub service: Service,
    pub caller: Caller,
    pub project: ProjectName,
    projects: Vec<ProjectName>,
    email: Option<String>,
}

impl Reader {
    pub fn frame(&self, section: Section, title: impl Into<String>) -> Frame {
        Frame {
            title: title.into(),
            section,
            project: self.project.clone(),
            projects: self.projects.clone(),
            project_cookie: self.service.settings.access.cookie_name(Cookie::Project),
            email: self.email.clone(),
            can_change: self.caller.role >= Role::Member,
            is_owner: self.caller.role >= Role::Owner,
            is_admin: self.caller.instance_admin,
        }
    }

    async fn admit(parts: &mut Parts, service: &Service) -> Result<Self, Error> {
        let caller = find_caller(parts, service).await?;
        tracing::Span::current().record("key", &caller.key_id);
        service.admit_request(&caller, Lane::Api).await?;
        let projects = service.database.project_names(&caller).await?;
        let project = projects.iter().find(|project| project.id == caller.project_id).cloned();
        let project =
            project.ok_or_else(|| Error::not_found("project_not_found", "The project has been deleted."))?;
        let email = match caller.user_id.as_ref().filter(|_| caller.is_session) {
            Some(user_id) => Some(service.database.find_user(user_id).await?.email),
            None => None,
        };
        Ok(Self { service: service.clone(), caller, project, projects, email })
    }
}

/// The project is the one that is asked for; else the one that holds what the address names, so that any link
/// works; else the one last shown.
async fn find_caller(parts: &mut Parts, service: &Service) -> Result<Caller, Error> {
    let params = RawPathParams::from_request_parts(parts, service).await.ok();
    let site = &service.settings.access;
    let token = site.token(&parts.method, &parts.headers)?;
    if let Some(project) = chosen_project(&parts.headers, parts.uri.query())? {
        return service.authenticate(&token, Some(project)).await;
    }
    let holder = match params.as_ref().and_then(|params| params.iter().next()) {
        Some((_, id)) => service.database.project_holding(id).await?,
        None => None,
    };
    let last = site.read_cookie(&parts.headers, Cookie::Project).map(|project| project.expose().to_owned());
    for project in [holder, last].into_iter().flatten() {
        match service.authenticate(&token, Some(&project)).await {
            Err(Error::Refused(refusal)) if refusal.kind == RefusalKind::NotFound => {}
            found => return found,
        }
    }
    service.authenticate(&token, None).await
}

impl FromRequestParts<Service> for Reader {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, service: &Service) -> Result<Self, Response> {
        Self::admit(parts, service).await.map_err(|error| match error {
            Error::Refused(refusal)
                if refusal.kind == RefusalKind::Unauthenticated
                    && !parts.headers.contains_key(header::AUTHORIZATION) =>
            {
                sign_in::first(&parts.uri)
            }
            error => Failure::from(error).into_response(),
        })
    }
}
