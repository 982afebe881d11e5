//! Jobs. Every change to one goes through [`JobRow`], which holds its row lock.

mod admission;
pub mod checkpoints;
pub mod commands;
pub mod control;
mod create;
pub mod curves;
mod defaults;
mod ephemeral;
pub mod events;
pub mod hyperparameters;
pub(crate) mod journal;
pub mod ledger;
mod lifecycle;
pub mod logs;
pub mod offer;
mod origin;
pub mod overview;
pub mod progress;
pub mod request;
pub mod results;
mod retry;
pub mod stream;
pub mod submission;
pub mod view;
mod work;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use sqlx::{FromRow, PgExecutor};
use tunery_protocol::{
    fine_tune::{Extras, Hyperparameters, MethodType},
    model::BaseModel,
    run_folder::Cause,
    site::{Priority, Resources},
};
use utoipa::ToSchema;

pub(crate) use self::lifecycle::Ended;
use self::{commands::CommandSpec, hyperparameters::Choices};
use crate::{Error, Refusal, Result, Transaction, access::Caller};

const TRAINING: &str = "training_file";
const VALIDATION: &str = "validation_file";
/// Begins the names of the inputs that hold the records' pictures.
const PICTURES: &str = "pictures/";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum JobKind {
    FineTune,
    Command,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum JobStatus {
    ValidatingFiles,
    Queued,
    Running,
    Paused,
    Succeeded,
    Failed,
    Cancelled,
}

impl JobStatus {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }

    /// What a job with no live attempt is doing.
    fn detail(self) -> &'static str {
        if self == Self::ValidatingFiles { "Reading the dataset." } else { "Checking its inputs." }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct JobError {
    pub code: String,
    pub message: String,
    pub param: Option<String>,
}

impl JobError {
    fn new(code: &str, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into(), param: None }
    }
}

impl From<Refusal> for JobError {
    fn from(why: Refusal) -> Self {
        Self { code: why.code.into(), message: why.message, param: why.param }
    }
}

/// The stored form of a fine-tune. Fields may be added only with a default.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FineTune {
    pub base_model: BaseModel,
    /// The tuned model whose weights it starts from.
    parent_model: Option<String>,
    from_checkpoint: Option<String>,
    training_file: String,
    validation_file: Option<String>,
    seed: u32,
    suffix: Option<String>,
    dry_run: bool,
    #[serde(default)]
    ephemeral: bool,
    skip_invalid_records: bool,
    hold_out: bool,
    method: MethodType,
    choices: Choices,
    extras: Extras,
    /// Defaults depend on the number of records, so this is absent while the file is being read.
    hyperparameters: Option<Hyperparameters>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum Spec {
    FineTune(Box<FineTune>),
    Command(Box<CommandSpec>),
}

impl Spec {
    pub fn is_command(&self) -> bool {
        matches!(self, Self::Command(_))
    }

    fn is_dry_run(&self) -> bool {
        match self {
            Self::FineTune(spec) => spec.dry_run,
            Self::Command(spec) => spec.settings.dry_run,
        }
    }

    /// The status until it is prepared.
    fn first_status(&self) -> JobStatus {
        if self.is_command() { JobStatus::Queued } else { JobStatus::ValidatingFiles }
    }
}

/// Those of [`JobRow`]. The others, such as the preflight, can be long.
macro_rules! job_columns {
    () => {
        "id, project_id, cluster_id, status, spec, resources, priority, paused_by, preflight IS NOT NULL AS is_prepared,
         highest_step, user_id, counted_tokens, setbacks, memory_level"
    };
}
pub(crate) use job_columns;

#[derive(FromRow)]
pub(crate) struct JobRow {
    pub id: String,
    pub project_id: String,
    pub cluster_id: String,
    pub status: JobStatus,
    #[sqlx(json)]
    pub spec: Spec,
    #[sqlx(json)]
    resources: Resources,
    priority: Priority,
    paused_by: Option<Cause>,
    is_prepared: bool,
    pub highest_step: i64,
    user_id: Option<String>,
    counted_tokens: i64,
    setbacks: i32,
    memory_level: i32,
}

impl JobRow {
    /// Lock order everywhere: the job, then its attempt.
    pub async fn lock(tx: &mut Transaction, id: &str) -> Result<Self> {
        sqlx::query_as(concat!("SELECT ", job_columns!(), " FROM jobs WHERE id = $1 FOR NO KEY UPDATE"))
            .bind(id)
            .fetch_optional(&mut **tx)
            .await?
            .ok_or_else(|| no_such_job(id))
    }

    fn fine_tune(&self) -> Result<&FineTune> {
        match &self.spec {
            Spec::FineTune(spec) => Ok(spec),
            Spec::Command(_) => Err(anyhow::anyhow!("{} is no fine-tune", self.id).into()),
        }
    }

    fn command(&self) -> Result<&CommandSpec> {
        match &self.spec {
            Spec::Command(spec) => Ok(spec),
            Spec::FineTune(_) => Err(anyhow::anyhow!("{} is no command", self.id).into()),
        }
    }
}

impl FineTune {
    fn hyperparameters(&self) -> Result<&Hyperparameters> {
        Ok(self.hyperparameters.as_ref().context("an admitted job has hyperparameters")?)
    }
}

/// Whether it has work to lose. A command need never report a step, so for it having started is enough.
pub(crate) async fn has_begun(db: impl PgExecutor<'_>, id: &str) -> Result<bool> {
    let begun = sqlx::query_scalar(
        "SELECT highest_step >= 0 OR kind = 'command'
                AND EXISTS (SELECT FROM attempts a WHERE job_id = $1 AND a.kind = 'run' AND nodes <> '{}')
         FROM jobs WHERE id = $1",
    );
    Ok(begun.bind(id).fetch_one(db).await?)
}

pub(crate) async fn require_visible(db: impl PgExecutor<'_>, caller: &Caller, id: &str) -> Result<()> {
    let found =
        sqlx::query("SELECT FROM jobs WHERE project_id = $1 AND id = $2").bind(&caller.project_id).bind(id);
    found.fetch_optional(db).await?.map(drop).ok_or_else(|| no_such_job(id))
}

fn no_such_job(id: &str) -> Error {
    Error::not_found("job_not_found", format!("No job {id} in this project. GET /v1/jobs lists them."))
}
