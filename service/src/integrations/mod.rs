//! Outside trackers that a job's record is copied to. The copying reads the job, and never changes it.

mod forwarding;
mod mlflow;
mod translation;

use serde::{Deserialize, Serialize};
use sqlx::types::Json;
use url::Url;
use utoipa::ToSchema;

pub(crate) use self::forwarding::Round;
use crate::{Error, Result, Service, Transaction, text, wire::new_id};

const PER_JOB: usize = 5;
const DEFAULT_EXPERIMENT: &str = "tunery";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum IntegrationType {
    #[default]
    Mlflow,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewIntegration {
    pub r#type: IntegrationType,
    pub mlflow: MlflowSettings,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MlflowSettings {
    /// The tracking server's address, as in `MLFLOW_TRACKING_URI`.
    #[schema(value_type = String)]
    pub url: Url,
    /// Made if it is missing. By default the job's own `experiment`, or else `tunery`.
    pub experiment: Option<String>,
    /// The name of a project secret that lists the server among its `hosts`. It is sent as the bearer token.
    pub secret: Option<String>,
    /// With this, the secret is sent as that user's password instead.
    pub username: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum IntegrationStatus {
    Forwarding,
    Finished,
    Abandoned,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Integration {
    pub r#type: IntegrationType,
    pub mlflow: MlflowSettings,
    /// `finished` once the server has everything, the job's end included.
    pub status: IntegrationStatus,
    pub run_id: Option<String>,
    /// The run's page on the server.
    pub run_url: Option<String>,
    /// Why the last try failed. It is tried again, and a success clears this.
    pub last_error: Option<String>,
}

/// A row of `job_integrations`, as a job's view selects it.
#[derive(Deserialize)]
pub(crate) struct IntegrationRow {
    settings: MlflowSettings,
    status: IntegrationStatus,
    experiment_id: Option<String>,
    run_id: Option<String>,
    last_error: Option<String>,
}

impl From<IntegrationRow> for Integration {
    fn from(row: IntegrationRow) -> Self {
        let server = row.settings.url.as_str().trim_end_matches('/');
        let run_url = (row.experiment_id.zip(row.run_id.as_ref()))
            .map(|(experiment, run)| format!("{server}/#/experiments/{experiment}/runs/{run}"));
        let IntegrationRow { settings: mlflow, status, run_id, last_error, .. } = row;
        Self { r#type: IntegrationType::Mlflow, mlflow, status, run_id, run_url, last_error }
    }
}

/// Those of a new job, checked and with their defaults filled in.
pub(crate) struct Integrations(Vec<MlflowSettings>);

impl Integrations {
    pub async fn attach(&self, tx: &mut Transaction, job_id: &str) -> Result<()> {
        for (position, settings) in (0i32..).zip(&self.0) {
            sqlx::query(
                "INSERT INTO job_integrations (id, job_id, position, settings) VALUES ($1, $2, $3, $4)",
            )
            .bind(new_id("integration-"))
            .bind(job_id)
            .bind(position)
            .bind(Json(settings))
            .execute(&mut **tx)
            .await?;
        }
        Ok(())
    }
}

impl Service {
    /// The servers are not called: one that is away must not stop a job.
    pub(crate) async fn check_integrations(
        &self,
        project_id: &str,
        wanted: Option<&[NewIntegration]>,
        experiment: Option<&str>,
    ) -> Result<Integrations> {
        let wanted = wanted.unwrap_or_default();
        if wanted.len() > PER_JOB {
            return Err(Error::invalid_value("integrations", format!("give up to {PER_JOB}")));
        }
        let mut checked: Vec<MlflowSettings> = Vec::new();
        for (index, NewIntegration { mlflow, .. }) in wanted.iter().enumerate() {
            let param = |field: &str| format!("integrations[{index}].mlflow.{field}");
            let mut settings = mlflow.clone();
            let name = settings
                .experiment
                .get_or_insert_with(|| experiment.unwrap_or(DEFAULT_EXPERIMENT).to_owned());
            *name = name.trim().to_owned();
            text::check_length(&param("experiment"), name, 256)?;
            if settings.url.query().is_some() || settings.url.fragment().is_some() {
                return Err(Error::invalid_value(
                    &param("url"),
                    "give the server's own address, with no `?` or `#`",
                ));
            }
            if let Some(username) = &settings.username {
                text::check_length(&param("username"), username, 256)?;
                if settings.secret.is_none() {
                    return Err(Error::invalid_value(
                        &param("secret"),
                        "name the secret that holds this user's password",
                    ));
                }
            }
            if checked
                .iter()
                .any(|other| (&other.url, &other.experiment) == (&settings.url, &settings.experiment))
            {
                return Err(Error::invalid_value(
                    &param("url"),
                    "this server and experiment are named twice",
                ));
            }
            self.outbound.vet(&settings.url).await.map_err(|error| error.about(&param("url")))?;
            let token = self.token_for(&settings.url, project_id, settings.secret.as_deref()).await;
            token.map_err(|error| error.about(&param("secret")))?;
            checked.push(settings);
        }
        Ok(Integrations(checked))
    }
}
