//! From a bearer token to a caller, and whether that caller is still let in.

use std::time::Duration;

use sqlx::{FromRow, PgConnection};
use tunery_protocol::{content::Sha256, secret::Secret};

use super::{
    Caller, Identity, Role,
    caller::{FRESH_MINUTES, forbidden, unauthenticated},
    projects::no_such_project,
    sessions::session_ended,
    signing::looks_like_jwt,
};
use crate::{
    Database, Error, Result, Service, column,
    lookups::{self, Lookup, Placed},
};

/// How exact `last_used_at` is, and so how seldom it is written.
const USE_RESOLUTION: Duration = Duration::from_secs(60);
/// How often something that stays open looks at the credential that opened it.
pub(crate) const RECHECK: Duration = Duration::from_secs(2);

#[derive(FromRow)]
pub(crate) struct Credential {
    #[sqlx(flatten)]
    identity: Identity,
    use_is_noted: bool,
}

impl Lookup for Credential {
    /// Of an API key. A fast hash is enough: keys are long and random, unlike passwords.
    type Key = Sha256;

    async fn find_all(db: &mut PgConnection, keys: &[Sha256]) -> sqlx::Result<Vec<Placed<Self>>> {
        sqlx::query_as(
            "SELECT place, k.* FROM unnest((SELECT $1::text[])) WITH ORDINALITY AS wanted (hash, place), LATERAL (
                 SELECT id AS key_id, user_id, instance_admin, project_id, role, expires_at AS horizon,
                     (last_used_at > now() - $2) IS TRUE AS use_is_noted
                 FROM live_keys WHERE sha256 = hash OFFSET 0) k",
        )
        .bind(column(keys, Sha256::as_str))
        .bind(USE_RESOLUTION)
        .fetch_all(db)
        .await
    }
}

impl Service {
    /// `token` is an API key or a session's access token.
    pub async fn identify(&self, token: &Secret) -> Result<Identity> {
        if !looks_like_jwt(token) {
            let found = self.keys.find(self.db(), Sha256::of(token.expose())).await?;
            return self.database.identify_key(found).await;
        }
        let found: Option<Credential> = sqlx::query_as(
            "SELECT s.id AS key_id, user_id, instance_admin, NULL::text AS project_id, NULL::text AS role,
                 CASE WHEN s.created_at < now() - make_interval(mins => $3) THEN expires_at END AS horizon,
                 last_used_at > now() - $2 AS use_is_noted
             FROM sessions s JOIN users u ON u.id = user_id WHERE sha256 = $1 AND expires_at > now() AND NOT disabled",
        )
        .bind(self.session_hash(token)?)
        .bind(USE_RESOLUTION)
        .bind(FRESH_MINUTES)
        .fetch_optional(self.db())
        .await?;
        let note = "UPDATE sessions SET last_used_at = now() WHERE id = $1";
        self.database.note_use(found.ok_or_else(session_ended)?, note).await
    }

    /// `project` is an id or a name. Without it, a key is in its own project and a user in the first they joined.
    pub async fn authenticate(&self, token: &Secret, project: Option<&str>) -> Result<Caller> {
        self.database.enter(self.identify(token).await?, project).await
    }

    /// Waits until the caller no longer has `role`, and gives the reason.
    pub async fn lapse(&self, caller: &Caller, role: Role) -> Error {
        loop {
            tokio::time::sleep(RECHECK).await;
            // While the database is away, nothing can have been revoked.
            if let Ok(now) = self.standings.find(self.db(), Standing::key(caller)).await
                && let Err(refusal) = Standing::confirm(now, caller, role)
            {
                return refusal;
            }
        }
    }
}

impl Database {
    /// For API keys alone.
    pub async fn authenticate(&self, key: &Secret) -> Result<Caller> {
        let found = lookups::alone(&mut *self.0.acquire().await?, Sha256::of(key.expose())).await?.pop();
        self.enter(self.identify_key(found).await?, None).await
    }

    async fn identify_key(&self, found: Option<Credential>) -> Result<Identity> {
        self.note_use(found.ok_or_else(key_ended)?, "UPDATE api_keys SET last_used_at = now() WHERE id = $1")
            .await
    }

    async fn note_use(&self, found: Credential, statement: &'static str) -> Result<Identity> {
        if !found.use_is_noted {
            sqlx::query(statement).bind(&found.identity.key_id).execute(&self.0).await?;
        }
        Ok(found.identity)
    }

    pub(super) async fn enter(&self, identity: Identity, project: Option<&str>) -> Result<Caller> {
        let own = identity.project_id.clone().zip(identity.role);
        let (project_id, role) = match (own, project) {
            (Some(own), None) => own,
            (Some((own_id, role)), Some(named)) => {
                let id: Option<String> = sqlx::query_scalar(
                    "SELECT id FROM projects WHERE $1 IN (id, name) AND (id = $2 OR $3) ORDER BY id = $1 DESC",
                )
                .bind(named)
                .bind(own_id)
                .bind(identity.instance_admin)
                .fetch_optional(&self.0)
                .await?;
                (id.ok_or_else(|| no_such_project(named))?, role)
            }
            (None, named) => sqlx::query_as(
                "SELECT p.id, role_of($1, p.id) FROM projects p LEFT JOIN members m ON project_id = p.id AND user_id = $1
                 WHERE ($2::text IS NULL OR $2 IN (p.id, name)) AND (user_id IS NOT NULL OR $3)
                     AND role_of($1, p.id) IS NOT NULL
                 ORDER BY p.id = $2 DESC, m.created_at, p.id LIMIT 1",
            )
            .bind(&identity.user_id)
            .bind(named)
            .bind(identity.instance_admin)
            .fetch_optional(&self.0)
            .await?
            .ok_or_else(|| named.map_or_else(no_project, no_such_project))?,
        };
        Ok(identity.in_project(project_id, role))
    }
}

/// What a caller that was let in earlier is now.
#[derive(FromRow)]
pub(crate) struct Standing {
    role: Option<Role>,
    instance_admin: bool,
}

impl Lookup for Standing {
    /// The id of a key or of a session, and a project's.
    type Key = (String, String);

    async fn find_all(db: &mut PgConnection, keys: &[Self::Key]) -> sqlx::Result<Vec<Placed<Self>>> {
        sqlx::query_as(
            "SELECT place, found.* FROM unnest((SELECT $1::text[]), (SELECT $2::text[]))
                 WITH ORDINALITY AS wanted (key, project, place), LATERAL (
                 SELECT role, instance_admin FROM live_keys WHERE id = key
                 UNION ALL
                 SELECT role_of(user_id, project), instance_admin FROM sessions s JOIN users u ON u.id = user_id
                 WHERE s.id = key AND expires_at > now() AND NOT disabled OFFSET 0) found",
        )
        .bind(column(keys, |(key_id, _)| key_id))
        .bind(column(keys, |(_, project_id)| project_id))
        .fetch_all(db)
        .await
    }
}

impl Standing {
    fn key(caller: &Caller) -> (String, String) {
        (caller.key_id.clone(), caller.project_id.clone())
    }

    /// Whether the caller still has `needed`, and is still the admin that it was.
    fn confirm(now: Option<Self>, caller: &Caller, needed: Role) -> Result<()> {
        let Self { role, instance_admin } =
            now.ok_or_else(if caller.is_session { session_ended } else { key_ended })?;
        let role = role.ok_or_else(|| no_such_project(&caller.project_id))?;
        let present = Caller { role, instance_admin, ..caller.clone() };
        if caller.instance_admin {
            present.require_instance_admin()?;
        }
        present.require(needed)
    }
}

/// Whether the caller is still all that it was when it was let in.
pub(super) async fn confirm(db: &mut PgConnection, caller: &Caller) -> Result<()> {
    Standing::confirm(lookups::alone(db, Standing::key(caller)).await?.pop(), caller, caller.role)
}

fn key_ended() -> Error {
    let message =
        "This API key is unknown, expired or revoked. Check it, or ask the project's owner for a new one.";
    unauthenticated("invalid_api_key", message)
}

fn no_project() -> Error {
    forbidden("no_project", "You are in no project yet. Ask an owner of one to add or invite you.")
}
