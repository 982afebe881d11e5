//! A command's inputs: held from its creation, and waited for until all of their bytes are there.
//!
//! Among the job's inputs, each file of the input `x` is named `inputs/x/PATH`.

use std::time::Duration;

use sqlx::types::Json;
use tunery_protocol::command::DEFAULT_OUTPUT;

use super::{CODE, CommandSpec};
use crate::{
    Error, Result, Transaction,
    chores::Status,
    files::FileRow,
    jobs::{JobRow, JobStatus, Spec, no_such_job},
    models::{self, Tuned, no_such_model},
    workspaces::snapshots::no_such_snapshot,
};

fn input_failed(input: &str, message: String) -> Error {
    Error::invalid("input_failed", message).about(&format!("inputs.{input}"))
}

fn ended_badly(input: &str, job: &str, status: JobStatus) -> Error {
    let how = if status == JobStatus::Failed { "failed" } else { "was cancelled" };
    input_failed(
        input,
        format!(
            "The input {input} comes from the job {job}, which {how}. Run that again, and name the new job."
        ),
    )
}

/// Keeps the end, since programs go by the extension.
fn plain_filename(name: &str) -> String {
    let plain = |letter: char| if letter.is_alphanumeric() || "._-".contains(letter) { letter } else { '_' };
    let name: String = name.rsplit(['/', '\\']).next().unwrap_or_default().chars().map(plain).collect();
    let name = &name[name.ceil_char_boundary(name.len().saturating_sub(200))..];
    if name.trim_matches('.').is_empty() { "file".into() } else { name.into() }
}

impl CommandSpec {
    /// Fills in which output of another job is meant, and refuses one that will never be there.
    pub(super) async fn resolve_outputs_of_others(
        &mut self,
        tx: &mut Transaction,
        project_id: &str,
    ) -> Result<()> {
        for (name, input) in &mut self.settings.inputs {
            let (Some(id), param) = (&input.job, format!("inputs.{name}")) else { continue };
            let (status, Json(source)): (JobStatus, Json<Spec>) = sqlx::query_as(
                "SELECT status, spec FROM jobs WHERE project_id = $1 AND id = $2 FOR KEY SHARE",
            )
            .bind(project_id)
            .bind(id)
            .fetch_optional(&mut **tx)
            .await?
            .ok_or_else(|| no_such_job(id).about(&param))?;
            let offered: Vec<&str> = match &source {
                _ if source.is_dry_run() => {
                    return Err(Error::invalid_value(
                        &param,
                        format!("{id} is a dry run, and leaves no output"),
                    ));
                }
                Spec::FineTune(tune) => {
                    ["model"].into_iter().chain(tune.extras.merge_weights.then_some("merged")).collect()
                }
                Spec::Command(command) => [DEFAULT_OUTPUT]
                    .into_iter()
                    .chain(command.settings.outputs.iter().map(|name| name.as_str()))
                    .collect(),
            };
            let output = input.output.get_or_insert_with(|| offered[0].to_owned());
            if !offered.contains(&output.as_str()) {
                return Err(Error::invalid_value(
                    &param,
                    format!("{id} has no output {output}; use one of {}", offered.join(", ")),
                ));
            }
            if matches!(status, JobStatus::Failed | JobStatus::Cancelled) {
                return Err(ended_badly(name, id, status));
            }
        }
        Ok(())
    }
}

impl JobRow {
    pub(super) async fn hold_inputs(&self, tx: &mut Transaction) -> Result<()> {
        let spec = self.command()?;
        match (&spec.settings.code, &spec.snapshot_manifest) {
            (Some(id), Some(_)) => {
                let hold = sqlx::query(
                    "INSERT INTO job_inputs (job_id, name, blob_id) SELECT $1, 'snapshot/' || blob_id, blob_id
                     FROM snapshot_blobs WHERE snapshot_id = $2",
                );
                if hold.bind(&self.id).bind(id).execute(&mut **tx).await?.rows_affected() == 0 {
                    return Err(no_such_snapshot(id).about(CODE));
                }
            }
            (Some(id), None) => {
                self.usable_file(tx, id).await.map_err(|error| error.about(CODE))?;
                self.set_input(tx, CODE, id, None).await?;
            }
            (None, _) => {}
        }
        for (name, input) in &spec.settings.inputs {
            let (folder, about) =
                (format!("inputs/{name}/"), |error: Error| error.about(&format!("inputs.{name}")));
            if let Some(id) = &input.file {
                let filename = plain_filename(&self.usable_file(tx, id).await.map_err(about)?.filename);
                self.set_input(tx, &(folder + &filename), id, None).await?;
            } else if let Some(id) = &input.job {
                let wait =
                    sqlx::query("INSERT INTO job_inputs (job_id, name, source_job_id) VALUES ($1, $2, $3)");
                wait.bind(&self.id).bind(format!("inputs/{name}")).bind(id).execute(&mut **tx).await?;
            } else if let Some(model) = input.model.as_ref().filter(|model| models::is_own(model)) {
                let id = Tuned::find(&mut **tx, &self.project_id, model).await.map_err(about)?.id;
                let hold = sqlx::query(
                    "INSERT INTO job_inputs (job_id, name, blob_id)
                     SELECT $1, $2 || path, blob_id FROM model_files WHERE model_id = $3 AND NOT of_base",
                );
                if hold.bind(&self.id).bind(folder).bind(id).execute(&mut **tx).await?.rows_affected() == 0 {
                    return Err(about(no_such_model(model)));
                }
            }
        }
        Ok(())
    }

    async fn usable_file(&self, tx: &mut Transaction, id: &str) -> Result<FileRow> {
        let file = FileRow::load(&mut **tx, &self.project_id, id).await?;
        file.has_bytes().map(|_| file)
    }

    /// Queues the job's first attempt, if all of its inputs are there by now.
    pub(in crate::jobs) async fn admit_command(&mut self, tx: &mut Transaction) -> Result<Status> {
        let (mut unfinished, spec) = (Vec::new(), self.command()?);
        for (name, input) in &spec.settings.inputs {
            let Some(id) = &input.job else { continue };
            match sqlx::query_scalar("SELECT status FROM jobs WHERE id = $1")
                .bind(id)
                .fetch_one(&mut **tx)
                .await?
            {
                JobStatus::Succeeded => {}
                status if status.is_final() => return Err(ended_badly(name, id, status)),
                _ if unfinished.contains(&id.as_str()) => {}
                _ => unfinished.push(id.as_str()),
            }
        }
        let mut arriving = None;
        let code = spec.settings.code.iter().filter(|_| spec.snapshot_manifest.is_none());
        for id in code.chain(spec.settings.inputs.values().filter_map(|input| input.file.as_ref())) {
            if !FileRow::load(&mut **tx, &self.project_id, id).await?.has_bytes()? {
                arriving = Some(id);
            }
        }
        if !unfinished.is_empty() {
            self.explain_wait(tx, &format!("Waiting for {} to succeed.", unfinished.join(" and "))).await?;
            return Ok(Status::UntilWoken);
        }
        if let Some(id) = arriving {
            return self
                .explain_wait(tx, &format!("Waiting for the bytes of {id}."))
                .await
                .map(|()| Status::NotYet);
        }
        if spec.settings.code.is_some() || !spec.settings.inputs.is_empty() {
            self.take_inputs(tx).await?;
        }
        self.queue_next(tx, Duration::ZERO).await.map(|()| Status::Done)
    }

    async fn take_inputs(&self, tx: &mut Transaction) -> Result<()> {
        for (name, input) in &self.command()?.settings.inputs {
            let (Some(id), Some(output)) = (&input.job, &input.output) else { continue };
            let copy = sqlx::query(
                "INSERT INTO job_inputs (job_id, name, blob_id) SELECT $1, $2 || substr(path, length($4) + 1), blob_id
                 FROM artifacts WHERE job_id = $3 AND starts_with(path, $4)",
            );
            let copy =
                copy.bind(&self.id).bind(format!("inputs/{name}/")).bind(id).bind(format!("{output}/"));
            if copy.execute(&mut **tx).await?.rows_affected() == 0 {
                let message = format!(
                    "The job {id} left no file in its output {output}, which is the input {name}. Check where it writes."
                );
                return Err(input_failed(name, message));
            }
        }
        sqlx::query(
            "WITH taken AS (DELETE FROM job_inputs WHERE job_id = $1 AND source_job_id IS NOT NULL)
             UPDATE job_inputs SET blob_id = f.blob_id FROM files f WHERE job_id = $1 AND f.id = file_id",
        )
        .bind(&self.id)
        .execute(&mut **tx)
        .await?;
        Ok(())
    }

    async fn explain_wait(&self, tx: &mut Transaction, detail: &str) -> Result<()> {
        let update = sqlx::query(
            "UPDATE jobs SET status_detail = $2 WHERE id = $1 AND status = 'queued' AND status_detail <> $2",
        );
        update.bind(&self.id).bind(detail).execute(&mut **tx).await?;
        Ok(())
    }
}
