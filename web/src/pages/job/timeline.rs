//! A job's attempts along one time axis, and its ledger.

use askama::Template;
use tunery_service::{
    attempts::{Attempt, AttemptKind},
    jobs::ledger::{Interruption, Ledger},
    wire::Timestamp,
};

use super::{Subject, html};
use crate::{failure::Result, filters, reader::Reader};

/// A part of a bar. `from` and `width` are percentages.
struct Span {
    name: &'static str,
    seconds: f64,
    from: f64,
    width: f64,
}

struct Lane<'a> {
    attempt: &'a Attempt,
    spans: Vec<Span>,
    seconds: f64,
}

#[derive(Template)]
#[template(path = "job/timeline.html")]
pub struct Timeline<'a> {
    subject: &'a Subject,
    ledger: Ledger,
    shares: Vec<Span>,
    lanes: Vec<Lane<'a>>,
}

impl<'a> Timeline<'a> {
    /// Of the last `most` attempts.
    pub async fn of(reader: &Reader, subject: &'a Subject, most: usize) -> Result<Self> {
        let job = subject.common();
        let ledger = reader.service.ledger(&reader.caller, &job.id).await?;
        let shown = &subject.attempts[subject.attempts.len().saturating_sub(most)..];
        let start = shown.first().map_or(job.created_at, |first| first.created_at);
        let end = job.finished_at.unwrap_or(Timestamp::now());
        let lanes = shown.iter().map(|attempt| Lane::new(attempt, start, end)).collect();
        Ok(Self { subject, shares: shares(&ledger), ledger, lanes })
    }

    fn interruption(&self, attempt: &Attempt) -> Option<&Interruption> {
        self.ledger.interruptions.iter().find(|interruption| interruption.attempt == attempt.number)
    }
}

impl<'a> Lane<'a> {
    fn new(attempt: &'a Attempt, start: Timestamp, end: Timestamp) -> Self {
        let whole = seconds_between(start, end);
        let at = |time| seconds_between(start, time).min(whole);
        let ended = attempt.ended_at.unwrap_or(end);
        let released = attempt.released_at.unwrap_or(ended);
        let parts = match attempt.kind {
            AttemptKind::Prepare => vec![("preparing", ended)],
            _ => vec![
                ("queued", attempt.started_at.unwrap_or(ended)),
                ("running", released),
                ("saving", ended),
            ],
        };
        // Times come from several clocks, so none may lie before the one that it follows.
        let mut cursor = at(attempt.created_at);
        let lengths = parts.into_iter().map(|(name, until)| {
            let seconds = (at(until) - cursor).max(0.0);
            cursor += seconds;
            (name, seconds)
        });
        let spans = laid_out(lengths, at(attempt.created_at), whole);
        Self { attempt, seconds: seconds_between(attempt.created_at, ended), spans }
    }
}

pub fn seconds_between(from: Timestamp, to: Timestamp) -> f64 {
    (to.0 - from.0).as_seconds_f64().max(0.0)
}

fn laid_out(
    lengths: impl IntoIterator<Item = (&'static str, f64)>,
    mut cursor: f64,
    whole: f64,
) -> Vec<Span> {
    let percent = |seconds: f64| (seconds / whole * 1e4).round() / 100.0;
    let span = |(name, seconds)| {
        cursor += seconds;
        Span { name, seconds, from: percent(cursor - seconds), width: percent(seconds) }
    };
    lengths.into_iter().filter(|&(_, seconds)| seconds > 0.0).map(span).collect()
}

fn shares(Ledger { seconds, .. }: &Ledger) -> Vec<Span> {
    let columns = [
        ("preparing", seconds.preparing),
        ("queued", seconds.queued),
        ("starting", seconds.starting),
        ("repeating", seconds.repeating),
        ("training", seconds.training),
        ("saving", seconds.saving),
        ("paused", seconds.paused),
    ];
    let mut shares = laid_out(columns, 0.0, columns.iter().map(|(_, seconds)| seconds).sum());
    shares.retain(|share| share.seconds >= 0.5 || share.width >= 1.0);
    shares
}

#[derive(Template)]
#[template(path = "job/attempts.html")]
struct Attempts<'a> {
    subject: &'a Subject,
    timeline: Timeline<'a>,
    chosen: Option<&'a Attempt>,
}

pub async fn tab(reader: &Reader, subject: &Subject, number: Option<&str>) -> Result<String> {
    let named = subject.attempts.iter().find(|attempt| Some(attempt.number.to_string().as_str()) == number);
    let timeline = Timeline::of(reader, subject, usize::MAX).await?;
    html(Attempts { subject, timeline, chosen: named.or(subject.attempts.last()) })
}
