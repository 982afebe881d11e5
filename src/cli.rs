//! Commands, flags and their environment variables.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::Context;
use clap::{Args, Parser, Subcommand};
use ipnet::IpNet;
use tunery_protocol::{secret::Secret, site::SlurmWord};
use tunery_service::{Database, Settings, StorageSettings, datasets::Limits};
use url::Url;

use crate::{admin, folders, logging::LogFormat, postgres};

#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    /// How log lines are written to standard error. RUST_LOG chooses which.
    #[arg(long, global = true, env = "TUNERY_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run everything in one process: database, API and worker.
    Up(Box<UpOptions>),
    /// Run the API, against an external database and object store.
    Serve(Box<ServeOptions>),
    /// Run the worker of one cluster.
    Worker(Box<WorkerOptions>),
    /// Check a cluster's profile with a real probe job, and say what to fix.
    Doctor(Box<DoctorOptions>),
    /// Bring the database's schema up to date.
    Migrate(DatabaseOptions),
    /// Manage projects, users, keys, clusters and backups.
    Admin(admin::Options),
    /// Build the Python runtime now rather than for the first job, and print where uv is.
    Install(InstallOptions),
    /// Print the OpenAPI document.
    Openapi,
}

#[derive(Args)]
pub struct UpOptions {
    /// Also run the cluster `slurm`, through the `sbatch` on PATH, and make it the default.
    #[arg(long)]
    pub slurm: bool,
    /// A profile for that cluster.
    #[arg(long, requires = "slurm")]
    pub profile: Option<PathBuf>,
    /// A profile for the cluster `local`.
    #[arg(long, env = "TUNERY_LOCAL_PROFILE")]
    pub local_profile: Option<PathBuf>,
    /// Fine-tune a small model and compare its answers with the base model's.
    #[arg(long)]
    pub demo: bool,
    /// Where the built-in database's programs come from.
    #[arg(long, env = "TUNERY_POSTGRES", default_value = "auto")]
    pub postgres: postgres::Source,
    #[command(flatten)]
    pub cache: CacheOptions,
    #[command(flatten)]
    pub serve: ServeOptions,
}

#[derive(Args)]
pub struct ServeOptions {
    #[arg(long, env = "TUNERY_LISTEN", default_value = "127.0.0.1:8080")]
    pub listen: SocketAddr,
    /// Where other API processes reach this one, as http://HOST:PORT. By default, where it listens.
    #[arg(long, env = "TUNERY_PEER_URL", value_parser = peer_url)]
    pub peer_url: Option<String>,
    #[command(flatten)]
    pub database: DatabaseOptions,
    /// A folder (file:///path) or a bucket (s3://, gs://, az://), with an optional prefix.
    #[arg(long, env = "TUNERY_STORAGE_URL", hide_env_values = true)]
    pub storage_url: Option<Url>,
    /// Let a bucket client that has no keys use this machine's cloud role.
    #[arg(long, env = "TUNERY_STORAGE_INSTANCE_CREDENTIALS")]
    storage_instance_credentials: bool,
    /// The first start gives the instance admin this key, in place of a random one.
    #[arg(long, env = "TUNERY_ADMIN_KEY", hide_env_values = true)]
    pub admin_key: Option<Secret>,
    /// Encrypts project secrets and webhooks' signing secrets: 32 or more random characters. `up` makes its own.
    #[arg(long, env = "TUNERY_SECRET_KEY", hide_env_values = true)]
    pub secret_key: Option<Secret>,
    /// Lets Prometheus read /metrics, and nothing else: 32 or more random characters.
    #[arg(long, env = "TUNERY_METRICS_TOKEN", hide_env_values = true)]
    metrics_token: Option<Secret>,
    /// Holds a dataset while it is read, so it needs room for three times the largest.
    #[arg(long, env = "TUNERY_SCRATCH_DIR")]
    pub scratch_dir: Option<PathBuf>,
    #[command(flatten)]
    pub hub: HubOptions,
    /// Private or loopback ranges that users' imports, webhooks and integrations may reach, such as 10.1.0.0/16.
    #[arg(long, env = "TUNERY_OUTBOUND_ALLOW", value_parser = list::<IpNet>, default_value = "", hide_default_value = true)]
    outbound_allow: List<IpNet>,
    /// Bucket prefixes that every project may import from.
    #[arg(long, env = "TUNERY_IMPORT_PREFIXES", value_parser = list::<Url>, default_value = "", hide_default_value = true)]
    import_prefixes: List<Url>,
    /// The only base models that may be used: names, or their beginnings and a `*`.
    #[arg(long, env = "TUNERY_ALLOWED_MODELS", value_parser = list::<String>, default_value = "", hide_default_value = true)]
    allowed_models: List<String>,
    #[command(flatten)]
    limits: LimitOptions,
    /// An unfinished upload is removed after lying untouched for this long.
    #[arg(long, env = "TUNERY_UPLOAD_IDLE_SECONDS", default_value_t = 3600, value_parser = 1..=604_800)]
    upload_idle_seconds: i64,
    /// Bytes that nothing refers to leave storage once they are this old.
    #[arg(long, env = "TUNERY_BLOB_GRACE_SECONDS", default_value_t = 21_600)]
    blob_grace_seconds: u32,
    /// A replica stops after this long without a request.
    #[arg(long, env = "TUNERY_REPLICA_IDLE_SECONDS", default_value_t = 600)]
    replica_idle_seconds: u32,
    /// A request waits this long for a replica to start, and then gets a 503.
    #[arg(long, env = "TUNERY_COLD_START_SECONDS", default_value_t = 180)]
    cold_start_seconds: u32,
    /// A job waits this long after its second fault in a row, and twice as long after each further one.
    #[arg(long, env = "TUNERY_RETRY_SECONDS", default_value_t = 5, value_parser = 0..=600)]
    retry_seconds: i64,
    /// A webhook is tried again this long after it first fails, and four times as long after each further failure.
    #[arg(long, env = "TUNERY_WEBHOOK_RETRY_SECONDS", default_value_t = 5, value_parser = 0..=600)]
    webhook_retry_seconds: i64,
    /// How long a webhook's receiver has to answer.
    #[arg(long, env = "TUNERY_WEBHOOK_TIMEOUT_SECONDS", default_value_t = 15, value_parser = 1..=60)]
    webhook_timeout_seconds: i64,
    /// A worker that has not been heard for this long is announced as silent. A sound one calls every 10 seconds.
    #[arg(long, env = "TUNERY_WORKER_SILENCE_SECONDS", default_value_t = 120, value_parser = 1..=86_400)]
    worker_silence_seconds: i64,
    #[command(flatten)]
    sign_in: crate::sign_in::SignInOptions,
    #[command(flatten)]
    bounds: crate::bounds::BoundOptions,
    #[command(flatten)]
    pub tls: crate::listening::TlsOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Limits on files")]
struct LimitOptions {
    #[arg(long, env = "TUNERY_MAX_FILE_BYTES", default_value_t = 100 << 30)]
    max_file_bytes: u64,
    #[arg(long, env = "TUNERY_MAX_RECORD_BYTES", default_value_t = Limits::default().record_bytes)]
    max_record_bytes: u64,
    #[arg(long, env = "TUNERY_MAX_ARCHIVE_ENTRIES", default_value_t = Limits::default().archive_entries)]
    max_archive_entries: u64,
    #[arg(long, env = "TUNERY_MAX_NESTING", default_value_t = Limits::default().nesting)]
    max_nesting: u32,
    #[arg(long, env = "TUNERY_MAX_EXPANSION_RATIO", default_value_t = Limits::default().expansion_ratio)]
    max_expansion_ratio: u64,
    #[arg(long, env = "TUNERY_MAX_IMAGE_PIXELS", default_value_t = Limits::default().image_pixels)]
    max_image_pixels: u64,
}

#[derive(Args)]
pub struct WorkerOptions {
    /// The site's profile, a TOML file.
    #[arg(long, env = "TUNERY_PROFILE")]
    pub profile: PathBuf,
    /// Exit quietly if a worker is running already, as cron wants.
    #[arg(long)]
    pub unless_running: bool,
    #[command(flatten)]
    pub site: SiteOptions,
}

#[derive(Args)]
pub struct DoctorOptions {
    /// The site's profile. Without one, the cluster that `up --slurm` would use is checked.
    #[arg(long, env = "TUNERY_PROFILE")]
    pub profile: Option<PathBuf>,
    /// Two, if the partition has them.
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub nodes: Option<u32>,
    #[arg(long, value_parser = clap::value_parser!(u32).range(0..=64))]
    pub gpus_per_node: Option<u32>,
    #[arg(long, value_parser = word)]
    pub partition: Option<SlurmWord>,
    /// Probe under this project's Slurm account.
    #[arg(long, value_parser = word)]
    pub project: Option<SlurmWord>,
    /// How long the probe job may wait and run.
    #[arg(long, default_value_t = 30)]
    pub wait_minutes: u32,
    /// As for `up`: holds the work folder, unless the profile names one.
    #[arg(long, env = "TUNERY_DATA_DIR", default_value_os_t = folders::default_data_dir())]
    pub data_dir: PathBuf,
    #[command(flatten)]
    pub site: SiteOptions,
}

#[derive(Args)]
pub struct InstallOptions {
    /// Build the environment that this profile asks for, in its cache.
    #[arg(long, env = "TUNERY_PROFILE")]
    pub profile: Option<PathBuf>,
    #[command(flatten)]
    pub cache: CacheOptions,
}

#[derive(Args)]
pub struct SiteOptions {
    /// The service's address, unless the profile gives it.
    #[arg(long, env = "TUNERY_URL")]
    pub url: Option<Url>,
    /// The cluster's token, unless the profile names a file that holds it.
    #[arg(long, env = "TUNERY_CLUSTER_TOKEN", hide_env_values = true)]
    pub token: Option<Secret>,
    #[command(flatten)]
    pub cache: CacheOptions,
    #[command(flatten)]
    pub hub: HubOptions,
}

#[derive(Args)]
pub struct DatabaseOptions {
    /// An external PostgreSQL, 15 or later.
    #[arg(long, global = true, env = "DATABASE_URL", hide_env_values = true)]
    pub database_url: Option<Secret>,
    /// Where `up` keeps its database, objects and run folders.
    #[arg(long, global = true, env = "TUNERY_DATA_DIR", default_value_os_t = folders::default_data_dir())]
    pub data_dir: PathBuf,
}

#[derive(Args)]
pub struct CacheOptions {
    /// Where Python environments and base models are kept.
    #[arg(long, env = "TUNERY_CACHE_DIR", default_value_os_t = folders::default_cache_dir())]
    pub cache_dir: PathBuf,
}

#[derive(Args)]
pub struct HubOptions {
    /// The Hugging Face Hub, or a mirror of it.
    #[arg(long, env = "HF_ENDPOINT", default_value = "https://huggingface.co", value_parser = http_url)]
    pub hub_url: Url,
}

#[derive(Clone)]
struct List<T>(Vec<T>);

/// Items set apart by commas or spaces.
fn list<T: std::str::FromStr<Err: std::fmt::Display>>(text: &str) -> Result<List<T>, String> {
    let items = text.split([',', ' ']).filter(|item| !item.is_empty());
    items
        .map(|item| item.parse().map_err(|error| format!("{item}: {error}")))
        .collect::<Result<_, _>>()
        .map(List)
}

fn word(text: &str) -> Result<SlurmWord, &'static str> {
    text.to_owned().try_into()
}

fn peer_url(text: &str) -> Result<String, &'static str> {
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "http" && url.path() == "/");
    url.map(|url| url.origin().ascii_serialization()).ok_or("give http://HOST:PORT")
}

fn http_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("give an address that starts with https://")
}

pub fn require_long(variable: &str, secret: Option<&Secret>) -> anyhow::Result<()> {
    let is_long = secret.is_none_or(|secret| secret.expose().len() >= 32);
    anyhow::ensure!(is_long, "{variable} needs 32 or more characters");
    Ok(())
}

impl DatabaseOptions {
    /// The external database, or else that of the `up` which is running on the data folder.
    pub async fn open(&self) -> anyhow::Result<Database> {
        let url = self.database_url.clone().or_else(|| postgres::url_of_running(&self.data_dir));
        let url = url.with_context(|| {
            format!("set DATABASE_URL, or start `tuneryd up` on {}", self.data_dir.display())
        })?;
        Database::open(&url).await
    }
}

impl ServeOptions {
    pub fn settings(&self) -> anyhow::Result<Settings> {
        let url =
            self.storage_url.clone().context("set TUNERY_STORAGE_URL, to s3://bucket or file:///folder")?;
        require_long("TUNERY_SECRET_KEY", self.secret_key.as_ref())?;
        require_long("TUNERY_METRICS_TOKEN", self.metrics_token.as_ref())?;
        let limits = &self.limits;
        Ok(Settings {
            access: self.sign_in.settings(self.listen, self.tls.tls_cert.is_some())?,
            storage: StorageSettings { url, instance_credentials: self.storage_instance_credentials },
            scratch_dir: self.scratch_dir.clone().unwrap_or_else(std::env::temp_dir),
            hub_url: self.hub.hub_url.clone(),
            secret_key: self.secret_key.clone(),
            metrics_token: self.metrics_token.clone(),
            outbound_allow: self.outbound_allow.0.clone(),
            import_prefixes: self.import_prefixes.0.clone(),
            allowed_models: self.allowed_models.0.clone(),
            bounds: self.bounds.bounds(),
            max_file_bytes: limits.max_file_bytes,
            dataset_limits: Limits {
                record_bytes: limits.max_record_bytes,
                archive_entries: limits.max_archive_entries,
                nesting: limits.max_nesting,
                expansion_ratio: limits.max_expansion_ratio,
                image_pixels: limits.max_image_pixels,
            },
            upload_idle: Duration::from_secs(self.upload_idle_seconds as u64),
            blob_grace: Duration::from_secs(self.blob_grace_seconds.into()),
            replica_idle_seconds: self.replica_idle_seconds,
            cold_start_wait: Duration::from_secs(self.cold_start_seconds.into()),
            first_retry_wait: Duration::from_secs(self.retry_seconds as u64),
            first_webhook_wait: Duration::from_secs(self.webhook_retry_seconds as u64),
            webhook_timeout: Duration::from_secs(self.webhook_timeout_seconds as u64),
            worker_silence: Duration::from_secs(self.worker_silence_seconds as u64),
        })
    }
}
