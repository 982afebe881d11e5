//! With own code, a cluster's projects can read one another's data. An admin must see who they are first.

use std::collections::BTreeSet;

use sqlx::FromRow;

use crate::{Error, Result, Transaction};

#[derive(FromRow)]
pub(super) struct Sharing {
    embedded: bool,
    own_code: bool,
    /// Turning own code off leaves the jobs that were accepted, and only resuming one asks again.
    has_commands: bool,
    project_ids: Vec<String>,
    project_names: Vec<String>,
}

impl Sharing {
    pub async fn lock(tx: &mut Transaction, cluster_id: &str) -> Result<Self> {
        sqlx::query("SELECT FROM clusters WHERE id = $1 FOR NO KEY UPDATE")
            .bind(cluster_id)
            .execute(&mut **tx)
            .await?;
        Ok(sqlx::query_as(
            "SELECT embedded, own_code,
                    EXISTS (SELECT FROM jobs WHERE cluster_id = $1 AND kind = 'command' AND finished_at IS NULL
                                AND paused_by IS DISTINCT FROM 'pause') AS has_commands,
                    array(SELECT project_id FROM cluster_grants WHERE cluster_id = $1) AS project_ids,
                    array(SELECT p.name FROM cluster_grants JOIN projects p ON p.id = project_id
                          WHERE cluster_id = $1 ORDER BY 1) AS project_names
             FROM clusters WHERE id = $1",
        )
        .bind(cluster_id)
        .fetch_one(&mut **tx)
        .await?)
    }

    /// `confirmed` holds the ids of the projects that the admin named.
    pub fn require_confirmed(&self, before: &Self, confirmed: Option<Vec<String>>) -> Result<()> {
        if self.embedded && self.own_code {
            let problem = "this cluster runs as the service itself, so own code is for instance admins alone; attach one with a worker of its own";
            return Err(Error::invalid_value("allow_own_code", problem));
        }
        let runs_own_code = self.own_code || (self.has_commands && !self.embedded);
        let widens = (self.own_code && !before.own_code)
            || self.project_ids.iter().any(|id| !before.project_ids.contains(id));
        let is_confirmed =
            confirmed.is_some_and(|ids| BTreeSet::from_iter(&ids) == BTreeSet::from_iter(&self.project_ids));
        if !runs_own_code || !widens || is_confirmed {
            return Ok(());
        }
        let message = format!(
            "Own code can read all that the cluster's account can: the worker's token, and the data of every project on it. \
             Those are: {}. To agree, name them in `shared_by`, or give `tuneryd admin` --yes.",
            self.project_names.join(", ")
        );
        Err(Error::conflict("confirm_sharing", message).about("shared_by"))
    }
}
