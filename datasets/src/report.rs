//! What a file was understood as, and what is wrong with it. Bounded in size whatever the file holds.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Answer;
use crate::fault::{Flaw, flaw};

/// Problems listed for each code; the rest are only counted.
pub(crate) const LISTED_PER_CODE: u64 = 20;
/// Of a column's name or a path to one.
pub(crate) const NAME_CHARS: usize = 200;
const MESSAGE_CHARS: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    Chat,
    Sharegpt,
    Alpaca,
    PromptCompletion,
    Preference,
    Text,
    LabelledText,
    LabelledImages,
    CaptionedImages,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Chat => "chat",
            Self::Sharegpt => "sharegpt",
            Self::Alpaca => "alpaca",
            Self::PromptCompletion => "prompt_completion",
            Self::Preference => "preference",
            Self::Text => "text",
            Self::LabelledText => "labelled_text",
            Self::LabelledImages => "labelled_images",
            Self::CaptionedImages => "captioned_images",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// The record is invalid or, without a record number, the whole file is.
    Error,
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    /// Counted from 1, over valid and invalid records alike.
    pub record: Option<u64>,
    /// The line, or a sheet's row, where the record starts. Counted from 1.
    pub line: Option<u64>,
    /// The file within an archive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    pub severity: Severity,
    pub code: String,
    /// The cause and the remedy.
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.line, self.record) {
            (Some(line), _) => write!(f, "Line {line}")?,
            (None, Some(record)) => write!(f, "Record {record}")?,
            (None, None) => {}
        }
        match (&self.file, self.line.or(self.record)) {
            (Some(file), Some(_)) => write!(f, " ({file}): ")?,
            (Some(file), None) => write!(f, "{file}: ")?,
            (None, Some(_)) => f.write_str(": ")?,
            (None, None) => {}
        }
        f.write_str(&self.message)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LabelCount {
    pub label: String,
    pub records: u64,
}

/// A column, or a path into one, with its first values that are not blank, shortened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ColumnSample {
    pub column: String,
    pub examples: Vec<String>,
}

/// Characters of text in a valid record. The percentiles are within 4% of the true ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Lengths {
    pub min: u64,
    pub median: u64,
    pub p90: u64,
    pub p99: u64,
    pub max: u64,
    pub total: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Report {
    /// Null when the file could not be understood; `question` or `problems` then says why.
    pub layout: Option<Layout>,
    /// From the outside in: `["gzip", "tar", "csv"]`.
    pub containers: Vec<String>,
    /// Of a text file.
    pub encoding: Option<String>,
    pub records: u64,
    /// Records without an error, undesirable ones included.
    pub valid_records: u64,
    /// Valid records whose answer is marked as one to avoid. They are left out of the canonical records.
    pub undesirable_records: u64,
    /// Valid records that repeat an earlier one.
    pub duplicates: u64,
    /// Different prompts, texts or images among the canonical records.
    pub distinct_prompts: u64,
    /// The columns or keys found.
    pub columns: Vec<String>,
    /// What the columns hold, to choose among them by.
    pub samples: Vec<ColumnSample>,
    /// For each field of the layout, the column that was read; in the form of a mapping's `columns`.
    pub fields: BTreeMap<String, String>,
    /// Where images' paths held their labels, in the form of a mapping's `file_pattern`.
    pub file_pattern: Option<String>,
    /// What the user must settle, with a mapping, before the file can be read.
    pub question: Option<String>,
    /// Mappings that would settle `question`. Others may too.
    pub answers: Vec<Answer>,
    /// The number of different labels.
    pub classes: u64,
    /// The 1,000 commonest labels, commonest first.
    pub labels: Vec<LabelCount>,
    pub lengths: Option<Lengths>,
    /// The first 20 problems of each code, in the order found.
    pub problems: Vec<Problem>,
    /// All problems, by code.
    pub problem_counts: BTreeMap<String, u64>,
}

impl Report {
    /// Why the file as a whole cannot be trained on, even skipping invalid records.
    pub fn refusal(&self) -> Option<String> {
        let of_the_file = |p: &&Problem| p.severity == Severity::Error && p.record.is_none();
        if let Some(problem) = self.problems.iter().find(of_the_file) {
            return Some(problem.to_string());
        }
        if let Some(question) = &self.question {
            let example = self.answers.first().and_then(|answer| serde_json::to_string(&answer.mapping).ok());
            return Some(
                example.map_or_else(|| question.clone(), |json| format!("{question} For example: {json}")),
            );
        }
        if self.usable_records() > 0 {
            return None;
        }
        Some(match self.first_error() {
            Some(problem) => format!("None of the file's records can be trained on. {problem}"),
            None if self.undesirable_records > 0 && self.layout == Some(Layout::Preference) => {
                "No pair has a winner. Check `first_wins` and `second_wins` in the mapping.".to_owned()
            }
            None if self.undesirable_records > 0 => {
                "Every answer is marked as one to avoid. Add records with answers to learn.".to_owned()
            }
            None => "The file holds no records. Upload one that does.".to_owned(),
        })
    }

    pub fn first_error(&self) -> Option<&Problem> {
        self.problems.iter().find(|problem| problem.severity == Severity::Error)
    }

    /// The number of canonical records written.
    pub fn usable_records(&self) -> u64 {
        self.valid_records - self.undesirable_records
    }

    pub(crate) fn note(&mut self, severity: Severity, place: &Place, flaw: Flaw) {
        let count = self.problem_counts.entry(flaw.code.to_owned()).or_default();
        *count += 1;
        // A refusal is always listed; there is one at most.
        if *count <= LISTED_PER_CODE || (severity == Severity::Error && place.record.is_none()) {
            self.problems.push(Problem {
                record: place.record,
                line: place.line,
                file: place.file.as_deref().map(|file| shorten(file, 300)),
                severity,
                code: flaw.code.to_owned(),
                message: shorten(&flaw.message, MESSAGE_CHARS),
            });
        }
    }

    /// Notes something about the file as a whole.
    pub(crate) fn warn(&mut self, code: &'static str, message: impl Into<String>) {
        self.note(Severity::Warning, &Place::default(), flaw(code, message));
    }
}

/// Where a problem is.
#[derive(Clone, Default)]
pub(crate) struct Place {
    pub record: Option<u64>,
    pub line: Option<u64>,
    pub file: Option<Rc<str>>,
}

/// A user's text as it may appear in a report: short, and without the NULs that databases refuse.
pub(crate) fn shorten(text: &str, limit: usize) -> String {
    let mut short: String =
        text.chars().take(limit).map(|c| if c == '\0' { '\u{2400}' } else { c }).collect();
    if text.chars().nth(limit).is_some() {
        short.push('…');
    }
    short
}
