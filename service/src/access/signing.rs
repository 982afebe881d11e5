//! The JWTs that this service signs for itself.

use std::time::Duration;

use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation, errors, get_current_timestamp};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tunery_protocol::secret::Secret;

/// Claims of one kind. The audience keeps a token from passing for another kind.
pub(super) trait Claims: Serialize + DeserializeOwned {
    const AUDIENCE: &'static str;
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    aud: String,
    exp: u64,
    #[serde(flatten)]
    claims: T,
}

pub(super) struct Signer(EncodingKey, DecodingKey);

impl Signer {
    pub fn new(key: &Secret) -> errors::Result<Self> {
        let key = key.expose().as_bytes();
        Ok(Self(EncodingKey::from_secret(key)?, DecodingKey::from_secret(key)?))
    }

    pub fn sign<T: Claims>(&self, claims: T, lifetime: Duration) -> anyhow::Result<Secret> {
        let envelope =
            Envelope { aud: T::AUDIENCE.into(), exp: get_current_timestamp() + lifetime.as_secs(), claims };
        Ok(jsonwebtoken::encode(&Header::new(Algorithm::HS256), &envelope, &self.0)?.into())
    }

    pub fn verify<T: Claims>(&self, token: &Secret) -> errors::Result<T> {
        let mut validation = Validation::new(Algorithm::HS256);
        validation.set_audience(&[T::AUDIENCE]);
        validation.leeway = 0;
        Ok(jsonwebtoken::decode::<Envelope<T>>(token.expose(), &self.1, &validation)?.claims.claims)
    }
}

pub(super) fn looks_like_jwt(token: &Secret) -> bool {
    token.expose().starts_with("eyJ") && token.expose().matches('.').count() == 2
}
