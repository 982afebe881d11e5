//! Where a request carries its credentials and names its project. The API and the portal read both alike.

use reqwest::{
    Method,
    header::{AUTHORIZATION, HeaderMap},
};
use tunery_protocol::secret::Secret;

use super::{AccessSettings, browser::Cookie, caller::unauthenticated};
use crate::{Error, Result};

pub fn bearer(headers: &HeaderMap) -> Result<Secret> {
    let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    match credentials {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case("bearer") => Ok(key.trim().to_owned().into()),
        _ => Err(unauthenticated(
            "missing_api_key",
            "No API key was sent. Add the header `Authorization: Bearer <key>`.",
        )),
    }
}

impl AccessSettings {
    /// The bearer token, or else a browser's cookie.
    pub fn token(&self, method: &Method, headers: &HeaderMap) -> Result<Secret> {
        let is_bare = !headers.contains_key(AUTHORIZATION);
        match is_bare.then(|| self.read_cookie(headers, Cookie::Access)).flatten() {
            Some(token) if method.is_safe() => Ok(token),
            Some(token) => self.require_own_page(headers).map(|()| token),
            None => bearer(headers),
        }
    }
}

/// The header `OpenAI-Project`, or `in_project` in the query, since links and pictures can send no header.
pub fn chosen_project<'a>(headers: &'a HeaderMap, query: Option<&'a str>) -> Result<Option<&'a str>> {
    let name = match headers.get("openai-project") {
        Some(value) => value
            .to_str()
            .map_err(|_| Error::invalid_value("OpenAI-Project", "give a project's id or name"))?,
        None => (query.unwrap_or_default().split('&'))
            .find_map(|pair| pair.strip_prefix("in_project="))
            .unwrap_or_default(),
    };
    // OpenAI's own ids begin with `proj_`, and linger in the settings of programs that have moved here.
    let is_openai_id = name.strip_prefix("proj_").is_some_and(|id| id.len() == 24);
    Ok((!name.is_empty() && !is_openai_id).then_some(name))
}
