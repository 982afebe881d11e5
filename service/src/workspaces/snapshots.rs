//! A snapshot: a list of files, and where the bytes of each lie.

use serde_json::json;
use std::collections::{HashMap, HashSet};

use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use sqlx::FromRow;
use tunery_protocol::content::{RelativePath, Sha256};
use utoipa::ToSchema;

use crate::{
    ByteStream, Error, Result, Service,
    access::Caller,
    error::on_constraint,
    text,
    wire::{Deleted, Page, PageQuery, Timestamp, new_id, object_tag},
};

pub(crate) const ID_PREFIX: &str = "snap-";
pub(super) const MOST_FILES: usize = 200_000;
/// The longest name that file systems take.
const LONGEST_NAME: usize = 255;

object_tag!(SnapshotTag = "workspace.snapshot");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Snapshot {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: SnapshotTag,
    pub workspace: String,
    pub file_count: i64,
    pub bytes: i64,
    pub created_at: Timestamp,
    #[serde(skip)]
    manifest: Sha256,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotFile {
    pub path: RelativePath,
    pub sha256: Sha256,
    pub bytes: u64,
    #[serde(default)]
    pub executable: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotFiles {
    pub files: Vec<SnapshotFile>,
}

/// The stored form, a blob of JSON. Fields may be added only with a default.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub packs: Vec<Sha256>,
    pub files: Vec<Packed>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Packed {
    pub file: SnapshotFile,
    /// An index into `packs`.
    pub pack: usize,
    pub start: u64,
}

fn check(files: &[SnapshotFile]) -> Result<()> {
    let refuse = |problem| Err(Error::invalid_value("files", problem));
    if files.len() > MOST_FILES {
        return refuse(format!(
            "a snapshot holds up to {MOST_FILES}; list data in .tuneryignore, and give it as an input"
        ));
    }
    let mut paths = HashSet::with_capacity(files.len());
    for path in files.iter().map(|file| file.path.as_str()) {
        if !paths.insert(path) {
            return refuse(format!("{path} is listed twice"));
        }
        if path.split('/').any(|name| name.len() > LONGEST_NAME) {
            return refuse(format!("{path} has a name of more than {LONGEST_NAME} bytes; shorten it"));
        }
    }
    let mut folders = paths.iter().flat_map(|path| path.match_indices('/').map(|(end, _)| &path[..end]));
    folders
        .find(|folder| paths.contains(folder))
        .map_or(Ok(()), |path| refuse(format!("{path} is both a file and a folder")))
}

fn content_missing(what: impl std::fmt::Display) -> Error {
    let message = format!(
        "The project lacks the bytes of {what}. Send them to the workspace's `contents`, and ask again."
    );
    Error::conflict("content_missing", message).about("files")
}

macro_rules! select_snapshots {
    ($rest:literal) => {
        concat!(
            "SELECT s.*, w.name AS workspace FROM snapshots s JOIN workspaces w ON w.id = workspace_id
             WHERE project_id = $1 AND w.name = $2 ",
            $rest
        )
    };
}

impl Service {
    /// The same files as the newest snapshot's give that one again, so a request can be repeated.
    pub async fn create_snapshot(
        &self,
        caller: &Caller,
        workspace: &str,
        new: SnapshotFiles,
    ) -> Result<Snapshot> {
        text::check_name("name", workspace)?;
        let mut files = new.files;
        check(&files)?;
        files.sort_by(|a, b| a.path.cmp(&b.path));
        let digest = Sha256::of_json(&files);
        let same = sqlx::query_as(select_snapshots!(
            "AND digest = $3 AND s.id = (SELECT max(id) FROM snapshots WHERE workspace_id = w.id)"
        ));
        if let Some(same) =
            same.bind(&caller.project_id).bind(workspace).bind(&digest).fetch_optional(self.db()).await?
        {
            return Ok(same);
        }
        let (manifest, mut blob_ids) = self.locate(&caller.project_id, files).await?;
        let json = futures::stream::iter([Ok(serde_json::to_vec(&manifest)?.into())]);
        let stored = self.store_blob(&caller.project_id, json).await?;
        blob_ids.push(stored.id);
        let (mut tx, id) = (self.db().begin().await?, new_id(ID_PREFIX));
        sqlx::query(
            "WITH workspace AS (
                 INSERT INTO workspaces (id, project_id, name) VALUES ($1, $2, $3)
                 ON CONFLICT (project_id, name) DO UPDATE SET name = $3 RETURNING id
             ), snapshot AS (
                 INSERT INTO snapshots (id, workspace_id, digest, manifest, file_count, bytes)
                 SELECT $4, id, $5, $6, $7, $8 FROM workspace)
             INSERT INTO snapshot_blobs SELECT DISTINCT $4, unnest($9::bigint[])",
        )
        .bind(new_id("workspace-"))
        .bind(&caller.project_id)
        .bind(workspace)
        .bind(&id)
        .bind(digest)
        .bind(&stored.content.sha256)
        .bind(manifest.files.len() as i64)
        .bind(manifest.files.iter().map(|packed| packed.file.bytes).sum::<u64>() as i64)
        .bind(blob_ids)
        .execute(&mut *tx)
        .await
        .map_err(on_constraint(
            "snapshot_blobs_blob_id_fkey",
            content_missing("files that were sent too long ago"),
        ))?;
        let details = json!({"workspace": workspace, "file_count": manifest.files.len()});
        caller.audit(&mut tx, "snapshot.created", &id, details).await?;
        crate::limits::storage::require_within_quota(&mut tx, &caller.project_id).await?;
        tx.commit().await?;
        self.get_snapshot(caller, workspace, &id).await
    }

    /// Also gives the ids of the packs' blobs.
    async fn locate(&self, project_id: &str, files: Vec<SnapshotFile>) -> Result<(Manifest, Vec<i64>)> {
        let rows: Vec<(Sha256, i64, i64, i64)> = sqlx::query_as(
            "SELECT sha256, bytes, blob_id, start FROM packed_contents WHERE project_id = $1 AND sha256 = ANY($2)",
        )
        .bind(project_id)
        .bind(files.iter().map(|file| file.sha256.as_str()).collect::<Vec<_>>())
        .fetch_all(self.db())
        .await?;
        let (blob_ids, packs): (Vec<i64>, Vec<Sha256>) =
            sqlx::query_as::<_, (i64, Sha256)>("SELECT id, sha256 FROM blobs WHERE id = ANY($1) ORDER BY id")
                .bind(rows.iter().map(|row| row.2).collect::<HashSet<_>>().into_iter().collect::<Vec<_>>())
                .fetch_all(self.db())
                .await?
                .into_iter()
                .unzip();
        let places: HashMap<_, _> = rows
            .iter()
            .map(|(sha256, bytes, blob, start)| ((sha256, *bytes as u64), (blob, *start as u64)))
            .collect();
        let place = |file: SnapshotFile| {
            let found = places
                .get(&(&file.sha256, file.bytes))
                .and_then(|&(blob, start)| Some((blob_ids.binary_search(blob).ok()?, start)));
            let (pack, start) = found.ok_or_else(|| content_missing(&file.path))?;
            Ok(Packed { file, pack, start })
        };
        let files = files.into_iter().map(place).collect::<Result<_>>()?;
        Ok((Manifest { packs, files }, blob_ids))
    }

    /// `id` may be `latest`.
    pub async fn get_snapshot(&self, caller: &Caller, workspace: &str, id: &str) -> Result<Snapshot> {
        let query =
            sqlx::query_as(select_snapshots!("AND ($3 = 'latest' OR s.id = $3) ORDER BY s.id DESC LIMIT 1"));
        match query.bind(&caller.project_id).bind(workspace).bind(id).fetch_optional(self.db()).await? {
            Some(snapshot) => Ok(snapshot),
            None => self.get_workspace(caller, workspace).await.and(Err(no_such_snapshot(id))),
        }
    }

    pub async fn list_snapshots(
        &self,
        caller: &Caller,
        workspace: &str,
        query: &PageQuery,
    ) -> Result<Page<Snapshot>> {
        self.get_workspace(caller, workspace).await?;
        let rows = query.rows(100)?;
        let snapshots = sqlx::query_as(select_snapshots!(
            "AND ($3::text IS NULL OR s.id < $3) ORDER BY s.id DESC LIMIT $4"
        ))
        .bind(&caller.project_id)
        .bind(workspace)
        .bind(&query.after)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(snapshots, rows, |snapshot: &Snapshot| snapshot.id.clone()))
    }

    pub async fn list_snapshot_files(
        &self,
        caller: &Caller,
        workspace: &str,
        id: &str,
    ) -> Result<SnapshotFiles> {
        let snapshot = self.get_snapshot(caller, workspace, id).await?;
        let manifest = self.read_manifest(&caller.project_id, &snapshot.manifest).await?;
        Ok(SnapshotFiles { files: manifest.files.into_iter().map(|packed| packed.file).collect() })
    }

    pub async fn open_snapshot(&self, caller: &Caller, workspace: &str, id: &str) -> Result<ByteStream> {
        let snapshot = self.get_snapshot(caller, workspace, id).await?;
        self.snapshot_archive(&caller.project_id, &snapshot.manifest).await
    }

    pub async fn delete_snapshot(&self, caller: &Caller, workspace: &str, id: &str) -> Result<Deleted> {
        let id = self.get_snapshot(caller, workspace, id).await?.id;
        let mut tx = self.db().begin().await?;
        sqlx::query("DELETE FROM snapshots WHERE id = $1").bind(&id).execute(&mut *tx).await?;
        caller.audit(&mut tx, "snapshot.deleted", &id, json!({"workspace": workspace})).await?;
        tx.commit().await?;
        Ok(Deleted::new("workspace.snapshot", &id))
    }

    pub(super) async fn read_manifest(&self, project_id: &str, sha256: &Sha256) -> Result<Manifest> {
        let body = self.open_blob(&self.find_blob(project_id, sha256).await?).await?.body;
        Ok(serde_json::from_slice(&body.map_ok(Vec::from).try_concat().await?)?)
    }
}

pub(crate) fn no_such_snapshot(id: &str) -> Error {
    let message =
        format!("No snapshot {id} in this project. GET /v1/workspaces/{{name}}/snapshots lists them.");
    Error::not_found("snapshot_not_found", message)
}
