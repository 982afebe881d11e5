//! The one HTTP client for addresses that users give. It applies the rule to every hop.

pub(crate) mod dispatch;
pub mod rule;

use std::{net::IpAddr, sync::Arc, time::Duration};

use ipnet::IpNet;
use reqwest::{Method, RequestBuilder, Response, dns, header::LOCATION, redirect};
use tunery_protocol::secret::Secret;
use url::{Host, Url};

use crate::{Error, Result};

const MAX_REDIRECTS: usize = 10;
const LOOK_UP_PATIENCE: Duration = Duration::from_secs(3);

/// For transfers that may be long but must keep moving.
pub(crate) fn patient_client() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .user_agent(concat!("tunery/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(10))
        .read_timeout(Duration::from_secs(60))
}

pub(crate) struct Client {
    allowed: Arc<[IpNet]>,
    secure: reqwest::Client,
    plain: reqwest::Client,
}

/// Judges the addresses that the connection will use, so a second DNS answer cannot differ from the first.
#[derive(Clone)]
struct Guard {
    allowed: Arc<[IpNet]>,
    tls: bool,
}

#[derive(Clone, Debug, thiserror::Error)]
enum Blocked {
    #[error("it is not a public address; the operator can allow its range with TUNERY_OUTBOUND_ALLOW")]
    Private,
    #[error("plain HTTP is accepted only inside the ranges of TUNERY_OUTBOUND_ALLOW; use https://")]
    PlainHttp,
}

impl Guard {
    fn judge(&self, address: IpAddr) -> Result<(), Blocked> {
        if !rule::permits(address, &self.allowed) {
            Err(Blocked::Private)
        } else if !self.tls && !self.allowed.iter().any(|range| range.contains(&address.to_canonical())) {
            Err(Blocked::PlainHttp)
        } else {
            Ok(())
        }
    }
}

impl dns::Resolve for Guard {
    fn resolve(&self, name: dns::Name) -> dns::Resolving {
        let guard = self.clone();
        Box::pin(async move {
            let found: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            let usable: Vec<_> =
                found.iter().copied().filter(|socket| guard.judge(socket.ip()).is_ok()).collect();
            if let ([], Some(first)) = (usable.as_slice(), found.first()) {
                guard.judge(first.ip())?;
            }
            Ok(Box::new(usable.into_iter()) as dns::Addrs)
        })
    }
}

impl Client {
    pub fn new(allowed: Vec<IpNet>) -> reqwest::Result<Self> {
        let allowed: Arc<[IpNet]> = allowed.into();
        // A proxy would make the connection for us, to an address that we never see.
        let client = |tls| {
            let guard = Guard { allowed: allowed.clone(), tls };
            patient_client().no_proxy().redirect(redirect::Policy::none()).dns_resolver(guard).build()
        };
        Ok(Self { secure: client(true)?, plain: client(false)?, allowed })
    }

    /// All that can be told without a look-up. Literal addresses never reach the resolver.
    pub fn check(&self, url: &Url) -> Result<()> {
        if !matches!(url.scheme(), "http" | "https") || !url.username().is_empty() || url.password().is_some()
        {
            let message =
                "Give an https:// address without a user or password. A token belongs in a project secret.";
            return Err(Error::invalid("invalid_url", message));
        }
        let literal: IpAddr = match url.host() {
            Some(Host::Ipv4(address)) => address.into(),
            Some(Host::Ipv6(address)) => address.into(),
            _ => return Ok(()),
        };
        let guard = Guard { allowed: self.allowed.clone(), tls: url.scheme() == "https" };
        guard.judge(literal).map_err(|why| blocked(url, &why))
    }

    /// For an address that is kept for later. A name that does not resolve now is judged when it is connected to.
    pub async fn vet(&self, url: &Url) -> Result<()> {
        if url.as_str().len() > 2048 {
            return Err(Error::invalid("invalid_url", "Give an address of up to 2048 characters."));
        }
        self.check(url)?;
        let Some(Ok(name)) = url.domain().map(str::parse) else { return Ok(()) };
        let guard = Guard { allowed: self.allowed.clone(), tls: url.scheme() == "https" };
        match tokio::time::timeout(LOOK_UP_PATIENCE, dns::Resolve::resolve(&guard, name)).await {
            Ok(Err(error)) => error.downcast_ref().map_or(Ok(()), |why| Err(blocked(url, why))),
            _ => Ok(()),
        }
    }

    /// One that follows no redirect.
    pub fn request(&self, method: Method, url: &Url) -> Result<RequestBuilder> {
        self.check(url)?;
        Ok(if url.scheme() == "https" { &self.secure } else { &self.plain }.request(method, url.clone()))
    }

    /// Follows redirects itself. The token goes to the first origin only.
    pub async fn get(&self, first: &Url, token: Option<&Secret>) -> Result<Response> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.request(Method::GET, &url)?;
            if let Some(token) = token.filter(|_| url.origin() == first.origin()) {
                request = request.bearer_auth(token.expose());
            }
            let response = request.send().await.map_err(|error| unreachable(&url, error))?;
            let location = response.headers().get(LOCATION).and_then(|to| url.join(to.to_str().ok()?).ok());
            match location.filter(|_| response.status().is_redirection()) {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(Error::invalid(
            "download_failed",
            format!("{} redirects too often. Give the final address.", host(first)),
        ))
    }
}

/// Only the host is ever shown or logged: the rest of a URL may be a signature.
pub(crate) fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default()
}

fn blocked(url: &Url, why: &Blocked) -> Error {
    Error::invalid("address_not_allowed", format!("The service will not connect to {}: {why}.", host(url)))
}

pub(crate) fn unreachable(url: &Url, error: reqwest::Error) -> Error {
    failure(url, error, |cause| {
        let message =
            format!("The download from {} failed ({cause:#}). Check the address and try again.", host(url));
        Error::unavailable("download_failed", message)
    })
}

/// For a request that is no download.
pub(crate) fn unanswered(url: &Url, error: reqwest::Error) -> Error {
    failure(url, error, |cause| {
        let message = format!(
            "{} did not answer ({}). Check the address and the server.",
            host(url),
            cause.root_cause()
        );
        Error::conflict("no_answer", message)
    })
}

fn failure(url: &Url, error: reqwest::Error, otherwise: impl FnOnce(&anyhow::Error) -> Error) -> Error {
    let error = anyhow::Error::from(error.without_url());
    match error.chain().find_map(|cause| cause.downcast_ref()) {
        Some(why) => blocked(url, why),
        None => otherwise(&error),
    }
}

/// As much of the body as arrives, up to a limit. The rest is never read.
pub(crate) async fn beginning(mut response: Response, bytes: usize) -> String {
    let mut body = Vec::new();
    while body.len() < bytes
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend_from_slice(&chunk);
    }
    body.truncate(bytes);
    crate::text::storable(&String::from_utf8_lossy(&body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_for_the_operators_ranges_alone() {
        let guard = |tls| Guard { allowed: ["10.1.0.0/16".parse().unwrap()].into(), tls };
        let judge = |tls, address: &str| guard(tls).judge(address.parse().unwrap());
        assert!(judge(true, "1.1.1.1").is_ok() && judge(false, "10.1.0.1").is_ok());
        assert!(matches!(judge(false, "1.1.1.1"), Err(Blocked::PlainHttp)));
        assert!(matches!(judge(false, "10.2.0.1"), Err(Blocked::Private)));
    }
}
