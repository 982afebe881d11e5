//! What can happen, what each event says, and queueing it for the endpoints that want it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::{FromRow, types::Json};
use tunery_protocol::{
    run_folder::{Cause, Outcome},
    worker::UnhealthyNode,
};
use utoipa::ToSchema;

use crate::{
    Result, Transaction,
    changes::{self, Topic},
    jobs::JobStatus,
    text,
    wire::{ListTag, Timestamp, new_id, object_tag},
};

const MESSAGE_CHARACTERS: usize = 1000;

macro_rules! event_types {
    ($($variant:ident = $name:tt,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, sqlx::Type)]
        #[sqlx(type_name = "text")]
        pub enum WebhookEventType {
            $(#[serde(rename = $name)] #[sqlx(rename = $name)] $variant,)*
        }

        const ALL: &[WebhookEventType] = &[$(WebhookEventType::$variant),*];
    };
}
event_types! {
    FineTuneStarted = "fine_tuning.job.started",
    FineTuneSucceeded = "fine_tuning.job.succeeded",
    FineTuneFailed = "fine_tuning.job.failed",
    FineTuneCancelled = "fine_tuning.job.cancelled",
    FineTunePaused = "fine_tuning.job.paused",
    FineTuneInterrupted = "fine_tuning.job.interrupted",
    FineTuneCheckpointSaved = "fine_tuning.job.checkpoint_saved",
    CommandStarted = "command.job.started",
    CommandSucceeded = "command.job.succeeded",
    CommandFailed = "command.job.failed",
    CommandCancelled = "command.job.cancelled",
    CommandPaused = "command.job.paused",
    CommandInterrupted = "command.job.interrupted",
    CommandCheckpointSaved = "command.job.checkpoint_saved",
    FileProcessed = "file.processed",
    FileFailed = "file.failed",
    BudgetNearlySpent = "project.budget_nearly_spent",
    NodeUnhealthy = "cluster.node_unhealthy",
    WorkerSilent = "cluster.worker_silent",
}
use WebhookEventType::*;

#[derive(Debug, Serialize, ToSchema)]
pub struct WebhookEventTypes {
    #[schema(inline)]
    pub object: ListTag,
    pub data: Vec<WebhookEventType>,
}

pub fn types() -> WebhookEventTypes {
    WebhookEventTypes { object: ListTag::Tag, data: ALL.to_vec() }
}

object_tag!(EventTag = "event");

/// The body that an endpoint of the standard format receives.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct WebhookEvent {
    pub id: String,
    #[serde(skip_deserializing)]
    #[schema(inline)]
    pub object: EventTag,
    pub created_at: i64,
    pub r#type: WebhookEventType,
    /// The `id` of what it is about, a `message` for people, and what else belongs to its type.
    #[schema(value_type = Object)]
    pub data: Value,
}

impl WebhookEvent {
    pub(super) fn new(r#type: WebhookEventType, id: &str, message: &str, mut data: Value) -> Self {
        data["id"] = id.into();
        data["message"] = text::shortened(message, MESSAGE_CHARACTERS).into();
        let created_at = Timestamp::now().0.timestamp();
        Self {
            id: new_id("evt_"),
            object: EventTag::Tag,
            created_at,
            r#type,
            data: text::storable_json(data),
        }
    }

    pub(super) async fn tell_project(self, tx: &mut Transaction, project_id: &str) -> Result<()> {
        self.queue(tx, &[project_id.to_owned()]).await
    }

    /// To every project that may use the cluster.
    pub(super) async fn tell_cluster(self, tx: &mut Transaction, cluster_id: &str) -> Result<()> {
        let projects: Vec<String> = sqlx::query_scalar(
            "SELECT id FROM projects WHERE (SELECT embedded FROM clusters WHERE id = $1)
                 OR id IN (SELECT project_id FROM cluster_grants WHERE cluster_id = $1)",
        )
        .bind(cluster_id)
        .fetch_all(&mut **tx)
        .await?;
        self.queue(tx, &projects).await
    }

    async fn queue(self, tx: &mut Transaction, projects: &[String]) -> Result<()> {
        // Locked, so that an endpoint's deletion cannot fail the change that this event is about.
        let endpoints: Vec<String> = sqlx::query_scalar(
            "SELECT id FROM webhook_endpoints WHERE project_id = ANY($1) AND enabled AND $2 = ANY(event_types)
             FOR KEY SHARE",
        )
        .bind(projects)
        .bind(self.r#type)
        .fetch_all(&mut **tx)
        .await?;
        if endpoints.is_empty() {
            return Ok(());
        }
        sqlx::query("INSERT INTO webhook_deliveries (id, endpoint_id, event) SELECT *, $3 FROM unnest($1::text[], $2::text[])")
            .bind(endpoints.iter().map(|_| new_id("wh_")).collect::<Vec<_>>())
            .bind(&endpoints)
            .bind(Json(&self))
            .execute(&mut **tx)
            .await?;
        Ok(changes::announce(&mut **tx, Topic::Outgoing).await?)
    }
}

pub(crate) enum JobNews<'a> {
    Started { nodes: &'a [String] },
    Paused,
    Interrupted { outcome: Outcome, cause: Option<Cause>, said: &'a str },
    CheckpointSaved { id: &'a str, step: u32 },
    Ended,
}

#[derive(FromRow)]
struct JobFacts {
    project_id: String,
    is_fine_tune: bool,
    name: Option<String>,
    experiment: Option<String>,
    status: JobStatus,
    status_detail: String,
    paused_by: Option<Cause>,
    error_code: Option<String>,
    fine_tuned_model: Option<String>,
}

/// Called once the job's row shows the change.
pub(crate) async fn about_job(tx: &mut Transaction, id: &str, news: JobNews<'_>) -> Result<()> {
    let job: Option<JobFacts> = sqlx::query_as(
        "SELECT project_id, kind = 'fine_tune' AS is_fine_tune, name, experiment, status, status_detail, paused_by,
                error->>'code' AS error_code, fine_tuned_model FROM jobs WHERE id = $1 AND NOT ephemeral",
    )
    .bind(id)
    .fetch_optional(&mut **tx)
    .await?;
    let Some(job) = job else { return Ok(()) };
    let detail = job.status_detail;
    let ((for_fine_tune, for_command), said, mut data) = match news {
        JobNews::Started { nodes } => (
            (FineTuneStarted, CommandStarted),
            format!("Started on {}.", nodes.join(", ")),
            json!({"nodes": nodes}),
        ),
        JobNews::Paused => ((FineTunePaused, CommandPaused), detail, json!({"cause": job.paused_by})),
        JobNews::Interrupted { outcome, cause, said } => (
            (FineTuneInterrupted, CommandInterrupted),
            said.to_owned(),
            json!({"outcome": outcome, "cause": cause}),
        ),
        JobNews::CheckpointSaved { id, step } => (
            (FineTuneCheckpointSaved, CommandCheckpointSaved),
            format!("Saved a checkpoint at step {step}."),
            json!({"checkpoint_id": id, "step": step}),
        ),
        JobNews::Ended => match job.status {
            JobStatus::Succeeded => (
                (FineTuneSucceeded, CommandSucceeded),
                detail,
                json!({"fine_tuned_model": job.fine_tuned_model}),
            ),
            JobStatus::Failed => {
                ((FineTuneFailed, CommandFailed), detail, json!({"error_code": job.error_code}))
            }
            _ => ((FineTuneCancelled, CommandCancelled), detail, json!({})),
        },
    };
    let message = match &job.name {
        Some(name) => format!("{name} ({id}): {said}"),
        None => format!("{id}: {said}"),
    };
    (data["name"], data["experiment"]) = (job.name.into(), job.experiment.into());
    let r#type = if job.is_fine_tune { for_fine_tune } else { for_command };
    WebhookEvent::new(r#type, id, &message, data).tell_project(tx, &job.project_id).await
}

/// Called once the file's row shows that it is `processed`, or in `error`.
pub(crate) async fn about_file(tx: &mut Transaction, id: &str) -> Result<()> {
    let (project_id, filename, purpose, failed, details): (String, String, String, bool, Option<String>) =
        sqlx::query_as(
            "SELECT project_id, filename, purpose, status = 'error', status_details FROM files WHERE id = $1",
        )
        .bind(id)
        .fetch_one(&mut **tx)
        .await?;
    let (r#type, said) = if failed { (FileFailed, "cannot be used") } else { (FileProcessed, "is ready") };
    let message = format!("{filename} ({id}) {said}. {}", details.unwrap_or_default());
    let data = json!({"filename": filename, "purpose": purpose});
    WebhookEvent::new(r#type, id, message.trim_end(), data).tell_project(tx, &project_id).await
}

pub(crate) async fn about_node(tx: &mut Transaction, cluster_id: &str, node: &UnhealthyNode) -> Result<()> {
    let cluster: String = sqlx::query_scalar("SELECT name FROM clusters WHERE id = $1")
        .bind(cluster_id)
        .fetch_one(&mut **tx)
        .await?;
    let message =
        format!("The node {} of the cluster {cluster} failed its health check. {}", node.name, node.reason);
    let data = json!({"cluster": cluster, "node": node.name, "drained": node.drained});
    WebhookEvent::new(NodeUnhealthy, cluster_id, &message, data).tell_cluster(tx, cluster_id).await
}
