//! The portal: server-rendered pages. So far, the page that greets a visitor.

use askama::Template;
use axum::{
    Router,
    http::{StatusCode, header},
    response::{Html, IntoResponse},
    routing::get,
};

const POLICY: &str = "default-src 'none'; style-src 'self'; base-uri 'none'; frame-ancestors 'none'";

pub fn router() -> Router {
    let style = ([(header::CONTENT_TYPE, "text/css")], include_str!("../static/style.css"));
    Router::new().route("/", get(home)).route("/static/style.css", get(style))
}

#[derive(Template)]
#[template(path = "home.html")]
struct Home {
    version: &'static str,
}

async fn home() -> Result<impl IntoResponse, StatusCode> {
    let page = Home { version: env!("CARGO_PKG_VERSION") }
        .render()
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(page)))
}
