//! What a backup holds. Later builds must go on reading every format that has been written.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tunery_protocol::{
    content::{Content, Sha256},
    secret::Secret,
};

use super::tables::Table;
use crate::{
    schema::{self, Applied, RELEASE},
    storage::Storage,
};

pub const MANIFEST: &str = "manifest.json";
/// The folder that mirrors object storage.
pub const OBJECTS: &str = "objects";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub id: String,
    pub summary: Summary,
    pub migrations: Vec<Applied>,
    /// The folder with the tables and the lists. The next backup takes the other, and leaves this one whole.
    pub folder: String,
    pub tables: Vec<TableFile>,
    pub sequences: BTreeMap<String, i64>,
    /// Each holds an array of [`Entry`], by their keys in object storage.
    pub object_lists: Vec<Entry>,
    /// The key's [`fingerprint`], if anything is sealed and the backup was told the key.
    pub sealed_under: Option<Sha256>,
    pub secret_key: Option<Entry>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Summary {
    pub release: String,
    pub taken_at: DateTime<Utc>,
    pub rows: u64,
    pub objects: u64,
    pub object_bytes: u64,
    /// The objects that an earlier backup had not copied already.
    pub copied_objects: u64,
    /// Those that were missing or damaged in storage, and so are not in the backup.
    pub lost_objects: u64,
    pub has_secrets: bool,
}

#[derive(Serialize, Deserialize)]
pub struct TableFile {
    #[serde(flatten)]
    pub table: Table,
    pub rows: u64,
    pub file: Entry,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub key: String,
    #[serde(flatten)]
    pub content: Content,
}

impl Entry {
    /// Where a backup keeps this object.
    pub fn in_backup(&self) -> Self {
        Self { key: format!("{OBJECTS}/{}", self.key), content: self.content.clone() }
    }
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: u32,
    /// Of the text of `backup`.
    sha256: Sha256,
    backup: Box<RawValue>,
}

impl Manifest {
    pub async fn read(store: &Storage) -> anyhow::Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Heading {
            format: u32,
        }

        let Some(text) = store.read_small(MANIFEST).await? else { return Ok(None) };
        let damaged = || format!("the backup is damaged: {MANIFEST} is not as it was written");
        let Heading { format } = serde_json::from_slice(&text).with_context(damaged)?;
        ensure!(
            format <= FORMAT,
            "the backup is from a newer tuneryd: it has format {format}, and this one ({RELEASE}) reads up to \
             {FORMAT}. Use the release that made it, or a later one"
        );
        let Envelope { sha256, backup, .. } = serde_json::from_slice(&text).with_context(damaged)?;
        ensure!(Sha256::of(backup.get()) == sha256, damaged());
        let manifest: Self = serde_json::from_str(backup.get()).with_context(damaged)?;
        schema::require_known(
            &format!("the backup, made by {},", manifest.summary.release),
            &manifest.migrations,
        )?;
        Ok(Some(manifest))
    }

    pub async fn write(&self, store: &Storage) -> anyhow::Result<()> {
        let backup = RawValue::from_string(serde_json::to_string_pretty(self)?)?;
        let envelope = Envelope { format: FORMAT, sha256: Sha256::of(backup.get()), backup };
        store.write_small(MANIFEST, serde_json::to_vec(&envelope)?).await?;
        Ok(())
    }

    /// All but the objects.
    pub fn files(&self) -> impl Iterator<Item = &Entry> {
        self.tables.iter().map(|table| &table.file).chain(&self.object_lists).chain(&self.secret_key)
    }
}

/// Not the key's plain hash, which is the cipher's own key.
pub fn fingerprint(key: &Secret) -> Sha256 {
    Sha256::of(format!("fingerprint:{}", key.expose()))
}
