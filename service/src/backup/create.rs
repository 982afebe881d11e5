//! Taking a backup. Until its manifest replaces the last one's, that one stays whole.

use std::collections::HashSet;

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use sqlx::{Connection, FromRow, PgConnection};
use tunery_protocol::{
    content::{Content, Sha256},
    secret::Secret,
};

use super::{
    COPIES_AT_ONCE, KEEP_OBJECTS,
    manifest::{Entry, Manifest, OBJECTS, Summary, fingerprint},
    tables,
};
use crate::{Error, Result, StorageSettings, custody, schema, storage::Storage, wire::new_id};

/// Holds the id of the instance whose backups go here.
const INSTANCE: &str = "instance";
const FOLDERS: [&str; 2] = ["database-a", "database-b"];
const OBJECTS_PER_LIST: i64 = 5000;

pub struct Sealing {
    pub key: Secret,
    pub goes_into_backup: bool,
}

#[derive(FromRow)]
struct Wanted {
    object_key: String,
    bytes: i64,
    /// An upload's parts have none yet.
    sha256: Option<Sha256>,
}

enum Fate {
    Copied(Entry),
    ThereAlready(Entry),
    Lost,
}

/// It does not migrate the database, so a new build can back up an old one before an upgrade.
pub async fn create(
    database_url: &Secret,
    storage: &StorageSettings,
    place: &StorageSettings,
    sealing: Option<&Sealing>,
) -> anyhow::Result<Summary> {
    let db = &mut super::connect(database_url).await?;
    let never_used = "the service has never run on this database; check DATABASE_URL or --data-dir";
    ensure!(!schema::usable_history(db).await?.is_empty(), never_used);
    let instance = sqlx::query_scalar("SELECT id FROM instance").fetch_optional(&mut *db).await?;
    let instance: String = instance.context(never_used)?;
    let from = crate::storage::connect(&storage.url, storage.instance_credentials)?;
    ensure!(custody::owns(db, &from).await?, custody::NOT_OURS);
    let to = take_place(place, instance).await?;
    let last = Manifest::read(&to).await.context("cannot replace the last backup; choose another place")?;
    let folder = FOLDERS[usize::from(last.is_some_and(|last| last.folder == FOLDERS[0]))];

    sqlx::query("SELECT pg_advisory_lock(hashtext($1))").bind(KEEP_OBJECTS).execute(&mut *db).await?;
    let mut manifest = save_database(db, &to, folder).await?;
    save_objects(db, &from, &to, &mut manifest).await?;
    if let Some(Sealing { key, goes_into_backup }) = sealing {
        manifest.sealed_under = manifest.summary.has_secrets.then(|| fingerprint(key));
        if *goes_into_backup {
            manifest.secret_key = Some(save(&to, format!("{folder}/secret.key"), key.expose().into()).await?);
        }
    }
    // This also shows that the connection, and so the lock, has lasted.
    sqlx::query("SELECT pg_advisory_unlock(hashtext($1))").bind(KEEP_OBJECTS).execute(&mut *db).await?;
    manifest.write(&to).await?;
    remove_outdated(db, &to, &manifest)
        .await
        .context("the backup is complete, but the last one is not cleared away")?;
    Ok(manifest.summary)
}

async fn take_place(place: &StorageSettings, instance: String) -> anyhow::Result<Storage> {
    let (store, url) = (Storage::open(place).await?, &place.url);
    match store.read_small(INSTANCE).await? {
        Some(taken) => {
            ensure!(taken == instance, "{url} holds the backup of another instance; choose another place")
        }
        None => match store.any_key().await? {
            Some(key) => {
                bail!("{url} is not empty and is not a backup: it holds {key}. Choose another place")
            }
            None => _ = store.write_small(INSTANCE, instance).await?,
        },
    }
    Ok(store)
}

async fn save(to: &Storage, key: String, bytes: Vec<u8>) -> Result<Entry> {
    Ok(Entry { content: to.write_small(&key, bytes).await?, key })
}

/// From one snapshot, which also leaves the temporary table `wanted`, and ends before the objects are copied.
async fn save_database(db: &mut PgConnection, to: &Storage, folder: &str) -> anyhow::Result<Manifest> {
    let tables = tables::list(db).await?;
    let mut tx = db.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
    tables::keep_from_migrating(&mut tx, &tables).await?;
    ensure!(tables::list(&mut tx).await? == tables, "the database is being migrated; try again");
    let wanted = "CREATE TEMPORARY TABLE wanted AS SELECT * FROM object_uses; CREATE INDEX ON wanted (object_key); ANALYZE wanted";
    sqlx::raw_sql(wanted).execute(&mut *tx).await?;
    let facts = sqlx::query_as(
        "SELECT now(), EXISTS (SELECT FROM secrets) OR EXISTS (SELECT FROM webhook_endpoints)",
    );
    let (taken_at, has_secrets) = facts.fetch_one(&mut *tx).await?;
    let mut saved = Vec::new();
    for table in tables {
        saved.push(table.save(&mut tx, to, folder).await?);
    }
    let rows = saved.iter().map(|table| table.rows).sum();
    let manifest = Manifest {
        id: new_id("backup-"),
        summary: Summary {
            release: schema::RELEASE.into(),
            taken_at,
            rows,
            has_secrets,
            ..Summary::default()
        },
        migrations: schema::usable_history(&mut tx).await?,
        folder: folder.into(),
        tables: saved,
        sequences: tables::sequences(&mut tx).await?,
        object_lists: Vec::new(),
        sealed_under: None,
        secret_key: None,
    };
    tx.commit().await?;
    Ok(manifest)
}

async fn save_objects(
    db: &mut PgConnection,
    from: &Storage,
    to: &Storage,
    manifest: &mut Manifest,
) -> anyhow::Result<()> {
    let (summary, mut after) = (&mut manifest.summary, String::new());
    loop {
        let page = sqlx::query_as("SELECT * FROM wanted WHERE object_key > $1 ORDER BY object_key LIMIT $2");
        let page: Vec<Wanted> = page.bind(&after).bind(OBJECTS_PER_LIST).fetch_all(&mut *db).await?;
        let Some(last) = page.last() else { return Ok(()) };
        after.clone_from(&last.object_key);
        let copies = futures::stream::iter(&page).map(|object| save_object(from, to, object));
        let mut list = Vec::new();
        for fate in copies.buffer_unordered(COPIES_AT_ONCE).try_collect::<Vec<_>>().await? {
            summary.copied_objects += u64::from(matches!(fate, Fate::Copied(_)));
            match fate {
                Fate::Copied(entry) | Fate::ThereAlready(entry) => list.push(entry),
                Fate::Lost => summary.lost_objects += 1,
            }
        }
        summary.objects += list.len() as u64;
        summary.object_bytes += list.iter().map(|entry| entry.content.bytes).sum::<u64>();
        let key = format!("{}/objects-{}.json", manifest.folder, manifest.object_lists.len());
        manifest.object_lists.push(save(to, key, serde_json::to_vec(&list)?).await?);
    }
}

/// An object never changes, and a copy appears only once it is whole and has matched its hash.
async fn save_object(from: &Storage, to: &Storage, object: &Wanted) -> anyhow::Result<Fate> {
    let (key, copy) = (&object.object_key, format!("{OBJECTS}/{}", object.object_key));
    let entry = |content| Entry { key: key.clone(), content };
    let copying = async {
        let chunks = match object.sha256.clone().map(|sha256| Content { sha256, bytes: object.bytes as u64 })
        {
            Some(content) if to.size(&copy).await? == Some(content.bytes) => {
                return Ok(Fate::ThereAlready(entry(content)));
            }
            Some(content) => from.read_verified(key, &content).await?,
            None => from.read(key, None).await?,
        };
        Ok(Fate::Copied(entry(to.write_again(&copy, object.bytes as u64, chunks).await?)))
    };
    let copied: Result<Fate> = copying.await;
    match copied {
        // One damaged object must not leave all the rest without a backup. The log has its name.
        Err(Error::Refused(_)) => Ok(Fate::Lost),
        other => other.with_context(|| format!("cannot copy {key}")),
    }
}

async fn remove_outdated(db: &mut PgConnection, store: &Storage, manifest: &Manifest) -> anyhow::Result<()> {
    let current: HashSet<_> = manifest.files().map(|file| &file.key).collect();
    for folder in FOLDERS {
        let names: Vec<_> = store.keys_below(folder).try_collect().await?;
        for key in names.iter().map(|name| format!("{folder}/{name}")).filter(|key| !current.contains(key)) {
            store.delete(&key).await?;
        }
    }
    let mut pages = store.keys_below(OBJECTS).try_chunks(1000);
    while let Some(keys) = pages.try_next().await.map_err(|error| error.1)? {
        let unwanted = sqlx::query_scalar(
            "SELECT key FROM unnest($1::text[]) AS key WHERE NOT EXISTS (SELECT FROM wanted WHERE object_key = key)",
        );
        let unwanted: Vec<String> = unwanted.bind(keys).fetch_all(&mut *db).await?;
        for key in unwanted {
            store.delete(&format!("{OBJECTS}/{key}")).await?;
        }
    }
    Ok(())
}
