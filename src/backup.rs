//! `tuneryd admin backup`, `verify-backup`, `restore` and `claim-storage`.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use clap::{Args, Subcommand, ValueEnum};
use tunery_protocol::secret::Secret;
use tunery_service::{
    Database, StorageSettings,
    backup::{self, Backup, Purpose, Sealing, Summary},
};
use tunery_worker::cache::Cache;
use url::Url;

use crate::{
    cli::{CacheOptions, DatabaseOptions},
    console, folders,
    postgres::{self, Postgres},
    signals,
};

#[derive(Subcommand)]
pub enum BackupAction {
    /// Copy the database and the objects to a folder or a bucket, replacing the backup that is there.
    Backup {
        /// A folder, or s3://, gs:// or az:// with a bucket and an optional prefix.
        #[arg(value_parser = place)]
        to: Url,
        /// Include the key that seals secrets. Whoever has the backup can then read them.
        #[arg(long)]
        with_secret_key: bool,
        #[command(flatten)]
        data: DataOptions,
    },
    /// Read all of a backup, and check every hash.
    VerifyBackup {
        #[arg(value_parser = place)]
        from: Url,
        #[arg(long, env = "TUNERY_STORAGE_INSTANCE_CREDENTIALS")]
        storage_instance_credentials: bool,
    },
    /// Fill a new data folder, or an empty database and bucket, from a backup.
    Restore {
        #[arg(value_parser = place)]
        from: Url,
        #[arg(long = "as")]
        role: Role,
        /// Go on without the key that seals secrets. Their owners must then set them again.
        #[arg(long)]
        without_secret_key: bool,
        #[command(flatten)]
        data: DataOptions,
    },
    /// After moving the database by other means: make it the one that may remove objects from storage.
    ClaimStorage(DataOptions),
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Role {
    /// The original is gone: jobs, workers and webhooks carry on here.
    Replacement,
    /// The original may still run: no job starts here, no worker is let in and no webhook is sent.
    Copy,
}

#[derive(Args)]
pub struct DataOptions {
    /// The service's object storage. By default, that of `up` in the data folder.
    #[arg(long, env = "TUNERY_STORAGE_URL", hide_env_values = true)]
    storage_url: Option<Url>,
    /// Let a bucket client that has no keys use this machine's cloud role.
    #[arg(long, env = "TUNERY_STORAGE_INSTANCE_CREDENTIALS")]
    storage_instance_credentials: bool,
    /// The key that seals secrets. By default, that of `up` in the data folder.
    #[arg(long, env = "TUNERY_SECRET_KEY", hide_env_values = true)]
    secret_key: Option<Secret>,
    /// Where the built-in database's programs come from.
    #[arg(long, env = "TUNERY_POSTGRES", default_value = "auto")]
    postgres: postgres::Source,
    #[command(flatten)]
    cache: CacheOptions,
}

fn place(text: &str) -> anyhow::Result<Url> {
    if text.contains("://") {
        return Ok(text.parse()?);
    }
    Url::from_directory_path(std::path::absolute(text)?).ok().context("give a folder or a bucket")
}

fn folder_of(url: &Url) -> Option<std::path::PathBuf> {
    url.to_file_path().ok().filter(|_| url.scheme() == "file")
}

impl DataOptions {
    fn settings(&self, url: Url) -> StorageSettings {
        StorageSettings { url, instance_credentials: self.storage_instance_credentials }
    }

    fn storage(&self, database: &DatabaseOptions) -> anyhow::Result<StorageSettings> {
        let url = match &self.storage_url {
            Some(url) => url.clone(),
            None if database.data_dir.is_dir() => folders::objects_url(&database.data_dir.canonicalize()?),
            None => bail!(
                "there is no {}; give --data-dir, or DATABASE_URL and TUNERY_STORAGE_URL",
                database.data_dir.display()
            ),
        };
        Ok(self.settings(url))
    }

    fn uses_data_dir(&self, database: &DatabaseOptions) -> bool {
        database.database_url.is_none() || self.storage_url.is_none()
    }

    fn key(&self, database: &DatabaseOptions) -> anyhow::Result<Option<Secret>> {
        let file = folders::secret_key_file(&database.data_dir);
        match &self.secret_key {
            None if self.uses_data_dir(database) && file.try_exists()? => {
                Ok(Some(folders::lasting_secret(&file)?))
            }
            given => Ok(given.clone()),
        }
    }

    /// On the external database, or on that of the data folder, which is started for the purpose if `up` is not running.
    async fn on_database<T>(
        &self,
        database: &DatabaseOptions,
        work: impl AsyncFnOnce(&Secret) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        if let Some(url) = &database.database_url {
            return work(url).await;
        }
        let data_dir = database.data_dir.canonicalize()?;
        let Some(_lock) = folders::lock_data_dir(&data_dir)? else {
            let url = postgres::url_of_running(&data_dir);
            return work(&url.context("`tuneryd up` is starting or stopping, or has DATABASE_URL set")?)
                .await;
        };
        let (stop, cache) =
            (signals::on_termination()?, Cache::new(self.cache.cache_dir.clone(), Default::default())?);
        let mut postgres = Postgres::start(&data_dir, self.postgres, &cache, &stop).await?;
        let result = stop.run_until_cancelled(work(&postgres.url)).await;
        postgres.stop().await?;
        result.context("interrupted; run it again")?
    }
}

fn require_database(database: &DatabaseOptions) -> anyhow::Result<()> {
    ensure!(
        database.database_url.is_some() || postgres::exists_in(&database.data_dir),
        "{} holds no database; give --data-dir, or DATABASE_URL and TUNERY_STORAGE_URL",
        database.data_dir.display()
    );
    Ok(())
}

pub async fn run(database: &DatabaseOptions, action: BackupAction) -> anyhow::Result<()> {
    match action {
        BackupAction::Backup { to, with_secret_key, data } => {
            back_up(database, &data, to, with_secret_key).await
        }
        BackupAction::VerifyBackup { from: url, storage_instance_credentials: instance_credentials } => {
            let backup = open(&StorageSettings { url, instance_credentials }).await?;
            backup.verify().await?;
            console::print(format!("The backup is whole: {}.", describe(backup.summary())))?;
            require_no_loss(backup.summary())
        }
        BackupAction::Restore { from, role, without_secret_key, data } => {
            restore(database, &data, &open(&data.settings(from)).await?, role, without_secret_key).await
        }
        BackupAction::ClaimStorage(data) => {
            require_database(database)?;
            let storage = data.storage(database)?;
            data.on_database(database, async |url: &Secret| {
                Database::open(url).await?.claim_storage(&storage).await
            })
            .await
        }
    }
}

async fn open(place: &StorageSettings) -> anyhow::Result<Backup> {
    if let Some(folder) = folder_of(&place.url) {
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
    }
    Backup::open(place).await
}

async fn back_up(
    database: &DatabaseOptions,
    data: &DataOptions,
    to: Url,
    with_key: bool,
) -> anyhow::Result<()> {
    require_database(database)?;
    let storage = data.storage(database)?;
    let sealing = data.key(database)?.map(|key| Sealing { key, goes_into_backup: with_key });
    ensure!(sealing.is_some() || !with_key, "--with-secret-key needs TUNERY_SECRET_KEY");
    if let Some(folder) = folder_of(&to) {
        folders::create_private(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    }
    let to = data.settings(to);
    let summary = data
        .on_database(database, async |url: &Secret| {
            backup::create(url, &storage, &to, sealing.as_ref()).await
        })
        .await?;
    console::print(format!(
        "Backed up to {}: {}. Objects copied: {}.",
        to.url,
        describe(&summary),
        summary.copied_objects
    ))?;
    if summary.has_secrets && !with_key {
        console::print(
            "The key that seals secrets is not in it. Keep TUNERY_SECRET_KEY, or the data folder's secret.key, safe elsewhere.",
        )?;
    }
    require_no_loss(&summary)
}

async fn restore(
    database: &DatabaseOptions,
    data: &DataOptions,
    backup: &Backup,
    role: Role,
    without_key: bool,
) -> anyhow::Result<()> {
    let uses_data_dir = data.uses_data_dir(database);
    // `serve` has no file to find the key in, so there it must be given.
    let key = data.key(database)?.or(backup.secret_key().await?.filter(|_| uses_data_dir));
    ensure!(
        without_key || !backup.needs_other_key(key.as_ref()),
        "the backup's secrets are sealed under another key. Set TUNERY_SECRET_KEY to the original's, which `up` keeps \
         in secret.key, or give --without-secret-key"
    );
    if database.database_url.is_none() {
        folders::create_private(&database.data_dir)
            .with_context(|| format!("cannot create {}", database.data_dir.display()))?;
    }
    let storage = data.storage(database)?;
    let (purpose, sequel) = match role {
        Role::Replacement => {
            (Purpose::Replacement, "Start the service, and its jobs go on from their checkpoints.")
        }
        Role::Copy => (
            Purpose::Copy,
            "Its clusters are in maintenance, its workers' tokens are void and its webhooks are off.",
        ),
    };
    let work = async |url: &Secret| {
        let restored = backup.restore(url, &storage, purpose).await?;
        if let Some(key) = key.as_ref().filter(|_| uses_data_dir) {
            keep_key(&database.data_dir, key)?;
        }
        restored.release().await
    };
    data.on_database(database, work).await?;
    console::print(format!(
        "Restored {}, with the objects in {}.\n{sequel}",
        describe(backup.summary()),
        storage.url
    ))?;
    if let lost @ 1.. = backup.summary().lost_objects {
        console::print(format!("{lost} objects were missing or damaged before the backup, and still are."))?;
    }
    Ok(())
}

fn keep_key(data_dir: &Path, key: &Secret) -> std::io::Result<()> {
    let file = folders::secret_key_file(data_dir);
    if file.try_exists()? { Ok(()) } else { folders::write_private(&file, key.expose()) }
}

fn describe(summary: &Summary) -> String {
    let Summary { rows, objects, object_bytes, taken_at, .. } = summary;
    format!(
        "{rows} rows and {objects} objects ({object_bytes} bytes), as of {}",
        taken_at.format("%Y-%m-%d %H:%M:%S UTC")
    )
}

fn require_no_loss(summary: &Summary) -> anyhow::Result<()> {
    ensure!(
        summary.lost_objects == 0,
        "the backup can be restored, but lacks {} objects that were missing or damaged in storage. Uploading the same \
         bytes again mends one",
        summary.lost_objects
    );
    Ok(())
}
