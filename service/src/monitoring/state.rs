//! Gauges of what all API processes share. The queries touch live rows only, so stored jobs cost nothing.

use prometheus_client::registry::Registry;
use sqlx::FromRow;

use super::{
    counters::{KINDS, of_kind},
    gauge, labels, single, word,
};
use crate::{
    Result, Service,
    attempts::{AttemptKind, AttemptState},
    clusters::{ClusterStatus, ClusterView},
};

const STAGES: [(AttemptState, &str); 3] = [
    (AttemptState::Waiting, "tunery"),
    (AttemptState::Assigned, "staging"),
    (AttemptState::Submitted, "slurm"),
];
const STATUSES: [ClusterStatus; 5] = [
    ClusterStatus::Online,
    ClusterStatus::Maintenance,
    ClusterStatus::Offline,
    ClusterStatus::NeedsLogin,
    ClusterStatus::Unreachable,
];

/// A gauge's name, its help, and how it is read.
pub(super) type Column<T, V = f64> = (&'static str, &'static str, fn(&T) -> V);

/// The live attempts of one cluster, kind and state.
#[derive(FromRow)]
struct Group {
    cluster_id: String,
    kind: AttemptKind,
    state: AttemptState,
    attempts: f64,
    gpus: f64,
    oldest_seconds: f64,
}

impl Service {
    pub(super) async fn register_state(&self, registry: &mut Registry) -> Result<()> {
        let clusters = self.database.cluster_views(None, None).await?;
        clusters.iter().for_each(|cluster| self.counters.expect_cluster(&cluster.name));
        register_clusters(registry, &clusters);

        // A job that is backing off, or that its budget has paused, is in no queue.
        let groups: Vec<Group> = sqlx::query_as(
            "SELECT cluster_id, kind, state, count(*)::float8 AS attempts, sum(gpus)::float8 AS gpus,
                    extract(epoch FROM now() - min(not_before))::float8 AS oldest_seconds
             FROM attempts WHERE state <> 'ended' AND (state <> 'waiting'
                 OR not_before <= now() AND (SELECT status FROM jobs WHERE id = job_id) IS DISTINCT FROM 'paused')
             GROUP BY 1, 2, 3",
        )
        .fetch_all(self.db())
        .await?;
        register_queue(registry, &clusters, &groups);
        register_running(registry, &clusters, &groups);
        self.register_gpus(registry).await?;

        let (calls, pending, overdue, failing): (f64, f64, f64, f64) = sqlx::query_as(
            "SELECT (SELECT coalesce(sum(requests_under_way(deployment_id)), 0)::float8 FROM (
                        SELECT DISTINCT deployment_id FROM deployment_loads WHERE noted_at > now() - interval '1 minute') d),
                    count(*)::float8,
                    greatest(0, extract(epoch FROM now() - min(greatest(due_at, held_until))))::float8,
                    (SELECT count(*)::float8 FROM chores WHERE failures > 0)
             FROM webhook_deliveries d JOIN webhook_endpoints e ON e.id = endpoint_id WHERE due_at IS NOT NULL AND enabled",
        )
        .fetch_one(self.db())
        .await?;
        single(registry, "inference_requests_under_way", "Calls that wait or are being answered", calls);
        single(
            registry,
            "webhooks_pending",
            "Deliveries to enabled endpoints that are yet to succeed",
            pending,
        );
        single(registry, "webhooks_overdue_seconds", "How long ago the earliest of them fell due", overdue);
        single(
            registry,
            "chores_failing",
            "Files, jobs and deletions held up by a fault of the service",
            failing,
        );
        Ok(())
    }
}

fn register_clusters(registry: &mut Registry, clusters: &[ClusterView]) {
    let statuses = clusters.iter().flat_map(|cluster| {
        STATUSES.map(word).map(|status| {
            let holds = u8::from(status == word(&cluster.status));
            (labels([("cluster", &cluster.name), ("status", &status)]), f64::from(holds))
        })
    });
    gauge(registry, "cluster_status", "1 for the status that a cluster has, and 0 for the others", statuses);
    let columns: [Column<ClusterView>; 4] = [
        ("cluster_gpus", "All of a cluster's GPUs", |cluster| cluster.gpus.into()),
        ("cluster_free_gpus", "Those that a job could be given", |cluster| cluster.free_gpus.into()),
        ("cluster_nodes", "All of a cluster's nodes", |cluster| cluster.nodes.len() as f64),
        ("cluster_excluded_nodes", "Those avoided for failing", |cluster| {
            cluster.excluded_nodes.len() as f64
        }),
    ];
    for (name, help, read) in columns {
        let points = clusters.iter().map(|cluster| (labels([("cluster", &cluster.name)]), read(cluster)));
        gauge(registry, name, help, points);
    }
}

fn register_queue(registry: &mut Registry, clusters: &[ClusterView], groups: &[Group]) {
    let columns: [Column<Vec<&Group>>; 3] = [
        ("queue_depth", "Attempts that wait", |found| {
            found.iter().fold(0.0, |sum, group| sum + group.attempts)
        }),
        ("queue_gpus", "The GPUs that they ask for", |found| {
            found.iter().fold(0.0, |sum, group| sum + group.gpus)
        }),
        ("queue_oldest_seconds", "The longest wait among them", |found| {
            found.iter().map(|group| group.oldest_seconds).fold(0.0, f64::max)
        }),
    ];
    for (name, help, read) in columns {
        let points = clusters.iter().flat_map(|cluster| {
            STAGES.map(|(state, stage)| {
                let found =
                    groups.iter().filter(|group| group.cluster_id == cluster.id && group.state == state);
                (labels([("cluster", &cluster.name), ("stage", stage)]), read(&found.collect()))
            })
        });
        gauge(registry, name, help, points);
    }
}

fn register_running(registry: &mut Registry, clusters: &[ClusterView], groups: &[Group]) {
    let columns: [Column<Group>; 2] = [
        ("attempts_running", "Attempts that have their nodes", |group| group.attempts),
        ("allocated_gpus", "The GPUs that they hold", |group| group.gpus),
    ];
    for (name, help, read) in columns {
        let points = clusters.iter().flat_map(|cluster| {
            KINDS.map(|kind| {
                let found = groups.iter().find(|group| {
                    group.cluster_id == cluster.id
                        && group.kind == kind
                        && group.state == AttemptState::Running
                });
                (of_kind(&cluster.name, kind), found.map_or(0.0, read))
            })
        });
        gauge(registry, name, help, points);
    }
}
