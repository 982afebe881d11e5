//! Deleting a project: shut it, stop its work, remove its rows, then its objects. Any step can be repeated.

use std::time::Duration;

use serde_json::json;

use crate::{
    Error, Result, Service,
    access::{Caller, DEFAULT_PROJECT},
    audit::{self, Target},
    blobs::object_prefix,
    chores::{self, Status},
    jobs::JobRow,
    usage,
    wire::Deleted,
};

/// How long the request waits for the end before it answers.
const PATIENCE: Duration = Duration::from_secs(10);

impl Service {
    pub async fn delete_project(
        &self,
        admin: &Caller,
        id_or_name: &str,
        confirmation: Option<&str>,
    ) -> Result<Deleted> {
        let project = self.database.find_project(id_or_name).await?;
        let (id, name) = (project.id.as_str(), project.name.as_str());
        let own_key = sqlx::query("SELECT FROM api_keys WHERE id = $1 AND project_id = $2")
            .bind(&admin.key_id)
            .bind(id);
        if name == DEFAULT_PROJECT || own_key.fetch_optional(self.db()).await?.is_some() {
            let message =
                "Neither the project `default` nor the one that this key belongs to can be deleted.";
            return Err(Error::conflict("project_not_deletable", message));
        }
        if confirmation != Some(name) {
            let message = format!(
                "This removes every file, job and model of {name} for good. To go on, add ?confirm={name}."
            );
            return Err(Error::invalid("confirmation_required", message).about("confirm"));
        }

        let mut tx = self.db().begin().await?;
        let shut = sqlx::query("UPDATE projects SET deleting = true WHERE id = $1 AND NOT deleting").bind(id);
        if shut.execute(&mut *tx).await?.rows_affected() == 1 {
            for statement in [
                "UPDATE api_keys SET revoked_at = now() WHERE project_id = $1 AND revoked_at IS NULL",
                "DELETE FROM members WHERE project_id = $1",
                "DELETE FROM links WHERE project_id = $1",
            ] {
                sqlx::query(statement).bind(id).execute(&mut *tx).await?;
            }
            chores::enqueue(&mut tx, chores::Kind::DeleteProject, id).await?;
            audit::record(
                &mut *tx,
                admin,
                "project.deleted",
                Target::in_project(id, id),
                json!({"name": name}),
            )
            .await?;
        }
        self.commit_rerouting(tx).await?;

        let ending = async {
            let busy =
                || sqlx::query("SELECT FROM chores WHERE subject_id = $1").bind(id).fetch_optional(self.db());
            while !matches!(busy().await, Ok(None)) {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        let ended = self.shutdown.run_until_cancelled(tokio::time::timeout(PATIENCE, ending)).await;
        Ok(Deleted { deleted: matches!(ended, Some(Ok(()))), ..Deleted::new("project", id) })
    }

    /// The chore.
    pub(crate) async fn erase_project(&self, id: &str) -> Result<Status> {
        self.stop_work(id).await?;
        if !self.remove_rows(id).await? {
            return Ok(Status::NotYet);
        }
        let garbage = sqlx::query_as("SELECT * FROM garbage WHERE starts_with(object_key, $1)");
        let garbage = garbage.bind(object_prefix(id)).fetch_all(self.db()).await?;
        Ok(if self.remove_objects(garbage).await? { Status::Done } else { Status::UntilWoken })
    }

    async fn stop_work(&self, project_id: &str) -> Result<()> {
        // The newest first, so that no job fails for want of an earlier one's output.
        let live = sqlx::query_scalar(
            "SELECT id FROM jobs WHERE project_id = $1 AND finished_at IS NULL ORDER BY created_at DESC",
        );
        let live: Vec<String> = live.bind(project_id).fetch_all(self.db()).await?;
        for id in live {
            let mut tx = self.db().begin().await?;
            let mut job = JobRow::lock(&mut tx, &id).await?;
            if !job.status.is_final() {
                job.cancel(&mut tx, "Cancelled, since its project is being deleted.").await?;
            }
            tx.commit().await?;
        }
        // Scaling stops their replicas.
        sqlx::query("UPDATE deployments SET deleted = true WHERE project_id = $1 AND NOT deleted")
            .bind(project_id)
            .execute(self.db())
            .await?;
        Ok(())
    }

    /// False while something still runs. Every table but `blobs` cascades from `projects`.
    async fn remove_rows(&self, id: &str) -> Result<bool> {
        let mut tx = self.db().begin().await?;
        // Under this lock, no new row can come to refer to the project.
        let lock = sqlx::query("SELECT FROM projects WHERE id = $1 FOR UPDATE").bind(id);
        if lock.fetch_optional(&mut *tx).await?.is_none() {
            return Ok(true);
        }
        let running = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM attempts WHERE project_id = $1 AND state <> 'ended')
                 OR EXISTS (SELECT FROM jobs WHERE project_id = $1 AND finished_at IS NULL)",
        );
        if running.bind(id).fetch_one(&mut *tx).await? {
            return Ok(false);
        }
        usage::close_account(&mut tx, id).await?;
        sqlx::query("SET CONSTRAINTS blobs_project_id_fkey DEFERRED").execute(&mut *tx).await?;
        for statement in [
            "INSERT INTO garbage (object_key, multipart_id)
             SELECT object_key, multipart_id FROM uploads WHERE project_id = $1 AND object_key IS NOT NULL
             UNION SELECT p.object_key, NULL FROM upload_parts p JOIN uploads u ON u.id = upload_id WHERE project_id = $1
             UNION SELECT object_key, NULL FROM blobs WHERE project_id = $1 ON CONFLICT DO NOTHING",
            "DELETE FROM chores WHERE subject_id IN
                 (SELECT id FROM files WHERE project_id = $1 UNION ALL SELECT id FROM jobs WHERE project_id = $1)",
            "DELETE FROM attempts WHERE project_id = $1",
            "DELETE FROM jobs WHERE project_id = $1",
            "DELETE FROM projects WHERE id = $1",
            "DELETE FROM blobs WHERE project_id = $1",
        ] {
            sqlx::query(statement).bind(id).execute(&mut *tx).await?;
        }
        self.commit_rerouting(tx).await?;
        Ok(true)
    }
}
