//! A job as callers see it. A fine-tune is OpenAI's fine-tuning job, and more.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sqlx::{FromRow, PgConnection, types::Json};
use tunery_protocol::{
    fine_tune::Sample,
    run_folder::Cause,
    site::{Priority, Resources},
};
use utoipa::{IntoParams, ToSchema};

use super::{
    JobError, JobKind, JobStatus, Spec, commands::CommandSettings, hyperparameters::Choices, request::Method,
};
use crate::{
    Result, Service,
    access::Caller,
    attempts::AttemptState,
    clusters::Condition,
    column,
    integrations::{Integration, IntegrationRow},
    lookups::{Lookup, Placed},
    wire::{Page, PageQuery, Timestamp, object_tag},
};

object_tag!(FineTuneTag = "fine_tuning.job");
object_tag!(CommandTag = "job");

#[derive(Debug, Serialize, ToSchema)]
#[serde(untagged)]
pub enum Job {
    FineTune(Box<FineTuneJob>),
    Command(Box<CommandJob>),
}

impl Job {
    pub fn common(&self) -> &JobCommon {
        match self {
            Self::FineTune(job) => &job.common,
            Self::Command(job) => &job.common,
        }
    }
}

/// What jobs of every kind have.
#[derive(Debug, Serialize, ToSchema)]
pub struct JobCommon {
    pub id: String,
    pub kind: JobKind,
    /// The project's id.
    pub organization_id: String,
    /// Who started it. Null for a key that belongs to no user.
    pub user_id: Option<String>,
    pub status: JobStatus,
    /// What the job is doing or waiting for.
    pub status_detail: String,
    /// While it waits for its turn in Tunery's own queue: 1 is next.
    pub queue_position: Option<i64>,
    pub name: Option<String>,
    pub experiment: Option<String>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub compute: JobCompute,
    /// What preparation found. Of a fine-tune: token counts, the records that were cut or dropped, steps, memory
    /// and GPU-hours. Of any dry run: the batch script, and Slurm's answer to it.
    #[schema(value_type = Option<Object>)]
    pub preflight: Option<serde_json::Value>,
    /// Allocated time alone, over all attempts.
    pub gpu_hours: f64,
    pub integrations: Vec<Integration>,
    pub error: Option<JobError>,
    pub created_at: Timestamp,
    pub finished_at: Option<Timestamp>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct CommandJob {
    #[serde(flatten)]
    pub common: JobCommon,
    #[schema(inline)]
    pub object: CommandTag,
    #[serde(flatten)]
    pub settings: CommandSettings,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct FineTuneJob {
    #[serde(flatten)]
    pub common: JobCommon,
    #[schema(inline)]
    pub object: FineTuneTag,
    pub model: String,
    /// The commit of the base model that the job is pinned to.
    pub model_revision: String,
    pub training_file: String,
    pub validation_file: Option<String>,
    pub from_checkpoint: Option<String>,
    pub seed: u32,
    pub suffix: Option<String>,
    pub dry_run: bool,
    pub ephemeral: bool,
    pub skip_invalid_records: bool,
    pub hold_out: bool,
    pub sample_prompts: Vec<String>,
    pub merge_weights: bool,
    /// With every default resolved, once the training file has been read.
    pub method: Method,
    pub hyperparameters: Choices,
    pub fine_tuned_model: Option<String>,
    /// Filled in when the job succeeds.
    pub samples: Vec<Sample>,
    pub result_files: Vec<String>,
    pub trained_tokens: Option<i64>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct JobCompute {
    pub cluster: String,
    pub priority: Priority,
    #[serde(flatten)]
    pub resources: Resources,
}

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct JobFilter {
    pub experiment: Option<String>,
    #[param(inline)]
    pub kind: Option<JobKind>,
    #[param(inline)]
    pub status: Option<JobStatus>,
    /// Who started it: a user's id, or `me`.
    pub user_id: Option<String>,
    /// A cluster's name.
    pub cluster: Option<String>,
    /// Pairs that a job's metadata must hold.
    #[serde(skip)]
    pub metadata: BTreeMap<String, String>,
    #[serde(skip)]
    pub without_metadata: bool,
}

#[derive(FromRow)]
pub(crate) struct Row {
    /// The number of the newest entry of its journal.
    pub(super) last_event: i64,
    id: String,
    kind: JobKind,
    project_id: String,
    user_id: Option<String>,
    status: JobStatus,
    status_detail: String,
    attempt_detail: Option<String>,
    attempt_state: Option<AttemptState>,
    backing_off: Option<bool>,
    queue_position: Option<i64>,
    paused_by: Option<Cause>,
    name: Option<String>,
    gpu_hours: f64,
    cluster: String,
    #[sqlx(flatten)]
    condition: Condition,
    priority: Priority,
    experiment: Option<String>,
    metadata: Option<Json<BTreeMap<String, String>>>,
    spec: Json<Spec>,
    resources: Json<Resources>,
    preflight: Option<serde_json::Value>,
    samples: Json<Vec<Sample>>,
    error: Option<Json<JobError>>,
    integrations: Json<Vec<IntegrationRow>>,
    fine_tuned_model: Option<String>,
    result_file_id: Option<String>,
    trained_tokens: Option<i64>,
    created_at: Timestamp,
    finished_at: Option<Timestamp>,
}

/// The live attempt is found by `ended_at`. By `state`, statistics from a quiet time lead to a scan of all live ones.
macro_rules! select_jobs {
    ($start:literal, $rest:literal) => {
        concat!(
            $start,
            "SELECT j.*, a.detail AS attempt_detail, a.state AS attempt_state, a.not_before > now() AS backing_off,
                    c.name AS cluster, c.last_seen_at, c.refusal, c.maintenance, nullif(c.inventory->'trouble', 'null') AS trouble,
                    (SELECT coalesce(sum(gpu_hours(own, '-infinity')), 0) FROM attempts own WHERE job_id = j.id) AS gpu_hours,
                    (SELECT coalesce(jsonb_agg(i ORDER BY position), '[]') FROM job_integrations i WHERE job_id = j.id) AS integrations,
                    CASE WHEN a.state = 'waiting' THEN (
                        SELECT count(*) FROM attempts o WHERE o.cluster_id = a.cluster_id AND o.state = 'waiting'
                            AND o.job_id IS NOT NULL
                            AND (o.priority > a.priority OR o.priority = a.priority AND split_part(o.job_id, '-', 2) <= j.arrival)
                    ) END AS queue_position
             FROM jobs j JOIN clusters c ON c.id = j.cluster_id LEFT JOIN LATERAL (SELECT cluster_id, state, priority, detail,
                 not_before FROM attempts WHERE job_id = j.id AND ended_at IS NULL OFFSET 0) a ON true ",
            $rest
        )
    };
}

impl Lookup for Row {
    /// A project's id and a job's.
    type Key = (String, String);

    async fn find_all(db: &mut PgConnection, keys: &[Self::Key]) -> sqlx::Result<Vec<Placed<Self>>> {
        sqlx::query_as(select_jobs!(
            "SELECT place, found.* FROM unnest((SELECT $1::text[]), (SELECT $2::text[]))
                 WITH ORDINALITY AS wanted (project, job, place), LATERAL (",
            "WHERE j.id = job OFFSET 0) found WHERE found.project_id = project"
        ))
        .bind(column(keys, |(project_id, _)| project_id))
        .bind(column(keys, |(_, id)| id))
        .fetch_all(db)
        .await
    }
}

impl Row {
    fn status_detail(&self) -> String {
        let live = self.attempt_detail.as_ref().zip(self.attempt_state).filter(|_| !self.status.is_final());
        let Some((detail, state)) = live else { return self.status_detail.clone() };
        let obstacle = match state {
            AttemptState::Waiting | AttemptState::Assigned => self.condition.obstacle(&self.cluster),
            AttemptState::Submitted => self.condition.fault(&self.cluster),
            _ => self.condition.silence(&self.cluster),
        };
        match (obstacle, self.queue_position, self.paused_by) {
            (Some(obstacle), ..) => obstacle,
            (None, None, Some(_)) if state == AttemptState::Running => {
                "Pausing: it stops once it has saved its work.".into()
            }
            (None, _, Some(_)) => self.status_detail.clone(),
            (None, Some(_), None) if self.backing_off == Some(true) => {
                "Waiting a while before it is tried again.".into()
            }
            (None, Some(place), None) => format!("{detail} It is number {place} in the queue."),
            (None, None, None) => detail.clone(),
        }
    }
}

impl From<Row> for Job {
    fn from(row: Row) -> Self {
        let common = JobCommon {
            status_detail: row.status_detail(),
            id: row.id,
            kind: row.kind,
            organization_id: row.project_id,
            user_id: row.user_id,
            status: row.status,
            queue_position: row.queue_position,
            name: row.name,
            experiment: row.experiment,
            metadata: row.metadata.map(|json| json.0),
            compute: JobCompute { cluster: row.cluster, priority: row.priority, resources: row.resources.0 },
            preflight: row.preflight,
            gpu_hours: row.gpu_hours,
            integrations: row.integrations.0.into_iter().map(Integration::from).collect(),
            error: row.error.map(|json| json.0),
            created_at: row.created_at,
            finished_at: row.finished_at,
        };
        let spec = match row.spec.0 {
            Spec::Command(spec) => {
                return Self::Command(Box::new(CommandJob {
                    common,
                    object: CommandTag::Tag,
                    settings: spec.settings,
                }));
            }
            Spec::FineTune(spec) => *spec,
        };
        let hyperparameters = spec.hyperparameters.map_or(spec.choices, Choices::from);
        Self::FineTune(Box::new(FineTuneJob {
            common,
            object: FineTuneTag::Tag,
            model: spec.parent_model.unwrap_or_else(|| spec.base_model.name.clone()),
            model_revision: spec.base_model.revision,
            training_file: spec.training_file,
            validation_file: spec.validation_file,
            from_checkpoint: spec.from_checkpoint,
            seed: spec.seed,
            suffix: spec.suffix,
            dry_run: spec.dry_run,
            ephemeral: spec.ephemeral,
            skip_invalid_records: spec.skip_invalid_records,
            hold_out: spec.hold_out,
            method: Method::new(spec.method, hyperparameters.clone()),
            sample_prompts: spec.extras.sample_prompts,
            merge_weights: spec.extras.merge_weights,
            samples: row.samples.0,
            hyperparameters,
            fine_tuned_model: row.fine_tuned_model,
            result_files: row.result_file_id.into_iter().collect(),
            trained_tokens: row.trained_tokens,
        }))
    }
}

impl Service {
    pub async fn get_job(&self, caller: &Caller, id: &str) -> Result<Job> {
        self.view_job(&caller.project_id, id).await
    }

    pub(crate) async fn view_job(&self, project_id: &str, id: &str) -> Result<Job> {
        self.job_row(project_id, id).await.map(Job::from)
    }

    pub(super) async fn job_row(&self, project_id: &str, id: &str) -> Result<Row> {
        let found = self.job_views.find(self.db(), (project_id.to_owned(), id.to_owned())).await?;
        found.ok_or_else(|| super::no_such_job(id))
    }

    pub async fn list_jobs(
        &self,
        caller: &Caller,
        filter: &JobFilter,
        query: &PageQuery,
    ) -> Result<Page<Job>> {
        let rows = query.rows(20)?;
        let cluster_id: Option<String> = match &filter.cluster {
            None => None,
            Some(name) => {
                let id = sqlx::query_scalar("SELECT id FROM clusters WHERE name = $1").bind(name);
                Some(id.fetch_optional(self.db()).await?.unwrap_or_default())
            }
        };
        let jobs: Vec<Row> = sqlx::query_as(select_jobs!(
            "",
            "WHERE j.project_id = $1
             AND ($2::text IS NULL OR arrival < split_part($2, '-', 2)) AND ($3::text IS NULL OR experiment = $3)
             AND ($4 = '{}'::jsonb OR metadata @> $4) AND (NOT $5 OR coalesce(metadata, '{}') = '{}')
             AND ($7::text IS NULL OR j.kind = $7) AND ($8::text IS NULL OR status = $8)
             AND ($9::text IS NULL OR j.user_id = CASE WHEN $9 = 'me' THEN $10 ELSE $9 END)
             AND ($11::text IS NULL OR j.cluster_id = $11) AND NOT ephemeral ORDER BY arrival DESC LIMIT $6"
        ))
        .bind(&caller.project_id)
        .bind(&query.after)
        .bind(&filter.experiment)
        .bind(Json(&filter.metadata))
        .bind(filter.without_metadata)
        .bind(rows)
        .bind(filter.kind)
        .bind(filter.status)
        .bind(&filter.user_id)
        .bind(&caller.user_id)
        .bind(cluster_id)
        // Planned for these values: which index is best depends on the filters that are set.
        .persistent(false)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(jobs.into_iter().map(Job::from).collect(), rows, |job: &Job| job.common().id.clone()))
    }
}
