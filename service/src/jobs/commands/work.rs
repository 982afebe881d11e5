//! What a command job's attempts are given to do, and what they give back.

use std::collections::BTreeMap;

use anyhow::Context;
use tunery_protocol::{
    command::{Code, Command, Input},
    content::Content,
    run_folder::Outcome,
    worker::{Ending, Work},
};

use super::{CODE, CommandSpec};
use crate::{
    Result, Transaction,
    environments::{self, BuildStatus},
    jobs::JobRow,
};

impl CommandSpec {
    pub(in crate::jobs) fn build(&self, job: &JobRow) -> Work {
        Work::Build {
            environment: self.definition.clone(),
            resources: job.resources.clone(),
            rehearse: self.settings.dry_run,
        }
    }

    pub(in crate::jobs) async fn run(&self, tx: &mut Transaction, job: &JobRow) -> Result<Work> {
        let (settings, mut inputs) = (&self.settings, BTreeMap::new());
        for (name, asked) in &settings.inputs {
            let mut files = job.inputs_below(tx, &format!("inputs/{name}/")).await?;
            let input = match (self.base_models.get(name), &asked.folder, &asked.file) {
                (Some(base_model), ..) => Input::Model { base_model: base_model.clone() },
                (_, Some(path), _) => Input::Folder { path: path.clone() },
                (_, _, None) => Input::Files { files },
                (_, _, Some(_)) => {
                    let file = files.pop().context("an admitted job holds its files")?;
                    if asked.unpack == Some(true) {
                        Input::Archive { content: file.content }
                    } else {
                        Input::File { file }
                    }
                }
            };
            inputs.insert(name.clone(), input);
        }
        let archive: Option<Content> =
            sqlx::query_as("SELECT bytes, sha256 FROM job_inputs JOIN blobs ON blobs.id = blob_id WHERE job_id = $1 AND name = $2")
                .bind(&job.id)
                .bind(CODE)
                .fetch_optional(&mut **tx)
                .await?;
        let snapshot = self.snapshot_manifest.clone().map(|manifest| Code::Snapshot { manifest });
        let command = Command {
            text: settings.command.clone(),
            code: snapshot.or(archive.map(|content| Code::Archive { content })),
            environment: self.definition.clone(),
            inputs,
            outputs: settings.outputs.clone(),
            env: settings.env.clone(),
            has_secrets: !settings.secrets.is_empty(),
            distribution: settings.distribution,
            stall_minutes: settings.stall_minutes,
        };
        Ok(Work::Command { command })
    }

    pub(in crate::jobs) async fn note_build(
        &self,
        tx: &mut Transaction,
        job_id: &str,
        ending: &Ending,
    ) -> Result<()> {
        let status = match (ending.outcome, ending.cause) {
            (Outcome::Completed, _) => BuildStatus::Ready,
            (Outcome::Error, None) => BuildStatus::Failed,
            _ => return Ok(()),
        };
        match &self.environment_id {
            Some(id) => environments::record_build(tx, id, job_id, status).await,
            None => Ok(()),
        }
    }
}
