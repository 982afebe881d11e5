//! A project's storage quota. It refuses what users send, and never what a job has made.

use bytes::Bytes;
use futures::{Stream, StreamExt};
use sqlx::{FromRow, PgExecutor};

use crate::{Error, RefusalKind, Result, Transaction};

#[derive(Clone, Copy, FromRow)]
struct Level {
    stored: i64,
    most: i64,
}

/// What a project could still store when this was read.
#[derive(Clone, Copy)]
pub struct Room(Option<Level>);

impl Room {
    pub async fn of(db: impl PgExecutor<'_>, project_id: &str) -> Result<Self> {
        let level = sqlx::query_as(
            "SELECT stored_bytes(id) AS stored, max_stored_bytes AS most FROM projects WHERE id = $1 AND max_stored_bytes IS NOT NULL",
        );
        Ok(Self(level.bind(project_id).fetch_optional(db).await?))
    }

    /// For bytes of which this many are counted already.
    pub fn with_reserved(self, bytes: i64) -> Self {
        Self(self.0.map(|Level { stored, most }| Level { stored: stored.min(most) - bytes, most }))
    }

    pub fn admit(self, bytes: u64) -> Result<()> {
        let Some(Level { stored, most }) =
            self.0.filter(|level| i128::from(level.stored) + i128::from(bytes) > level.most.into())
        else {
            return Ok(());
        };
        let needed = i128::from(stored) + i128::from(bytes);
        let message = format!(
            "This project may store {most} bytes, and this needs at least {needed}. Delete files, jobs, models or snapshots, or ask an \
             instance admin for more."
        );
        Err(Error::refused(RefusalKind::Exhausted, "storage_quota_exceeded", message))
    }

    /// Fails at the first chunk that does not fit.
    pub fn watch(self, source: impl Stream<Item = Result<Bytes>>) -> impl Stream<Item = Result<Bytes>> {
        let mut seen = 0;
        source.map(move |chunk| {
            seen += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
            chunk.and_then(|chunk| self.admit(seen).map(|()| chunk))
        })
    }
}

/// The last step of a transaction that adds bytes. Such transactions take turns, so that uploads which each fitted
/// when they began cannot pass the quota together.
pub async fn require_within_quota(tx: &mut Transaction, project_id: &str) -> Result<()> {
    let turn = sqlx::query(
        "SELECT pg_advisory_xact_lock(hashtext(id)) FROM projects WHERE id = $1 AND max_stored_bytes IS NOT NULL",
    );
    match turn.bind(project_id).fetch_optional(&mut **tx).await? {
        Some(_) => Room::of(&mut **tx, project_id).await?.admit(0),
        None => Ok(()),
    }
}
