//! Working through a durable queue of things to send to users' servers, so that a slow server delays no other.
//!
//! Each server has a lane. An idle lane may send one item whatever other projects do; all further ones share
//! bounded room.

use std::{collections::HashMap, time::Duration};

use sqlx::FromRow;
use tokio::task::{self, JoinSet};

use crate::{Result, Service, changes::Topic, wire::new_id};

/// What a process had in hand when it was killed is due again after this long.
pub const CLAIM: Duration = Duration::from_secs(10);
const PER_LANE: usize = 4;
const PER_PROJECT: usize = 16;
const PER_PROCESS: usize = 128;
/// Bounds a project that names servers without end. One with all its webhook endpoints hanging stays below it.
const PROJECT_CEILING: usize = 40;

#[derive(Clone, Debug, PartialEq, FromRow)]
pub struct Lane {
    pub project_id: String,
    pub key: String,
}

/// An item of a queue, in hand. Its table has `id`, `due_at` and `claim`.
pub trait Outgoing: Sized + Send + Sync + 'static {
    /// Selects the [`Lane`]s in which something is due, the longest due first.
    const DUE_LANES: &str;
    /// Sets `due_at` to `now() + $3` where `id` is `$1` and `claim` is `$2`.
    const POSTPONE: &str;

    fn id(&self) -> &str;

    /// Marks up to `most` with the claim, and makes them due again in [`CLAIM`].
    fn claim(
        service: &Service,
        lane: &Lane,
        claim: &str,
        most: i64,
    ) -> impl Future<Output = Result<Vec<Self>>> + Send;

    /// Sends it, holding no database connection meanwhile. Last of all, notes the result and clears the claim.
    fn send(&self, service: &Service, claim: &str) -> impl Future<Output = Result<()>> + Send;
}

#[derive(Default)]
struct Sending {
    tasks: JoinSet<()>,
    lanes: HashMap<task::Id, Lane>,
}

impl Sending {
    fn forget(&mut self, ended: Result<(task::Id, ()), task::JoinError>) {
        self.lanes.remove(&ended.map_or_else(|panic| panic.id(), |(id, ())| id));
    }
}

fn room<'a>(lane: &Lane, busy: impl Iterator<Item = &'a Lane> + Clone) -> usize {
    let in_lane = busy.clone().filter(|other| *other == lane).count();
    let in_project = busy.clone().filter(|other| other.project_id == lane.project_id).count();
    let shared = PER_PROJECT.saturating_sub(in_project).min(PER_PROCESS.saturating_sub(busy.count()));
    (PER_LANE - in_lane).min(shared).max(usize::from(in_lane == 0 && in_project < PROJECT_CEILING))
}

impl Service {
    /// Runs until `shutdown`.
    pub(crate) async fn dispatch<T: Outgoing>(&self) {
        let mut changes = self.changes.subscribe(Topic::Outgoing);
        let mut sending = Sending::default();
        while !self.shutdown.is_cancelled() {
            while let Some(ended) = sending.tasks.try_join_next_with_id() {
                sending.forget(ended);
            }
            if let Err(error) = self.start_due::<T>(&mut sending).await {
                tracing::warn!(%error, "cannot reach the queue of what is to be sent");
            }
            tokio::select! {
                Some(ended) = sending.tasks.join_next_with_id() => sending.forget(ended),
                _ = self.shutdown.run_until_cancelled(changes.wait()) => {}
            }
        }
        while sending.tasks.join_next().await.is_some() {}
    }

    async fn start_due<T: Outgoing>(&self, sending: &mut Sending) -> Result<()> {
        let lanes: Vec<Lane> = sqlx::query_as(T::DUE_LANES).fetch_all(self.db()).await?;
        for lane in lanes {
            let most = room(&lane, sending.lanes.values());
            if most == 0 {
                continue;
            }
            let claim = new_id("");
            for item in T::claim(self, &lane, &claim, most as i64).await? {
                let task = sending.tasks.spawn(self.clone().see_through(item, claim.clone()));
                sending.lanes.insert(task.id(), lane.clone());
            }
        }
        Ok(())
    }

    async fn see_through<T: Outgoing>(self, item: T, claim: String) {
        let postpone =
            |by: Duration| sqlx::query(T::POSTPONE).bind(item.id()).bind(&claim).bind(by).execute(self.db());
        // Ends if the item is withdrawn, or another process has taken it over.
        let holding = async {
            loop {
                tokio::time::sleep(CLAIM / 4).await;
                if postpone(CLAIM).await.is_ok_and(|renewed| renewed.rows_affected() == 0) {
                    break;
                }
            }
        };
        tokio::select! {
            sent = item.send(&self, &claim) => if let Err(error) = sent {
                tracing::warn!(%error, id = item.id(), "cannot note what was sent; it will be sent again");
            },
            () = holding => {}
            () = self.shutdown.cancelled() => drop(postpone(Duration::ZERO).await),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lane(project: usize, key: usize) -> Lane {
        Lane { project_id: project.to_string(), key: key.to_string() }
    }

    #[test]
    fn servers_that_hang_fill_their_share_and_leave_every_other_a_way() {
        let mut busy: Vec<Lane> = Vec::new();
        for lane in (0..20).flat_map(|project| (0..10).map(move |key| lane(project, key))) {
            let most = room(&lane, busy.iter());
            assert!((1..=PER_LANE).contains(&most));
            busy.extend(std::iter::repeat_n(lane.clone(), most));
            assert_eq!(room(&lane, busy.iter()), 0);
        }
        let in_first = busy.iter().filter(|lane| lane.project_id == "0").count();
        assert_eq!(in_first, PER_PROJECT + 10 - PER_PROJECT / PER_LANE);
        assert!(busy.len() < PER_PROCESS + 200);
        assert_eq!(room(&lane(99, 0), busy.iter()), 1);
    }

    #[test]
    fn one_project_cannot_hold_connections_without_end() {
        let busy: Vec<_> = (0..PROJECT_CEILING).map(|key| lane(0, key)).collect();
        assert_eq!([room(&lane(0, 99), busy.iter()), room(&lane(1, 0), busy.iter())], [0, PER_LANE]);
    }
}
