//! What converting a record finds out about it.

use crate::fault::{Flaw, flaw};

/// What the report needs to know of a valid record.
#[derive(Default)]
pub struct Facts {
    pub chars: u64,
    pub label: Option<String>,
    /// Not to be learnt: an answer to avoid, or a pair without a winner.
    pub undesirable: bool,
    pub has_system: bool,
    /// Its image is in a part of the archive that is not being read, so it is no record of this file.
    pub in_other_split: bool,
    pub warnings: Vec<Flaw>,
}

impl Facts {
    pub(super) fn warn(&mut self, code: &'static str, message: impl Into<String>) {
        if self.warnings.iter().all(|warning| warning.code != code) {
            self.warnings.push(flaw(code, message));
        }
    }

    pub(super) fn count(&mut self, text: &str) {
        self.chars += if text.is_ascii() { text.len() } else { text.chars().count() } as u64;
    }

    pub(super) fn check_answer(&mut self, answer: &str) {
        if memchr::memchr(b'{', answer.as_bytes()).is_none() {
            return;
        }
        let is_name = |name: &&str| {
            name.trim().starts_with(char::is_alphabetic)
                && name.len() <= 40
                && name.chars().all(|c| c.is_alphanumeric() || "_ ".contains(c))
        };
        if let Some(name) =
            answer.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0)).find(is_name)
        {
            let message = format!(
                "The answer holds {{{{{name}}}}}, which would be learnt as written. Fill it in if it is \
                 a placeholder."
            );
            self.warn("placeholder", message);
        }
    }
}
