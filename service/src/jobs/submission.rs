//! Creating a job exactly once, however often the request is sent.

use std::{collections::BTreeMap, time::Duration};

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::json;
use sqlx::{PgExecutor, types::Json};
use tunery_protocol::{
    content::Sha256,
    site::{Priority, Resources},
};

use super::{JobRow, Spec, job_columns, request::Compute, view::Job};
use crate::{
    Error, Result, Service, Transaction, access::Caller, clusters::Cluster, limits::storage::Room,
    quotas::Quota, text, wire::new_id,
};

/// Longer than the OpenAI client takes to time out and retry twice.
const RETRY_WINDOW: Duration = Duration::from_secs(25 * 60);

/// How a request says that it may have been sent before.
#[derive(Debug, Default)]
pub struct Repetition {
    pub idempotency_key: Option<String>,
    /// The OpenAI client sends no key, only a count of its retries.
    pub is_client_retry: bool,
}

pub(super) struct Submission<'a> {
    pub caller: &'a Caller,
    repetition: &'a Repetition,
    sha256: Sha256,
    /// Only for a request without an idempotency key.
    received_at: Option<DateTime<Utc>>,
}

impl Submission<'_> {
    /// The job that this same request has already made.
    async fn earlier_job(&self, db: impl PgExecutor<'_>) -> Result<Option<String>> {
        let Some(key) = &self.repetition.idempotency_key else {
            // A retry can also overtake the slow request that it repeats. Ordered by id, this could walk all jobs.
            return Ok(sqlx::query_scalar(
                "SELECT id FROM jobs WHERE api_key_id = $1 AND request_sha256 = $2 AND idempotency_key IS NULL
                     AND status NOT IN ('cancelled', 'failed')
                     AND CASE WHEN $3 THEN created_at > now() - $4 ELSE from_retry AND created_at > $5 END
                 ORDER BY created_at DESC LIMIT 1",
            )
            .bind(&self.caller.key_id)
            .bind(&self.sha256)
            .bind(self.repetition.is_client_retry)
            .bind(RETRY_WINDOW)
            .bind(self.received_at)
            .fetch_optional(db)
            .await?);
        };
        let earlier: Option<(String, Sha256)> = sqlx::query_as(
            "SELECT id, request_sha256 FROM jobs WHERE project_id = $1 AND idempotency_key = $2",
        )
        .bind(&self.caller.project_id)
        .bind(key)
        .fetch_optional(db)
        .await?;
        match earlier {
            Some((id, sha256)) if sha256 != self.sha256 => Err(Error::conflict(
                "idempotency_key_reused",
                format!("This Idempotency-Key made the job {id} from a different request. Use a new key."),
            )),
            other => Ok(other.map(|(id, _)| id)),
        }
    }

    /// Keeps a twin of this request waiting until the transaction ends. Gives the job if a twin came first.
    pub async fn lock(&self, tx: &mut Transaction) -> Result<Option<String>> {
        sqlx::query("SELECT pg_advisory_xact_lock(hashtext($1), hashtext($2))")
            .bind(&self.caller.project_id)
            .bind(self.repetition.idempotency_key.as_deref().unwrap_or(self.sha256.as_str()))
            .execute(&mut **tx)
            .await?;
        self.earlier_job(&mut **tx).await
    }

    pub async fn insert(
        &self,
        tx: &mut Transaction,
        place: &Place,
        labels: Labels,
        spec: &Spec,
    ) -> Result<JobRow> {
        let status = spec.first_status();
        let job: JobRow = sqlx::query_as(concat!(
            "INSERT INTO jobs (id, project_id, cluster_id, api_key_id, kind, status, status_detail, priority,
                               experiment, metadata, spec, resources, idempotency_key, request_sha256, from_retry, name, user_id)
             VALUES ($1, $2, $3, $4, $8->>'kind', $14, $15, $5, $6, $7, $8, $9, $10, $11, $12, $13, $16)
             RETURNING ",
            job_columns!()
        ))
        .bind(new_id(if matches!(spec, Spec::FineTune(_)) { "ftjob-" } else { "job-" }))
        .bind(&self.caller.project_id)
        .bind(&place.cluster.id)
        .bind(&self.caller.key_id)
        .bind(place.priority)
        .bind(labels.experiment)
        .bind(labels.metadata.map(Json))
        .bind(Json(spec))
        .bind(Json(&place.resources))
        .bind(&self.repetition.idempotency_key)
        .bind(&self.sha256)
        .bind(self.repetition.is_client_retry)
        .bind(labels.name)
        .bind(status)
        .bind(status.detail())
        .bind(&self.caller.user_id)
        .fetch_one(&mut **tx)
        .await?;
        // A command and its variables stay out: users paste tokens into them, and an event is kept for good.
        let details =
            json!({"cluster": place.cluster.name, "compute": place.resources, "priority": place.priority});
        self.caller.audit(tx, "job.created", &job.id, details).await?;
        tracing::info!(job = job.id, cluster = place.cluster.name, "creating a job");
        Ok(job)
    }
}

/// Where a job runs, within what its cluster and its project allow.
pub(super) struct Place {
    pub cluster: Cluster,
    priority: Priority,
    resources: Resources,
}

pub(super) struct Labels {
    pub name: Option<String>,
    pub experiment: Option<String>,
    pub metadata: Option<BTreeMap<String, String>>,
}

impl Service {
    /// A repetition gets its earlier job even if it is now refused, as when what it names has been deleted since.
    pub(super) async fn answer(&self, submission: &Submission<'_>, made: Result<String>) -> Result<Job> {
        let id = match made {
            Ok(id) => id,
            Err(error) => submission.earlier_job(self.db()).await?.ok_or(error)?,
        };
        self.get_job(submission.caller, &id).await
    }

    pub(super) async fn receive_submission<'a>(
        &self,
        caller: &'a Caller,
        repetition: &'a Repetition,
        request: &(impl Serialize + Sync),
    ) -> Result<Submission<'a>> {
        let received_at = match &repetition.idempotency_key {
            Some(key) => text::check_length("Idempotency-Key", key, 255).map(|()| None)?,
            None => sqlx::query_scalar("SELECT now()").fetch_one(self.db()).await?,
        };
        Ok(Submission { caller, repetition, sha256: Sha256::of_json(request), received_at })
    }

    pub(super) async fn find_place(&self, caller: &Caller, compute: Option<Compute>) -> Result<Place> {
        let compute = compute.unwrap_or_default();
        let mut db = self.db().acquire().await?;
        let cluster = Cluster::choose(&mut *db, caller, compute.cluster.as_deref()).await?;
        let priority = compute.priority.unwrap_or_default();
        let resources = cluster.fit(compute.resources(Resources::default())?, priority)?;
        let quota = Quota::load(&mut *db, &caller.project_id).await?;
        quota.admit(&resources, priority)?;
        if quota.max_stored_bytes.is_some() {
            Room::of(&mut *db, &caller.project_id).await?.admit(0)?;
        }
        Ok(Place { cluster, priority, resources })
    }
}
