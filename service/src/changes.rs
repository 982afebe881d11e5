//! Wake-ups across API processes. They are hints: every waiter also looks again on a timer.

use std::{
    collections::HashMap,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use sqlx::{PgExecutor, PgPool, postgres::PgListener};
use tokio::sync::watch;

use crate::{Transaction, chores};

const CHANNEL: &str = "tunery";
const LOOK_AGAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Topic<'a> {
    Chores(chores::Kind),
    Files,
    Attempts,
    /// Something is to be sent to a user's server.
    Outgoing,
    /// Keys, names and replicas, which the gateway remembers.
    Routes,
    Job(&'a str),
}

impl<'a> Topic<'a> {
    fn name(self) -> &'a str {
        match self {
            Self::Chores(chores::Kind::FetchFile) => "fetching",
            Self::Chores(chores::Kind::ReadFile) => "reading",
            Self::Chores(chores::Kind::AdmitJob) => "admitting",
            Self::Chores(chores::Kind::DeleteProject) => "deleting",
            Self::Files => "files",
            Self::Attempts => "attempts",
            Self::Outgoing => "outgoing",
            Self::Routes => "routes",
            Self::Job(id) => id,
        }
    }
}

/// A signal for each topic that something in this process waits for.
#[derive(Default)]
pub struct Changes(Mutex<HashMap<String, watch::Sender<()>>>);

/// Delivered when the caller's transaction commits.
pub async fn announce(db: impl PgExecutor<'_>, topic: Topic<'_>) -> sqlx::Result<()> {
    announce_all(db, &[topic]).await
}

pub async fn announce_all(db: impl PgExecutor<'_>, topics: &[Topic<'_>]) -> sqlx::Result<()> {
    let names: Vec<_> = topics.iter().map(|topic| topic.name()).collect();
    sqlx::query("SELECT pg_notify($1, unnest($2::text[]))").bind(CHANNEL).bind(names).execute(db).await?;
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
        Subscription(self.0.lock().unwrap().entry(topic.name().to_owned()).or_default().subscribe())
    }

    pub fn sweep(&self) {
        self.0.lock().unwrap().retain(|_, signal| !signal.is_closed());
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
                name => _ = self.0.lock().unwrap().get(name).map(|signal| signal.send_replace(())),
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
