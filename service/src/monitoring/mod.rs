//! What Prometheus reads. No label names a project, a user, a job or a model.
//!
//! Counters and histograms belong to this process, and add up over several. Gauges of the shared state are read from
//! the database at each scrape, so every process gives the same.

mod counters;
mod gpus;
mod state;

use std::{sync::atomic::AtomicU64, time::Duration};

use anyhow::Context;
use prometheus_client::{
    encoding::text,
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use tunery_protocol::{content::Sha256, secret::Secret};

pub use self::counters::Counters;
use crate::{Result, Service};

/// Half of the time that Prometheus usually waits.
const PATIENCE: Duration = Duration::from_secs(5);

type Labels = Vec<(&'static str, String)>;

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.into_iter().map(|(name, value)| (name, value.to_owned())).collect()
}

/// An enum's name on the wire.
fn word(value: impl serde::Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|name| name.as_str().map(str::to_owned)).unwrap_or_default()
}

/// Registers a gauge that lasts for one scrape.
fn gauge(registry: &mut Registry, name: &str, help: &str, points: impl IntoIterator<Item = (Labels, f64)>) {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (labels, value) in points {
        family.get_or_create(&labels).set(value);
    }
    registry.register(name, help, family);
}

fn single(registry: &mut Registry, name: &str, help: &str, value: f64) {
    let gauge = Gauge::<f64, AtomicU64>::default();
    gauge.set(value);
    registry.register(name, help, gauge);
}

fn resident_bytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(kilobytes.parse::<f64>().ok()? * 1024.0)
}

impl Service {
    /// Needs no database, so that an outage of it can be seen.
    pub fn is_metrics_token(&self, token: &Secret) -> bool {
        let expected = self.settings.metrics_token.as_ref();
        expected.is_some_and(|expected| Sha256::of(expected.expose()) == Sha256::of(token.expose()))
    }

    /// In the OpenMetrics text format.
    pub async fn scrape(&self) -> Result<String> {
        let mut registry = Registry::with_prefix("tunery");
        self.register_process(&mut registry);
        let read = tokio::time::timeout(PATIENCE, self.register_state(&mut registry)).await;
        let read = read.unwrap_or_else(|elapsed| Err(anyhow::Error::from(elapsed).into()));
        if let Err(error) = &read {
            tracing::warn!(%error, "cannot read the state for /metrics");
        }
        let up = u8::from(read.is_ok()).into();
        single(&mut registry, "database_up", "Whether the database answered during this scrape", up);
        self.counters.register(&mut registry);

        let mut page = String::new();
        text::encode(&mut page, &registry).context("cannot encode the metrics")?;
        Ok(page)
    }

    fn register_process(&self, registry: &mut Registry) {
        let version = labels([("version", env!("CARGO_PKG_VERSION"))]);
        gauge(registry, "build_info", "The release of this API process", [(version, 1.0)]);
        if let Some(bytes) = resident_bytes() {
            single(registry, "resident_memory_bytes", "The memory of this API process", bytes);
        }
        let (open, idle) = (f64::from(self.db().size()), self.db().num_idle() as f64);
        let connections = [("idle", idle), ("busy", (open - idle).max(0.0))];
        let connections = connections.map(|(state, count)| (labels([("state", state)]), count));
        gauge(registry, "database_connections", "The connections of this API process", connections);
    }
}
