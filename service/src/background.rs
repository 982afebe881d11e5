//! What every API process does besides answering requests.

use futures::future::join_all;

use crate::Service;

/// Enough that a small file is not stuck behind a large import, few enough to leave cores for requests.
const CHORE_RUNNERS: usize = 4;

impl Service {
    /// Runs until `shutdown`. Work cut short is claimed again, by this process or another.
    pub async fn run_background(self) {
        let runners = (0..CHORE_RUNNERS).map(|_| tokio::spawn(self.clone().run_chores()));
        let upkeep = async { tokio::join!(self.changes.relay(self.db()), self.run_janitor()) };
        tokio::join!(join_all(runners), self.shutdown.run_until_cancelled(upkeep));
    }
}
