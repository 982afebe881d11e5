//! Environments: named, versioned definitions, and what came of building them on each cluster.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, types::Json};
use tunery_protocol::command::EnvironmentDefinition;
use utoipa::{IntoParams, ToSchema};

use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    text,
    wire::{Deleted, Page, PageQuery, Timestamp, new_id, object_tag},
};

/// The name of the environment that fine-tunes use, and commands unless they name another.
pub(crate) const BUILT_IN: &str = "runtime";
const LONGEST_DEFINITION: usize = 1 << 20;
const KEPT_LOG_CHARS: i32 = 256 << 10;

/// Give exactly one of `requirements`, `pyproject`, `conda`, `image` and `extra_packages`.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewEnvironment {
    pub name: String,
    /// The text of a `requirements.txt`.
    pub requirements: Option<String>,
    /// The text of a `pyproject.toml`.
    pub pyproject: Option<String>,
    /// The text of an `environment.yml`.
    pub conda: Option<String>,
    /// `docker://…`, or the path of an image in one of the cluster's `readable_folders`.
    pub image: Option<String>,
    /// Requirements to add to the built-in runtime.
    pub extra_packages: Option<Vec<String>>,
    /// Such as `3.11`. For `requirements` and `pyproject`.
    pub python: Option<String>,
}

object_tag!(EnvironmentTag = "environment");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct Environment {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: EnvironmentTag,
    pub name: String,
    pub version: i32,
    #[serde(flatten)]
    #[sqlx(json)]
    pub definition: EnvironmentDefinition,
    /// The last on each cluster, without its log.
    #[sqlx(json)]
    pub builds: Vec<EnvironmentBuild>,
    pub created_at: Timestamp,
}

#[derive(Debug, FromRow, Serialize, Deserialize, ToSchema)]
pub struct EnvironmentBuild {
    pub cluster: String,
    pub status: BuildStatus,
    /// The job that it was built for.
    pub job_id: String,
    pub finished_at: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema, sqlx::Type)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum BuildStatus {
    Ready,
    Failed,
}

#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct EnvironmentFilter {
    pub name: Option<String>,
}

impl NewEnvironment {
    fn checked(self) -> Result<(String, EnvironmentDefinition)> {
        let Self { name, requirements, pyproject, conda, image, extra_packages, python } = self;
        text::check_name("name", &name)?;
        if name == BUILT_IN {
            return Err(Error::invalid_value("name", "that is the built-in environment's; choose another"));
        }
        let packages = extra_packages.as_ref().map(|packages| packages.concat());
        let sources = [
            ("requirements", &requirements),
            ("pyproject", &pyproject),
            ("conda", &conda),
            ("image", &image),
            ("extra_packages", &packages),
        ];
        let given: Vec<_> =
            sources.iter().filter_map(|(field, text)| Some((*field, text.as_ref()?))).collect();
        let [(field, source)] = given[..] else {
            let message =
                "Give exactly one of `requirements`, `pyproject`, `conda`, `image` and `extra_packages`.";
            return Err(Error::invalid("invalid_value", message));
        };
        if source.len() > LONGEST_DEFINITION || (source.trim().is_empty() && field != "requirements") {
            return Err(Error::invalid_value(field, format!("use 1 to {LONGEST_DEFINITION} bytes")));
        }
        let is_word = |text: &str| {
            text.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-:@+".contains(letter))
        };
        if field == "image"
            && !(is_word(source) && (source.starts_with('/') || source.starts_with("docker://")))
        {
            return Err(Error::invalid_value(
                field,
                "use docker://REGISTRY/NAME:TAG, or a plain absolute path on the cluster",
            ));
        }
        if let Some(version) = &python {
            if !matches!(field, "requirements" | "pyproject") {
                return Err(Error::invalid_value(
                    "python",
                    format!("`{field}` settles its own Python; leave this out"),
                ));
            }
            let numbers: Option<Vec<u8>> = version.split('.').map(|number| number.parse().ok()).collect();
            if !matches!(numbers.as_deref(), Some([3, 8..=99] | [3, 8..=99, _])) || version.contains('+') {
                return Err(Error::invalid_value("python", "use a version from 3.8 on, such as 3.11"));
            }
        }
        Ok((name, EnvironmentDefinition { requirements, pyproject, conda, image, extra_packages, python }))
    }
}

macro_rules! select_environments {
    ($rest:literal) => {
        concat!(
            "SELECT *, (SELECT coalesce(jsonb_agg(jsonb_build_object('cluster', c.name, 'status', status, 'job_id', job_id,
                                   'finished_at', extract(epoch FROM finished_at)::bigint) ORDER BY c.name), '[]')
                        FROM environment_builds JOIN clusters c ON c.id = cluster_id WHERE environment_id = e.id) AS builds
             FROM environments e WHERE project_id = $1 AND definition IS NOT NULL ",
            $rest
        )
    };
}

impl Service {
    /// The same definition as the newest version's gives that version again.
    pub async fn create_environment(&self, caller: &Caller, new: NewEnvironment) -> Result<Environment> {
        let (name, definition) = new.checked()?;
        let mut tx = self.db().begin().await?;
        let lock = sqlx::query("SELECT pg_advisory_xact_lock(hashtext($1), hashtext('environment/' || $2))");
        lock.bind(&caller.project_id).bind(&name).execute(&mut *tx).await?;
        let newest = sqlx::query_as::<_, Environment>(select_environments!(
            "AND name = $2 ORDER BY version DESC LIMIT 1"
        ));
        let newest = newest.bind(&caller.project_id).bind(&name).fetch_optional(&mut *tx).await?;
        if let Some(same) = newest.filter(|newest| newest.definition == definition) {
            return Ok(same);
        }
        let environment: Environment = sqlx::query_as(
            "INSERT INTO environments (id, project_id, name, definition, version)
             SELECT $1, $2, $3, $4, coalesce(max(version), 0) + 1 FROM environments WHERE project_id = $2 AND name = $3
             RETURNING *, '[]'::jsonb AS builds",
        )
        .bind(new_id("env-"))
        .bind(&caller.project_id)
        .bind(&name)
        .bind(Json(&definition))
        .fetch_one(&mut *tx)
        .await?;
        let details = json!({"name": name, "version": environment.version});
        caller.audit(&mut tx, "environment.created", &environment.id, details).await?;
        tx.commit().await?;
        Ok(environment)
    }

    pub async fn list_environments(
        &self,
        caller: &Caller,
        filter: &EnvironmentFilter,
        query: &PageQuery,
    ) -> Result<Page<Environment>> {
        let rows = query.rows(100)?;
        let environments = sqlx::query_as(select_environments!(
            "AND ($2::text IS NULL OR name = $2) AND ($3::text IS NULL OR id < $3) ORDER BY id DESC LIMIT $4"
        ))
        .bind(&caller.project_id)
        .bind(&filter.name)
        .bind(&query.after)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(environments, rows, |environment: &Environment| environment.id.clone()))
    }

    /// By id, by `name@version`, or by name for the newest.
    pub async fn get_environment(&self, caller: &Caller, reference: &str) -> Result<Environment> {
        sqlx::query_as(select_environments!(
            "AND $2 IN (id, name, name || '@' || version) ORDER BY version DESC LIMIT 1"
        ))
        .bind(&caller.project_id)
        .bind(reference)
        .fetch_optional(self.db())
        .await?
        .ok_or_else(|| no_such_environment(reference))
    }

    pub async fn list_builds(&self, caller: &Caller, reference: &str) -> Result<Page<EnvironmentBuild>> {
        let builds = sqlx::query_as(
            "SELECT c.name AS cluster, status, job_id, log, extract(epoch FROM finished_at)::bigint AS finished_at
             FROM environment_builds JOIN clusters c ON c.id = cluster_id WHERE environment_id = $1 ORDER BY c.name",
        )
        .bind(self.get_environment(caller, reference).await?.id)
        .fetch_all(self.db())
        .await?;
        Ok(Page::whole(builds, |build: &EnvironmentBuild| build.cluster.clone()))
    }

    /// A bare name stands for all of its versions. Jobs keep the definition that they started with.
    pub async fn delete_environment(&self, caller: &Caller, reference: &str) -> Result<Deleted> {
        let mut tx = self.db().begin().await?;
        let newest: Option<String> = sqlx::query_scalar(
            "WITH deleted AS (
                 UPDATE environments SET definition = NULL
                 WHERE project_id = $1 AND definition IS NOT NULL AND $2 IN (id, name, name || '@' || version) RETURNING id
             ), builds AS (DELETE FROM environment_builds WHERE environment_id IN (SELECT id FROM deleted))
             SELECT max(id) FROM deleted",
        )
        .bind(&caller.project_id)
        .bind(reference)
        .fetch_one(&mut *tx)
        .await?;
        let id = newest.ok_or_else(|| no_such_environment(reference))?;
        caller.audit(&mut tx, "environment.deleted", &id, json!({"reference": reference})).await?;
        tx.commit().await?;
        Ok(Deleted::new("environment", &id))
    }
}

/// Keeps the log of a job's last preparation, unless that only found what another job had built.
pub(crate) async fn record_build(
    tx: &mut Transaction,
    id: &str,
    job_id: &str,
    status: BuildStatus,
) -> Result<()> {
    sqlx::query(
        "INSERT INTO environment_builds AS known (environment_id, cluster_id, status, job_id, log)
         SELECT e.id, a.cluster_id, $3, $2, coalesce(
                    (SELECT right(string_agg(text, '' ORDER BY number), $4) FROM job_events
                     WHERE job_id = $2 AND kind = 'log' AND attempt = a.number),
                    a.message, 'The cluster had it already.')
         FROM environments e, attempts a WHERE e.id = $1 AND definition IS NOT NULL AND a.job_id = $2
         ORDER BY a.number DESC LIMIT 1
         ON CONFLICT (environment_id, cluster_id) DO UPDATE SET status = $3, job_id = $2, log = excluded.log, finished_at = now()
             WHERE 'failed' IN (known.status, $3) OR length(excluded.log) > length(known.log)
                 OR known.finished_at < (SELECT started_at FROM attempts WHERE job_id = $2 ORDER BY number DESC LIMIT 1)",
    )
    .bind(id)
    .bind(job_id)
    .bind(status)
    .bind(KEPT_LOG_CHARS)
    .execute(&mut **tx)
    .await?;
    Ok(())
}

fn no_such_environment(reference: &str) -> Error {
    let message = format!(
        "No environment {reference} in this project. GET /v1/environments lists them, and POST makes one."
    );
    Error::not_found("environment_not_found", message)
}
