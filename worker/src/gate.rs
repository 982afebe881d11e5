//! Lets a limited number of attempts through at a time: the most urgent first, then the oldest.

use std::{cmp::Reverse, collections::BTreeSet};

use tokio::sync::watch;
use tunery_protocol::{
    site::{Priority, SlurmWord},
    worker::Assignment,
};

type Place = (Reverse<Priority>, String, SlurmWord);

#[derive(Default)]
struct Crowd {
    inside: usize,
    waiting: BTreeSet<Place>,
}

#[derive(Clone)]
pub struct Gate {
    pub limit: usize,
    crowd: watch::Sender<Crowd>,
}

/// A place inside, or until then in the line.
pub struct Pass {
    crowd: watch::Sender<Crowd>,
    waiting_as: Option<Place>,
}

impl Gate {
    pub fn new(limit: Option<u32>) -> Self {
        Self { limit: limit.map_or(usize::MAX, |limit| limit as usize), crowd: watch::Sender::default() }
    }

    /// For an attempt that an earlier worker let through.
    pub fn count_in(&self) -> Pass {
        self.crowd.send_modify(|crowd| crowd.inside += 1);
        Pass { crowd: self.crowd.clone(), waiting_as: None }
    }

    pub fn is_full(&self) -> bool {
        self.crowd.borrow().inside >= self.limit
    }

    pub async fn enter(&self, assignment: &Assignment) -> Pass {
        // Without its prefix, an id sorts by age.
        let arrival = assignment.owner_id.as_str().rsplit('-').next().unwrap_or_default();
        let place = (Reverse(assignment.priority), arrival.to_owned(), assignment.attempt_id.clone());
        self.crowd.send_if_modified(|crowd| !crowd.waiting.insert(place.clone()));
        let mut pass = Pass { crowd: self.crowd.clone(), waiting_as: Some(place.clone()) };
        let mut changes = self.crowd.subscribe();
        let step_in = |crowd: &mut Crowd| {
            let open = crowd.inside < self.limit && crowd.waiting.first() == Some(&place);
            if open {
                crowd.waiting.pop_first();
                crowd.inside += 1;
            }
            open
        };
        while !self.crowd.send_if_modified(step_in) {
            _ = changes.changed().await;
        }
        pass.waiting_as = None;
        pass
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.crowd.send_modify(|crowd| match &self.waiting_as {
            Some(place) => _ = crowd.waiting.remove(place),
            None => crowd.inside -= 1,
        });
    }
}
