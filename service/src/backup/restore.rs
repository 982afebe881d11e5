//! Restoring into an empty database and an empty store. Every step can be repeated, and until the last one
//! the table `unfinished_restore` keeps a service from starting.

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use sqlx::{Connection, FromRow, PgConnection};
use tunery_protocol::secret::Secret;

use super::{Backup, COPIES_AT_ONCE, Purpose, blame, manifest::Entry, tables};
use crate::{
    Database, StorageSettings,
    blobs::OBJECT_ROOT,
    custody::Owner,
    schema::{self, MIGRATOR},
    storage::Storage,
    wire::new_id,
};

#[derive(FromRow)]
struct Progress {
    backup_id: String,
    as_copy: bool,
    storage_id: String,
    loaded: bool,
}

/// All is in place, and no service starts on it yet.
#[must_use]
pub struct Restored(PgConnection);

impl Restored {
    pub async fn release(mut self) -> anyhow::Result<()> {
        sqlx::query("DROP TABLE unfinished_restore").execute(&mut self.0).await?;
        Ok(())
    }
}

impl Backup {
    pub async fn restore(
        &self,
        database_url: &Secret,
        storage: &StorageSettings,
        purpose: Purpose,
    ) -> anyhow::Result<Restored> {
        let mut db = super::connect(database_url).await?;
        self.verify_database().await?;
        let (to, progress) = self.take_target(&mut db, storage, purpose).await?;
        for list in &self.manifest.object_lists {
            let objects = futures::stream::iter(self.objects_in(list).await?).map(Ok);
            objects
                .try_for_each_concurrent(COPIES_AT_ONCE, |object| self.restore_object(&to, object))
                .await?;
        }
        if !progress.loaded {
            let version = self.manifest.migrations.last().map_or(0, |last| last.version);
            MIGRATOR.run_to(version, &mut db).await.context("cannot create the tables")?;
            let mut tx = db.begin().await?;
            self.load_tables(&mut tx).await?;
            sqlx::query("UPDATE unfinished_restore SET loaded = true").execute(&mut *tx).await?;
            tx.commit().await?;
        }
        MIGRATOR.run(&mut db).await.context("cannot migrate the restored database")?;
        let database = Database::connect(database_url).await?;
        database.recover(&self.manifest.id, &progress.storage_id, purpose).await?;
        database.0.close().await;
        Ok(Restored(db))
    }

    /// Each must be empty, or hold only what an interrupted restore put there.
    async fn take_target(
        &self,
        db: &mut PgConnection,
        storage: &StorageSettings,
        purpose: Purpose,
    ) -> anyhow::Result<(Storage, Progress)> {
        let (backup_id, as_copy) = (self.manifest.id.clone(), purpose == Purpose::Copy);
        let earlier: Option<Progress> = match schema::has_table(db, schema::UNFINISHED_RESTORE).await? {
            true => Some(sqlx::query_as("SELECT * FROM unfinished_restore").fetch_one(&mut *db).await?),
            false => None,
        };
        if let (None, Some(table)) = (&earlier, tables::list(db).await?.first()) {
            bail!(
                "the database is not empty: it has the table {}. Restore into a new database or data folder",
                table.name
            );
        }
        let is_repeat = earlier
            .as_ref()
            .is_some_and(|earlier| earlier.backup_id == backup_id && earlier.as_copy == as_copy);
        ensure!(
            is_repeat || !schema::has_table(db, schema::HISTORY).await?,
            "the database holds part of another restore. Repeat that one as it was given, or use a new database or data folder"
        );

        let to = Storage::open(storage).await?;
        let (storage_id, loaded) =
            earlier.map_or((new_id(""), false), |earlier| (earlier.storage_id, earlier.loaded));
        if Owner::of_store(&to).await?.is_none_or(|owner| owner.storage_id != storage_id) {
            if let Some(key) = to.any_key().await? {
                bail!(
                    "{} is not empty: it holds {key}. Restore into a new folder, bucket or prefix",
                    storage.url
                );
            }
        } else if !is_repeat {
            let mut keys = to.keys_below(OBJECT_ROOT);
            while let Some(key) = keys.try_next().await? {
                to.delete(&format!("{OBJECT_ROOT}/{key}")).await?;
            }
        }

        let mut tx = db.begin().await?;
        let table = "DROP TABLE IF EXISTS unfinished_restore;
                     CREATE TABLE unfinished_restore (backup_id text, as_copy boolean, storage_id text, loaded boolean)";
        sqlx::raw_sql(table).execute(&mut *tx).await?;
        let row = sqlx::query("INSERT INTO unfinished_restore VALUES ($1, $2, $3, $4)");
        row.bind(&backup_id).bind(as_copy).bind(&storage_id).bind(loaded).execute(&mut *tx).await?;
        tx.commit().await?;
        Owner::new(db, storage_id.clone(), 0).await?.note_in(&to).await?;
        Ok((to, Progress { backup_id, as_copy, storage_id, loaded }))
    }

    async fn restore_object(&self, to: &Storage, object: Entry) -> anyhow::Result<()> {
        let (saved, bytes) = (object.in_backup(), object.content.bytes);
        if to.size(&object.key).await? != Some(bytes) {
            let written = to.write_again(&object.key, bytes, self.read(&saved).await?).await;
            written.map_err(|error| blame(&saved, error))?;
        }
        Ok(())
    }
}
