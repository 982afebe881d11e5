//! A small durable queue for the service's own work. A chore may run twice; its result is guarded.

use std::time::Duration;

use sqlx::FromRow;
use tracing::Instrument;

use crate::{
    Error, Result, Service, Transaction,
    changes::{self, Topic},
};

const CLAIM: Duration = Duration::from_secs(15);
const CRASH_LIMIT: i32 = 5;

#[derive(Clone, Copy, Debug, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Kind {
    ReadFile,
    AdmitJob,
}

pub enum Status {
    Done,
    /// What it needs is not there yet.
    NotYet,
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
    Ok(changes::announce(&mut **tx, Topic::Chores).await?)
}

impl Service {
    pub(crate) async fn run_chores(self) {
        let mut changes = self.changes.subscribe(Topic::Chores);
        while !self.shutdown.is_cancelled() {
            let worked = self.run_next_chore().await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot reach the chore queue");
                false
            });
            if !worked {
                self.shutdown.run_until_cancelled(changes.wait()).await;
            }
        }
    }

    async fn run_next_chore(&self) -> Result<bool> {
        let claimed: Option<Chore> = sqlx::query_as(
            "UPDATE chores SET due_at = now() + $1, crashes = crashes + 1
             WHERE (kind, subject_id) = (SELECT kind, subject_id FROM chores WHERE due_at <= now()
                                         ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED)
             RETURNING kind, subject_id, crashes - 1 AS crashes, failures",
        )
        .bind(CLAIM)
        .fetch_optional(self.db())
        .await?;
        let Some(chore) = claimed else { return Ok(false) };

        let span = tracing::info_span!("chore", kind = ?chore.kind, subject = chore.subject_id);
        let result = tokio::select! {
            result = self.perform(&chore).instrument(span) => result,
            never = self.keep_claim(&chore) => match never {},
            () = self.shutdown.cancelled() => Ok(Status::NotYet),
        };
        let (delay, failures) = match result {
            Ok(Status::Done) => {
                sqlx::query("DELETE FROM chores WHERE kind = $1 AND subject_id = $2")
                    .bind(chore.kind)
                    .bind(&chore.subject_id)
                    .execute(self.db())
                    .await?;
                return Ok(true);
            }
            Ok(Status::NotYet) => (Duration::from_secs(1), chore.failures),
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
        Ok(true)
    }

    /// Does the chore. A refusal is the subject's own fault, and is recorded on it.
    async fn perform(&self, chore: &Chore) -> Result<Status> {
        let id = &chore.subject_id;
        let result = match chore.kind {
            _ if chore.crashes >= CRASH_LIMIT => Err(Error::invalid(
                "processing_crashed",
                "The service stopped again and again while reading this data. Ask the operator to look at its log.",
            )),
            Kind::ReadFile => self.read_file(id).await,
            Kind::AdmitJob => self.admit_job(id).await,
        };
        let Err(Error::Refused(refusal)) = result else { return result };
        match chore.kind {
            Kind::ReadFile => self.reject_file(id, &refusal.message).await?,
            Kind::AdmitJob => self.reject_job(id, refusal).await?,
        }
        Ok(Status::Done)
    }

    async fn keep_claim(&self, chore: &Chore) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(CLAIM / 3).await;
            let renewal =
                sqlx::query("UPDATE chores SET due_at = now() + $3 WHERE kind = $1 AND subject_id = $2")
                    .bind(chore.kind)
                    .bind(&chore.subject_id)
                    .bind(CLAIM);
            if let Err(error) = renewal.execute(self.db()).await {
                tracing::warn!(%error, "cannot renew the claim on a chore");
            }
        }
    }
}
