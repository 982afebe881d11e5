//! Creating a command job: everything that it names is looked up, pinned and held on to.

use std::collections::BTreeMap;

use tunery_protocol::{content::Sha256, run_folder::Level, secret::Secret};

use super::{CommandSettings, CommandSpec, request::NewCommand};
use crate::{
    Error, Result, Service,
    access::Caller,
    chores, environments,
    jobs::{
        Spec,
        submission::{Labels, Repetition, Submission},
        view::Job,
    },
    models,
    workspaces::snapshots::{self, no_such_snapshot},
};

impl Service {
    pub async fn create_command(
        &self,
        caller: &Caller,
        new: NewCommand,
        repetition: &Repetition,
    ) -> Result<Job> {
        new.check()?;
        let submission = self.receive_submission(caller, repetition, &new).await?;
        self.answer(&submission, self.insert_command(&submission, new).await).await
    }

    async fn insert_command(&self, submission: &Submission<'_>, new: NewCommand) -> Result<String> {
        let caller = submission.caller;
        let place = self.find_place(caller, new.compute).await?;
        place.cluster.admit_own_code(caller)?;
        let environment = match new.environment.as_deref().filter(|&name| name != environments::BUILT_IN) {
            Some(name) => {
                Some(self.get_environment(caller, name).await.map_err(|error| error.about("environment"))?)
            }
            None => None,
        };
        let (inputs, secrets) = (new.inputs.unwrap_or_default(), new.secrets.unwrap_or_default());
        for (variable, name) in &secrets {
            let about = format!("secrets.{variable}");
            self.secret_for_code(&caller.project_id, name).await.map_err(|error| error.about(&about))?;
        }
        let mut base_models = BTreeMap::new();
        for (name, input) in &inputs {
            if let Some(model) = input.model.as_ref().filter(|model| !models::is_own(model)) {
                let pinned = self.pin_base_model(&caller.project_id, model, Some(&place.cluster)).await;
                base_models
                    .insert(name.clone(), pinned.map_err(|error| error.about(&format!("inputs.{name}")))?);
            }
        }
        let snapshot_manifest = match new.code.as_ref().filter(|id| id.starts_with(snapshots::ID_PREFIX)) {
            Some(id) => Some(self.find_manifest(caller, id).await?),
            None => None,
        };
        let outputs = new.outputs.into_iter().flatten().map(TryInto::try_into).collect::<Result<_, _>>();
        let mut spec = CommandSpec {
            settings: CommandSettings {
                command: new.command,
                code: new.code,
                environment: (environment.as_ref())
                    .map_or(environments::BUILT_IN.into(), |own| format!("{}@{}", own.name, own.version)),
                inputs,
                outputs: outputs.map_err(anyhow::Error::msg)?,
                env: new.env.unwrap_or_default(),
                secrets,
                distribution: new.distribution,
                stall_minutes: new.stall_minutes,
                dry_run: new.dry_run.unwrap_or(false),
            },
            snapshot_manifest,
            environment_id: environment.as_ref().map(|own| own.id.clone()),
            definition: environment.map(|own| own.definition),
            base_models,
        };
        spec.check_place(&place.cluster)?;
        let integrations = self
            .check_integrations(&caller.project_id, new.integrations.as_deref(), new.experiment.as_deref())
            .await?;

        let mut tx = self.db().begin().await?;
        if let Some(id) = submission.lock(&mut tx).await? {
            return Ok(id);
        }
        spec.resolve_outputs_of_others(&mut tx, &caller.project_id).await?;
        let said = format!("Created the job, in the environment {}.", spec.settings.environment);
        let labels = Labels { name: new.name, experiment: new.experiment, metadata: new.metadata };
        let mut job = submission.insert(&mut tx, &place, labels, &Spec::Command(Box::new(spec))).await?;
        integrations.attach(&mut tx, &job.id).await?;
        job.hold_inputs(&mut tx).await?;
        job.note(&mut tx, Level::Info, &said).await?;
        // Another job's output can turn out to be missing, which fails this one and does not refuse it.
        let follows_a_job = job.command()?.settings.inputs.values().any(|input| input.job.is_some());
        if follows_a_job || !matches!(job.admit_command(&mut tx).await?, chores::Status::Done) {
            chores::enqueue(&mut tx, chores::Kind::AdmitJob, &job.id).await?;
        }
        tx.commit().await?;
        Ok(job.id)
    }

    /// A secret that is to be the value of a command's variable.
    pub(crate) async fn secret_for_code(&self, project_id: &str, name: &str) -> Result<Secret> {
        let value = self.reveal_secret(project_id, name).await?;
        if value.expose().contains('\0') {
            return Err(Error::invalid(
                "invalid_value",
                format!("The secret {name} holds a NUL, which no variable can. Store it in base64."),
            ));
        }
        Ok(value)
    }

    async fn find_manifest(&self, caller: &Caller, snapshot_id: &str) -> Result<Sha256> {
        sqlx::query_scalar("SELECT manifest FROM snapshots s JOIN workspaces w ON w.id = workspace_id WHERE project_id = $1 AND s.id = $2")
            .bind(&caller.project_id)
            .bind(snapshot_id)
            .fetch_optional(self.db())
            .await?
            .ok_or_else(|| no_such_snapshot(snapshot_id).about("code"))
    }
}
