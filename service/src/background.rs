//! What every API process does besides answering requests.

use futures::future::join_all;

use crate::{Service, chores::Kind, integrations, webhooks};

impl Service {
    /// Runs until `shutdown`. Work cut short is claimed again, by this process or another.
    pub async fn run_background(self) {
        let runners = [Kind::FetchFile, Kind::ReadFile, Kind::AdmitJob, Kind::DeleteProject]
            .map(|kind| self.run_chores(kind));
        let upkeep = async {
            tokio::join!(self.changes.relay(self.db()), self.run_janitor(), self.watch_for_events())
        };
        let sending = async {
            tokio::join!(self.dispatch::<webhooks::Parcel>(), self.dispatch::<integrations::Round>())
        };
        tokio::join!(
            join_all(runners),
            sending,
            self.run_serving(),
            self.shutdown.run_until_cancelled(upkeep)
        );
    }
}
