//! Whether an attempt that did not complete is followed by another.

use std::time::Duration;

use tunery_protocol::run_folder::{Cause, Outcome};

use super::{Ended, JobError};
use crate::attempts::AttemptKind;

/// Faults in a row, with no new checkpoint between them, that a job outlasts.
const MAX_SETBACKS: i32 = 10;
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// At this level a micro-batch is one example.
const LAST_MEMORY_LEVEL: i32 = 3;

#[derive(Clone, Copy)]
pub struct Record {
    pub setbacks: i32,
    pub memory_level: i32,
    pub is_prepared: bool,
    pub has_trained: bool,
    pub is_command: bool,
}

pub enum Sequel {
    Again { record: Record, wait: Duration, said: String },
    Fail(JobError),
}

pub fn judge(ended: &Ended, record: Record, first_wait: Duration) -> Sequel {
    let Ended { kind, ending, .. } = ended;
    let message = ending.message.as_deref().unwrap_or_default();
    let said = |what: &str| format!("The attempt {what}. {message}").trim_end().to_owned();
    let at_once = |record, what| Sequel::Again { record, wait: Duration::ZERO, said: said(what) };
    let fail = |code, remedy| Sequel::Fail(JobError::new(code, format!("{message}\n{remedy}").trim()));
    let what = match (ending.outcome, ending.cause) {
        (Outcome::Suspended, Some(Cause::Priority)) => {
            return at_once(record, "was suspended for a job of higher priority");
        }
        // A script can suspend itself, and must not do so for ever.
        (Outcome::Suspended, None) if record.is_command && *kind == AttemptKind::Run && !ended.saved => {
            "was suspended with no new checkpoint"
        }
        (Outcome::Suspended, _) => return at_once(record, "was suspended"),
        (Outcome::TimeLimit, _) if ended.saved => return at_once(record, "reached its time limit"),
        (Outcome::TimeLimit, _) => {
            return fail(
                "time_limit",
                "The time limit came before a new checkpoint. Raise `compute.time_limit_minutes`.",
            );
        }
        (Outcome::OutOfMemory, _) if record.is_command => {
            return fail("out_of_memory", "Out of memory. Use smaller batches, or ask for more memory.");
        }
        (Outcome::OutOfMemory, _) if *kind == AttemptKind::Run && record.memory_level < LAST_MEMORY_LEVEL => {
            let record = Record { memory_level: record.memory_level + 1, ..record };
            let said = "The attempt ran out of memory. The next takes smaller micro-batches, and the same batch size.";
            return Sequel::Again { record, wait: Duration::ZERO, said: said.into() };
        }
        (Outcome::OutOfMemory, _) => {
            return fail("out_of_memory", "Out of memory. Lower `max_length`, or ask for more memory.");
        }
        // Each such attempt takes a node out of use, which is a bound of its own.
        (_, Some(Cause::UnhealthyNode)) if ended.found_bad_node => {
            return at_once(record, "met an unhealthy node");
        }
        (_, Some(Cause::Refused)) => return fail("cluster_refused", ""),
        // The same script has run before.
        (_, Some(Cause::Launch)) if record.has_trained => "could not be launched",
        // The same data was prepared before, so the fault is not the user's.
        (Outcome::Error, _) if *kind == AttemptKind::Prepare && record.is_prepared => {
            if record.is_command {
                "could not build the environment again"
            } else {
                "could not prepare the data again"
            }
        }
        (Outcome::Error, _) => {
            let code = match (*kind == AttemptKind::Prepare, record.is_command) {
                (true, false) => "preparation_failed",
                (true, true) => "environment_failed",
                (false, false) => "training_failed",
                (false, true) => "command_failed",
            };
            return fail(
                code,
                if message.is_empty() { "It gave no reason; see the job's logs." } else { "" },
            );
        }
        (_, Some(Cause::UnhealthyNode)) => "met an unhealthy node",
        (_, Some(Cause::Hung)) => "made no progress, and was stopped",
        (_, Some(Cause::DiskFull)) => "ran out of disk space",
        (Outcome::Preempted, _) => "was preempted",
        (Outcome::NodeFailure, _) => "lost a node",
        _ => "was lost",
    };
    if record.setbacks >= MAX_SETBACKS {
        let code = if ending.cause == Some(Cause::DiskFull) { "disk_full" } else { "no_progress" };
        let count = record.setbacks + 1;
        return Sequel::Fail(JobError::new(
            code,
            format!("{}\nThat makes {count} interruptions with no new checkpoint.", said(what)),
        ));
    }
    // Slurm's own queue already spaces out a preempted job's attempts.
    let waits = record.setbacks > 0 && ending.outcome != Outcome::Preempted;
    let wait =
        if waits { (first_wait * (1 << (record.setbacks - 1))).min(LONGEST_WAIT) } else { Duration::ZERO };
    Sequel::Again { record: Record { setbacks: record.setbacks + 1, ..record }, wait, said: said(what) }
}

#[cfg(test)]
mod tests {
    use tunery_protocol::worker::Ending;

    use super::*;

    /// The waits between attempts that all end the same way, and the code that the job then fails with.
    fn history(outcome: Outcome, cause: Option<Cause>, saved: bool) -> (Vec<u64>, Option<String>) {
        let ending = Ending::because(outcome, cause, "why");
        let ended = Ended { kind: AttemptKind::Run, ending, saved, found_bad_node: false };
        let (mut record, mut waits) = (
            Record { setbacks: 0, memory_level: 0, is_prepared: true, has_trained: true, is_command: false },
            Vec::new(),
        );
        while waits.len() < 50 {
            match judge(&ended, record, Duration::from_secs(5)) {
                Sequel::Again { record: next, wait, .. } => _ = (record = next, waits.push(wait.as_secs())),
                Sequel::Fail(error) => return (waits, Some(error.code)),
            }
        }
        (waits, None)
    }

    #[test]
    fn faults_back_off_within_a_bound_and_users_errors_are_not_retried() {
        let backing_off = vec![0, 5, 10, 20, 40, 80, 160, 320, 600, 600];
        let failed = |waits: &[u64], code: &str| (waits.to_vec(), Some(code.to_owned()));
        assert_eq!(history(Outcome::NodeFailure, None, false), failed(&backing_off, "no_progress"));
        assert_eq!(history(Outcome::Lost, Some(Cause::DiskFull), false), failed(&backing_off, "disk_full"));
        assert_eq!(history(Outcome::Error, Some(Cause::Launch), false), failed(&backing_off, "no_progress"));
        assert_eq!(history(Outcome::Preempted, None, false), failed(&[0; 10], "no_progress"));
        assert_eq!(history(Outcome::OutOfMemory, None, false), failed(&[0; 3], "out_of_memory"));
        assert_eq!(history(Outcome::Error, None, true), failed(&[], "training_failed"));
        assert_eq!(history(Outcome::TimeLimit, None, false), failed(&[], "time_limit"));
        assert_eq!(history(Outcome::TimeLimit, None, true), (vec![0; 50], None));
        assert_eq!(history(Outcome::Suspended, None, false), (vec![0; 50], None));
    }
}
