//! A small durable queue for the service's own work. A chore may run twice; its result is guarded.

use std::time::Duration;

use sqlx::FromRow;
use tokio::task::JoinSet;
use tracing::Instrument;

use crate::{
    Error, Result, Service, Transaction,
    changes::{self, Topic},
};

const CLAIM: Duration = Duration::from_secs(15);
const CRASH_LIMIT: i32 = 5;
/// For each kind, so that slow downloads hold up neither the reading of uploads nor jobs.
const AT_ONCE: usize = 4;

#[derive(Clone, Copy, Debug, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Kind {
    FetchFile,
    ReadFile,
    AdmitJob,
    DeleteProject,
}

impl Kind {
    /// Past [`AT_ONCE`], a project that has none in hand may still begin one, so that it need not wait for another
    /// project's large files.
    fn ceiling(self) -> usize {
        match self {
            Self::FetchFile => 32,
            Self::ReadFile => 8,
            Self::AdmitJob | Self::DeleteProject => AT_ONCE,
        }
    }
}

pub enum Status {
    Done,
    /// What it needs is not there yet.
    NotYet,
    /// The same, and what it needs will [`wake`] it.
    UntilWoken,
}

#[derive(FromRow)]
struct Chore {
    kind: Kind,
    subject_id: String,
    crashes: i32,
    failures: i32,
}

pub async fn enqueue(tx: &mut Transaction, kind: Kind, subject_id: &str) -> Result<()> {
    sqlx::query("INSERT INTO chores (kind, subject_id) VALUES ($1, $2)")
        .bind(kind)
        .bind(subject_id)
        .execute(&mut **tx)
        .await?;
    Ok(changes::announce(&mut **tx, Topic::Chores(kind)).await?)
}

/// Only hastens them: a chore that is running just now misses it.
pub async fn wake(tx: &mut Transaction, kind: Kind, subject_ids: &[String]) -> Result<()> {
    let update = sqlx::query(
        "UPDATE chores SET due_at = now() WHERE kind = $1 AND subject_id = ANY($2) AND crashes = 0",
    );
    if update.bind(kind).bind(subject_ids).execute(&mut **tx).await?.rows_affected() > 0 {
        changes::announce(&mut **tx, Topic::Chores(kind)).await?;
    }
    Ok(())
}

impl Service {
    pub(crate) async fn run_chores(&self, kind: Kind) {
        let mut changes = self.changes.subscribe(Topic::Chores(kind));
        let mut running = JoinSet::new();
        while !self.shutdown.is_cancelled() {
            let claimed = match running.len() {
                busy if busy < kind.ceiling() => self.claim_chore(kind, busy < AT_ONCE).await,
                _ => Ok(None),
            };
            match claimed {
                Ok(Some(chore)) => {
                    running.spawn(self.clone().run_chore(chore));
                    continue;
                }
                Ok(None) => {}
                Err(error) => tracing::warn!(%error, "cannot reach the chore queue"),
            }
            tokio::select! {
                Some(ended) = running.join_next() => if let Ok(Err(error)) = ended {
                    tracing::warn!(%error, "cannot record the end of a chore");
                },
                _ = self.shutdown.run_until_cancelled(changes.wait()) => {}
            }
        }
        while running.join_next().await.is_some() {}
    }

    async fn claim_chore(&self, kind: Kind, of_any_project: bool) -> Result<Option<Chore>> {
        Ok(sqlx::query_as(
            "UPDATE chores SET due_at = now() + $2, crashes = crashes + 1
             WHERE kind = $1 AND subject_id = (
                 SELECT subject_id FROM chores c WHERE kind = $1 AND due_at <= now()
                     AND ((SELECT $3::bool) OR (SELECT project_id FROM files WHERE id = c.subject_id) NOT IN (
                         SELECT project_id FROM chores JOIN files ON id = subject_id
                         WHERE kind = $1 AND crashes > 0 AND due_at > now()))
                 ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED)
             RETURNING kind, subject_id, crashes - 1 AS crashes, failures",
        )
        .bind(kind)
        .bind(CLAIM)
        .bind(of_any_project)
        .fetch_optional(self.db())
        .await?)
    }

    async fn run_chore(self, chore: Chore) -> Result<()> {
        let span = tracing::info_span!("chore", kind = ?chore.kind, subject = chore.subject_id);
        let result = tokio::select! {
            result = self.perform(&chore).instrument(span) => result,
            () = self.keep_claim(&chore) => return Ok(()),
            () = self.shutdown.cancelled() => Ok(Status::NotYet),
        };
        let (delay, failures) = match result {
            Ok(Status::Done) => {
                sqlx::query("DELETE FROM chores WHERE kind = $1 AND subject_id = $2")
                    .bind(chore.kind)
                    .bind(&chore.subject_id)
                    .execute(self.db())
                    .await?;
                return Ok(());
            }
            Ok(Status::NotYet) => (Duration::from_secs(1), chore.failures),
            Ok(Status::UntilWoken) => (CLAIM, chore.failures),
            // A fault of ours, such as a storage outage, must not fail the user's work: wait it out.
            Err(error) => {
                tracing::error!(%error, subject = chore.subject_id, "a chore failed and will be retried");
                (Duration::from_secs(1 << chore.failures.min(6)), chore.failures + 1)
            }
        };
        sqlx::query(
            "UPDATE chores SET due_at = now() + $3, crashes = 0, failures = $4 WHERE kind = $1 AND subject_id = $2",
        )
        .bind(chore.kind)
        .bind(&chore.subject_id)
        .bind(delay)
        .bind(failures)
        .execute(self.db())
        .await?;
        Ok(())
    }

    /// Does the chore. A refusal is the subject's own fault, and is recorded on it.
    async fn perform(&self, chore: &Chore) -> Result<Status> {
        let id = &chore.subject_id;
        let result = match chore.kind {
            _ if chore.crashes >= CRASH_LIMIT => Err(Error::invalid(
                "processing_crashed",
                "The service stopped again and again while reading this data. Ask the operator to look at its log.",
            )),
            Kind::FetchFile => self.fetch_file(id).await,
            Kind::ReadFile => self.read_file(id).await,
            Kind::DeleteProject => self.erase_project(id).await,
            Kind::AdmitJob => self.admit_job(id).await,
        };
        let Err(Error::Refused(refusal)) = result else { return result };
        match chore.kind {
            Kind::FetchFile | Kind::ReadFile => self.reject_file(id, &refusal.message).await?,
            Kind::AdmitJob => self.reject_job(id, refusal).await?,
            Kind::DeleteProject => return Err(anyhow::anyhow!(refusal.message).into()),
        }
        Ok(Status::Done)
    }

    /// Returns if the chore is withdrawn, as when its file is deleted.
    async fn keep_claim(&self, chore: &Chore) {
        loop {
            tokio::time::sleep(CLAIM / 3).await;
            let renewal =
                sqlx::query("UPDATE chores SET due_at = now() + $3 WHERE kind = $1 AND subject_id = $2")
                    .bind(chore.kind)
                    .bind(&chore.subject_id)
                    .bind(CLAIM);
            match renewal.execute(self.db()).await {
                Ok(renewed) if renewed.rows_affected() == 0 => return,
                Ok(_) => {}
                Err(error) => tracing::warn!(%error, "cannot renew the claim on a chore"),
            }
        }
    }
}
