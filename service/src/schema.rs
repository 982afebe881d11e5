//! Bringing the database's schema up to date, and refusing one that this build does not know.

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, PgConnection, migrate::Migrator};

pub static MIGRATOR: Migrator = sqlx::migrate!("../migrations");

pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// A table that exists from a restore's first step to its last.
pub const UNFINISHED_RESTORE: &str = "unfinished_restore";
pub const HISTORY: &str = "_sqlx_migrations";

#[derive(FromRow, Serialize, Deserialize)]
pub struct Applied {
    pub version: i64,
    checksum: String,
}

pub async fn has_table(db: &mut PgConnection, name: &str) -> sqlx::Result<bool> {
    sqlx::query_scalar("SELECT to_regclass($1) IS NOT NULL").bind(name).fetch_one(db).await
}

/// The migrations that the database has had, if this build can work with it.
pub async fn usable_history(db: &mut PgConnection) -> anyhow::Result<Vec<Applied>> {
    ensure!(
        !has_table(db, UNFINISHED_RESTORE).await?,
        "a restore into this database has not finished; wait for it, or run `tuneryd admin restore` again"
    );
    if !has_table(db, HISTORY).await? {
        return Ok(Vec::new());
    }
    let history =
        "SELECT version, encode(checksum, 'hex') AS checksum FROM _sqlx_migrations ORDER BY version";
    let history: Vec<Applied> = sqlx::query_as(history).fetch_all(db).await?;
    require_known("the database", &history)?;
    Ok(history)
}

pub fn require_known(subject: &str, history: &[Applied]) -> anyhow::Result<()> {
    for Applied { version, checksum } in history {
        let Some(ours) = MIGRATOR.iter().find(|ours| ours.version == *version) else {
            bail!(
                "{subject} is from a newer tuneryd: it has had migration {version}, which this one ({RELEASE}) \
                 does not know. Use that release or a later one"
            );
        };
        ensure!(
            hex::encode(&ours.checksum) == *checksum,
            "{subject} is from a build whose migration {version} differs from this one's; use that build"
        );
    }
    Ok(())
}

/// Several processes may do so at once.
pub async fn update(db: &mut PgConnection) -> anyhow::Result<()> {
    usable_history(db).await?;
    MIGRATOR.run(db).await.context("cannot migrate the database")
}
