//! Names such as `support:prod`, which point at a model and can be moved and rolled back.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{FromRow, PgExecutor};
use tunery_protocol::site::is_plain_name;
use utoipa::ToSchema;

use super::{Tuned, is_own, no_such_model};
use crate::{
    Error, Result, Service, Transaction,
    access::Caller,
    error::on_constraint,
    wire::{Deleted, Page, Timestamp, object_tag},
};

/// How many earlier versions a rollback can go back through. Each keeps its checkpoint from being pruned.
const HISTORY: i32 = 20;

object_tag!(AliasTag = "model_alias");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct ModelAlias {
    /// Its name.
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: AliasTag,
    pub model: String,
    /// What it pointed at before, the latest first.
    pub previous: Vec<String>,
    /// When it was pointed at `model`.
    pub updated_at: Timestamp,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewAlias {
    /// Two words and a colon, such as `support:prod`.
    pub name: String,
    pub model: String,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AliasMove {
    pub model: String,
}

#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// Go back only if the alias points at this, so that a repeated request does not go back twice.
    pub from: Option<String>,
}

async fn select(db: impl PgExecutor<'_>, caller: &Caller, name: Option<&str>) -> Result<Vec<ModelAlias>> {
    Ok(sqlx::query_as(
        "SELECT name AS id, model_id AS model, created_at AS updated_at,
                ARRAY(SELECT model_id FROM model_aliases WHERE project_id = $1 AND name = a.name AND version < a.version
                      ORDER BY version DESC) AS previous
         FROM current_aliases a WHERE project_id = $1 AND coalesce(name = $2, true) ORDER BY name",
    )
    .bind(&caller.project_id)
    .bind(name)
    .fetch_all(db)
    .await?)
}

fn no_such_alias(name: &str) -> Error {
    Error::not_found(
        "alias_not_found",
        format!("No alias {name} in this project. GET /v1/model_aliases lists them."),
    )
}

/// The caller has locked the models.
pub(crate) async fn require_none_for(tx: &mut Transaction, models: &[String]) -> Result<()> {
    let pointing =
        sqlx::query_as("SELECT name, model_id FROM current_aliases WHERE model_id = ANY($1) LIMIT 1");
    let Some((alias, model)): Option<(String, String)> =
        pointing.bind(models).fetch_optional(&mut **tx).await?
    else {
        return Ok(());
    };
    Err(Error::conflict(
        "model_in_use",
        format!("The alias {alias} points at {model}. Move or delete the alias first."),
    ))
}

impl Service {
    pub async fn list_aliases(&self, caller: &Caller) -> Result<Page<ModelAlias>> {
        Ok(Page::whole(select(self.db(), caller, None).await?, |alias| alias.id.clone()))
    }

    pub async fn get_alias(&self, caller: &Caller, name: &str) -> Result<ModelAlias> {
        select(self.db(), caller, Some(name)).await?.pop().ok_or_else(|| no_such_alias(name))
    }

    async fn lock_alias(&self, caller: &Caller, name: &str) -> Result<(Transaction, Option<ModelAlias>)> {
        let mut tx = self.db().begin().await?;
        let lock = sqlx::query("SELECT pg_advisory_xact_lock(hashtext($1), hashtext($2))");
        lock.bind(&caller.project_id).bind(name).execute(&mut *tx).await?;
        let alias = select(&mut *tx, caller, Some(name)).await?.pop();
        Ok((tx, alias))
    }

    /// Makes the alias, or moves it if it exists.
    pub async fn point_alias(
        &self,
        caller: &Caller,
        NewAlias { name, model }: &NewAlias,
    ) -> Result<ModelAlias> {
        if !name
            .split_once(':')
            .is_some_and(|(first, second)| first != "ft" && is_plain_name(first) && is_plain_name(second))
        {
            return Err(Error::invalid_value(
                "name",
                "use two words with a colon between them, such as support:prod; the first cannot be ft",
            ));
        }
        if !is_own(model) {
            return Err(Error::invalid_value("model", "give a tuned model, a checkpoint or another alias"));
        }
        let (mut tx, current) = self.lock_alias(caller, name).await?;
        let target = Tuned::find(&mut *tx, &caller.project_id, model).await?;
        if let Some(current) = current {
            if current.model == target.id {
                return Ok(current);
            }
            if Tuned::find(&mut *tx, &caller.project_id, &current.model).await?.modality()
                != target.modality()
            {
                return Err(Error::invalid_value(
                    "model",
                    format!(
                        "it is called on another route than {name} is, so that alias's callers would fail; use a new alias"
                    ),
                ));
            }
        }
        // Under the job's lock, retention cannot be dropping a checkpoint that it saw without this alias.
        sqlx::query(
            "SELECT FROM jobs WHERE id = (SELECT job_id FROM models WHERE id = $1) FOR NO KEY UPDATE",
        )
        .bind(&target.id)
        .execute(&mut *tx)
        .await?;
        sqlx::query(
            "WITH next AS (SELECT coalesce(max(version), 0) + 1 AS version FROM model_aliases WHERE project_id = $1 AND name = $2),
                  forgotten AS (DELETE FROM model_aliases WHERE project_id = $1 AND name = $2 AND version < (TABLE next) - $4)
             INSERT INTO model_aliases (project_id, name, version, model_id) SELECT $1, $2, version, $3 FROM next",
        )
        .bind(&caller.project_id)
        .bind(name)
        .bind(&target.id)
        .bind(HISTORY)
        .execute(&mut *tx)
        .await
        .map_err(on_constraint("model_aliases_model_id_fkey", no_such_model(model)))?;
        caller.audit(&mut tx, "model_alias.set", name, json!({"model": target.id})).await?;
        self.commit_rerouting(tx).await?;
        self.get_alias(caller, name).await
    }

    pub async fn move_alias(
        &self,
        caller: &Caller,
        name: &str,
        AliasMove { model }: AliasMove,
    ) -> Result<ModelAlias> {
        self.point_alias(caller, &NewAlias { name: self.get_alias(caller, name).await?.id, model }).await
    }

    pub async fn roll_back_alias(
        &self,
        caller: &Caller,
        name: &str,
        rollback: &Rollback,
    ) -> Result<ModelAlias> {
        let (mut tx, current) = self.lock_alias(caller, name).await?;
        let current = current.ok_or_else(|| no_such_alias(name))?;
        if rollback.from.as_ref().is_some_and(|from| *from != current.model) {
            return Err(Error::conflict(
                "alias_moved",
                format!("{name} points at {} now, and was left there.", current.model),
            )
            .about("from"));
        }
        let earlier =
            sqlx::query("SELECT FROM models WHERE id = $1 FOR KEY SHARE").bind(current.previous.first());
        if earlier.fetch_optional(&mut *tx).await?.is_none() {
            return Err(Error::conflict(
                "no_previous_version",
                format!("{name} has no earlier model to go back to. Point it at one."),
            ));
        }
        sqlx::query(
            "DELETE FROM model_aliases WHERE (project_id, name, version) =
                 (SELECT project_id, name, version FROM current_aliases WHERE project_id = $1 AND name = $2)",
        )
        .bind(&caller.project_id)
        .bind(name)
        .execute(&mut *tx)
        .await?;
        let details = json!({"from": current.model, "model": current.previous.first()});
        caller.audit(&mut tx, "model_alias.rolled_back", name, details).await?;
        self.commit_rerouting(tx).await?;
        self.get_alias(caller, name).await
    }

    pub async fn delete_alias(&self, caller: &Caller, name: &str) -> Result<Deleted> {
        let (mut tx, current) = self.lock_alias(caller, name).await?;
        let current = current.ok_or_else(|| no_such_alias(name))?;
        caller.audit(&mut tx, "model_alias.deleted", name, json!({"model": current.model})).await?;
        sqlx::query("DELETE FROM model_aliases WHERE project_id = $1 AND name = $2")
            .bind(&caller.project_id)
            .bind(name)
            .execute(&mut *tx)
            .await?;
        self.commit_rerouting(tx).await?;
        Ok(Deleted::new("model_alias", name))
    }
}
