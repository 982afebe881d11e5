//! What things mean: access, files, jobs, the queue and models. The only SQL and the only bucket client.

pub mod access;
pub mod attempts;
pub mod audit;
mod background;
pub mod backup;
pub mod blobs;
mod changes;
mod chores;
pub mod clusters;
mod custody;
pub mod environments;
mod error;
pub mod files;
mod hub;
pub mod integrations;
mod janitor;
pub mod jobs;
pub mod limits;
mod lookups;
pub mod models;
pub mod monitoring;
pub mod outbound;
mod project_deletion;
pub mod quotas;
mod schema;
mod scratch;
mod sealing;
pub mod secrets;
pub mod serving;
mod settings;
mod storage;
mod text;
pub mod usage;
pub mod webhooks;
pub mod wire;
pub mod workspaces;

use std::{ops::Deref, sync::Arc, time::Duration};

use anyhow::Context;
use sqlx::{Connection, PgPool, postgres::PgPoolOptions};
use tokio_util::sync::CancellationToken;
use tunery_protocol::secret::Secret;

pub use error::{Error, Refusal, RefusalKind, Result};
pub use settings::{Settings, StorageSettings};
pub use storage::ByteStream;
pub use tunery_datasets as datasets;

type Transaction = sqlx::Transaction<'static, sqlx::Postgres>;

const CANNOT_CONNECT: &str =
    "cannot connect to PostgreSQL; check DATABASE_URL and that the server is running";

/// The pool checks each connection that it gets back. Under load, a second check would be a third of all round trips.
const JUST_CHECKED: Duration = Duration::from_millis(50);

/// One field of many rows, as an array for `unnest`.
fn column<'a, R, T>(rows: &'a [R], field: impl Fn(&'a R) -> T) -> Vec<T> {
    rows.iter().map(field).collect()
}

/// The database alone: enough for migrations and administration.
#[derive(Clone)]
pub struct Database(PgPool);

impl Database {
    /// Connects and brings the schema up to date. Several processes may do so at once.
    pub async fn open(url: &Secret) -> anyhow::Result<Self> {
        let database = Self::connect(url).await?;
        schema::update(&mut *database.0.acquire().await?).await?;
        Ok(database)
    }

    async fn connect(url: &Secret) -> anyhow::Result<Self> {
        let pool = PgPoolOptions::new()
            .max_connections(16)
            .acquire_timeout(Duration::from_secs(10))
            .test_before_acquire(false)
            .before_acquire(|connection, state| {
                Box::pin(async move { Ok(state.idle_for < JUST_CHECKED || connection.ping().await.is_ok()) })
            })
            .connect(url.expose())
            .await
            .context(CANNOT_CONNECT)?;
        Ok(Self(pool))
    }
}

/// A cheap handle on everything the service needs.
#[derive(Clone)]
pub struct Service(Arc<Parts>);

pub struct Parts {
    pub database: Database,
    pub settings: Settings,
    /// Cancelled when the process stops, which ends background work and long waits.
    pub shutdown: CancellationToken,
    pub counters: monitoring::Counters,
    access: access::Access,
    storage: storage::Storage,
    changes: changes::Changes,
    keys: lookups::Lookups<access::Credential>,
    standings: lookups::Lookups<access::Standing>,
    job_views: lookups::Lookups<jobs::view::Row>,
    news: lookups::Lookups<jobs::events::EntryRow>,
    meters: limits::Meters,
    rests: attempts::Rests,
    serving: serving::Serving,
    /// For addresses that the operator chose. Addresses from users go through `outbound`.
    http: reqwest::Client,
    outbound: outbound::Client,
}

impl Deref for Service {
    type Target = Parts;

    fn deref(&self) -> &Parts {
        &self.0
    }
}

impl Service {
    pub async fn new(database: Database, settings: Settings) -> anyhow::Result<Self> {
        std::fs::create_dir_all(&settings.scratch_dir).with_context(|| {
            format!("cannot create {}; check TUNERY_SCRATCH_DIR", settings.scratch_dir.display())
        })?;
        let http = outbound::patient_client().build()?;
        let storage =
            storage::Storage::open(&settings.storage).await.context("cannot use TUNERY_STORAGE_URL")?;
        let access = access::Access::open(&database, &settings.access).await?;
        custody::take_up(&mut *database.0.acquire().await?, &storage).await?;
        Ok(Self(Arc::new(Parts {
            access,
            outbound: outbound::Client::new(settings.outbound_allow.clone())?,
            database,
            settings,
            shutdown: CancellationToken::new(),
            counters: monitoring::Counters::default(),
            storage,
            changes: changes::Changes::default(),
            keys: lookups::Lookups::default(),
            standings: lookups::Lookups::default(),
            job_views: lookups::Lookups::default(),
            news: lookups::Lookups::default(),
            meters: limits::Meters::default(),
            rests: attempts::Rests::default(),
            serving: serving::Serving::default(),
            http,
        })))
    }

    pub async fn check_ready(&self) -> Result<()> {
        match sqlx::query("SELECT 1").execute(self.db()).await {
            Ok(_) => Ok(()),
            Err(_) => Err(Error::unavailable("database_unavailable", "The database does not answer.")),
        }
    }

    fn db(&self) -> &PgPool {
        &self.database.0
    }
}
