//! Bringing in the bytes of a file that did not arrive in one request.

use futures::{StreamExt, TryStreamExt};
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};
use tunery_protocol::content::Hasher;

use super::{FileRow, imports::Import};
use crate::{
    Error, Result, Service,
    chores::{self, Status},
    limits::storage::{Room, require_within_quota},
};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    Parts { object_keys: Vec<String>, md5: Option<String> },
    Import(Import),
}

impl Service {
    /// The chore that gives the file its blob, and hands it on to be read.
    pub(crate) async fn fetch_file(&self, id: &str) -> Result<Status> {
        let Some(FileRow { project_id, origin: Some(origin), .. }) =
            FileRow::unsettled(self.db(), id).await?
        else {
            return Ok(Status::Done);
        };
        let (key, content) = match &origin.0 {
            Origin::Import(import) => {
                let room = Room::of(self.db(), &project_id).await?;
                self.store_object(&project_id, room.watch(self.download(&project_id, import).await?)).await?
            }
            Origin::Parts { object_keys, md5: expected } => {
                let mut md5 = expected.as_ref().map(|_| Md5::new());
                let chunks = futures::stream::iter(object_keys.clone())
                    .then(|key| async move { self.storage.read(&key, None).await })
                    .try_flatten()
                    .boxed()
                    .inspect_ok(|chunk| md5.iter_mut().for_each(|md5| md5.update(chunk)))
                    .boxed();
                let stored = if let [whole] = object_keys.as_slice() {
                    // One object is already the file, so it is hashed where it lies.
                    let mut hasher = Hasher::default();
                    chunks.map_ok(|chunk| hasher.update(&chunk)).try_collect::<()>().await?;
                    (whole.clone(), hasher.finish())
                } else {
                    self.store_object(&project_id, chunks).await?
                };
                if md5.map(|md5| hex::encode(md5.finalize())) != *expected {
                    let message =
                        "The parts do not add up to the given md5. Check their order, and upload again.";
                    return Err(Error::invalid("checksum_mismatch", message));
                }
                stored
            }
        };

        let mut tx = self.db().begin().await?;
        let blob = self.register(&mut tx, &project_id, &key, &content).await?;
        let updated = sqlx::query(
            "UPDATE files SET blob_id = $2, bytes = $3, origin = NULL WHERE id = $1 AND status = 'uploaded'
                 AND blob_id IS NULL",
        )
        .bind(id)
        .bind(blob.id)
        .bind(content.bytes as i64)
        .execute(&mut *tx)
        .await?;
        if updated.rows_affected() == 1 {
            chores::enqueue(&mut tx, chores::Kind::ReadFile, id).await?;
            // An upload had its bytes set aside when it began.
            if matches!(origin.0, Origin::Import(_)) {
                require_within_quota(&mut tx, &project_id).await?;
            }
            tx.commit().await?;
        }
        Ok(Status::Done)
    }
}
