//! Files: immutable, content-hashed, and read into canonical records in the background.

pub mod catalog;
mod hub_dataset;
pub mod images;
pub mod imports;
mod origin;
mod reading;
pub mod records;
pub mod uploads;

use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgExecutor, types::Json};
use tunery_datasets::{Mapping, Report};
use tunery_protocol::content::Sha256;
use utoipa::{IntoParams, ToSchema};

use self::origin::Origin;
pub(crate) use self::reading::invalid_records;
use crate::{
    Error, RefusalKind, Result, Service, Transaction,
    access::Caller,
    blobs::{Blob, Download},
    changes::Topic,
    chores,
    error::on_constraint,
    limits::storage::{Room, require_within_quota},
    text, webhooks,
    wire::{Deleted, Page, PageQuery, Timestamp, new_id, object_tag},
};

/// Most files are read within this, so the answer to an upload can already say what was found.
const SETTLE_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[sqlx(type_name = "text")]
pub enum Purpose {
    /// A dataset, read into records.
    #[serde(rename = "fine-tune")]
    #[sqlx(rename = "fine-tune")]
    FineTune,
    /// Stored as it is.
    #[serde(rename = "user_data")]
    #[sqlx(rename = "user_data")]
    UserData,
    #[serde(rename = "fine-tune-results")]
    #[sqlx(rename = "fine-tune-results")]
    FineTuneResults,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum FileStatus {
    Uploaded,
    Processed,
    Error,
}

object_tag!(FileTag = "file");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct File {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: FileTag,
    pub filename: String,
    pub purpose: Purpose,
    pub bytes: i64,
    /// Null until the bytes of an import or a multi-part upload have arrived.
    pub sha256: Option<Sha256>,
    pub status: FileStatus,
    pub status_details: Option<String>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

/// What the caller says about a new file, however its bytes arrive.
#[derive(Debug)]
pub struct FileInfo {
    pub filename: String,
    pub purpose: Purpose,
    pub expires_after_seconds: Option<u32>,
}

impl FileInfo {
    pub fn check(&self) -> Result<()> {
        if self.purpose == Purpose::FineTuneResults {
            return Err(Error::invalid_value("purpose", "use `fine-tune` for a dataset, or `user_data`"));
        }
        if self.expires_after_seconds.is_some_and(|seconds| !(3600..=2_592_000).contains(&seconds)) {
            return Err(Error::invalid_value(
                "expires_after.seconds",
                "use 3600 (an hour) to 2592000 (30 days)",
            ));
        }
        text::check_length("filename", &self.filename, 1024)
    }
}

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct FileFilter {
    pub purpose: Option<String>,
    #[param(inline)]
    pub order: Option<Order>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Asc,
    Desc,
}

/// A file with the columns that callers never see.
#[derive(FromRow)]
pub(crate) struct FileRow {
    pub id: String,
    pub project_id: String,
    pub filename: String,
    pub purpose: Purpose,
    pub status: FileStatus,
    pub status_details: Option<String>,
    origin: Option<Json<Origin>>,
    blob_id: Option<i64>,
    mapping: Option<Json<Mapping>>,
    pub report: Option<Json<Report>>,
    pub records_blob_id: Option<i64>,
    pub images_blob_id: Option<i64>,
    record_offsets: Option<Vec<i64>>,
}

impl FileRow {
    /// Inside a transaction, this also keeps the file from being deleted.
    pub async fn load(db: impl PgExecutor<'_>, project_id: &str, id: &str) -> Result<Self> {
        sqlx::query_as("SELECT * FROM files WHERE project_id = $1 AND id = $2 FOR KEY SHARE")
            .bind(project_id)
            .bind(id)
            .fetch_optional(db)
            .await?
            .ok_or_else(|| no_such_file(id))
    }

    async fn unsettled(db: impl PgExecutor<'_>, id: &str) -> Result<Option<Self>> {
        let query = sqlx::query_as("SELECT * FROM files WHERE id = $1 AND status = 'uploaded'");
        Ok(query.bind(id).fetch_optional(db).await?)
    }

    pub async fn blob(&self, db: impl PgExecutor<'_>) -> Result<Blob> {
        match self.blob_id {
            Some(id) => Blob::load(db, id).await,
            None => Err(self.not_ready()),
        }
    }

    /// False while they are on their way, and an error if they will never come.
    pub fn has_bytes(&self) -> Result<bool> {
        if self.blob_id.is_none() && self.status == FileStatus::Error {
            Err(self.not_ready())
        } else {
            Ok(self.blob_id.is_some())
        }
    }

    fn not_ready(&self) -> Error {
        match &self.status_details {
            Some(why) => Error::conflict("file_unusable", format!("{}: {why}", self.id)),
            None => Error::unavailable(
                "file_not_ready",
                format!("{} is still being read. Ask again shortly.", self.id),
            ),
        }
    }
}

pub(crate) enum Source<'a> {
    Stored(&'a Blob),
    Pending { origin: Origin, bytes: u64 },
}

/// Adds the file, and queues whatever remains to be done before it is `processed`.
pub(crate) async fn insert(
    tx: &mut Transaction,
    project_id: &str,
    info: &FileInfo,
    source: Source<'_>,
    mapping: Option<&Mapping>,
) -> Result<String> {
    let (blob_id, origin, bytes) = match source {
        Source::Stored(blob) => (Some(blob.id), None, blob.content.bytes),
        Source::Pending { origin, bytes } => (None, Some(Json(origin)), bytes),
    };
    let ready = blob_id.is_some() && info.purpose != Purpose::FineTune;
    let id = new_id("file-");
    sqlx::query(
        "INSERT INTO files (id, project_id, filename, purpose, status, bytes, origin, blob_id, mapping, expires_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, now() + $10)",
    )
    .bind(&id)
    .bind(project_id)
    .bind(&info.filename)
    .bind(info.purpose)
    .bind(if ready { FileStatus::Processed } else { FileStatus::Uploaded })
    .bind(bytes as i64)
    .bind(origin)
    .bind(blob_id)
    .bind(mapping.map(Json))
    .bind(info.expires_after_seconds.map(|seconds| Duration::from_secs(seconds.into())))
    .execute(&mut **tx)
    .await?;
    if !ready {
        let chore = if blob_id.is_some() { chores::Kind::ReadFile } else { chores::Kind::FetchFile };
        chores::enqueue(tx, chore, &id).await?;
    } else if info.purpose != Purpose::FineTuneResults {
        webhooks::events::about_file(tx, &id).await?;
    }
    Ok(id)
}

impl Service {
    /// The first half of an upload: the form's other fields may follow the bytes.
    pub async fn receive_file(
        &self,
        caller: &Caller,
        body: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Blob> {
        let room = Room::of(self.db(), &caller.project_id).await?;
        self.store_blob(&caller.project_id, room.watch(self.within_file_limit(body))).await
    }

    pub async fn create_file(&self, caller: &Caller, info: &FileInfo, blob: &Blob) -> Result<File> {
        self.add_file(caller, info, Source::Stored(blob), None).await
    }

    /// A new file over the same bytes, read as the mapping says.
    pub async fn map_file(&self, caller: &Caller, id: &str, mapping: &Mapping) -> Result<File> {
        mapping
            .check()
            .map_err(|mistake| Error::invalid("invalid_mapping", mistake.message).about(mistake.key))?;
        let file = FileRow::load(self.db(), &caller.project_id, id).await?;
        let blob = file.blob(self.db()).await?;
        let info =
            FileInfo { filename: file.filename, purpose: Purpose::FineTune, expires_after_seconds: None };
        self.add_file(caller, &info, Source::Stored(&blob), Some(mapping)).await
    }

    async fn add_file(
        &self,
        caller: &Caller,
        info: &FileInfo,
        source: Source<'_>,
        mapping: Option<&Mapping>,
    ) -> Result<File> {
        info.check()?;
        let mut tx = self.db().begin().await?;
        let from = match &source {
            Source::Pending { origin: Origin::Import(import), .. } => Some(import.place()),
            _ => None,
        };
        let id = insert(&mut tx, &caller.project_id, info, source, mapping).await?;
        let details = json!({"filename": info.filename, "purpose": info.purpose, "imported_from": from});
        caller.audit(&mut tx, "file.created", &id, details).await?;
        require_within_quota(&mut tx, &caller.project_id).await?;
        tx.commit().await?;
        self.settled_file(caller, &id).await
    }

    /// The file once it has been read, or as it stands if that takes long.
    async fn settled_file(&self, caller: &Caller, id: &str) -> Result<File> {
        let deadline = tokio::time::Instant::now() + SETTLE_WAIT;
        let mut changes = self.changes.subscribe(Topic::Files);
        loop {
            let file = self.get_file(caller, id).await?;
            if file.status != FileStatus::Uploaded
                || tokio::time::timeout_at(deadline, changes.wait()).await.is_err()
            {
                return Ok(file);
            }
        }
    }

    pub async fn get_file(&self, caller: &Caller, id: &str) -> Result<File> {
        sqlx::query_as(
            "SELECT f.id, filename, purpose, f.bytes, sha256, status, status_details, created_at, expires_at
             FROM files f LEFT JOIN blobs b ON b.id = f.blob_id WHERE f.project_id = $1 AND f.id = $2",
        )
        .bind(&caller.project_id)
        .bind(id)
        .fetch_optional(self.db())
        .await?
        .ok_or_else(|| no_such_file(id))
    }

    pub async fn list_files(
        &self,
        caller: &Caller,
        filter: &FileFilter,
        query: &PageQuery,
    ) -> Result<Page<File>> {
        let rows = query.rows(10_000)?;
        let (beyond, order) = if filter.order == Some(Order::Asc) { (">", "ASC") } else { ("<", "DESC") };
        let files = sqlx::query_as(sqlx::AssertSqlSafe(format!(
            "SELECT f.id, filename, purpose, f.bytes, sha256, status, status_details, created_at, expires_at
             FROM files f LEFT JOIN blobs b ON b.id = f.blob_id
             WHERE f.project_id = $1 AND ($2::text IS NULL OR purpose = $2) AND ($3::text IS NULL OR f.id {beyond} $3)
             ORDER BY f.id {order} LIMIT $4"
        )))
        .bind(&caller.project_id)
        .bind(&filter.purpose)
        .bind(&query.after)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(files, rows, |file: &File| file.id.clone()))
    }

    pub async fn open_file(&self, caller: &Caller, id: &str) -> Result<Download> {
        let file = FileRow::load(self.db(), &caller.project_id, id).await?;
        self.open_blob(&file.blob(self.db()).await?).await
    }

    pub async fn delete_file(&self, caller: &Caller, id: &str) -> Result<Deleted> {
        let in_use = format!(
            "A job that has not ended needs {id}. Wait for the job or cancel it, then delete the file."
        );
        let mut tx = self.db().begin().await?;
        let filename: String = sqlx::query_scalar(
            "WITH file AS (DELETE FROM files WHERE project_id = $1 AND id = $2 RETURNING id, filename),
                  chores AS (DELETE FROM chores WHERE subject_id IN (SELECT id FROM file))
             SELECT filename FROM file",
        )
        .bind(&caller.project_id)
        .bind(id)
        .fetch_optional(&mut *tx)
        .await
        .map_err(on_constraint("file_is_in_use", Error::conflict("file_in_use", in_use)))?
        .ok_or_else(|| no_such_file(id))?;
        caller.audit(&mut tx, "file.deleted", id, json!({"filename": filename})).await?;
        tx.commit().await?;
        Ok(Deleted::new("file", id))
    }

    pub fn check_file_size(&self, bytes: u64) -> Result<()> {
        at_most(self.settings.max_file_bytes, bytes)
    }

    fn within_file_limit<S>(&self, source: S) -> impl Stream<Item = Result<Bytes>> + use<S>
    where
        S: Stream<Item = Result<Bytes>>,
    {
        let (limit, mut seen) = (self.settings.max_file_bytes, 0);
        source.map(move |chunk| {
            seen += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
            at_most(limit, seen).and(chunk)
        })
    }
}

fn at_most(limit: u64, bytes: u64) -> Result<()> {
    if bytes <= limit {
        return Ok(());
    }
    let message = format!(
        "The file is larger than this service's limit of {limit} bytes. Compress or split it, or ask the operator \
         to raise TUNERY_MAX_FILE_BYTES."
    );
    Err(Error::refused(RefusalKind::TooLarge, "file_too_large", message))
}

fn no_such_file(id: &str) -> Error {
    let message =
        format!("No file {id} in this project. Upload it with POST /v1/files and use the id that gives.");
    Error::not_found("file_not_found", message)
}
