//! What was used, by whom, where and when. `serving::traffic` adds what models served.

mod csv;
mod report;

pub use self::report::{Format, Usage, UsageQuery};
use crate::{Error, Result, Service, Transaction, column};

pub(crate) struct Trained {
    pub project_id: String,
    pub user_id: Option<String>,
    pub cluster_id: String,
    pub tokens: i64,
}

/// Many jobs share these rows, so they are locked in order, and best just before the commit.
pub(crate) async fn count_trained_tokens(tx: &mut Transaction, trained: &[Trained]) -> Result<()> {
    sqlx::query(
        "INSERT INTO usage AS u (project_id, user_id, cluster_id, day, trained_tokens)
         SELECT project_id, user_id, cluster_id, today(), sum(tokens)
         FROM unnest($1::text[], $2::text[], $3::text[], $4::bigint[]) AS new (project_id, user_id, cluster_id, tokens)
         GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
         ON CONFLICT ON CONSTRAINT usage_key DO UPDATE SET trained_tokens = u.trained_tokens + excluded.trained_tokens",
    )
    .bind(column(trained, |one| &one.project_id))
    .bind(column(trained, |one| one.user_id.as_deref()))
    .bind(column(trained, |one| &one.cluster_id))
    .bind(column(trained, |one| one.tokens))
    .execute(&mut **tx)
    .await?;
    Ok(())
}

/// From the start of today. Earlier days keep the price that they had.
pub(crate) async fn set_price(tx: &mut Transaction, cluster_id: &str, price: Option<f64>) -> Result<()> {
    if price.is_some_and(|price| price != 0.0 && !(1e-9..=1e9).contains(&price)) {
        return Err(Error::invalid_value("price_per_gpu_hour", "use 0, or a number from 1e-9 to 1e9"));
    }
    sqlx::query("INSERT INTO gpu_prices VALUES ($1, today(), $2) ON CONFLICT (cluster_id, day) DO UPDATE SET price = $2")
        .bind(cluster_id)
        .bind(price)
        .execute(&mut **tx)
        .await?;
    Ok(())
}

/// Takes over what must outlive a project's rows. The caller has locked the project, whose attempts have all ended.
pub(crate) async fn close_account(tx: &mut Transaction, project_id: &str) -> Result<()> {
    for statement in [
        "INSERT INTO deleted_projects SELECT id, name FROM projects WHERE id = $1",
        "INSERT INTO usage AS u (project_id, day, user_id, cluster_id, gpu_hours)
         SELECT project_id, day, user_id, cluster_id, sum(gpu_hours) FROM gpu_days('-infinity')
         WHERE project_id = $1 GROUP BY 1, 2, 3, 4
         ON CONFLICT ON CONSTRAINT usage_key DO UPDATE SET gpu_hours = excluded.gpu_hours",
        "INSERT INTO storage_levels VALUES ($1, today(), 0) ON CONFLICT (project_id, day) DO UPDATE SET bytes = 0",
    ] {
        sqlx::query(statement).bind(project_id).execute(&mut **tx).await?;
    }
    Ok(())
}

impl Service {
    pub(crate) async fn note_storage_levels(&self) -> Result<()> {
        // The lock keeps a stale level from replacing the last one of a project that is being deleted.
        sqlx::query(
            "INSERT INTO storage_levels
             SELECT id, today(), held FROM (SELECT id FROM projects FOR KEY SHARE SKIP LOCKED) p, stored_bytes(id) AS held
             WHERE held <> coalesce((SELECT bytes FROM storage_levels WHERE project_id = p.id ORDER BY day DESC LIMIT 1), 0)
             ORDER BY id ON CONFLICT (project_id, day) DO UPDATE SET bytes = excluded.bytes",
        )
        .execute(self.db())
        .await?;
        Ok(())
    }
}
