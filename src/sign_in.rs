//! The settings of signing in.

use std::{net::SocketAddr, time::Duration};

use clap::{ArgAction, Args};
use tunery_protocol::secret::Secret;
use tunery_service::access::{
    AccessSettings,
    oidc::{Admission, OidcSettings},
};
use url::{Host, Url};

#[derive(Args)]
#[command(next_help_heading = "Signing in")]
pub struct SignInOptions {
    /// Where browsers reach the service, as https://HOST. By default, where it listens.
    #[arg(long, env = "TUNERY_PUBLIC_URL", value_parser = public_url)]
    public_url: Option<Url>,
    /// How long a sign-in lasts.
    #[arg(long, env = "TUNERY_SESSION_SECONDS", default_value_t = 604_800, value_parser = 1..=31_536_000)]
    session_seconds: i64,
    /// How long each of a session's access tokens lasts.
    #[arg(long, env = "TUNERY_ACCESS_TOKEN_SECONDS", default_value_t = 900, value_parser = 1..=86_400)]
    access_token_seconds: i64,
    /// `false` leaves the identity provider as the only way in.
    #[arg(long, env = "TUNERY_PASSWORDS", default_value_t = true, action = ArgAction::Set)]
    passwords: bool,
    /// An OpenID Connect provider.
    #[arg(long, env = "TUNERY_OIDC_ISSUER", value_parser = issuer, requires = "oidc_client_id")]
    oidc_issuer: Option<String>,
    #[arg(long, env = "TUNERY_OIDC_CLIENT_ID", requires = "oidc_issuer")]
    oidc_client_id: Option<String>,
    /// Left out for a public client.
    #[arg(long, env = "TUNERY_OIDC_CLIENT_SECRET", hide_env_values = true)]
    oidc_client_secret: Option<Secret>,
    /// Who gets an account by signing in there: `invited`, `anyone`, or domains such as @example.org.
    #[arg(long, env = "TUNERY_OIDC_ACCOUNTS", default_value = "invited")]
    oidc_accounts: Admission,
    /// For a provider that sends no `email_verified`, and whose users cannot choose their addresses.
    #[arg(long, env = "TUNERY_OIDC_TRUST_EMAIL")]
    oidc_trust_email: bool,
}

impl SignInOptions {
    pub fn settings(&self, listen: SocketAddr, tls: bool) -> anyhow::Result<AccessSettings> {
        let oidc = self.oidc_issuer.clone().zip(self.oidc_client_id.clone()).map(|(issuer, client_id)| {
            OidcSettings {
                issuer,
                client_id,
                client_secret: self.oidc_client_secret.clone().filter(|secret| !secret.expose().is_empty()),
                admission: self.oidc_accounts.clone(),
                trust_email: self.oidc_trust_email,
            }
        });
        anyhow::ensure!(self.passwords || oidc.is_some(), "TUNERY_PASSWORDS=false needs TUNERY_OIDC_ISSUER");
        let scheme = if tls { "https" } else { "http" };
        let public_url = match &self.public_url {
            Some(url) => url.clone(),
            None if listen.ip().is_unspecified() => {
                format!("{scheme}://{}:{}", nix::unistd::gethostname()?.display(), listen.port()).parse()?
            }
            None => format!("{scheme}://{}", SocketAddr::new(listen.ip(), listen.port())).parse()?,
        };
        Ok(AccessSettings {
            public_url,
            session_lifetime: Duration::from_secs(self.session_seconds as u64),
            access_token_lifetime: Duration::from_secs(self.access_token_seconds as u64),
            passwords: self.passwords,
            oidc,
        })
    }
}

fn public_url(text: &str) -> Result<Url, &'static str> {
    let is_bare = |url: &Url| url.as_str() == format!("{}/", url.origin().ascii_serialization());
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https") && is_bare(url));
    url.ok_or("give https://HOST or https://HOST:PORT, without a path")
}

/// Kept as it is typed, since tokens must name it to the letter.
fn issuer(text: &str) -> Result<String, &'static str> {
    let is_local = |url: &Url| match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    };
    let url = Url::parse(text)
        .ok()
        .filter(|url| url.scheme() == "https" || url.scheme() == "http" && is_local(url));
    url.map(|_| text.to_owned()).ok_or("give an address that starts with https://")
}
