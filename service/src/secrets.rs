//! Project secrets: encrypted at rest, usable by the service, never returned.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::FromRow;
use tunery_protocol::secret::Secret;
use utoipa::ToSchema;

use crate::{
    Error, Result, Service,
    access::Caller,
    audit::{self, Target},
    text,
    wire::{Deleted, Page, PageQuery, Timestamp, new_id, object_tag},
};

object_tag!(SecretTag = "secret");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct ProjectSecret {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: SecretTag,
    pub name: String,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSecret {
    pub name: String,
    pub value: Secret,
}

impl Service {
    /// Creates the secret, or replaces the value of the one with this name.
    pub async fn put_secret(&self, caller: &Caller, new: &NewSecret) -> Result<ProjectSecret> {
        text::check_name("name", &new.name)?;
        text::check_length("value", new.value.expose(), 65_536)?;
        let mut ciphertext = new.value.expose().as_bytes().to_vec();
        let nonce =
            (self.cipher()?.seal_in_place_append_tag(place(&caller.project_id, &new.name), &mut ciphertext))
                .map_err(|_| anyhow::anyhow!("encryption failed"))?;
        let mut tx = self.db().begin().await?;
        let secret: ProjectSecret = sqlx::query_as(
            "INSERT INTO secrets (id, project_id, name, sealed) VALUES ($1, $2, $3, $4)
             ON CONFLICT (project_id, name) DO UPDATE SET sealed = $4, updated_at = now() RETURNING *",
        )
        .bind(new_id("secret-"))
        .bind(&caller.project_id)
        .bind(&new.name)
        .bind([nonce.as_ref().as_slice(), &ciphertext].concat())
        .fetch_one(&mut *tx)
        .await?;
        let target = Target::in_project(&caller.project_id, &secret.id);
        audit::record(&mut *tx, caller, "secret.set", target, json!({"name": secret.name})).await?;
        tx.commit().await?;
        Ok(secret)
    }

    pub async fn list_secrets(&self, caller: &Caller, query: &PageQuery) -> Result<Page<ProjectSecret>> {
        let rows = query.rows(100)?;
        let secrets = sqlx::query_as(
            "SELECT * FROM secrets WHERE project_id = $1 AND ($2::text IS NULL OR id < $2) ORDER BY id DESC LIMIT $3",
        )
        .bind(&caller.project_id)
        .bind(&query.after)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(secrets, rows, |secret: &ProjectSecret| secret.id.clone()))
    }

    pub async fn delete_secret(&self, caller: &Caller, id_or_name: &str) -> Result<Deleted> {
        let mut tx = self.db().begin().await?;
        let (id, name): (String, String) = sqlx::query_as(
            "DELETE FROM secrets WHERE project_id = $1 AND $2 IN (id, name) RETURNING id, name",
        )
        .bind(&caller.project_id)
        .bind(id_or_name)
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| no_such_secret(id_or_name))?;
        let target = Target::in_project(&caller.project_id, &id);
        audit::record(&mut *tx, caller, "secret.deleted", target, json!({"name": name})).await?;
        tx.commit().await?;
        Ok(Deleted::new("secret", &id))
    }

    pub(crate) async fn reveal_secret(&self, project_id: &str, name: &str) -> Result<Secret> {
        let mut sealed: Vec<u8> =
            sqlx::query_scalar("SELECT sealed FROM secrets WHERE project_id = $1 AND name = $2")
                .bind(project_id)
                .bind(name)
                .fetch_optional(self.db())
                .await?
                .ok_or_else(|| no_such_secret(name).about("secret"))?;
        let cipher = self.cipher()?;
        let opened = sealed.split_first_chunk_mut::<NONCE_LEN>().and_then(|(nonce, ciphertext)| {
            cipher
                .open_in_place(Nonce::assume_unique_for_key(*nonce), place(project_id, name), ciphertext)
                .ok()
        });
        let value = opened.ok_or_else(|| {
            let message =
                format!("The secret {name} was stored under another TUNERY_SECRET_KEY. Set it again.");
            Error::conflict("secret_unreadable", message)
        })?;
        Ok(String::from_utf8_lossy(value).into_owned().into())
    }

    fn cipher(&self) -> Result<RandomizedNonceKey> {
        let key = self.settings.secret_key.as_ref().ok_or_else(|| {
            Error::conflict("secrets_disabled", "Secrets are off. Ask the operator to set TUNERY_SECRET_KEY.")
        })?;
        let key = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, key.expose().as_bytes());
        Ok(RandomizedNonceKey::new(&AES_256_GCM, key.as_ref())
            .expect("a SHA-256 is as long as an AES-256 key"))
    }
}

/// Binds a ciphertext to its row, so that it cannot be moved to another project or name.
fn place(project_id: &str, name: &str) -> Aad<String> {
    Aad::from(format!("{project_id}/{name}"))
}

fn no_such_secret(name: &str) -> Error {
    Error::not_found(
        "secret_not_found",
        format!("No secret {name} in this project. GET /v1/secrets lists them."),
    )
}
