//! Project secrets: encrypted at rest, never returned, and sent only where whoever stored them said.

use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::FromRow;
use tunery_protocol::secret::Secret;
use url::Url;
use utoipa::ToSchema;

use crate::{
    Error, Result, Service,
    access::Caller,
    audit::{self, Target},
    text,
    wire::{Deleted, Page, PageQuery, Timestamp, new_id, object_tag},
};

const MAX_HOSTS: usize = 16;

object_tag!(SecretTag = "secret");

#[derive(Debug, FromRow, Serialize, ToSchema)]
pub struct ProjectSecret {
    pub id: String,
    #[sqlx(skip)]
    #[schema(inline)]
    pub object: SecretTag,
    pub name: String,
    pub hosts: Vec<String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSecret {
    pub name: String,
    pub value: Secret,
    /// The only hosts that it may be sent to, each as `HOST` or `HOST:PORT`. Without any, it is for the Hugging Face
    /// hub and for jobs' environments.
    pub hosts: Option<Vec<String>>,
}

impl Service {
    /// Creates the secret, or replaces the one with this name. Hosts are only ever set together with a value, so
    /// nobody can send somewhere new a value that they do not know.
    pub async fn put_secret(&self, caller: &Caller, new: &NewSecret) -> Result<ProjectSecret> {
        text::check_name("name", &new.name)?;
        text::check_length("value", new.value.expose(), 65_536)?;
        let hosts = parse_hosts(new.hosts.as_deref().unwrap_or_default())?;
        let sealed = self.seal(&place(&caller.project_id, &new.name), &new.value)?;
        let mut tx = self.db().begin().await?;
        let secret: ProjectSecret = sqlx::query_as(
            "INSERT INTO secrets (id, project_id, name, sealed, hosts) VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (project_id, name) DO UPDATE SET sealed = $4, hosts = $5, updated_at = now() RETURNING *",
        )
        .bind(new_id("secret-"))
        .bind(&caller.project_id)
        .bind(&new.name)
        .bind(sealed)
        .bind(hosts)
        .fetch_one(&mut *tx)
        .await?;
        let details = json!({"name": secret.name, "hosts": secret.hosts});
        audit::record(
            &mut *tx,
            caller,
            "secret.set",
            Target::in_project(&caller.project_id, &secret.id),
            details,
        )
        .await?;
        tx.commit().await?;
        Ok(secret)
    }

    pub async fn list_secrets(&self, caller: &Caller, query: &PageQuery) -> Result<Page<ProjectSecret>> {
        let rows = query.rows(100)?;
        let secrets = sqlx::query_as(
            "SELECT * FROM secrets WHERE project_id = $1 AND ($2::text IS NULL OR id < $2) ORDER BY id DESC LIMIT $3",
        )
        .bind(&caller.project_id)
        .bind(&query.after)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(secrets, rows, |secret: &ProjectSecret| secret.id.clone()))
    }

    pub async fn delete_secret(&self, caller: &Caller, id_or_name: &str) -> Result<Deleted> {
        let mut tx = self.db().begin().await?;
        let (id, name): (String, String) = sqlx::query_as(
            "DELETE FROM secrets WHERE project_id = $1 AND $2 IN (id, name) RETURNING id, name",
        )
        .bind(&caller.project_id)
        .bind(id_or_name)
        .fetch_optional(&mut *tx)
        .await?
        .ok_or_else(|| no_such_secret(id_or_name))?;
        let target = Target::in_project(&caller.project_id, &id);
        audit::record(&mut *tx, caller, "secret.deleted", target, json!({"name": name})).await?;
        tx.commit().await?;
        Ok(Deleted::new("secret", &id))
    }

    /// For a job's own code, which can do anything with it.
    pub(crate) async fn reveal_secret(&self, project_id: &str, name: &str) -> Result<Secret> {
        let (value, hosts) = self.open_secret(project_id, name).await?;
        if hosts.is_empty() {
            return Ok(value);
        }
        Err(not_allowed(format!(
            "The secret {name} is only for {}, so no job may read it. Store one without `hosts` for that.",
            hosts.join(", ")
        )))
    }

    /// For a request to an address that a user gave.
    pub(crate) async fn token_for(
        &self,
        url: &Url,
        project_id: &str,
        secret: Option<&str>,
    ) -> Result<Option<Secret>> {
        self.token(project_id, secret, url, |hosts| hosts.iter().any(|host| is_at(url, host))).await
    }

    /// The operator chose the hub, so it need not be listed.
    pub(crate) async fn token_for_hub(
        &self,
        project_id: &str,
        secret: Option<&str>,
    ) -> Result<Option<Secret>> {
        let hub = &self.settings.hub_url;
        self.token(project_id, secret, hub, |hosts| {
            hosts.is_empty() || hosts.iter().any(|host| is_at(hub, host))
        })
        .await
    }

    async fn token(
        &self,
        project_id: &str,
        secret: Option<&str>,
        to: &Url,
        allows: impl Fn(&[String]) -> bool,
    ) -> Result<Option<Secret>> {
        let Some(name) = secret else { return Ok(None) };
        let (value, hosts) = self.open_secret(project_id, name).await?;
        if !allows(&hosts) {
            let host = &to[url::Position::BeforeHost..url::Position::AfterPort];
            return Err(not_allowed(format!(
                "The secret {name} may not be sent to {host}. Store it again, with that among its `hosts`."
            )));
        }
        // A token pasted from a file often ends in a newline, which no header may hold.
        Ok(Some(value.expose().trim().to_owned().into()))
    }

    async fn open_secret(&self, project_id: &str, name: &str) -> Result<(Secret, Vec<String>)> {
        let (sealed, hosts): (Vec<u8>, _) =
            sqlx::query_as("SELECT sealed, hosts FROM secrets WHERE project_id = $1 AND name = $2")
                .bind(project_id)
                .bind(name)
                .fetch_optional(self.db())
                .await?
                .ok_or_else(|| no_such_secret(name).about("secret"))?;
        let value = self.unseal(&place(project_id, name), &sealed)?.ok_or_else(|| {
            let message =
                format!("The secret {name} was stored under another TUNERY_SECRET_KEY. Set it again.");
            Error::conflict("secret_unreadable", message)
        })?;
        Ok((value, hosts))
    }
}

fn place(project_id: &str, name: &str) -> String {
    format!("{project_id}/{name}")
}

/// Spelt as in a parsed URL, so that they can be compared as text.
fn parse_hosts(hosts: &[String]) -> Result<Vec<String>> {
    if hosts.len() > MAX_HOSTS {
        return Err(Error::invalid_value("hosts", format!("give up to {MAX_HOSTS}")));
    }
    let parse = |host: &String| {
        let bare = host.len() <= 260 && !host.contains(['/', '\\', '@', '?', '#', '*']);
        let url = Url::parse(&format!("https://{host}")).ok().filter(|_| bare);
        url.map(|url| url.authority().to_owned()).ok_or_else(|| {
            Error::invalid_value("hosts", "give each as HOST or HOST:PORT, with no scheme, path or wildcard")
        })
    };
    hosts.iter().map(parse).collect()
}

/// Without a port, only the usual one: another port of a shared machine may be anybody's.
fn is_at(url: &Url, host: &str) -> bool {
    let name = url.host_str().unwrap_or_default();
    (url.port().is_none() && host == name)
        || url.port_or_known_default().is_some_and(|port| host == format!("{name}:{port}"))
}

fn not_allowed(message: String) -> Error {
    Error::invalid("secret_not_allowed", message).about("secret")
}

fn no_such_secret(name: &str) -> Error {
    Error::not_found(
        "secret_not_found",
        format!("No secret {name} in this project. GET /v1/secrets lists them."),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_opens_exactly_its_name_and_port() {
        let opens =
            |host: &str, url: &str| is_at(&url.parse().unwrap(), &parse_hosts(&[host.into()]).unwrap()[0]);
        assert!(
            opens("Lab.example", "https://lab.example:443/x")
                && opens("lab.example:443", "https://LAB.example")
        );
        assert!(opens("[::1]:5000", "http://[0::1]:5000/") && opens("lab.example:80", "http://lab.example"));
        for url in [
            "https://lab.example:8443",
            "https://a.lab.example",
            "https://lab.example.org",
            "https://x.example/lab.example",
        ] {
            assert!(!opens("lab.example", url), "{url}");
        }
        assert!(!opens("lab.example:5000", "https://lab.example"));
    }
}
