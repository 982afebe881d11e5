//! Checkpoints. Each can be resumed from; one that is in object storage can also be called as a model.

mod retention;
mod uploads;

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::FromRow;
use tunery_protocol::{
    content::Artifact,
    run_folder::{Level, Manifest, Metrics},
};
use utoipa::{IntoParams, ToSchema};

use self::retention::{Copies, Fate};
use super::{
    JobRow,
    journal::{self, Entry},
    view::Job,
};
use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    blobs::Download,
    changes::{self, Topic},
    text,
    webhooks::events::{self, JobNews},
    wire::{Page, PageQuery, Timestamp, new_id, object_tag},
};

object_tag!(CheckpointTag = "fine_tuning.job.checkpoint");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Checkpoint {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: CheckpointTag,
    pub created_at: Timestamp,
    pub fine_tuning_job_id: String,
    pub step_number: i64,
    /// Works as `model`, in a chat completion or in a new job.
    pub fine_tuned_model_checkpoint: Option<String>,
    #[sqlx(json)]
    #[schema(value_type = Object)]
    pub metrics: Metrics,
    /// Whether it is in object storage, and not only on the cluster.
    pub stored: bool,
    pub pinned: bool,
    /// Each can be downloaded once the checkpoint is stored. Sample pictures are under `samples/`.
    #[sqlx(json)]
    pub files: Vec<Artifact>,
}

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct CheckpointFilter {
    /// Also list those that are only on the cluster.
    #[serde(default)]
    pub all: bool,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckpointChanges {
    /// A pinned checkpoint goes to object storage, and stays for as long as its job.
    pub pinned: bool,
}

fn passed_over(step: i64) -> String {
    format!("The checkpoint of step {step} is missing or damaged, and is passed over.")
}

pub(super) fn no_such_checkpoint(id: &str) -> Error {
    Error::not_found(
        "checkpoint_not_found",
        format!("No checkpoint {id}. GET /v1/jobs/{{id}}/checkpoints lists a job's."),
    )
}

impl JobRow {
    /// Records one that is safe in its cluster's own store.
    pub async fn add_checkpoint(
        &self,
        tx: &mut Transaction,
        cluster_id: &str,
        attempt_id: &str,
        attempt: i32,
        manifest: Manifest,
    ) -> Result<()> {
        let id = new_id("ftckpt_");
        let added = sqlx::query(
"WITH progressed AS (UPDATE jobs SET setbacks = 0 WHERE id = $2)
             INSERT INTO checkpoints (id, job_id, step, manifest, cluster_id, attempt_id) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (job_id, step) DO NOTHING",
        )
        .bind(&id)
        .bind(&self.id)
        .bind(i64::from(manifest.step))
        .bind(text::storable_json(serde_json::to_value(&manifest)?))
        .bind(cluster_id)
        .bind(attempt_id)
        .execute(&mut **tx)
        .await?;
        self.review_checkpoints(tx).await?;
        if added.rows_affected() == 1 {
            events::about_job(tx, &self.id, JobNews::CheckpointSaved { id: &id, step: manifest.step })
                .await?;
        }
        // As the attempt's own message, which is bounded: a job's code decides how often it saves.
        let said = format!("Saved a checkpoint at step {}.", manifest.step);
        let entries = vec![Entry::message(Timestamp::now(), Level::Info, &said)];
        journal::append(tx, vec![self.reported(attempt, entries)]).await.map(drop)
    }

    /// An attempt goes on from the newest that it could read, so any newer one is of no use.
    pub async fn drop_checkpoints_after(&self, tx: &mut Transaction, step: Option<u32>) -> Result<()> {
        // An alias must go on meaning the same weights, so its model outlives the checkpoint.
        sqlx::query(
            "UPDATE models SET checkpoint_id = NULL, job_id = NULL WHERE id IN (SELECT model_id FROM model_aliases)
                 AND checkpoint_id IN (SELECT id FROM checkpoints WHERE job_id = $1 AND step > $2)",
        )
        .bind(&self.id)
        .bind(step.map_or(-1, i64::from))
        .execute(&mut **tx)
        .await?;
        let dropped: Vec<i64> =
            sqlx::query_scalar("DELETE FROM checkpoints WHERE job_id = $1 AND step > $2 RETURNING step")
                .bind(&self.id)
                .bind(step.map_or(-1, i64::from))
                .fetch_all(&mut **tx)
                .await?;
        for &step in &dropped {
            self.note(tx, Level::Warn, &passed_over(step)).await?;
        }
        if dropped.is_empty() { Ok(()) } else { self.review_checkpoints(tx).await }
    }

    pub async fn forget_copies_on(&self, tx: &mut Transaction, cluster_id: &str) -> Result<()> {
        sqlx::query(
            "WITH lost AS (DELETE FROM checkpoints WHERE job_id = $1 AND cluster_id = $2 AND NOT stored)
             UPDATE checkpoints SET cluster_id = NULL WHERE job_id = $1 AND cluster_id = $2 AND stored",
        )
        .bind(&self.id)
        .bind(cluster_id)
        .execute(&mut **tx)
        .await?;
        self.review_checkpoints(tx).await
    }

    /// Applies the retention policy. Workers then bring their clusters into line.
    pub(super) async fn review_checkpoints(&self, tx: &mut Transaction) -> Result<()> {
        let all: Vec<Copies> = sqlx::query_as(
            "SELECT k.id, cluster_id IS NOT NULL AS on_cluster, stored, uploading,
                    pinned OR EXISTS (SELECT FROM models m JOIN model_aliases ON model_id = m.id WHERE checkpoint_id = k.id) AS pinned,
                    capabilities->'rations_uploads' = 'true' IS TRUE AS rationed,
                    (jsonb_path_query_first(manifest, '$.metrics.full_valid_loss ? (@.type() == \"number\")'))::float8 AS valid_loss
             FROM checkpoints k LEFT JOIN clusters c ON c.id = cluster_id WHERE job_id = $1 ORDER BY step DESC",
        )
        .bind(&self.id)
        .fetch_all(&mut **tx)
        .await?;
        let (mut dropped, mut kept, mut on_clusters, mut ranks) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (copies, fate) in all.iter().zip(retention::decide(&all, !self.status.is_final())) {
            if let Fate::Keep { on_cluster, store_rank } = fate {
                kept.push(&*copies.id);
                on_clusters.push(on_cluster);
                ranks.push(store_rank);
            } else {
                dropped.push(&*copies.id);
            }
        }
        sqlx::query(
            "WITH dropped AS (DELETE FROM checkpoints WHERE id = ANY($1))
             UPDATE checkpoints k SET cluster_id = CASE WHEN on_cluster THEN cluster_id END, store_rank = rank
             FROM unnest($2::text[], $3::boolean[], $4::int[]) AS fate (id, on_cluster, rank)
             WHERE k.id = fate.id AND (on_cluster <> (cluster_id IS NOT NULL) OR store_rank IS DISTINCT FROM rank)",
        )
        .bind(dropped)
        .bind(kept)
        .bind(on_clusters)
        .bind(ranks)
        .execute(&mut **tx)
        .await?;
        Ok(changes::announce(&mut **tx, Topic::Attempts).await?)
    }
}

macro_rules! select_checkpoints {
    ($rest:literal) => {
        concat!(
            "SELECT c.id, c.created_at, c.job_id AS fine_tuning_job_id, step AS step_number, stored, pinned,
                    manifest->'files' AS files,
                    m.id AS fine_tuned_model_checkpoint, (manifest->'metrics') || jsonb_build_object('step', step) AS metrics
             FROM checkpoints c LEFT JOIN models m ON m.checkpoint_id = c.id WHERE c.job_id = $1 ",
            $rest
        )
    };
}

impl Service {
    /// The highest step first.
    pub async fn list_checkpoints(
        &self,
        caller: &Caller,
        job_id: &str,
        filter: &CheckpointFilter,
        query: &PageQuery,
    ) -> Result<Page<Checkpoint>> {
        super::require_visible(self.db(), caller, job_id).await?;
        if query.after.as_ref().is_some_and(|id| !id.starts_with("ftckpt_")) {
            return Err(Error::invalid_value("after", "give the id of one of this job's checkpoints"));
        }
        let rows = query.rows(10)?;
        // A job's checkpoints are recorded in the order of their steps, so an id is a cursor even once it is pruned.
        let checkpoints = sqlx::query_as(select_checkpoints!(
            "AND ($2::text IS NULL OR c.id < $2) AND (stored OR $3) ORDER BY c.id DESC LIMIT $4"
        ))
        .bind(job_id)
        .bind(&query.after)
        .bind(filter.all)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(checkpoints, rows, |checkpoint: &Checkpoint| checkpoint.id.clone()))
    }

    pub async fn change_checkpoint(
        &self,
        caller: &Caller,
        job_id: &str,
        id: &str,
        changes: CheckpointChanges,
    ) -> Result<Checkpoint> {
        let (mut tx, job) = self.lock_job(caller, job_id).await?;
        let pin = sqlx::query("UPDATE checkpoints SET pinned = $3 WHERE job_id = $1 AND id = $2");
        pin.bind(job_id).bind(id).bind(changes.pinned).execute(&mut *tx).await?;
        let changed = sqlx::query_as(select_checkpoints!("AND c.id = $2"))
            .bind(job_id)
            .bind(id)
            .fetch_optional(&mut *tx)
            .await?;
        let changed = changed.ok_or_else(|| no_such_checkpoint(id))?;
        let details = json!({"checkpoint_id": id, "pinned": changes.pinned});
        caller.audit(&mut tx, "job.checkpoint_changed", job_id, details).await?;
        job.review_checkpoints(&mut tx).await?;
        tx.commit().await?;
        Ok(changed)
    }

    pub async fn open_checkpoint_file(
        &self,
        caller: &Caller,
        job_id: &str,
        id: &str,
        path: &str,
    ) -> Result<Download> {
        super::require_visible(self.db(), caller, job_id).await?;
        let blob = sqlx::query_as(
            "SELECT b.* FROM checkpoints c JOIN checkpoint_files ON checkpoint_id = c.id JOIN blobs b ON b.id = blob_id
             WHERE job_id = $1 AND c.id = $2 AND path = $3",
        )
        .bind(job_id)
        .bind(id)
        .bind(path)
        .fetch_optional(self.db())
        .await?
        .ok_or_else(|| Error::not_found("artifact_not_found", format!("The job has no stored checkpoint {id} with {path} among its `files`.")))?;
        self.open_blob(&blob).await
    }

    /// The checkpoint is made after the step that is under way.
    pub async fn request_checkpoint(&self, caller: &Caller, job_id: &str) -> Result<Job> {
        let (mut tx, job) = self.lock_job(caller, job_id).await?;
        job.require_live("save")?;
        let ask = sqlx::query(
            "UPDATE attempts SET saves_asked = saves_asked + 1 WHERE job_id = $1 AND kind = 'run' AND state = 'running'",
        );
        if ask.bind(job_id).execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::conflict(
                "job_not_running",
                "The job is not training now, so it has nothing new to save.",
            ));
        }
        caller.audit(&mut tx, "job.checkpoint_requested", job_id, json!({})).await?;
        changes::announce(&mut *tx, Topic::Attempts).await?;
        tx.commit().await?;
        self.get_job(caller, job_id).await
    }
}
