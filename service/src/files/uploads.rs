//! Large files, sent in parts: through the API, or straight to S3 by presigned URLs.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgExecutor};
use utoipa::ToSchema;

use super::{File, FileInfo, Purpose, Source, origin::Origin};
use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    blobs::{begin_object, keep_object},
    limits::storage::{Room, require_within_quota},
    wire::{Timestamp, new_id, object_tag},
};

const DEFAULT_PART_BYTES: u64 = 64 << 20;
const S3_PART_BYTES: std::ops::RangeInclusive<u64> = 5 << 20..=5 << 30;
const S3_MAX_PARTS: u64 = 10_000;

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewUpload {
    pub bytes: u64,
    pub filename: String,
    /// Not used: a file is judged by its content.
    pub mime_type: Option<String>,
    pub purpose: Purpose,
    pub expires_after: Option<ExpiresAfter>,
    /// Answer with a presigned URL for each part, to PUT straight to S3.
    #[serde(default)]
    pub direct: bool,
    /// The size of a direct upload's parts: 64 MiB unless given, and at least 5 MiB.
    pub part_bytes: Option<u64>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExpiresAfter {
    #[schema(inline)]
    pub anchor: Anchor,
    pub seconds: u32,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Anchor {
    CreatedAt,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct UploadCompletion {
    /// In order. For a direct upload, the `ETag` that S3 gave for each part.
    pub part_ids: Vec<String>,
    /// Of the whole file, in hexadecimal.
    pub md5: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum UploadStatus {
    Pending,
    Completed,
    Cancelled,
    Expired,
}

object_tag!(UploadTag = "upload");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Upload {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: UploadTag,
    pub bytes: i64,
    pub filename: String,
    pub purpose: Purpose,
    pub status: UploadStatus,
    pub created_at: Timestamp,
    /// Each part, and each look at a direct upload, moves this on.
    pub expires_at: Timestamp,
    #[sqlx(skip)]
    pub file: Option<File>,
    /// For a pending direct upload.
    #[sqlx(skip)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub direct_parts: Vec<DirectPart>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct DirectPart {
    pub offset: u64,
    pub bytes: u64,
    pub url: String,
}

object_tag!(PartTag = "upload.part");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct UploadPart {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: PartTag,
    pub upload_id: String,
    pub created_at: Timestamp,
}

#[derive(FromRow)]
struct UploadRow {
    #[sqlx(flatten)]
    upload: Upload,
    object_key: Option<String>,
    multipart_id: Option<String>,
    part_bytes: Option<i64>,
    file_id: Option<String>,
    file_expires_after: Option<i32>,
}

impl UploadRow {
    fn direct(&self) -> Option<(&str, &str, u64)> {
        Some((self.object_key.as_deref()?, self.multipart_id.as_deref()?, self.part_bytes? as u64))
    }

    fn require_pending(&self) -> Result<()> {
        let state = match self.upload.status {
            UploadStatus::Pending => return Ok(()),
            UploadStatus::Completed => "is complete",
            UploadStatus::Cancelled => "was cancelled",
            UploadStatus::Expired => "has expired",
        };
        Err(Error::conflict(
            "upload_closed",
            format!("The upload {} {state}. Start a new one.", self.upload.id),
        ))
    }
}

impl Service {
    pub async fn create_upload(&self, caller: &Caller, new: NewUpload) -> Result<Upload> {
        let expires_after_seconds = new.expires_after.map(|after| after.seconds);
        let info = FileInfo { filename: new.filename, purpose: new.purpose, expires_after_seconds };
        info.check()?;
        self.check_file_size(new.bytes).map_err(|error| error.about("bytes"))?;
        if new.bytes == 0 {
            return Err(Error::invalid_value("bytes", "give the file's size, which must be above 0"));
        }
        let part_bytes = new.part_bytes.unwrap_or(DEFAULT_PART_BYTES.max(new.bytes.div_ceil(S3_MAX_PARTS)));
        if !S3_PART_BYTES.contains(&part_bytes) || new.bytes.div_ceil(part_bytes) > S3_MAX_PARTS {
            return Err(Error::invalid_value("part_bytes", "S3 takes up to 10,000 parts of 5 MiB to 5 GiB"));
        }
        Room::of(self.db(), &caller.project_id).await?.admit(new.bytes)?;
        let key = if new.direct { Some(begin_object(self.db(), &caller.project_id).await?) } else { None };
        let multipart_id = match &key {
            Some(key) => Some(self.storage.begin_direct_upload(key).await?),
            None => None,
        };
        let (id, mut tx) = (new_id("upload_"), self.db().begin().await?);
        if let Some(key) = &key {
            keep_object(&mut tx, key).await?;
        }
        sqlx::query(
            "INSERT INTO uploads (id, project_id, filename, purpose, bytes, status, object_key, multipart_id,
                                  part_bytes, file_expires_after, expires_at)
             VALUES ($1, $2, $3, $4, $5, 'pending', $6, $7, $8, $9, now() + $10)",
        )
        .bind(&id)
        .bind(&caller.project_id)
        .bind(&info.filename)
        .bind(info.purpose)
        .bind(new.bytes as i64)
        .bind(key)
        .bind(multipart_id)
        .bind(new.direct.then_some(part_bytes as i64))
        .bind(expires_after_seconds.map(|seconds| seconds as i32))
        .bind(self.settings.upload_idle)
        .execute(&mut *tx)
        .await?;
        caller
            .audit(&mut tx, "upload.created", &id, json!({"filename": info.filename, "bytes": new.bytes}))
            .await?;
        require_within_quota(&mut tx, &caller.project_id).await?;
        tx.commit().await?;
        self.get_upload(caller, &id).await
    }

    pub async fn get_upload(&self, caller: &Caller, id: &str) -> Result<Upload> {
        let row = self.touch_upload(self.db(), caller, id).await?;
        let mut direct_parts = Vec::new();
        if let (UploadStatus::Pending, Some((key, multipart_id, part_bytes))) =
            (row.upload.status, row.direct())
        {
            let total = row.upload.bytes as u64;
            for (number, offset) in (1..).zip((0..total).step_by(part_bytes as usize)) {
                let bytes = part_bytes.min(total - offset);
                let url =
                    self.storage.sign_part(key, multipart_id, number, self.settings.upload_idle).await?;
                direct_parts.push(DirectPart { offset, bytes, url: url.into() });
            }
        }
        let file = match &row.file_id {
            Some(file_id) => Some(self.settled_file(caller, file_id).await?),
            None => None,
        };
        Ok(Upload { file, direct_parts, ..row.upload })
    }

    pub async fn add_upload_part(
        &self,
        caller: &Caller,
        id: &str,
        body: impl Stream<Item = Result<Bytes>>,
    ) -> Result<UploadPart> {
        let row = self.touch_upload(self.db(), caller, id).await?;
        row.require_pending()?;
        if row.direct().is_some() {
            return Err(Error::invalid(
                "direct_upload",
                "This upload is direct. PUT each part to its own URL.",
            ));
        }
        let mut room = row.upload.bytes;
        let body = body.map(|chunk| {
            room -= chunk.as_ref().map_or(0, |chunk| chunk.len() as i64);
            if room < 0 {
                Err(Error::invalid_value("data", "the part is larger than the whole upload"))
            } else {
                chunk
            }
        });
        // Parts that were sent twice can add up to more than was set aside.
        let sent = sqlx::query_scalar(
            "SELECT coalesce(sum(bytes), 0)::bigint FROM upload_parts WHERE upload_id = $1",
        );
        let sent: i64 = sent.bind(id).fetch_one(self.db()).await?;
        let quota =
            Room::of(self.db(), &caller.project_id).await?.with_reserved((row.upload.bytes - sent).max(0));
        let (key, content) = self.store_object(&caller.project_id, quota.watch(body)).await?;

        // If the upload closed meanwhile, the row still goes in, so that the janitor finds the object.
        let mut tx = self.db().begin().await?;
        let row = self.touch_upload(&mut *tx, caller, id).await?;
        keep_object(&mut tx, &key).await?;
        let part = sqlx::query_as(
            "INSERT INTO upload_parts (id, upload_id, object_key, bytes) VALUES ($1, $2, $3, $4) RETURNING *",
        )
        .bind(new_id("part_"))
        .bind(id)
        .bind(key)
        .bind(content.bytes as i64)
        .fetch_one(&mut *tx)
        .await?;
        tx.commit().await?;
        row.require_pending().map(|()| part)
    }

    /// Completing twice gives the same file, so a client may retry.
    pub async fn complete_upload(
        &self,
        caller: &Caller,
        id: &str,
        completion: UploadCompletion,
    ) -> Result<Upload> {
        let md5 = completion.md5.map(|md5| md5.to_ascii_lowercase());
        if md5.as_ref().is_some_and(|md5| !hex::decode(md5).is_ok_and(|bytes| bytes.len() == 16)) {
            return Err(Error::invalid_value("md5", "give 32 hexadecimal digits"));
        }
        let mut tx = self.db().begin().await?;
        let row = self.touch_upload(&mut *tx, caller, id).await?;
        if row.upload.status != UploadStatus::Completed {
            row.require_pending()?;
            let object_keys = self.gather_parts(&mut tx, &row, &completion.part_ids).await?;
            let info = FileInfo {
                filename: row.upload.filename,
                purpose: row.upload.purpose,
                expires_after_seconds: row.file_expires_after.map(|seconds| seconds as u32),
            };
            let source = Source::Pending {
                origin: Origin::Parts { object_keys, md5 },
                bytes: row.upload.bytes as u64,
            };
            let file_id = super::insert(&mut tx, &caller.project_id, &info, source, None).await?;
            let details = json!({"filename": info.filename, "purpose": info.purpose, "upload_id": id});
            caller.audit(&mut tx, "file.created", &file_id, details).await?;
            sqlx::query(
                "UPDATE uploads SET status = 'completed', file_id = $2, multipart_id = NULL WHERE id = $1",
            )
            .bind(id)
            .bind(file_id)
            .execute(&mut *tx)
            .await?;
        }
        tx.commit().await?;
        self.get_upload(caller, id).await
    }

    /// The objects that make up the file, in order, once they are known to add up to its size.
    async fn gather_parts(
        &self,
        tx: &mut Transaction,
        row: &UploadRow,
        part_ids: &[String],
    ) -> Result<Vec<String>> {
        let declared = row.upload.bytes as u64;
        let wrong = |problem: String| Err(Error::invalid_value("part_ids", problem));
        let (keys, total) = if let Some((key, multipart_id, part_bytes)) = row.direct() {
            // S3 would join an incomplete list, and discard the other parts.
            let expected = declared.div_ceil(part_bytes);
            if part_ids.len() as u64 != expected {
                return wrong(format!("give the ETags of all {expected} parts, not {}", part_ids.len()));
            }
            (vec![key.to_owned()], self.storage.finish_direct_upload(key, multipart_id, part_ids).await?)
        } else {
            let parts: Vec<(String, String, i64)> =
                sqlx::query_as("SELECT id, object_key, bytes FROM upload_parts WHERE upload_id = $1")
                    .bind(&row.upload.id)
                    .fetch_all(&mut **tx)
                    .await?;
            let parts: HashMap<_, _> = parts.into_iter().map(|(id, key, bytes)| (id, (key, bytes))).collect();
            let (mut keys, mut total, mut seen) = (Vec::new(), 0, HashSet::new());
            for id in part_ids {
                let Some((key, bytes)) = parts.get(id).filter(|_| seen.insert(id)) else {
                    return wrong(format!("{id} is named twice or is not a part of this upload"));
                };
                keys.push(key.clone());
                total += *bytes as u64;
            }
            (keys, total)
        };
        if total != declared {
            return wrong(format!(
                "the parts hold {total} bytes and the upload declared {declared}; name them all"
            ));
        }
        Ok(keys)
    }

    pub async fn cancel_upload(&self, caller: &Caller, id: &str) -> Result<Upload> {
        let mut tx = self.db().begin().await?;
        let row = self.touch_upload(&mut *tx, caller, id).await?;
        if row.upload.status != UploadStatus::Cancelled {
            row.require_pending()?;
            caller.audit(&mut tx, "upload.cancelled", id, json!({"filename": row.upload.filename})).await?;
        }
        sqlx::query("UPDATE uploads SET status = 'cancelled' WHERE id = $1")
            .bind(id)
            .execute(&mut *tx)
            .await?;
        tx.commit().await?;
        Ok(Upload { status: UploadStatus::Cancelled, ..row.upload })
    }

    /// Locks the upload and, if it is pending, keeps it from expiring.
    async fn touch_upload(&self, db: impl PgExecutor<'_>, caller: &Caller, id: &str) -> Result<UploadRow> {
        sqlx::query_as(
            "UPDATE uploads SET expires_at = CASE status WHEN 'pending' THEN now() + $3 ELSE expires_at END
             WHERE project_id = $1 AND id = $2 RETURNING *",
        )
        .bind(&caller.project_id)
        .bind(id)
        .bind(self.settings.upload_idle)
        .fetch_optional(db)
        .await?
        .ok_or_else(|| {
            Error::not_found("upload_not_found", format!("No upload {id} in this project. Start a new one."))
        })
    }

    /// Expires abandoned uploads, and hands the janitor the parts that no file is waiting for.
    pub(crate) async fn discard_spent_uploads(&self) -> Result<()> {
        sqlx::raw_sql(
            "UPDATE uploads SET status = 'expired' WHERE status = 'pending' AND expires_at < now();

             WITH spent AS (
                 SELECT id, object_key, multipart_id FROM uploads u WHERE status <> 'pending' AND NOT EXISTS
                     (SELECT FROM files f WHERE f.id = u.file_id AND f.status = 'uploaded' AND f.blob_id IS NULL)
             ), parts AS (
                 DELETE FROM upload_parts WHERE upload_id IN (SELECT id FROM spent) RETURNING object_key
             ), forgotten AS (
                 UPDATE uploads SET object_key = NULL, multipart_id = NULL
                 WHERE id IN (SELECT id FROM spent WHERE object_key IS NOT NULL)
             )
             INSERT INTO garbage (object_key, multipart_id)
             SELECT * FROM (SELECT object_key, NULL FROM parts
                            UNION SELECT object_key, multipart_id FROM spent WHERE object_key IS NOT NULL) o
             WHERE NOT EXISTS (SELECT FROM blobs b WHERE b.object_key = o.object_key) ON CONFLICT DO NOTHING;

             DELETE FROM uploads u WHERE status <> 'pending' AND expires_at < now() - interval '7 days'
                 AND object_key IS NULL AND NOT EXISTS (SELECT FROM upload_parts WHERE upload_id = u.id)",
        )
        .execute(self.db())
        .await?;
        Ok(())
    }
}
