//! Bounds that keep one client or one job from taking what all share. `docs/limits.md` describes them.

pub mod rates;
pub(crate) mod storage;
mod streams;
mod volume;

use std::time::Duration;

use ipnet::IpNet;

pub(crate) use self::streams::Slot;

#[derive(Clone, Debug)]
pub struct Bounds {
    pub requests_per_minute: u32,
    pub model_requests_per_minute: u32,
    pub streams_per_key: u32,
    pub streams: u32,
    pub connections: u32,
    /// How long a client may keep us waiting.
    pub client_timeout: Duration,
    pub trusted_proxies: Vec<IpNet>,
    pub job_log_bytes: i64,
    pub job_event_bytes: i64,
    pub job_metric_bytes: i64,
    pub job_telemetry_bytes: i64,
}

/// What each key is doing in this process.
#[derive(Default)]
pub(crate) struct Meters {
    pub rates: rates::Rates,
    pub streams: streams::Streams,
}
