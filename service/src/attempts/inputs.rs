//! What a worker is given to run an attempt: its brief, and the bytes that this names.

use std::collections::BTreeMap;

use sqlx::types::Json;
use tunery_protocol::{
    content::Sha256,
    run_folder::Manifest,
    secret::Secret,
    site::{Resources, SlurmWord},
    worker::{Brief, ResumePoint, Work, codes},
};

use super::{AttemptKind, live::LiveAttempt};
use crate::{
    ByteStream, Error, Result, Service,
    clusters::Worker,
    jobs::{self, Spec, commands::CommandSpec},
};

impl Service {
    pub async fn brief(&self, worker: &Worker, id: &str) -> Result<Brief> {
        let attempt = LiveAttempt::load(self.db(), worker, id).await?;
        let (project, submitter, Json(resources), Json(work)): (_, _, Json<Resources>, Json<Work>) =
            sqlx::query_as(
                "SELECT p.name, j.api_key_id, a.resources, a.work
             FROM attempts a JOIN projects p ON p.id = a.project_id LEFT JOIN jobs j ON j.id = a.job_id
             WHERE a.id = $1 AND a.work IS NOT NULL",
            )
            .bind(id)
            .fetch_optional(self.db())
            .await?
            .ok_or_else(|| Error::not_found(codes::NOT_WANTED, "The attempt has ended."))?;
        let has_trained = match &attempt.job_id {
            Some(job_id) => jobs::has_begun(self.db(), job_id).await?,
            None => false,
        };
        let running_job = attempt.job_id.filter(|_| attempt.kind == AttemptKind::Run);
        let points: Vec<(Json<Manifest>, Option<SlurmWord>, bool)> = sqlx::query_as(
            "SELECT manifest, CASE WHEN cluster_id = $2 THEN attempt_id END, stored FROM checkpoints
             WHERE job_id = $1 AND (stored OR cluster_id = $2) ORDER BY step DESC LIMIT 20",
        )
        .bind(&running_job)
        .bind(&worker.cluster_id)
        .fetch_all(self.db())
        .await?;
        let earlier_outputs = sqlx::query_as(
            "SELECT path, bytes, sha256 FROM artifacts JOIN blobs ON blobs.id = blob_id
             WHERE job_id = $1 AND NOT starts_with(path, 'logs/')",
        )
        .bind(&running_job)
        .fetch_all(self.db())
        .await?;
        let point = |(Json(manifest), kept_by, stored)| ResumePoint { manifest, kept_by, stored };
        Ok(Brief {
            project,
            submitter,
            has_trained,
            resources,
            work,
            earlier_outputs,
            resume_points: points.into_iter().map(point).collect(),
        })
    }

    /// `index` counts the base models of the attempt's work.
    pub async fn open_attempt_base_file(
        &self,
        worker: &Worker,
        id: &str,
        index: usize,
        path: &str,
    ) -> Result<ByteStream> {
        let project_id = LiveAttempt::load(self.db(), worker, id).await?.project_id;
        let work = self.brief(worker, id).await?.work;
        let model = *work.base_models().get(index).ok_or_else(|| not_an_input(path))?;
        self.open_base_file(&project_id, model, path).await
    }

    /// Not checked against its hash: the worker does that, and so can tell damage from a broken transfer.
    pub async fn open_attempt_input(&self, worker: &Worker, id: &str, sha256: &Sha256) -> Result<ByteStream> {
        let attempt = LiveAttempt::load(self.db(), worker, id).await?;
        let key: Option<String> = sqlx::query_scalar(
            "SELECT object_key FROM blobs b WHERE project_id = $1 AND sha256 = $2 AND (
                 EXISTS (SELECT FROM job_inputs WHERE blob_id = b.id AND job_id = $3)
                 OR EXISTS (SELECT FROM artifacts WHERE blob_id = b.id AND job_id = $3)
                 OR EXISTS (SELECT FROM checkpoint_files JOIN checkpoints c ON c.id = checkpoint_id WHERE blob_id = b.id AND job_id = $3))",
        )
        .bind(&attempt.project_id)
        .bind(sha256)
        .bind(&attempt.job_id)
        .fetch_optional(self.db())
        .await?;
        self.storage.read(&key.ok_or_else(|| not_an_input(sha256))?, None).await
    }

    /// The snapshot that a command runs, as a tar archive.
    pub async fn open_attempt_snapshot(&self, worker: &Worker, id: &str) -> Result<ByteStream> {
        let (project_id, spec) = self.command_of(worker, id).await?;
        self.snapshot_archive(&project_id, &spec.snapshot_manifest.ok_or_else(|| not_an_input("A snapshot"))?)
            .await
    }

    /// By variable. They are never part of the brief, which is stored.
    pub async fn attempt_secrets(&self, worker: &Worker, id: &str) -> Result<BTreeMap<String, Secret>> {
        let ((project_id, spec), mut values) = (self.command_of(worker, id).await?, BTreeMap::new());
        for (variable, name) in spec.settings.secrets {
            values.insert(variable, self.secret_for_code(&project_id, &name).await?);
        }
        Ok(values)
    }

    async fn command_of(&self, worker: &Worker, id: &str) -> Result<(String, Box<CommandSpec>)> {
        let attempt = LiveAttempt::load(self.db(), worker, id).await?;
        let job_id = attempt.job_id.filter(|_| attempt.kind == AttemptKind::Run);
        match sqlx::query_scalar("SELECT spec FROM jobs WHERE id = $1")
            .bind(job_id)
            .fetch_optional(self.db())
            .await?
        {
            Some(Json(Spec::Command(spec))) => Ok((attempt.project_id, spec)),
            _ => Err(Error::not_found("command_not_found", "This attempt runs no command.")),
        }
    }
}

fn not_an_input(what: impl std::fmt::Display) -> Error {
    Error::not_found("blob_not_found", format!("{what} is not an input of this attempt."))
}
