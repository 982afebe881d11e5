//! Wake-ups across API processes. They are hints: every waiter also looks again on a timer.

use std::time::Duration;

use sqlx::{PgExecutor, PgPool, postgres::PgListener};
use tokio::sync::watch;

const CHANNEL: &str = "tunery";
const LOOK_AGAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Topic {
    Chores,
    Files,
    Attempts,
}

#[derive(Default)]
pub struct Changes([watch::Sender<()>; 3]);

/// Delivered when the caller's transaction commits.
pub async fn announce(db: impl PgExecutor<'_>, topic: Topic) -> sqlx::Result<()> {
    sqlx::query("SELECT pg_notify($1, $2)")
        .bind(CHANNEL)
        .bind((topic as usize).to_string())
        .execute(db)
        .await?;
    Ok(())
}

impl Changes {
    /// Subscribe before looking, so that a change in between is not missed.
    pub fn subscribe(&self, topic: Topic) -> Subscription {
        Subscription(self.0[topic as usize].subscribe())
    }

    pub async fn relay(&self, db: &PgPool) {
        loop {
            let Err(error) = self.relay_until_error(db).await;
            tracing::warn!(%error, "lost the database's notifications; reconnecting");
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    }

    async fn relay_until_error(&self, db: &PgPool) -> sqlx::Result<std::convert::Infallible> {
        let mut listener = PgListener::connect_with(db).await?;
        listener.listen(CHANNEL).await?;
        loop {
            let topic = listener.recv().await?.payload().parse::<usize>().ok();
            if let Some(sender) = topic.and_then(|index| self.0.get(index)) {
                sender.send_replace(());
            }
        }
    }
}

pub struct Subscription(watch::Receiver<()>);

impl Subscription {
    pub async fn wait(&mut self) {
        _ = tokio::time::timeout(LOOK_AGAIN, self.0.changed()).await;
    }
}
