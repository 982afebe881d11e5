//! Content-addressed objects. Bytes are stored first; the row that makes them visible comes last.

use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use futures::Stream;
use sqlx::{FromRow, PgExecutor};
use tunery_protocol::content::{Artifact, Content, Sha256};

use crate::{ByteStream, Error, Result, Service, Transaction, wire::new_id};

const LONGEST_WRITE: Duration = Duration::from_secs(6 * 24 * 3600);
/// Well after any write has ended.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Debug, FromRow)]
pub struct Blob {
    pub(crate) id: i64,
    pub(crate) object_key: String,
    #[sqlx(flatten)]
    pub content: Content,
}

impl Blob {
    pub(crate) async fn load(db: impl PgExecutor<'_>, id: i64) -> Result<Self> {
        Ok(sqlx::query_as("SELECT * FROM blobs WHERE id = $1").bind(id).fetch_one(db).await?)
    }
}

pub struct Download {
    pub content: Content,
    pub body: ByteStream,
}

pub(crate) const OBJECT_ROOT: &str = "projects";

pub(crate) fn object_prefix(project_id: &str) -> String {
    format!("{OBJECT_ROOT}/{project_id}/")
}

/// A key to write to. It counts as garbage until [`keep_object`], so a crash before then leaks nothing.
pub(crate) async fn begin_object(db: impl PgExecutor<'_>, project_id: &str) -> Result<String> {
    let key = new_id(&object_prefix(project_id));
    let insert = "INSERT INTO garbage (object_key, due_at, unfinished) VALUES ($1, now() + $2, true)";
    sqlx::query(insert).bind(&key).bind(ABANDONED_AFTER).execute(db).await?;
    Ok(key)
}

impl Service {
    pub(crate) async fn store_blob(
        &self,
        project_id: &str,
        source: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Blob> {
        let (key, content) = self.store_object(project_id, source).await?;
        let mut tx = self.db().begin().await?;
        let blob = self.register(&mut tx, project_id, &key, &content).await?;
        tx.commit().await?;
        Ok(blob)
    }

    /// The object counts as garbage until [`keep_object`].
    pub(crate) async fn store_object(
        &self,
        project_id: &str,
        source: impl Stream<Item = Result<Bytes>>,
    ) -> Result<(String, Content)> {
        let key = begin_object(self.db(), project_id).await?;
        let written = tokio::time::timeout(LONGEST_WRITE, self.storage.write(&key, source)).await;
        let content = written.context("a write has gone on for days")??;
        Ok((key, content))
    }

    /// Makes a stored object the project's copy of these bytes. The newest copy wins, so uploading again
    /// mends a damaged one; the older stays a while for whoever is reading it.
    pub(crate) async fn register(
        &self,
        tx: &mut Transaction,
        project_id: &str,
        key: &str,
        content: &Content,
    ) -> Result<Blob> {
        let known: Blob = sqlx::query_as(
            "INSERT INTO blobs (project_id, sha256, bytes, object_key) VALUES ($1, $2, $3, $4)
             ON CONFLICT (project_id, sha256) DO UPDATE SET offered_at = now() RETURNING *",
        )
        .bind(project_id)
        .bind(&content.sha256)
        .bind(content.bytes as i64)
        .bind(key)
        .fetch_one(&mut **tx)
        .await?;
        if known.object_key != key {
            let replace =
                sqlx::query("UPDATE blobs SET object_key = $2 WHERE id = $1").bind(known.id).bind(key);
            replace.execute(&mut **tx).await?;
            discard_object(&mut **tx, &known.object_key, self.settings.blob_grace).await?;
        }
        keep_object(tx, key).await?;
        Ok(Blob { object_key: key.to_owned(), ..known })
    }

    pub(crate) async fn open_blob(&self, blob: &Blob) -> Result<Download> {
        let body = self.storage.read_verified(&blob.object_key, &blob.content).await?;
        Ok(Download { content: blob.content.clone(), body })
    }

    pub(crate) async fn find_blob(&self, project_id: &str, sha256: &Sha256) -> Result<Blob> {
        sqlx::query_as("SELECT * FROM blobs WHERE project_id = $1 AND sha256 = $2")
            .bind(project_id)
            .bind(sha256)
            .fetch_optional(self.db())
            .await?
            .ok_or_else(|| Error::not_found("blob_not_found", format!("Nothing is stored under {sha256}.")))
    }
}

async fn discard_object(db: impl PgExecutor<'_>, key: &str, after: Duration) -> Result<()> {
    let insert = "INSERT INTO garbage (object_key, due_at) VALUES ($1, now() + $2) ON CONFLICT DO NOTHING";
    sqlx::query(insert).bind(key).bind(after).execute(db).await?;
    Ok(())
}

pub(crate) async fn keep_object(tx: &mut Transaction, key: &str) -> Result<()> {
    sqlx::query("DELETE FROM garbage WHERE object_key = $1").bind(key).execute(&mut **tx).await?;
    Ok(())
}

/// Files whose bytes are known to be in storage, as columns for `unnest`.
#[derive(Default)]
pub(crate) struct StoredFiles {
    pub paths: Vec<String>,
    pub blob_ids: Vec<i64>,
}

impl StoredFiles {
    /// Fails unless every file was uploaded with exactly this hash and size. The janitor then leaves them alone.
    pub async fn verify(tx: &mut Transaction, project_id: &str, files: &[Artifact]) -> Result<Self> {
        let found: Vec<Option<i64>> = sqlx::query_scalar(
            "SELECT (SELECT id FROM blobs b WHERE project_id = $1 AND b.sha256 = f.sha256 AND b.bytes = f.bytes FOR KEY SHARE)
             FROM unnest($2::text[], $3::bigint[]) WITH ORDINALITY AS f (sha256, bytes, position) ORDER BY position",
        )
        .bind(project_id)
        .bind(files.iter().map(|file| file.content.sha256.as_str()).collect::<Vec<_>>())
        .bind(files.iter().map(|file| file.content.bytes as i64).collect::<Vec<_>>())
        .fetch_all(&mut **tx)
        .await?;
        let mut stored = Self::default();
        for (Artifact { path, .. }, id) in files.iter().zip(found) {
            let missing =
                || Error::conflict("blob_missing", format!("{path} was not uploaded. Upload it first."));
            stored.blob_ids.push(id.ok_or_else(missing)?);
            stored.paths.push(path.to_string());
        }
        Ok(stored)
    }

    /// The files below `folder`, named from there.
    pub fn below(&self, folder: &str) -> Self {
        let inside = |(path, id): (&String, &i64)| Some((path.strip_prefix(folder)?.to_owned(), *id));
        let (paths, blob_ids) = self.paths.iter().zip(&self.blob_ids).filter_map(inside).unzip();
        Self { paths, blob_ids }
    }
}
