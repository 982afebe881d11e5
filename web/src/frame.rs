//! What surrounds every page, and the headers that it is sent with.

use askama::Template;
use axum::{
    http::header,
    response::{Html, IntoResponse, Response},
};
use tunery_service::access::ProjectName;

use crate::failure::Result;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; \
                      connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

pub fn render(page: impl Template) -> Result<Response> {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, Html(page.render().map_err(anyhow::Error::from)?)).into_response())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Section {
    Home,
    Datasets,
    Jobs,
    Models,
    Playground,
    Clusters,
    Settings,
}

const NAVIGATION: [(Section, &str, &str); 7] = [
    (Section::Home, "/", "Home"),
    (Section::Datasets, "/datasets", "Datasets"),
    (Section::Jobs, "/jobs", "Jobs"),
    (Section::Models, "/models", "Models"),
    (Section::Playground, "/playground", "Playground"),
    (Section::Clusters, "/clusters", "Clusters"),
    (Section::Settings, "/settings", "Settings"),
];

/// Every page that extends `base.html` has one, as `frame`.
pub struct Frame {
    pub title: String,
    pub section: Section,
    pub project: ProjectName,
    pub projects: Vec<ProjectName>,
    pub project_cookie: String,
    /// The address of the user who is signed in. A key has none.
    pub email: Option<String>,
    /// A member's role or more.
    pub can_change: bool,
    pub is_owner: bool,
    pub is_admin: bool,
}

impl Frame {
    pub fn navigation(&self) -> impl Iterator<Item = (Section, &'static str, &'static str)> {
        NAVIGATION.into_iter().filter(|(section, ..)| self.can_change || *section != Section::Playground)
    }

    /// Where a change of project leads: what this page shows belongs to the old one.
    pub fn section_address(&self) -> &'static str {
        let listed = NAVIGATION.iter().find(|(section, ..)| *section == self.section);
        listed.filter(|_| self.section != Section::Playground).map_or("/", |(_, address, _)| address)
    }

    /// A `/v1` path, for an `href` or a `src`.
    pub fn in_project(&self, path: impl AsRef<str>) -> String {
        let path = path.as_ref();
        format!("{path}{}in_project={}", if path.contains('?') { '&' } else { '?' }, self.project.id)
    }
}
