//! A session's cookies, and the rule against cross-site requests. The API and the portal share both.

use chrono::Utc;
use reqwest::header::{self, HeaderMap, HeaderValue};
use tunery_protocol::secret::Secret;
use url::Url;

use super::{AccessSettings, caller::forbidden, sessions::SessionTokens};
use crate::Result;

#[derive(Clone, Copy)]
pub enum Cookie {
    Access,
    Refresh,
    OidcFlow,
    /// The project that the portal last showed. Its scripts set it, and it grants nothing.
    Project,
}

/// Whether a person has gone to this address, as against a program or a script.
pub fn wants_page(headers: &HeaderMap) -> bool {
    headers.get(header::ACCEPT).is_some_and(|kinds| kinds.as_bytes().starts_with(b"text/html"))
}

impl AccessSettings {
    pub fn read_cookie(&self, headers: &HeaderMap, cookie: Cookie) -> Option<Secret> {
        let start = format!("{}=", self.cookie_name(cookie));
        let pairs = headers
            .get_all(header::COOKIE)
            .into_iter()
            .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        // Another program's cookie on this host need not be text.
        let value = pairs
            .filter_map(|pair| str::from_utf8(pair).ok())
            .find_map(|pair| pair.trim().strip_prefix(&start))?;
        Some(value.to_owned().into())
    }

    /// `Lax`, so that a link from elsewhere finds its reader signed in.
    pub fn set_cookie(&self, headers: &mut HeaderMap, cookie: Cookie, value: &Secret, seconds: u64) {
        let (name, secure) = (self.cookie_name(cookie), if self.is_https() { "; Secure" } else { "" });
        let line =
            format!("{name}={}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax{secure}", value.expose());
        headers.append(header::SET_COOKIE, HeaderValue::from_str(&line).expect("tokens are ASCII"));
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    }

    pub fn clear_cookies(&self, headers: &mut HeaderMap, cookies: &[Cookie]) {
        cookies.iter().for_each(|&cookie| self.set_cookie(headers, cookie, &String::new().into(), 0));
    }

    /// Both last as long as the session, so that an expired access token is told apart from none.
    pub fn session_cookies(&self, session: Option<&SessionTokens>) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(session) = session {
            let seconds = (session.expires_at.0 - Utc::now()).num_seconds().max(0) as u64;
            self.set_cookie(&mut headers, Cookie::Access, &session.access_token, seconds);
            self.set_cookie(&mut headers, Cookie::Refresh, &session.refresh_token, seconds);
        }
        headers
    }

    /// `None` if `path` would lead to another site.
    pub fn own_address(&self, path: &str) -> Option<Url> {
        let home = &self.public_url;
        let is_own = |url: &Url| url.as_str().starts_with(home.as_str()) && !url.path().starts_with("//");
        home.join(path).ok().filter(|url| is_own(url) && url.as_str().len() <= 1024)
    }

    /// For a change that a cookie allows. `SameSite` alone would trust every other host and port of a campus.
    pub fn require_own_page(&self, headers: &HeaderMap) -> Result<()> {
        if self.is_from_own_page(headers) == Some(true) { Ok(()) } else { Err(self.cross_site()) }
    }

    /// For signing in, which a program may also do.
    pub fn refuse_foreign_page(&self, headers: &HeaderMap) -> Result<()> {
        if self.is_from_own_page(headers) == Some(false) { Err(self.cross_site()) } else { Ok(()) }
    }

    /// `None` where no browser has said. Over plain HTTP, they send only `Origin`.
    fn is_from_own_page(&self, headers: &HeaderMap) -> Option<bool> {
        if let Some(site) = headers.get("sec-fetch-site") {
            return Some(site == "same-origin");
        }
        let origin = headers.get(header::ORIGIN)?.as_bytes();
        let host = headers.get(header::HOST).filter(|_| !self.is_https()).map(HeaderValue::as_bytes);
        let is_host = host.is_some() && origin.strip_prefix(b"http://") == host;
        Some(is_host || origin == self.public_url.origin().ascii_serialization().as_bytes())
    }

    fn cross_site(&self) -> crate::Error {
        let message = format!(
            "This request does not come from a page of {}. A program should send `Authorization: Bearer <key>`.",
            self.public_url
        );
        forbidden("cross_site_request", message)
    }

    /// With the prefix, no other host of the domain can plant one.
    pub fn cookie_name(&self, cookie: Cookie) -> String {
        let name = match cookie {
            Cookie::Access => "access",
            Cookie::Refresh => "refresh",
            Cookie::OidcFlow => "oidc",
            Cookie::Project => "project",
        };
        format!("{}tunery_{name}", if self.is_https() { "__Host-" } else { "" })
    }

    fn is_https(&self) -> bool {
        self.public_url.scheme() == "https"
    }
}
