//! Signing in through an OpenID Connect provider: the authorization code flow, with PKCE.

mod accounts;
mod provider;

use std::time::Duration;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};
use tunery_protocol::{content::Sha256, secret::Secret};
use url::Url;
use utoipa::IntoParams;

pub use self::accounts::Admission;
pub(super) use self::provider::Discovery;
use self::provider::Provider;
use super::{
    caller::unauthenticated,
    sessions::{Device, Method, SignedIn},
    signing::Claims,
};
use crate::{Error, Result, Service, audit::Actor};

const CALLBACK: &str = "v1/auth/oidc/callback";
/// How long a person may take at the provider.
pub const FLOW_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct OidcSettings {
    /// As the provider itself spells it.
    pub issuer: String,
    pub client_id: String,
    pub client_secret: Option<Secret>,
    pub admission: Admission,
    /// Take addresses as verified unless the provider says that they are not.
    pub trust_email: bool,
}

/// A sign-in that is under way. It travels, signed, in a cookie of the browser that began it.
#[derive(Serialize, Deserialize)]
struct Flow {
    state: Secret,
    nonce: Secret,
    verifier: Secret,
    return_to: String,
}

impl Claims for Flow {
    const AUDIENCE: &'static str = "tunery-oidc-flow";
}

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Departure {
    /// The path on this site at which the browser ends up. `/` if absent.
    pub return_to: Option<String>,
}

/// What the provider sends the browser back with.
#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Callback {
    #[param(value_type = Option<String>)]
    code: Option<Secret>,
    state: Option<String>,
    iss: Option<String>,
    error: Option<String>,
}

impl Service {
    /// Where to send the browser, and what it must keep meanwhile.
    pub async fn begin_oidc(&self, departure: &Departure) -> Result<(Url, Secret)> {
        let return_to = self.settings.access.own_address(departure.return_to.as_deref().unwrap_or("/"));
        let return_to =
            return_to.ok_or_else(|| Error::invalid_value("return_to", "give a path on this site"))?;
        let provider = self.provider().await?;
        let [state, nonce, verifier] = [""; 3].map(Secret::generate);
        let challenge = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, verifier.expose().as_bytes());
        let mut url = provider.metadata.authorization_endpoint.clone();
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &provider.settings.client_id),
            ("redirect_uri", &provider.redirect_uri),
            ("scope", "openid email profile"),
            ("state", state.expose()),
            ("nonce", nonce.expose()),
            ("code_challenge", &URL_SAFE_NO_PAD.encode(challenge)),
            ("code_challenge_method", "S256"),
        ]);
        let flow = Flow { state, nonce, verifier, return_to: return_to.into() };
        Ok((url, self.access.signer.sign(flow, FLOW_LIFETIME)?))
    }

    /// Also gives the address that the browser wanted to return to.
    pub async fn finish_oidc(
        &self,
        flow: Option<Secret>,
        callback: Callback,
        device: &Device,
    ) -> Result<(SignedIn, String)> {
        let settings = self.oidc_settings()?;
        let is_ours =
            |flow: &Flow| callback.state.as_ref().map(Sha256::of) == Some(Sha256::of(flow.state.expose()));
        let flow =
            flow.and_then(|flow| self.access.signer.verify(&flow).ok()).filter(is_ours).ok_or_else(|| {
                failed(format!(
                    "it took too long, or did not begin in this browser at {}",
                    self.settings.access.public_url
                ))
            })?;
        if callback.iss.is_some_and(|issuer| issuer != settings.issuer) {
            return Err(failed("the answer comes from another provider"));
        }
        let said =
            || failed(format!("the provider said {:.100}", callback.error.as_deref().unwrap_or("nothing")));
        let account = self.provider().await?.redeem(&callback.code.ok_or_else(said)?, &flow).await?;
        let mut tx = self.database.begin_access_change(Actor::Operator).await?;
        let user_id = accounts::user_of(&mut tx, settings, account).await?;
        Ok((self.open_session(tx, &user_id, Method::Oidc, device).await?, flow.return_to))
    }

    fn oidc_settings(&self) -> Result<&OidcSettings> {
        self.settings.access.oidc.as_ref().ok_or_else(|| {
            Error::not_found(
                "oidc_not_configured",
                "There is no identity provider here. Sign in with a password.",
            )
        })
    }

    async fn provider(&self) -> Result<Provider<'_>> {
        let settings = self.oidc_settings()?;
        Ok(Provider {
            metadata: self.access.discovery.metadata(&self.http, &settings.issuer).await?,
            redirect_uri: format!("{}{CALLBACK}", self.settings.access.public_url),
            http: &self.http,
            settings,
        })
    }
}

fn failed(cause: impl std::fmt::Display) -> Error {
    unauthenticated(
        "sign_in_failed",
        format!("The sign-in failed: {cause}. Begin again at /v1/auth/oidc/start."),
    )
}
