//! The events that the passing of time causes. Every process looks; a guarded write lets one of them tell.

use std::time::{Duration, Instant};

use serde_json::json;

use super::events::{WebhookEvent, WebhookEventType};
use crate::{Result, Service, wire::Timestamp};

const INTERVAL: Duration = Duration::from_secs(3);
const NEARLY_SPENT: f64 = 0.8;

impl Service {
    pub(crate) async fn watch_for_events(&self) {
        let mut listening_since = Instant::now();
        loop {
            tokio::time::sleep(INTERVAL).await;
            let mut looked = self.announce_budgets().await;
            // While the service or its database was away, no worker could be heard.
            if looked.is_ok() && listening_since.elapsed() >= self.settings.worker_silence {
                looked = self.announce_silences().await;
            }
            if let Err(error) = looked {
                tracing::warn!(%error, "cannot look at budgets and workers");
                listening_since = Instant::now();
            }
        }
    }

    async fn announce_budgets(&self) -> Result<()> {
        let mut tx = self.db().begin().await?;
        let budgets: Vec<(String, String, f64, f64)> = sqlx::query_as(
            "WITH unannounced AS MATERIALIZED (
                 SELECT id, name, date_trunc('month', now(), 'UTC') AS month, gpu_hours_per_month AS budget,
                        gpu_hours_this_month(id) AS spent
                 FROM projects p WHERE gpu_hours_per_month > 0 AND NOT EXISTS (
                     SELECT FROM announced_budgets WHERE project_id = p.id
                         AND month = date_trunc('month', now(), 'UTC') AND gpu_hours = p.gpu_hours_per_month)
             ), ours AS (
                 INSERT INTO announced_budgets SELECT id, month, budget FROM unannounced WHERE spent >= $1 * budget
                 ORDER BY id ON CONFLICT DO NOTHING RETURNING project_id)
             SELECT id, name, budget, spent FROM unannounced JOIN ours ON project_id = id",
        )
        .bind(NEARLY_SPENT)
        .fetch_all(&mut *tx)
        .await?;
        for (id, name, budget, spent) in budgets {
            let message =
                format!("The project {name} has used {spent:.1} of its {budget} GPU-hours for this month.");
            let data = json!({"project": name, "gpu_hours_this_month": spent, "gpu_hours_per_month": budget});
            WebhookEvent::new(WebhookEventType::BudgetNearlySpent, &id, &message, data)
                .tell_project(&mut tx, &id)
                .await?;
        }
        Ok(tx.commit().await?)
    }

    async fn announce_silences(&self) -> Result<()> {
        let mut tx = self.db().begin().await?;
        let silent: Vec<(String, String, Timestamp)> = sqlx::query_as(
            "UPDATE clusters SET announced_silence = last_seen_at WHERE id IN (
                 SELECT id FROM clusters WHERE last_seen_at < now() - $1 AND maintenance IS NULL
                     AND announced_silence IS DISTINCT FROM last_seen_at FOR NO KEY UPDATE SKIP LOCKED)
             RETURNING id, name, last_seen_at",
        )
        .bind(self.settings.worker_silence)
        .fetch_all(&mut *tx)
        .await?;
        for (id, name, last_seen_at) in silent {
            let since = last_seen_at.0.format("%Y-%m-%d %H:%M UTC");
            let message = format!(
                "The worker of the cluster {name} has been silent since {since}. Running jobs go on, and nothing new starts."
            );
            let data = json!({"cluster": name, "last_seen_at": last_seen_at});
            WebhookEvent::new(WebhookEventType::WorkerSilent, &id, &message, data)
                .tell_cluster(&mut tx, &id)
                .await?;
        }
        Ok(tx.commit().await?)
    }
}
