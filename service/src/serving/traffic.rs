//! Load and usage, counted in memory and written once a second.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::{Result, Service, wire::new_id};

const TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub input_tokens: u32,
    pub output_tokens: u32,
    pub images: u32,
}

/// Requests, input tokens, output tokens and images.
type Totals = [i64; 4];

/// The model, and the user who called it.
type Account = (String, Option<String>);

#[derive(Default)]
struct Counts {
    under_way: u32,
    touched: bool,
    by_account: HashMap<Account, Totals>,
}

impl Counts {
    fn add(&mut self, account: Account, more: Totals) {
        self.by_account
            .entry(account)
            .or_default()
            .iter_mut()
            .zip(more)
            .for_each(|(total, more)| *total += more);
    }
}

/// One deployment's traffic through this process.
pub(super) struct Gauge {
    project_id: String,
    cluster_id: String,
    counts: Mutex<Counts>,
}

/// A request under way. Its usage, if it has any, is counted when it is dropped, however it ends.
pub struct Ticket {
    gauge: Arc<Gauge>,
    account: Account,
    pub usage: Option<Usage>,
}

impl Ticket {
    pub(super) fn new(gauge: Arc<Gauge>, account: Account) -> Self {
        gauge.counts.lock().unwrap().under_way += 1;
        Self { gauge, account, usage: None }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut counts = self.gauge.counts.lock().unwrap();
        counts.under_way -= 1;
        if let Some(Usage { input_tokens, output_tokens, images }) = self.usage {
            counts.touched = true;
            counts.add(
                std::mem::take(&mut self.account),
                [1, input_tokens, output_tokens, images].map(i64::from),
            );
        }
    }
}

pub(super) struct Traffic {
    process_id: String,
    gauges: Mutex<HashMap<String, Arc<Gauge>>>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self { process_id: new_id(""), gauges: Mutex::default() }
    }
}

impl Traffic {
    pub fn gauge(&self, project_id: &str, cluster_id: &str, deployment_id: &str) -> Arc<Gauge> {
        let new = || {
            Arc::new(Gauge {
                project_id: project_id.to_owned(),
                cluster_id: cluster_id.to_owned(),
                counts: Mutex::default(),
            })
        };
        self.gauges.lock().unwrap().entry(deployment_id.to_owned()).or_insert_with(new).clone()
    }
}

impl Service {
    pub(crate) async fn run_serving(&self) {
        while self.shutdown.run_until_cancelled(tokio::time::sleep(TICK)).await.is_some() {
            self.serving.callers.sweep();
            self.serving.routes.sweep();
            self.record_traffic().await;
            if let Err(error) = self.scale_all().await {
                tracing::warn!(%error, "cannot see to the replicas");
            }
        }
    }

    /// What cannot be written is kept for the next time.
    pub async fn record_traffic(&self) {
        let gauges: Vec<_> = {
            let mut gauges = self.serving.traffic.gauges.lock().unwrap();
            gauges.retain(|_, gauge| Arc::strong_count(gauge) > 1 || gauge.counts.lock().unwrap().touched);
            gauges.iter().map(|(id, gauge)| (id.clone(), gauge.clone())).collect()
        };
        for (id, gauge) in gauges {
            let counts = {
                let mut counts = gauge.counts.lock().unwrap();
                let under_way = counts.under_way;
                std::mem::replace(&mut *counts, Counts { under_way, ..Counts::default() })
            };
            if (counts.touched || counts.under_way > 0)
                && let Err(error) = self.record(&id, &gauge, &counts).await
            {
                tracing::warn!(%error, "cannot record usage");
                let mut kept = gauge.counts.lock().unwrap();
                kept.touched = true;
                counts.by_account.into_iter().for_each(|(account, totals)| kept.add(account, totals));
            }
        }
    }

    async fn record(&self, deployment_id: &str, gauge: &Gauge, counts: &Counts) -> Result<()> {
        let column =
            |index: usize| counts.by_account.values().map(|totals| totals[index]).collect::<Vec<_>>();
        let mut tx = self.db().begin().await?;
        // Waiting requests alone leave `wanted_until` to `wake`, or a replica that cannot start would be retried.
        sqlx::query(
            "WITH used AS (
                 UPDATE deployments d SET last_used_at = now(), wanted_until = now() + coalesce(idle_seconds, $4) * interval '1 second'
                 WHERE id = $1 AND EXISTS (SELECT FROM attempts WHERE deployment_id = d.id AND state <> 'ended' AND address IS NOT NULL))
             INSERT INTO deployment_loads (deployment_id, process_id, requests) VALUES ($1, $2, $3)
             ON CONFLICT (deployment_id, process_id) DO UPDATE SET requests = $3, noted_at = now()",
        )
        .bind(deployment_id)
        .bind(&self.serving.traffic.process_id)
        .bind(counts.under_way as i32)
        .bind(i64::from(self.settings.replica_idle_seconds))
        .execute(&mut *tx)
        .await?;
        sqlx::query(
            "INSERT INTO usage AS u (project_id, cluster_id, day, model, user_id, requests, input_tokens, output_tokens, images)
             SELECT $1, $2, today(), *
             FROM unnest($3::text[], $4::text[], $5::bigint[], $6::bigint[], $7::bigint[], $8::bigint[]) ORDER BY 4, 5
             ON CONFLICT ON CONSTRAINT usage_key DO UPDATE SET requests = u.requests + excluded.requests,
                 input_tokens = u.input_tokens + excluded.input_tokens,
                 output_tokens = u.output_tokens + excluded.output_tokens, images = u.images + excluded.images",
        )
        .bind(&gauge.project_id)
        .bind(&gauge.cluster_id)
        .bind(counts.by_account.keys().map(|(model, _)| model).collect::<Vec<_>>())
        .bind(counts.by_account.keys().map(|(_, user_id)| user_id).collect::<Vec<_>>())
        .bind(column(0))
        .bind(column(1))
        .bind(column(2))
        .bind(column(3))
        .execute(&mut *tx)
        .await?;
        tx.commit().await?;
        counts.by_account.values().for_each(|totals| self.counters.note_inference(*totals));
        Ok(())
    }
}
