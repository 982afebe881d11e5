//! What the reader cannot settle alone, with the mappings that would.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Format, Layout, Mapping};

const MAX_ANSWERS: usize = 20;
const MAX_ANSWER_BYTES: usize = 4000;

/// A mapping that would settle a report's question.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Answer {
    /// Whole: it repeats what still holds of the mapping that the file was read with.
    pub mapping: Mapping,
    /// False if the mapping is only a model, with a word in capitals, such as `COLUMN`, or a pattern to adapt.
    pub complete: bool,
}

/// How an answer differs from the mapping that was given.
#[derive(Debug)]
pub enum Change {
    /// Pairs of a field and its column, beside those that were given.
    AddColumns(Vec<(&'static str, String)>),
    /// The same, in place of the columns and the layout that were given.
    Columns(Vec<(&'static str, String)>),
    Layout(Layout),
    Format(Format),
    NoHeader,
    Delimiter(String),
    Encoding(String),
    Sheet(String),
    Folder(Option<String>),
    FilePattern(String),
    Records(String),
}

impl Change {
    fn applied_to(self, mut mapping: Mapping) -> Mapping {
        if matches!(self, Self::Columns(_) | Self::FilePattern(_)) {
            (mapping.layout, mapping.columns) = Default::default();
        }
        match self {
            Self::AddColumns(columns) | Self::Columns(columns) => {
                mapping.columns.extend(columns.into_iter().map(|(field, column)| (field.to_owned(), column)));
            }
            Self::Layout(layout) => mapping.layout = Some(layout),
            Self::Format(format) => mapping.format = Some(format),
            Self::NoHeader => mapping.header = Some(false),
            Self::Delimiter(delimiter) => mapping.delimiter = Some(delimiter),
            Self::Encoding(name) => mapping.encoding = Some(name),
            Self::Sheet(name) => mapping.sheet = Some(name),
            Self::Folder(name) => mapping.folder = name,
            Self::FilePattern(pattern) => mapping.file_pattern = Some(pattern),
            Self::Records(key) => mapping.records = Some(key),
        }
        mapping
    }
}

#[derive(Debug)]
pub struct Question {
    pub text: String,
    /// Each with whether it is complete.
    changes: Vec<(Change, bool)>,
}

impl From<String> for Question {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl Question {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), changes: Vec::new() }
    }

    pub fn answer(mut self, change: Change) -> Self {
        self.changes.push((change, true));
        self
    }

    /// An answer that the user must adapt.
    pub fn model(mut self, change: Change) -> Self {
        self.changes.push((change, false));
        self
    }

    pub fn one_of<S: AsRef<str>>(
        self,
        names: impl IntoIterator<Item = S>,
        change: impl Fn(String) -> Change,
    ) -> Self {
        let names = names.into_iter().filter(|name| !name.as_ref().is_empty()).take(MAX_ANSWERS);
        names.fold(self, |question, name| question.answer(change(name.as_ref().to_owned())))
    }

    pub fn folders<S: AsRef<str>>(self, names: impl IntoIterator<Item = S>) -> Self {
        self.one_of(names, |name| Change::Folder(Some(name)))
    }

    pub fn has_answers(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn answers(self, given: &Mapping) -> impl Iterator<Item = Answer> {
        // Databases refuse NULs, and a name that was shortened would match nothing.
        let is_storable = |mapping: &Mapping| {
            serde_json::to_string(mapping)
                .is_ok_and(|json| json.len() <= MAX_ANSWER_BYTES && !json.contains("\\u0000"))
        };
        (self.changes.into_iter())
            .map(|(change, complete)| Answer { mapping: change.applied_to(given.clone()), complete })
            .filter(move |Answer { mapping, complete }| {
                mapping != given && is_storable(mapping) && (!complete || mapping.check().is_ok())
            })
    }
}
