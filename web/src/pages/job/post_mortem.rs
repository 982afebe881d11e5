//! Why a job failed, and what to do about it.

use tunery_service::{
    jobs::logs::{LogFilter, LogOrder, without_colours},
    wire::PageQuery,
};

use super::Subject;
use crate::{failure::Result, reader::Reader};

const LOG_LINES: usize = 15;
const LINE_CHARACTERS: usize = 400;

pub struct PostMortem {
    pub heading: &'static str,
    pub cause: String,
    /// What led up to the cause, such as a traceback.
    pub account: String,
    pub remedy: &'static str,
    pub log_end: String,
}

impl PostMortem {
    pub async fn of(reader: &Reader, subject: &Subject) -> Result<Option<Self>> {
        let Some(error) = &subject.common().error else { return Ok(None) };
        let filter = LogFilter {
            attempt: subject.attempts.last().map(|last| last.number),
            order: LogOrder::Desc,
            page_bytes: Some((LOG_LINES * LINE_CHARACTERS) as u32),
            ..LogFilter::default()
        };
        let page = PageQuery { after: None, limit: Some(LOG_LINES as u32) };
        let logs = reader.service.list_logs(&reader.caller, &subject.common().id, &filter, &page).await?;
        let newest_first = logs.data.iter().flat_map(|stretch| stretch.text.lines().rev());
        let mut log_end: Vec<String> = newest_first
            .take(LOG_LINES)
            .map(|line| as_shown(line).chars().take(LINE_CHARACTERS).collect())
            .collect();
        log_end.reverse();
        let mut account: Vec<_> = error.message.trim_end().lines().map(as_shown).collect();
        account.pop();
        let cause = cause_of(&error.message);
        let (heading, remedy) = advice(&error.code);
        Ok(Some(Self { heading, cause, account: account.join("\n"), remedy, log_end: log_end.join("\n") }))
    }
}

/// The last line of a traceback is the one that says what happened.
pub fn cause_of(message: &str) -> String {
    message.trim_end().lines().next_back().map(as_shown).unwrap_or_default()
}

/// A carriage return draws over its line.
fn as_shown(line: &str) -> String {
    without_colours(line).rsplit('\r').find(|state| !state.trim().is_empty()).unwrap_or_default().to_owned()
}

fn advice(code: &str) -> (&'static str, &'static str) {
    match code {
        "out_of_memory" => {
            ("The job ran out of memory", "Run it again with less to hold at once, or with more memory.")
        }
        "time_limit" => (
            "The job reached its time limit",
            "Run it again with a longer time limit, or with more frequent checkpoints.",
        ),
        "preflight_refused" => (
            "The job cannot run as asked",
            "Clone it, and change the setting that is named. No GPU time was spent.",
        ),
        "cluster_refused" => (
            "The cluster refused the job",
            "Run it again with compute that the cluster allows, or show this answer to the cluster's admin.",
        ),
        "preparation_failed" => (
            "The data could not be prepared",
            "Check that the dataset suits the base model and the method, then clone the job.",
        ),
        "environment_failed" => (
            "The environment could not be built",
            "Make a new version of the environment that mends this, and run the command with it.",
        ),
        "command_failed" => (
            "The command failed",
            "Mend the command or its code, and run it again. An error of its own is never retried.",
        ),
        "training_failed" => (
            "Training failed",
            "Clone the job with the cause removed. A new job can also go on from one of its stored checkpoints.",
        ),
        "disk_full" => (
            "The cluster's disk is full",
            "Ask the cluster's admin to free space, then run it again. Its stored checkpoints are kept.",
        ),
        "no_progress" => (
            "The job was interrupted too often",
            "Its attempts show each interruption. Run it again with more frequent checkpoints, or on other nodes.",
        ),
        _ => ("The job failed", "Mend what is named, then clone the job."),
    }
}
