//! One `squeue` an interval for all attempts together, and none while nobody asks.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;
use tunery_protocol::run_folder::Outcome;

use super::{command, run};
use crate::backend::{Sighting, State};

struct Snapshot {
    asked_at: Instant,
    by_name: HashMap<String, Sighting>,
}

pub struct Queue {
    latest: watch::Receiver<Option<Snapshot>>,
    wanted: Arc<Notify>,
    _poller: AbortOnDropHandle<()>,
}

impl Queue {
    pub fn watch(interval: Duration) -> Self {
        let (publish, latest) = watch::channel(None);
        let wanted = Arc::new(Notify::new());
        let demand = wanted.clone();
        let poller = tokio::spawn(async move {
            let mut failures = 0;
            loop {
                demand.notified().await;
                let asked_at = Instant::now();
                // Free text goes last, since squeue does not escape the separator.
                let arguments = ["--me", "--all", "-h", "-t", "all", "-O", "JobID:|,Name:|,State:|,Reason:"];
                match run(command("squeue").args(arguments)).await {
                    Ok(listing) => {
                        publish.send_replace(Some(Snapshot { asked_at, by_name: parse(&listing) }));
                        failures = 0;
                    }
                    Err(error) => {
                        tracing::warn!(error = format!("{error:#}"), "squeue failed");
                        failures = (failures + 1).min(3);
                    }
                }
                tokio::time::sleep(interval * (1 << failures)).await;
            }
        });
        Self { latest, wanted, _poller: AbortOnDropHandle::new(poller) }
    }

    pub fn look_up(&self, name: &str, since: Instant) -> Sighting {
        self.wanted.notify_one();
        let nameless = |state| Sighting { slurm_job_id: None, state };
        match self.latest.borrow().as_ref().filter(|snapshot| snapshot.asked_at >= since) {
            Some(snapshot) => snapshot.by_name.get(name).cloned().unwrap_or(nameless(State::Absent)),
            None => nameless(State::Unknown),
        }
    }
}

fn parse(listing: &str) -> HashMap<String, Sighting> {
    let mut by_name = HashMap::<String, Sighting>::new();
    for line in listing.lines() {
        let [id, name, state, reason] = line.splitn(4, '|').map(str::trim).collect::<Vec<_>>()[..] else {
            continue;
        };
        let sighting = Sighting { slurm_job_id: Some(id.to_owned()), state: interpret(id, state, reason) };
        // Of two jobs with one name, the twin exits at once, so the one that matters is the one that lasts.
        let lasting = |state: &State| {
            (!state.is_over(), *state == State::Running, matches!(state, State::Interrupted(_)))
        };
        if by_name.get(name).is_none_or(|other| lasting(&sighting.state) > lasting(&other.state)) {
            by_name.insert(name.to_owned(), sighting);
        }
    }
    by_name
}

fn interpret(id: &str, state: &str, reason: &str) -> State {
    match state {
        "PENDING" => {
            let crowded =
                ["Resources", "Priority", "Nodes required", "PerUser", "AssocGrp", "QOSGrp", "AssocMaxJobs"];
            let reason = if reason == "None" { "not yet scheduled" } else { reason };
            let blocked = crowded.iter().any(|sign| reason.contains(sign));
            State::Pending { detail: format!("Waiting in Slurm's queue as job {id} ({reason})."), blocked }
        }
        "CONFIGURING" => {
            State::Pending { detail: format!("The nodes of Slurm job {id} are starting."), blocked: false }
        }
        "COMPLETED" => State::Ended { failed: false },
        "FAILED" => State::Ended { failed: true },
        "CANCELLED" => State::Interrupted(Outcome::Cancelled),
        "TIMEOUT" | "DEADLINE" => State::Interrupted(Outcome::TimeLimit),
        "PREEMPTED" => State::Interrupted(Outcome::Preempted),
        "NODE_FAIL" | "BOOT_FAIL" => State::Interrupted(Outcome::NodeFailure),
        "OUT_OF_MEMORY" => State::Interrupted(Outcome::OutOfMemory),
        // Newer releases add words, and none that we do not know may be taken as final.
        _ => State::Running,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_is_read_by_name() {
        let jobs = parse(
            "7|a|PENDING|ReqNodeNotAvail, Reserved | for maintenance\n8|b|EXPEDITING|None\n9|c|PENDING|Resources\n\
             10|d|COMPLETED|None\n11|d|RUNNING|None\n12|d|COMPLETED|None\n13|e|TIMEOUT|TimeLimit\nCLUSTER: x\n",
        );
        assert!(
            matches!(&jobs["a"].state, State::Pending { detail, blocked: false } if detail.contains("| for maintenance"))
        );
        assert!(!jobs["b"].state.is_over());
        assert!(matches!(jobs["c"].state, State::Pending { blocked: true, .. }));
        assert_eq!(jobs["d"], Sighting { slurm_job_id: Some("11".into()), state: State::Running });
        assert_eq!(jobs["e"].state, State::Interrupted(Outcome::TimeLimit));
        assert_eq!(jobs.len(), 5);
    }
}
