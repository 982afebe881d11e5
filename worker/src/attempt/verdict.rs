//! How an attempt ended, judged from its exit records and from what the cluster says.

use tunery_protocol::{
    run_folder::{ExitRecord, Outcome},
    worker::Ending,
};

use crate::backend::State;

pub struct Evidence {
    pub records: Vec<ExitRecord>,
    pub nodes: usize,
    pub state: State,
    /// Whether the worker asked it to stop.
    pub was_asked: bool,
    /// Whether a supervisor ever claimed the folder.
    pub started: bool,
    pub launch_log: String,
}

/// The only proof of success. Slurm's state and exit codes are never that.
pub fn all_completed(records: &[ExitRecord], nodes: usize) -> bool {
    records.len() >= nodes && records.iter().all(|record| record.outcome == Outcome::Completed)
}

impl Evidence {
    pub fn judge(self) -> Ending {
        let failures = self
            .records
            .iter()
            .filter(|record| matches!(record.outcome, Outcome::Error | Outcome::OutOfMemory));
        let first_failure = failures.min_by(|a, b| a.ended_at.total_cmp(&b.ended_at));
        let log = Some(self.launch_log).filter(|log| !log.is_empty());
        let (outcome, message) = match (self.state, first_failure) {
            _ if all_completed(&self.records, self.nodes) => (Outcome::Completed, None),
            _ if self.was_asked => (Outcome::Suspended, None),
            // A rank that the cluster killed looks like a crash from inside, so the cluster's word comes first.
            (State::Interrupted(cause), _) => (cause, None),
            (_, Some(failure)) => (failure.outcome, failure.message.clone()),
            _ if self.records.len() >= self.nodes => (Outcome::Suspended, None),
            (State::Ended { failed: true }, _) if !self.started => {
                let why = log.unwrap_or_else(|| {
                    "It left no log. Check that compute nodes see the worker's folders.".into()
                });
                (Outcome::Error, Some(format!("The job could not be launched.\n{why}")))
            }
            _ => (
                Outcome::Lost,
                Some(format!("It left no exit record. {}", log.unwrap_or_default()).trim().into()),
            ),
        };
        Ending::new(outcome, message)
    }
}

#[cfg(test)]
mod tests {
    use Outcome::*;

    use super::*;

    fn judge(two_nodes: &[Outcome], state: State, was_asked: bool, started: bool) -> Ending {
        let record = |(at, &outcome)| ExitRecord {
            outcome,
            ended_at: f64::from(at),
            message: Some(format!("at {at}")),
        };
        let records = (0..).zip(two_nodes).map(record).collect();
        Evidence { records, nodes: 2, state, was_asked, started, launch_log: "module: not found".into() }
            .judge()
    }

    #[test]
    fn only_every_nodes_own_record_means_success() {
        for state in [State::Absent, State::Ended { failed: false }, State::Interrupted(Preempted)] {
            assert_eq!(judge(&[Completed, Completed], state.clone(), false, true).outcome, Completed);
            for records in [&[][..], &[Completed], &[Completed, Suspended], &[Completed, Error]] {
                assert_ne!(judge(records, state.clone(), false, true).outcome, Completed);
            }
        }
    }

    #[test]
    fn the_first_cause_is_the_one_reported() {
        let failed = State::Ended { failed: true };
        let ending = judge(&[OutOfMemory, Error], failed.clone(), false, true);
        assert_eq!((ending.outcome, ending.message.as_deref()), (OutOfMemory, Some("at 0")));
        assert_eq!(judge(&[Error], State::Interrupted(TimeLimit), false, true).outcome, TimeLimit);
        assert_eq!(judge(&[], failed.clone(), false, true).outcome, Lost);
        let ending = judge(&[], failed, false, false);
        assert!(ending.outcome == Error && ending.message.unwrap().ends_with("module: not found"));
    }

    #[test]
    fn the_workers_own_stop_is_not_taken_for_someone_elses_cancel() {
        assert_eq!(judge(&[Cancelled], State::Interrupted(Cancelled), true, true).outcome, Suspended);
        assert_eq!(judge(&[Suspended], State::Interrupted(Cancelled), false, true).outcome, Cancelled);
    }
}
