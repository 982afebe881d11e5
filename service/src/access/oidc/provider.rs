//! The calls to the identity provider, and the checks on what it answers.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation, jwk::Jwk};
use reqwest::RequestBuilder;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tunery_protocol::secret::Secret;
use url::{Url, form_urlencoded};

use super::{Flow, OidcSettings, accounts::Account, failed};
use crate::{Error, RefusalKind, Result};

const PATIENCE: Duration = Duration::from_secs(15);
const METADATA_LIFETIME: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
pub(super) struct Metadata {
    issuer: String,
    pub authorization_endpoint: Url,
    token_endpoint: Url,
    jwks_uri: Url,
    userinfo_endpoint: Option<Url>,
    token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

/// Asked for on the first sign-in, so that the service starts while the provider is away.
#[derive(Default)]
pub(in crate::access) struct Discovery(Mutex<Option<(Instant, Arc<Metadata>)>>);

impl Discovery {
    pub(super) async fn metadata(&self, http: &reqwest::Client, issuer: &str) -> Result<Arc<Metadata>> {
        let known = self.0.lock().unwrap().clone();
        if let Some((_, metadata)) = known.filter(|(since, _)| since.elapsed() < METADATA_LIFETIME) {
            return Ok(metadata);
        }
        let address = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
        let metadata: Metadata = ask(http.get(address)).await?;
        if metadata.issuer != issuer {
            return Err(faulty(format!(
                "it calls itself {}, and TUNERY_OIDC_ISSUER must say the same",
                metadata.issuer
            )));
        }
        let endpoints =
            [Some(&metadata.token_endpoint), Some(&metadata.jwks_uri), metadata.userinfo_endpoint.as_ref()];
        if issuer.starts_with("https:") && endpoints.iter().flatten().any(|url| url.scheme() != "https") {
            return Err(faulty("it names an endpoint without TLS"));
        }
        let metadata = Arc::new(metadata);
        *self.0.lock().unwrap() = Some((Instant::now(), metadata.clone()));
        Ok(metadata)
    }
}

pub(super) struct Provider<'a> {
    pub http: &'a reqwest::Client,
    pub settings: &'a OidcSettings,
    pub metadata: Arc<Metadata>,
    pub redirect_uri: String,
}

#[derive(Deserialize)]
struct Tokens {
    id_token: Secret,
    access_token: Secret,
}

#[derive(Deserialize)]
struct IdClaims {
    nonce: Option<Secret>,
    azp: Option<String>,
    #[serde(flatten)]
    account: Account,
}

/// Read one by one, so that a kind of key that we do not know spoils no other.
#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

impl Provider<'_> {
    pub async fn redeem(&self, code: &Secret, flow: &Flow) -> Result<Account> {
        let tokens: Tokens = ask(self.token_request(code, &flow.verifier)).await?;
        let IdClaims { nonce, azp, account } = self.verify(&tokens.id_token).await?;
        if nonce.as_ref() != Some(&flow.nonce) || azp.is_some_and(|party| party != self.settings.client_id) {
            return Err(failed("the ID token was made for another sign-in"));
        }
        match &self.metadata.userinfo_endpoint {
            Some(endpoint) if account.email.is_none() || account.email_verified.is_none() => {
                let told: Account =
                    ask(self.http.get(endpoint.clone()).bearer_auth(tokens.access_token.expose())).await?;
                if told.sub != account.sub {
                    return Err(faulty("its user information is of another person than its ID token"));
                }
                Ok(if told.email.is_some() { told } else { account })
            }
            _ => Ok(account),
        }
    }

    fn token_request(&self, code: &Secret, verifier: &Secret) -> RequestBuilder {
        let OidcSettings { client_id, client_secret, .. } = self.settings;
        let mut request = self.http.post(self.metadata.token_endpoint.clone());
        let mut form = vec![
            ("grant_type", "authorization_code"),
            ("code", code.expose()),
            ("code_verifier", verifier.expose()),
            ("redirect_uri", &self.redirect_uri),
        ];
        let methods = self.metadata.token_endpoint_auth_methods_supported.as_ref();
        match client_secret {
            Some(secret)
                if methods.is_none_or(|methods| methods.iter().any(|name| name == "client_secret_basic")) =>
            {
                let encoded =
                    |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
                request = request.basic_auth(encoded(client_id), Some(encoded(secret.expose())));
            }
            Some(secret) => {
                form.extend([("client_id", client_id.as_str()), ("client_secret", secret.expose())])
            }
            None => form.push(("client_id", client_id)),
        }
        request.form(&form)
    }

    /// The keys are fetched for each sign-in, so a new one works at once and a withdrawn one does not.
    async fn verify(&self, id_token: &Secret) -> Result<IdClaims> {
        let invalid = |error| faulty(format!("its ID token is not valid ({error})"));
        let header = jsonwebtoken::decode_header(id_token.expose()).map_err(invalid)?;
        if header.alg.family() == AlgorithmFamily::Hmac {
            return Err(faulty("it signs ID tokens with a shared secret, and should use RS256 or ES256"));
        }
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[&self.settings.issuer]);
        validation.set_audience(&[&self.settings.client_id]);
        validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
        validation.validate_nbf = true;
        let KeySet { keys } = ask(self.http.get(self.metadata.jwks_uri.clone())).await?;
        let keys = keys
            .into_iter()
            .filter(|key| key["use"] != "enc")
            .filter_map(|key| serde_json::from_value::<Jwk>(key).ok());
        let mut failure = faulty("it does not publish the key that signed its ID token");
        for key in keys.filter(|key| header.kid.is_none() || key.common.key_id == header.kid) {
            match DecodingKey::from_jwk(&key)
                .and_then(|key| jsonwebtoken::decode(id_token.expose(), &key, &validation))
            {
                Ok(token) => return Ok(token.claims),
                Err(error) => failure = invalid(error),
            }
        }
        Err(failure)
    }
}

async fn ask<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    let broken = |error: reqwest::Error| faulty(format!("{:#}", anyhow::Error::from(error.without_url())));
    let response = request.timeout(PATIENCE).send().await.map_err(broken)?;
    let status = response.status();
    if status.is_success() {
        return response.json().await.map_err(broken);
    }
    let body: Value = response.json().await.unwrap_or_default();
    Err(match body["error"].as_str() {
        Some("invalid_grant") => failed("the provider did not accept the code"),
        said => faulty(format!("it answered {status} {:.100}", said.unwrap_or_default()).trim_end()),
    })
}

fn faulty(cause: impl std::fmt::Display) -> Error {
    let message =
        format!("The identity provider failed: {cause}. Try again; if it persists, tell the operator.");
    Error::refused(RefusalKind::Upstream, "provider_failed", message)
}
