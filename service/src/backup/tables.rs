//! Tables to and from `COPY`'s text format, which every version of PostgreSQL reads, with no `pg_dump` to match.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, FromRow, PgConnection};

use super::{
    Backup, blame,
    manifest::{Entry, TableFile},
};
use crate::{Error, schema, storage::Storage};

#[derive(FromRow, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub name: String,
    columns: Vec<String>,
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

async fn run(db: &mut PgConnection, statement: String) -> sqlx::Result<()> {
    sqlx::raw_sql(AssertSqlSafe(statement)).execute(db).await.map(drop)
}

pub async fn list(db: &mut PgConnection) -> sqlx::Result<Vec<Table>> {
    sqlx::query_as(
        "SELECT relname::text AS name, array(
             SELECT attname::text FROM pg_attribute
             WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum) AS columns
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE nspname = current_schema() AND relkind IN ('r', 'p') AND NOT relispartition AND relname::text <> ALL($1)
         ORDER BY relname",
    )
    .bind([schema::HISTORY, schema::UNFINISHED_RESTORE])
    .fetch_all(db)
    .await
}

/// Before the snapshot: a migration that rewrote a table after it would make that table look empty.
pub async fn keep_from_migrating(db: &mut PgConnection, tables: &[Table]) -> sqlx::Result<()> {
    let names: Vec<_> = tables.iter().map(|table| quoted(&table.name)).collect();
    run(db, format!("LOCK {} IN ACCESS SHARE MODE", names.join(", "))).await
}

pub async fn sequences(db: &mut PgConnection) -> sqlx::Result<BTreeMap<String, i64>> {
    let used = "SELECT sequencename::text, last_value FROM pg_sequences
                WHERE schemaname = current_schema() AND last_value IS NOT NULL";
    Ok(sqlx::query_as::<_, (String, i64)>(used).fetch_all(db).await?.into_iter().collect())
}

impl Table {
    fn column_list(&self) -> String {
        self.columns.iter().map(|column| quoted(column)).collect::<Vec<_>>().join(", ")
    }

    pub async fn save(self, db: &mut PgConnection, to: &Storage, folder: &str) -> anyhow::Result<TableFile> {
        let (key, mut rows) = (format!("{folder}/{}.tsv", self.name), 0);
        to.discard_leftovers(&key).await?;
        let copy = format!("COPY (SELECT {} FROM {}) TO STDOUT", self.column_list(), quoted(&self.name));
        let lines = db.copy_out_raw(&copy).await?.map_err(Error::from);
        let lines = lines.inspect_ok(|chunk| rows += memchr::memchr_iter(b'\n', chunk).count() as u64);
        let content = to.write(&key, lines).await.with_context(|| format!("cannot write {key}"))?;
        Ok(TableFile { table: self, rows, file: Entry { key, content } })
    }
}

impl Backup {
    /// In a transaction, on the backup's own schema. Foreign keys are checked once all rows are in.
    pub(super) async fn load_tables(&self, db: &mut PgConnection) -> anyhow::Result<()> {
        // In the order in which they were made, which is the order in which deletions cascade.
        let foreign_keys: Vec<(String, String)> = sqlx::query_as(
            "SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname),
                    format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname, pg_get_constraintdef(c.oid))
             FROM pg_constraint c JOIN pg_namespace n ON n.oid = connamespace
             WHERE nspname = current_schema() AND contype = 'f' AND conparentid = 0 ORDER BY c.oid",
        )
        .fetch_all(&mut *db)
        .await?;
        let (drops, additions): (Vec<_>, Vec<_>) = foreign_keys.into_iter().unzip();
        run(db, drops.join(";")).await?;
        for table in list(db).await? {
            let saved = self.manifest.tables.iter().find(|saved| saved.table.name == table.name);
            let saved = saved.with_context(|| format!("the backup lacks the table {}", table.name))?;
            self.load_table(db, saved)
                .await
                .with_context(|| format!("cannot restore the table {}", table.name))?;
        }
        run(db, additions.join(";")).await?;
        for (name, value) in &self.manifest.sequences {
            let set = sqlx::query("SELECT setval(to_regclass(quote_ident($1)), $2)");
            set.bind(name).bind(value).execute(&mut *db).await?;
        }
        Ok(())
    }

    async fn load_table(&self, db: &mut PgConnection, saved: &TableFile) -> anyhow::Result<()> {
        let name = quoted(&saved.table.name);
        // The rows that a migration put there are in the backup too, and so is all that a trigger once did.
        run(db, format!("ALTER TABLE {name} DISABLE TRIGGER USER; TRUNCATE {name}")).await?;
        let mut chunks = self.read(&saved.file).await?;
        let mut copy =
            db.copy_in_raw(&format!("COPY {name} ({}) FROM STDIN", saved.table.column_list())).await?;
        while let Some(chunk) = chunks.try_next().await.map_err(|error| blame(&saved.file, error))? {
            copy.send(chunk).await?;
        }
        let rows = copy.finish().await?;
        ensure!(rows == saved.rows, "it has {rows} rows, and should have {}", saved.rows);
        Ok(run(db, format!("ALTER TABLE {name} ENABLE TRIGGER USER; ANALYZE {name}")).await?)
    }
}
