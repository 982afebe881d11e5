//! What a worker tells the service about an attempt. Only a live attempt of its own cluster gets through.

use bytes::Bytes;
use futures::Stream;
use sqlx::{FromRow, PgExecutor};
use tunery_protocol::{
    content::{Content, Sha256},
    run_folder::{Event, Level, Manifest, Outcome},
    worker::{Ending, EventBatch, EventOffset, Progress, Work, codes},
};

use super::{AttemptKind, AttemptState};
use crate::{
    Error, Result, Service, Transaction,
    blobs::{Download, StoredFiles},
    changes::{self, Topic},
    clusters::Worker,
    jobs::JobRow,
    text,
};

#[derive(FromRow)]
struct LiveAttempt {
    project_id: String,
    job_id: Option<String>,
    number: i32,
    kind: AttemptKind,
    state: AttemptState,
    #[sqlx(json)]
    work: Work,
    events_offset: i64,
}

impl LiveAttempt {
    async fn load(db: impl PgExecutor<'_>, worker: &Worker, id: &str) -> Result<Self> {
        worker.require_lease()?;
        sqlx::query_as(
            "SELECT * FROM attempts WHERE id = $1 AND cluster_id = $2 AND state NOT IN ('waiting', 'ended')
             FOR NO KEY UPDATE",
        )
        .bind(id)
        .bind(&worker.cluster_id)
        .fetch_optional(db)
        .await?
        .ok_or_else(|| {
            Error::not_found(codes::ATTEMPT_OVER, format!("This cluster has no live attempt {id}."))
        })
    }

    fn reads(&self, sha256: &Sha256) -> bool {
        let (preparation, checkpoint) = match &self.work {
            Work::Prepare(preparation) => (preparation, None),
            Work::Train { preparation, resume_from, .. } => (preparation, resume_from.as_ref()),
            Work::Serve { .. } => return false,
        };
        let saved = checkpoint.into_iter().flat_map(|manifest| &manifest.files).map(|file| &file.content);
        saved
            .chain([&preparation.training])
            .chain(&preparation.validation)
            .any(|content| content.sha256 == *sha256)
    }
}

/// An attempt and its job, both locked.
struct Locked {
    tx: Transaction,
    attempt: LiveAttempt,
    job: Option<JobRow>,
}

impl Service {
    async fn lock_attempt(&self, worker: &Worker, id: &str) -> Result<Locked> {
        let job_id = LiveAttempt::load(self.db(), worker, id).await?.job_id;
        let mut tx = self.db().begin().await?;
        let job = match job_id {
            Some(job_id) => Some(JobRow::lock(&mut tx, &job_id).await?),
            None => None,
        };
        let attempt = LiveAttempt::load(&mut *tx, worker, id).await?;
        Ok(Locked { tx, attempt, job })
    }

    pub async fn report_progress(&self, worker: &Worker, id: &str, progress: Progress) -> Result<()> {
        let Locked { mut tx, attempt, job } = self.lock_attempt(worker, id).await?;
        let training = job.filter(|job| !job.status.is_final() && attempt.kind == AttemptKind::Run);
        // A restarted worker repeats itself, so a report of an earlier phase changes nothing.
        match (progress, attempt.state) {
            (Progress::Staging { detail }, AttemptState::Assigned) => {
                describe(&mut tx, id, &detail, false).await?
            }
            (Progress::Pending { detail, blocked }, AttemptState::Submitted) => {
                describe(&mut tx, id, &detail, blocked).await?;
            }
            (Progress::Submitted { slurm_job_id, script }, AttemptState::Assigned) => {
                sqlx::query(
                    "UPDATE attempts SET state = 'submitted', slurm_job_id = $2, script = $3, submitted_at = now()
                     WHERE id = $1",
                )
                .bind(id)
                .bind(&slurm_job_id)
                .bind(script)
                .execute(&mut *tx)
                .await?;
                if let (Some(job), Some(slurm_job_id)) = (training, slurm_job_id) {
                    job.note(&mut tx, Level::Info, &format!("Submitted to Slurm as job {slurm_job_id}."))
                        .await?;
                }
            }
            (Progress::Running { nodes }, AttemptState::Submitted) => {
                sqlx::query(
                    "UPDATE attempts SET state = 'running', nodes = $2, started_at = now() WHERE id = $1",
                )
                .bind(id)
                .bind(&nodes)
                .execute(&mut *tx)
                .await?;
                let preparing = attempt.kind == AttemptKind::Prepare;
                describe(
                    &mut tx,
                    id,
                    if preparing { "Tokenizing the data." } else { "Loading the model." },
                    false,
                )
                .await?;
                if let Some(job) = training {
                    job.mark_running(&mut tx, &nodes).await?;
                }
            }
            _ => {}
        }
        Ok(tx.commit().await?)
    }

    pub async fn report_events(&self, worker: &Worker, id: &str, batch: EventBatch) -> Result<EventOffset> {
        let Locked { mut tx, attempt, job } = self.lock_attempt(worker, id).await?;
        if batch.from_offset != attempt.events_offset as u64 || batch.to_offset <= batch.from_offset {
            return Ok(EventOffset { offset: attempt.events_offset as u64 });
        }
        let address = batch.events.iter().rev().find_map(|event| match event {
            Event::Listening { address } => Some(address),
            _ => None,
        });
        let detail = match job.filter(|job| !job.status.is_final()) {
            Some(job) => job.record(&mut tx, attempt.number, &batch.events).await?,
            None => None,
        };
        sqlx::query(
            "UPDATE attempts SET events_offset = $2, address = coalesce($3, address), detail = coalesce($4, detail)
             WHERE id = $1",
        )
        .bind(id)
        .bind(batch.to_offset as i64)
        .bind(address)
        .bind(detail)
        .execute(&mut *tx)
        .await?;
        if address.is_some() {
            changes::announce(&mut *tx, Topic::Attempts).await?;
        }
        tx.commit().await?;
        Ok(EventOffset { offset: batch.to_offset })
    }

    pub async fn report_checkpoint(&self, worker: &Worker, id: &str, manifest: Manifest) -> Result<()> {
        let Locked { mut tx, attempt, job } = self.lock_attempt(worker, id).await?;
        if let Some(job) = job.filter(|job| !job.status.is_final()) {
            job.publish_checkpoint(&mut tx, attempt.number, manifest).await?;
        }
        Ok(tx.commit().await?)
    }

    pub async fn report_ending(&self, worker: &Worker, id: &str, mut ending: Ending) -> Result<()> {
        let attempt = LiveAttempt::load(self.db(), worker, id).await?;
        let results = match (&attempt.job_id, attempt.kind, ending.outcome) {
            (Some(job_id), AttemptKind::Run, Outcome::Completed) => {
                Some(self.store_metrics_csv(&attempt.project_id, job_id).await?)
            }
            _ => None,
        };

        let Locked { mut tx, attempt, job } = self.lock_attempt(worker, id).await?;
        // A cancel wins even over an attempt that finished before hearing of it.
        if job.as_ref().is_some_and(|job| job.status.is_final()) {
            ending.outcome = Outcome::Cancelled;
        }
        sqlx::query(
            "UPDATE attempts SET state = 'ended', outcome = $2, message = $3, ended_at = now(), work = NULL,
                 blocked = false WHERE id = $1",
        )
        .bind(id)
        .bind(ending.outcome)
        .bind(ending.message.as_deref().map(text::storable))
        .execute(&mut *tx)
        .await?;
        tracing::info!(attempt = id, outcome = ?ending.outcome, "an attempt ended");
        if let Some(job) = job {
            let completed = ending.outcome == Outcome::Completed;
            ending.artifacts.retain(|file| completed || file.path.as_str().starts_with("logs/"));
            let mut files = StoredFiles::verify(&mut tx, &attempt.project_id, &ending.artifacts).await?;
            for path in files.paths.iter_mut().filter(|path| path.starts_with("logs/")) {
                path.insert_str("logs/".len(), &format!("attempt-{}/", attempt.number));
            }
            job.add_artifacts(&mut tx, &files).await?;
            if !job.status.is_final() {
                job.go_on(&mut tx, attempt.kind, ending, &files, results.as_ref()).await?;
            }
        }
        changes::announce(&mut *tx, Topic::Attempts).await?;
        Ok(tx.commit().await?)
    }

    pub async fn open_attempt_input(&self, worker: &Worker, id: &str, sha256: &Sha256) -> Result<Download> {
        let attempt = LiveAttempt::load(self.db(), worker, id).await?;
        if !attempt.reads(sha256) {
            return Err(Error::not_found(
                "blob_not_found",
                format!("{sha256} is not an input of this attempt."),
            ));
        }
        self.open_content(&attempt.project_id, sha256).await
    }

    /// Gives the hash of what was really stored, for the worker to compare with its own.
    pub async fn receive_attempt_output(
        &self,
        worker: &Worker,
        id: &str,
        body: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Content> {
        let attempt = LiveAttempt::load(self.db(), worker, id).await?;
        Ok(self.store_blob(&attempt.project_id, body).await?.content)
    }
}

async fn describe(tx: &mut Transaction, id: &str, detail: &str, blocked: bool) -> Result<()> {
    let update = sqlx::query("UPDATE attempts SET detail = $2, blocked = $3 WHERE id = $1");
    update.bind(id).bind(text::storable(detail)).bind(blocked).execute(&mut **tx).await?;
    Ok(())
}
