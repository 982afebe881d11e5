//! Wake-ups across API processes. They are hints: every waiter also looks again on a timer.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use sqlx::{PgExecutor, PgPool, postgres::PgListener};
use tokio::sync::watch;

use crate::Transaction;

const CHANNEL: &str = "tunery";
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// Jobs share this many signals, so that nothing is kept for a job. A needless wake-up costs one query.
const JOB_SIGNALS: usize = 1024;

#[derive(Clone, Copy)]
pub enum Topic<'a> {
    Chores,
    Files,
    Attempts,
    /// Something is to be sent to a user's server.
    Outgoing,
    /// Keys, names and replicas, which the gateway remembers.
    Routes,
    Job(&'a str),
}

impl Topic<'_> {
    fn name(&self) -> &str {
        match self {
            Self::Chores => "chores",
            Self::Files => "files",
            Self::Attempts => "attempts",
            Self::Outgoing => "outgoing",
            Self::Routes => "routes",
            Self::Job(id) => id,
        }
    }
}

pub struct Changes {
    signals: Vec<watch::Sender<()>>,
}

impl Default for Changes {
    fn default() -> Self {
        Self { signals: std::iter::repeat_with(watch::Sender::default).take(3 + JOB_SIGNALS).collect() }
    }
}

/// Delivered when the caller's transaction commits.
pub async fn announce(db: impl PgExecutor<'_>, topic: Topic<'_>) -> sqlx::Result<()> {
    sqlx::query("SELECT pg_notify($1, $2)").bind(CHANNEL).bind(topic.name()).execute(db).await?;
    Ok(())
}

static EPOCH: AtomicU64 = AtomicU64::new(0);

/// Rises with each change of [`Topic::Routes`].
pub fn epoch() -> u64 {
    EPOCH.load(Ordering::Acquire)
}

fn begin_epoch() {
    EPOCH.fetch_add(1, Ordering::AcqRel);
}

/// Commits a change to what API processes remember. This one's next request sees it, and others hear of it.
pub async fn commit_routes(mut tx: Transaction) -> crate::Result<()> {
    announce(&mut *tx, Topic::Routes).await?;
    tx.commit().await?;
    begin_epoch();
    Ok(())
}

impl Changes {
    /// Subscribe before looking, so that a change in between is not missed.
    pub fn subscribe(&self, topic: Topic<'_>) -> Subscription {
        Subscription(self.signal(topic.name()).subscribe())
    }

    fn signal(&self, name: &str) -> &watch::Sender<()> {
        let own =
            [Topic::Chores, Topic::Files, Topic::Attempts].iter().position(|topic| topic.name() == name);
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        &self.signals[own.unwrap_or(3 + hasher.finish() as usize % JOB_SIGNALS)]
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
            match listener.recv().await?.payload() {
                name if name == Topic::Routes.name() => begin_epoch(),
                name => self.signal(name).send_replace(()),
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
