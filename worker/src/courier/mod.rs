//! Carries every attempt's events, logs and telemetry to the service: one sweep and one request for all.

mod feeds;

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};
use tunery_protocol::{
    run_folder::Feed,
    site::SlurmWord,
    worker::{Delivery, Receipt},
};

use crate::{client::Client, run_folder::RunFolder};

const SWEEP_INTERVAL: Duration = Duration::from_millis(400);
/// Each sweep reads every attempt's events, and everything else of this many attempts in turn.
const CLOSE_LOOKS: usize = 40;
const REQUEST_BYTES: usize = 2 << 20;

#[derive(Default)]
pub struct Courier {
    routes: Mutex<BTreeMap<SlurmWord, Weak<Route>>>,
}

/// One attempt's place on the round, for as long as it is held.
pub struct Route {
    attempt_id: SlurmWord,
    folder: RunFolder,
    /// Each feed, and the offset at which the service wants it next.
    offsets: Mutex<Vec<(Feed, u64)>>,
    signs: Mutex<u64>,
    /// The attempt has started, completed a checkpoint or ended.
    pub stirred: Notify,
}

#[derive(Clone, Copy, PartialEq)]
enum Look {
    Events,
    Close,
    Last,
}

impl Route {
    pub fn follow(&self, feeds: impl IntoIterator<Item = Feed>) {
        let mut offsets = self.offsets.lock().unwrap();
        let new: Vec<_> =
            feeds.into_iter().filter(|feed| offsets.iter().all(|(known, _)| known != feed)).collect();
        // After a restart the first stretch is an old one, and the receipt says where to go on.
        offsets.extend(new.into_iter().map(|feed| (feed, 0)));
    }

    fn read(&self, look: Look, room: &mut usize) -> std::io::Result<Option<Delivery>> {
        let offsets = self.offsets.lock().unwrap().clone();
        let mut stretches = Vec::new();
        for (feed, offset) in
            offsets.into_iter().filter(|&(feed, _)| look != Look::Events || feed == Feed::Events)
        {
            match feeds::read(&self.folder, feed, offset, look == Look::Last) {
                Ok(stretch) => stretches
                    .extend(stretch.inspect(|stretch| *room = room.saturating_sub(stretch.text.len()))),
                Err(error) if feed == Feed::Events => return Err(error),
                Err(error) => tracing::debug!(%error, ?feed, "cannot read a feed"),
            }
            if *room == 0 {
                break;
            }
        }
        Ok((!stretches.is_empty()).then(|| Delivery { attempt_id: self.attempt_id.clone(), stretches }))
    }

    fn look_for_signs(&self) {
        let signs = feeds::signs(&self.folder);
        if std::mem::replace(&mut *self.signs.lock().unwrap(), signs) != signs {
            self.stirred.notify_one();
        }
    }

    fn accept(&self, delivery: &Delivery, receipt: Receipt) {
        let mut offsets = self.offsets.lock().unwrap();
        if receipt.offsets.is_empty() {
            offsets.clear();
        }
        for (stretch, next) in delivery.stretches.iter().zip(receipt.offsets) {
            offsets
                .iter_mut()
                .filter(|(feed, _)| *feed == stretch.feed)
                .for_each(|(_, offset)| *offset = next);
        }
    }

    /// Returns once the service has every event written so far, and, if the attempt is `over`, all the rest.
    pub async fn flush(self: &Arc<Self>, client: &Client, over: bool) -> anyhow::Result<()> {
        // A running attempt may always have written more meanwhile, so the goal is fixed first.
        let goal = match self.folder.open(Feed::Events.path()).await {
            Ok(events) if !over => events.metadata().await?.len(),
            _ => u64::MAX,
        };
        while !self
            .offsets
            .lock()
            .unwrap()
            .iter()
            .any(|&(feed, offset)| feed == Feed::Events && offset >= goal)
        {
            let (route, look, mut room) =
                (self.clone(), if over { Look::Last } else { Look::Events }, REQUEST_BYTES);
            let Some(delivery) = tokio::task::spawn_blocking(move || route.read(look, &mut room)).await??
            else {
                break;
            };
            let [receipt]: [Receipt; 1] = client.post(&["feeds"], &[&delivery]).await?;
            self.accept(&delivery, receipt);
        }
        Ok(())
    }
}

impl Courier {
    pub fn enlist(&self, attempt_id: &SlurmWord, folder: &RunFolder) -> Arc<Route> {
        let route = Arc::new(Route {
            attempt_id: attempt_id.clone(),
            folder: folder.clone(),
            offsets: Mutex::default(),
            signs: Mutex::default(),
            stirred: Notify::new(),
        });
        self.routes.lock().unwrap().insert(attempt_id.clone(), Arc::downgrade(&route));
        route
    }

    pub async fn run(&self, client: &Client) -> Infallible {
        let mut first = 0;
        loop {
            let next_sweep = Instant::now() + SWEEP_INTERVAL;
            let mut routes: Vec<_> = {
                let mut routes = self.routes.lock().unwrap();
                routes.retain(|_, route| route.strong_count() > 0);
                routes.values().filter_map(Weak::upgrade).collect()
            };
            if !routes.is_empty() {
                // The first may fill the request, so the order must change even when all get a close look.
                first = (first + if routes.len() > CLOSE_LOOKS { CLOSE_LOOKS } else { 1 }) % routes.len();
                routes.rotate_left(first);
                match sweep(client, routes).await {
                    Ok(Backlog(true)) => continue,
                    Ok(Backlog(false)) => {}
                    Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot deliver events"),
                }
            }
            tokio::time::sleep_until(next_sweep).await;
        }
    }
}

struct Backlog(bool);

async fn sweep(client: &Client, routes: Vec<Arc<Route>>) -> anyhow::Result<Backlog> {
    let gather = move || {
        let (mut room, mut senders, mut deliveries) = (REQUEST_BYTES, Vec::new(), Vec::new());
        for (turn, route) in routes.into_iter().enumerate() {
            let look = if turn < CLOSE_LOOKS { Look::Close } else { Look::Events };
            if look == Look::Close {
                route.look_for_signs();
            }
            // The attempt's own flush meets the same error, and acts on it.
            if room > 0
                && let Ok(Some(delivery)) = route.read(look, &mut room)
            {
                deliveries.push(delivery);
                senders.push(route);
            }
        }
        (senders, deliveries, Backlog(room == 0))
    };
    let (senders, deliveries, backlog) = tokio::task::spawn_blocking(gather).await?;
    if !deliveries.is_empty() {
        let receipts: Vec<Receipt> = client.post(&["feeds"], &deliveries).await?;
        for ((route, delivery), receipt) in senders.iter().zip(&deliveries).zip(receipts) {
            route.accept(delivery, receipt);
        }
    }
    Ok(backlog)
}
