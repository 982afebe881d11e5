//! Backups: the database at one instant, and every object that it then used. See `docs/backup.md`.
//!
//! Tables are found in the catalogue, so a new one is included unasked. They are restored into the schema that
//! they came from, which this build's own migrations make and then carry forward.

mod create;
mod manifest;
mod recovery;
mod restore;
mod tables;

use anyhow::{Context, anyhow, ensure};
use futures::{StreamExt, TryStreamExt};
use sqlx::{Connection, PgConnection};
use tunery_protocol::secret::Secret;

use self::manifest::{Entry, MANIFEST, Manifest};
pub use self::{
    create::{Sealing, create},
    manifest::Summary,
    recovery::Purpose,
    restore::Restored,
};
use crate::{
    ByteStream, Error, StorageSettings,
    storage::{self, Storage},
};

const COPIES_AT_ONCE: usize = 4;

/// While a backup holds this lock, no object is removed.
const KEEP_OBJECTS: &str = "tunery backup keeps objects";

pub(crate) async fn is_under_way(db: &mut PgConnection) -> sqlx::Result<bool> {
    let look = sqlx::query_scalar("SELECT NOT pg_try_advisory_xact_lock_shared(hashtext($1))");
    look.bind(KEEP_OBJECTS).fetch_one(db).await
}

/// A connection that may take its time, and keeps other backups and restores away for as long as it lives.
async fn connect(url: &Secret) -> anyhow::Result<PgConnection> {
    let mut db = PgConnection::connect(url.expose()).await.context(crate::CANNOT_CONNECT)?;
    let patience = "SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN ('statement_timeout',
        'lock_timeout', 'transaction_timeout', 'idle_session_timeout', 'idle_in_transaction_session_timeout')";
    sqlx::query(patience).execute(&mut db).await?;
    let lock = sqlx::query_scalar("SELECT pg_try_advisory_lock(hashtext('tunery backup or restore'))");
    let is_alone: bool = lock.fetch_one(&mut db).await?;
    ensure!(is_alone, "another backup or restore is using this database; wait for it to end");
    Ok(db)
}

/// One that is complete, and that this build understands.
pub struct Backup {
    store: Storage,
    manifest: Manifest,
}

impl Backup {
    /// Writes nothing.
    pub async fn open(place: &StorageSettings) -> anyhow::Result<Self> {
        let store = storage::connect(&place.url, place.instance_credentials)?;
        let manifest = Manifest::read(&store).await?.with_context(|| {
            format!("{} has no {MANIFEST}: it is not a backup, or one that never finished", place.url)
        })?;
        Ok(Self { store, manifest })
    }

    pub fn summary(&self) -> &Summary {
        &self.manifest.summary
    }

    /// The key that seals its secrets, if that was included.
    pub async fn secret_key(&self) -> anyhow::Result<Option<Secret>> {
        let Some(entry) = &self.manifest.secret_key else { return Ok(None) };
        Ok(Some(String::from_utf8(self.read_whole(entry).await?)?.into()))
    }

    /// Whether it is known to hold secrets that this key does not open.
    pub fn needs_other_key(&self, key: Option<&Secret>) -> bool {
        self.manifest
            .sealed_under
            .as_ref()
            .is_some_and(|needed| key.map(manifest::fingerprint).as_ref() != Some(needed))
    }

    /// Reads every byte.
    pub async fn verify(&self) -> anyhow::Result<()> {
        self.verify_database().await?;
        for list in &self.manifest.object_lists {
            let objects = futures::stream::iter(self.objects_in(list).await?).map(Ok);
            let verify = |object: Entry| async move { self.verify_file(&object.in_backup()).await };
            objects.try_for_each_concurrent(COPIES_AT_ONCE, verify).await?;
        }
        Ok(())
    }

    async fn verify_database(&self) -> anyhow::Result<()> {
        for file in self.manifest.files() {
            self.verify_file(file).await?;
        }
        Ok(())
    }

    async fn verify_file(&self, file: &Entry) -> anyhow::Result<()> {
        self.read(file).await?.map_ok(drop).try_collect().await.map_err(|error| blame(file, error))
    }

    async fn objects_in(&self, list: &Entry) -> anyhow::Result<Vec<Entry>> {
        Ok(serde_json::from_slice(&self.read_whole(list).await?)?)
    }

    async fn read_whole(&self, file: &Entry) -> anyhow::Result<Vec<u8>> {
        self.read(file).await?.map_ok(Vec::from).try_concat().await.map_err(|error| blame(file, error))
    }

    async fn read(&self, file: &Entry) -> anyhow::Result<ByteStream> {
        self.store.read_verified(&file.key, &file.content).await.map_err(|error| blame(file, error))
    }
}

fn blame(file: &Entry, error: Error) -> anyhow::Error {
    match error {
        Error::Refused(_) => {
            anyhow!("the backup is damaged: {} is missing, or differs from its hash", file.key)
        }
        Error::Internal(error) => error.context(format!("failed at the backup's {}", file.key)),
    }
}
