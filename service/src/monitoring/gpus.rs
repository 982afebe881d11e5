//! What running jobs last said of their GPUs, by node.
//!
//! Users' own code can write telemetry, so only numbers are taken from it. A GPU's index is no label either: Slurm
//! numbers each job's GPUs from zero.

use std::collections::BTreeMap;

use prometheus_client::registry::Registry;
use serde::Deserialize;
use serde_json::Value;

use super::{gauge, labels, state::Column};
use crate::{Result, Service};

#[derive(Deserialize)]
struct Reading {
    utilization_percent: Option<f32>,
    memory_bytes: Option<u64>,
    memory_total_bytes: Option<u64>,
    power_watts: Option<f32>,
    temperature_celsius: Option<f32>,
}

const COLUMNS: [Column<Vec<Reading>, Option<f64>>; 6] = [
    ("node_sampled_gpus", "The GPUs of a node that running jobs report on", |gpus| Some(gpus.len() as f64)),
    ("node_gpu_utilization_ratio", "Their mean utilization", |gpus| {
        let known: Vec<_> = gpus.iter().filter_map(|gpu| gpu.utilization_percent).collect();
        let count = known.len() as f64;
        sum(known.into_iter().map(|percent| f64::from(percent.clamp(0.0, 100.0))))
            .map(|all| all / count / 100.0)
    }),
    ("node_gpu_memory_used_bytes", "Their memory in use", |gpus| {
        sum(gpus.iter().filter_map(|gpu| Some(gpu.memory_bytes? as f64)))
    }),
    ("node_gpu_memory_bytes", "All of their memory", |gpus| {
        sum(gpus.iter().filter_map(|gpu| Some(gpu.memory_total_bytes? as f64)))
    }),
    ("node_gpu_power_watts", "The power that they draw", |gpus| {
        sum(gpus.iter().filter_map(|gpu| gpu.power_watts).map(f64::from))
    }),
    ("node_gpu_temperature_celsius", "The temperature of the hottest", |gpus| {
        gpus.iter().filter_map(|gpu| gpu.temperature_celsius).map(f64::from).reduce(f64::max)
    }),
];

/// Nothing known is not zero.
fn sum(values: impl Iterator<Item = f64>) -> Option<f64> {
    values.reduce(|sum, value| sum + value)
}

impl Service {
    pub(super) async fn register_gpus(&self, registry: &mut Registry) -> Result<()> {
        // Nodes report at the same pace, so the last few samples for each hold the newest of all.
        let samples: Vec<(String, String, Value)> = sqlx::query_as(
            "SELECT c.name, a.nodes[newest.node + 1], newest.data->'gpus'
             FROM attempts a JOIN clusters c ON c.id = a.cluster_id, LATERAL (
                 SELECT DISTINCT ON (node) node, data FROM (
                     SELECT * FROM job_events e WHERE e.job_id = a.job_id AND e.kind = 'telemetry'
                     ORDER BY e.number DESC LIMIT 4 * cardinality(a.nodes)) recent
                 WHERE recent.attempt = a.number AND recent.created_at > now() - interval '5 minutes'
                     AND node BETWEEN 0 AND cardinality(a.nodes) - 1 AND pg_column_size(data) < 32768
                 ORDER BY node, recent.number DESC) newest
             WHERE a.state <> 'ended' AND a.state = 'running' AND a.gpus > 0 AND json_typeof(newest.data->'gpus') = 'array'",
        )
        .fetch_all(self.db())
        .await?;
        let mut nodes = BTreeMap::<_, Vec<Reading>>::new();
        for (cluster, node, gpus) in samples {
            let readings = Vec::<Reading>::deserialize(gpus).unwrap_or_default();
            nodes.entry(labels([("cluster", &cluster), ("node", &node)])).or_default().extend(readings);
        }
        for (name, help, read) in COLUMNS {
            gauge(
                registry,
                name,
                help,
                nodes.iter().filter_map(|(node, gpus)| Some((node.clone(), read(gpus)?))),
            );
        }
        Ok(())
    }
}
