//! Which database may remove objects from a store.
//!
//! A copy of the database names the same objects as the original, and would remove ones that the original still
//! needs. So the store holds a note of its owner. A dump that was loaded elsewhere has another `database`. A
//! physical copy has the same, but the owner's `turn` has gone past its own.

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::PgConnection;

use crate::{
    Database, Result, StorageSettings,
    audit::{self, Actor, Target},
    storage::Storage,
};

const NOTE: &str = "owner.json";

pub const NOT_OURS: &str = "the object storage is not marked as this database's. Check DATABASE_URL and \
    TUNERY_STORAGE_URL. If they are right, and no other database uses that storage, run `tuneryd admin claim-storage`";

#[derive(Serialize, Deserialize)]
pub struct Owner {
    pub storage_id: String,
    database: String,
    turn: i64,
}

impl Owner {
    pub async fn new(db: &mut PgConnection, storage_id: String, turn: i64) -> Result<Self> {
        let oid = "SELECT oid::text FROM pg_database WHERE datname = current_database()";
        let oid: String = sqlx::query_scalar(oid).fetch_one(&mut *db).await?;
        // Some hosted servers keep this to themselves.
        let may_ask = sqlx::query_scalar("SELECT has_function_privilege('pg_control_system()', 'EXECUTE')");
        let server: String = match may_ask.fetch_one(&mut *db).await? {
            true => {
                sqlx::query_scalar("SELECT system_identifier::text FROM pg_control_system()")
                    .fetch_one(db)
                    .await?
            }
            false => String::new(),
        };
        Ok(Self { storage_id, database: format!("{server}/{oid}"), turn })
    }

    async fn of_database(db: &mut PgConnection) -> Result<Self> {
        let (storage_id, turn) =
            sqlx::query_as("SELECT storage_id, storage_turn FROM instance").fetch_one(&mut *db).await?;
        Self::new(db, storage_id, turn).await
    }

    pub async fn of_store(storage: &Storage) -> Result<Option<Self>> {
        let note = storage.read_small(NOTE).await?;
        let owner = note.map(|note| serde_json::from_slice(&note)).transpose();
        Ok(owner.with_context(|| format!("{NOTE} is damaged; `tuneryd admin claim-storage` replaces it"))?)
    }

    pub async fn note_in(&self, storage: &Storage) -> Result<()> {
        storage.write_small(NOTE, serde_json::to_vec_pretty(self)?).await.map(drop)
    }
}

pub async fn owns(db: &mut PgConnection, storage: &Storage) -> Result<bool> {
    // In this order, since a turn is committed before it is noted.
    let Some(noted) = Owner::of_store(storage).await? else { return Ok(false) };
    let ours = Owner::of_database(db).await?;
    Ok(noted.storage_id == ours.storage_id && noted.database == ours.database && noted.turn <= ours.turn)
}

/// Leaves behind every copy of the database that has been made so far. False if the store is another's.
pub async fn renew(db: &mut PgConnection, storage: &Storage) -> Result<bool> {
    let is_ours = owns(db, storage).await?;
    if is_ours {
        sqlx::query("UPDATE instance SET storage_turn = storage_turn + 1").execute(&mut *db).await?;
        Owner::of_database(db).await?.note_in(storage).await?;
    }
    Ok(is_ours)
}

/// At a start: a store that has no owner yet becomes this database's.
pub async fn take_up(db: &mut PgConnection, storage: &Storage) -> Result<()> {
    if Owner::of_store(storage).await?.is_none() {
        if sqlx::query_scalar("SELECT EXISTS (SELECT FROM blobs)").fetch_one(&mut *db).await? {
            tracing::error!(
                "the database has files, but the object storage is new; check TUNERY_STORAGE_URL"
            );
        }
        Owner::of_database(db).await?.note_in(storage).await?;
    } else if !owns(db, storage).await? {
        tracing::error!("no object will be removed: {NOT_OURS}");
    }
    Ok(())
}

impl Database {
    /// The database that owned the store until now stops removing objects from it.
    pub async fn claim_storage(&self, settings: &StorageSettings) -> anyhow::Result<()> {
        let (storage, mut db) = (Storage::open(settings).await?, self.0.acquire().await?);
        let id = sqlx::query_scalar("UPDATE instance SET storage_id = DEFAULT RETURNING id");
        let id: String = id.fetch_optional(&mut *db).await?.context("start the service once first")?;
        audit::record(
            &mut *db,
            Actor::Operator,
            "instance.storage_claimed",
            Target::of_instance(&id),
            json!({}),
        )
        .await?;
        Ok(Owner::of_database(&mut db).await?.note_in(&storage).await?)
    }
}
