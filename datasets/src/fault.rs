//! The two sizes of trouble: a flaw spoils one record, a stop ends the reading.

use std::io;

use crate::question::Question;
use crate::report::shorten;

/// What is wrong, under a stable code, with the cause and the remedy.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Flaw {
    pub code: &'static str,
    pub message: String,
}

pub fn flaw(code: &'static str, message: impl Into<String>) -> Flaw {
    Flaw { code, message: message.into() }
}

#[derive(Debug)]
pub enum Stop {
    /// Our own fault, not the file's.
    Io(io::Error),
    Refuse {
        line: Option<u64>,
        flaw: Flaw,
    },
    /// The file is ambiguous, and a mapping can settle it.
    Ask(Question),
}

impl Stop {
    pub fn refuse(code: &'static str, message: impl Into<String>) -> Self {
        Self::Refuse { line: None, flaw: flaw(code, message) }
    }

    pub fn damaged(cause: impl std::fmt::Display) -> Self {
        let cause = shorten(&cause.to_string(), 200);
        Self::refuse(
            "damaged_file",
            format!("The file is damaged or cut short ({cause}). Export or copy it again."),
        )
    }

    pub fn record_too_large(line: Option<u64>, limit: u64) -> Self {
        let message = format!(
            "A record is larger than the limit of {limit} bytes, or a quote or bracket is never closed. \
             Split or repair the record; save a whole table as JSON Lines."
        );
        Self::Refuse { line, flaw: flaw("record_too_large", message) }
    }
}

/// For errors met while reading. The system's are ours; a decoder's are the file's.
impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        if let Some(flaw) = error.get_ref().and_then(|inner| inner.downcast_ref::<Flaw>()) {
            return Self::Refuse { line: None, flaw: flaw.clone() };
        }
        // A seek to an offset that the file made up fails as invalid input.
        if error.raw_os_error().is_some() && error.kind() != io::ErrorKind::InvalidInput {
            return Self::Io(error);
        }
        Self::damaged(error)
    }
}

/// A user's word, for a message.
pub fn quoted(text: &str) -> String {
    format!("\"{}\"", shorten(text, 80))
}

/// The first few of a user's words, for a message.
pub fn listed<S: AsRef<str>>(items: impl IntoIterator<Item = S>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(20).map(|item| quoted(item.as_ref())).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
