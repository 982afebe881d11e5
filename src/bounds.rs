//! The options that bound what clients and jobs may take.

use std::{net::IpAddr, time::Duration};

use clap::{Args, value_parser};
use ipnet::IpNet;
use tunery_service::limits::Bounds;

#[derive(Args)]
#[command(next_help_heading = "Limits on clients and jobs")]
pub struct BoundOptions {
    /// For each key, in each API process. An admin can set another for a project or a key.
    #[arg(long, env = "TUNERY_REQUESTS_PER_MINUTE", default_value_t = 120_000, value_parser = value_parser!(u32).range(1..))]
    requests_per_minute: u32,
    /// The same for calls to models, which are counted apart.
    #[arg(long, env = "TUNERY_MODEL_REQUESTS_PER_MINUTE", default_value_t = 3_000_000, value_parser = value_parser!(u32).range(1..))]
    model_requests_per_minute: u32,
    /// Job streams that one key may have open, in each API process.
    #[arg(long, env = "TUNERY_MAX_STREAMS_PER_KEY", default_value_t = 2_000)]
    max_streams_per_key: u32,
    /// The same for all keys together. At most half of the connections may be streams.
    #[arg(long, env = "TUNERY_MAX_STREAMS", default_value_t = 10_000)]
    max_streams: u32,
    /// Further connections wait. The limit on open files can lower this.
    #[arg(long, env = "TUNERY_MAX_CONNECTIONS", default_value_t = 20_000, value_parser = value_parser!(u32).range(2..))]
    max_connections: u32,
    /// A client that sends or reads next to nothing for this long is cut off.
    #[arg(long, env = "TUNERY_CLIENT_TIMEOUT_SECONDS", default_value_t = 120, value_parser = value_parser!(u64).range(1..=86_400))]
    client_timeout_seconds: u64,
    /// Addresses or ranges whose X-Forwarded-For is believed, set apart by commas.
    #[arg(long, env = "TUNERY_TRUSTED_PROXIES", value_parser = ranges, default_value = "", hide_default_value = true)]
    trusted_proxies: Ranges,
    /// How much of a job's output is kept, over all its attempts.
    #[arg(long, env = "TUNERY_JOB_LOG_BYTES", default_value_t = 128 << 20, value_parser = 1024..=1 << 40)]
    job_log_bytes: i64,
    /// The same for the messages that it writes.
    #[arg(long, env = "TUNERY_JOB_EVENT_BYTES", default_value_t = 16 << 20, value_parser = 1024..=1 << 40)]
    job_event_bytes: i64,
    /// Its metrics are thinned to stay within this.
    #[arg(long, env = "TUNERY_JOB_METRIC_BYTES", default_value_t = 256 << 20, value_parser = 1024..=1 << 40)]
    job_metric_bytes: i64,
    /// The same for the readings of its GPUs and hosts.
    #[arg(long, env = "TUNERY_JOB_TELEMETRY_BYTES", default_value_t = 128 << 20, value_parser = 1024..=1 << 40)]
    job_telemetry_bytes: i64,
}

#[derive(Clone)]
struct Ranges(Vec<IpNet>);

fn ranges(text: &str) -> Result<Ranges, String> {
    let range = |item: &str| {
        let parsed = item.parse().or_else(|_| item.parse::<IpAddr>().map(IpNet::from));
        parsed.map_err(|_| format!("{item} is no address, and no range such as 10.1.0.0/16"))
    };
    text.split([',', ' ']).filter(|item| !item.is_empty()).map(range).collect::<Result<_, _>>().map(Ranges)
}

impl BoundOptions {
    pub fn bounds(&self) -> Bounds {
        let connections = crate::listening::make_room(self.max_connections);
        Bounds {
            requests_per_minute: self.requests_per_minute,
            model_requests_per_minute: self.model_requests_per_minute,
            streams_per_key: self.max_streams_per_key,
            streams: self.max_streams.min(connections / 2),
            connections,
            client_timeout: Duration::from_secs(self.client_timeout_seconds),
            trusted_proxies: self.trusted_proxies.0.clone(),
            job_log_bytes: self.job_log_bytes,
            job_event_bytes: self.job_event_bytes,
            job_metric_bytes: self.job_metric_bytes,
            job_telemetry_bytes: self.job_telemetry_bytes,
        }
    }
}
