//! What an operator can set. `docs/configuration.md` gives the variable for each.

use std::{path::PathBuf, time::Duration};

use ipnet::IpNet;
use tunery_protocol::secret::Secret;
use url::Url;

#[derive(Clone, Debug)]
pub struct Settings {
    pub access: crate::access::AccessSettings,
    pub storage: StorageSettings,
    pub scratch_dir: PathBuf,
    pub hub_url: Url,
    pub secret_key: Option<Secret>,
    /// Opens `/metrics`, and nothing else.
    pub metrics_token: Option<Secret>,
    pub outbound_allow: Vec<IpNet>,
    pub import_prefixes: Vec<Url>,
    /// Names of base models, or their beginnings and a `*`. Without any, all are allowed.
    pub allowed_models: Vec<String>,
    pub bounds: crate::limits::Bounds,
    pub max_file_bytes: u64,
    pub dataset_limits: tunery_datasets::Limits,
    /// How long an upload may lie untouched before its parts are removed.
    pub upload_idle: Duration,
    /// How long a blob that nothing refers to is kept.
    pub blob_grace: Duration,
    pub replica_idle_seconds: u32,
    pub cold_start_wait: Duration,
    /// The wait after a job's second setback in a row. It doubles with each further one.
    pub first_retry_wait: Duration,
    /// The wait after a delivery's first failure.
    pub first_webhook_wait: Duration,
    pub webhook_timeout: Duration,
    /// How long a worker may go unheard before that is announced.
    pub worker_silence: Duration,
}

#[derive(Clone, Debug)]
pub struct StorageSettings {
    pub url: Url,
    /// Whether a bucket client without keys may ask the cloud's instance metadata service for some.
    pub instance_credentials: bool,
}
