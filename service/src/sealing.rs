//! Encryption at rest, under `TUNERY_SECRET_KEY`.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use tunery_protocol::secret::Secret;

use crate::{Error, Result, Service};

impl Service {
    /// The nonce, then the ciphertext. `place` binds it to its row, so that it cannot be moved to another.
    pub(crate) fn seal(&self, place: &str, value: &Secret) -> Result<Vec<u8>> {
        let mut ciphertext = value.expose().as_bytes().to_vec();
        let nonce = (self.cipher()?.seal_in_place_append_tag(Aad::from(place), &mut ciphertext))
            .map_err(|_| anyhow::anyhow!("encryption failed"))?;
        Ok([nonce.as_ref().as_slice(), &ciphertext].concat())
    }

    /// `None` for what was sealed under another key, or for another place.
    pub(crate) fn unseal(&self, place: &str, sealed: &[u8]) -> Result<Option<Secret>> {
        let (cipher, mut sealed) = (self.cipher()?, sealed.to_vec());
        let opened = sealed.split_first_chunk_mut::<NONCE_LEN>().and_then(|(nonce, ciphertext)| {
            cipher.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(place), ciphertext).ok()
        });
        Ok(opened.map(|value| String::from_utf8_lossy(value).into_owned().into()))
    }

    fn cipher(&self) -> Result<RandomizedNonceKey> {
        let key = self.settings.secret_key.as_ref().ok_or_else(|| {
            let message = "Secrets and webhooks are off. Ask the operator to set TUNERY_SECRET_KEY.";
            Error::conflict("secrets_disabled", message)
        })?;
        let key = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, key.expose().as_bytes());
        Ok(RandomizedNonceKey::new(&AES_256_GCM, key.as_ref())
            .expect("a SHA-256 is as long as an AES-256 key"))
    }
}
