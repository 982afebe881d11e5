//! Dry runs that were made only to be looked at.

use super::JobRow;
use crate::{Error, Result, Service};

impl Service {
    pub(crate) async fn delete_ephemeral_jobs(&self) -> Result<()> {
        let spent: Vec<String> = sqlx::query_scalar(
            "SELECT id FROM jobs j WHERE ephemeral AND finished_at < now() - interval '1 hour'
                 AND NOT EXISTS (SELECT FROM attempts WHERE job_id = j.id AND state <> 'ended') LIMIT 1000",
        )
        .fetch_all(self.db())
        .await?;
        for id in spent {
            let mut tx = self.db().begin().await?;
            let deleting = async { JobRow::lock(&mut tx, &id).await?.delete(&mut tx).await };
            match deleting.await {
                Ok(()) => tx.commit().await?,
                // Another process came first.
                Err(Error::Refused(_)) => {}
                Err(fault) => return Err(fault),
            }
        }
        Ok(())
    }
}
