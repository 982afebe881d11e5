//! The splits that a dataset comes in, named by its files or by a column of its rows.

use std::collections::BTreeMap;

use crate::fault::quoted;
use crate::value::is_one_of;

pub const TRAIN: &str = "train";
/// The mapping's `folder` that asks for everything.
pub const ALL: &str = "*";
const UNKNOWN: &str = "other";
const SPLITS: [(&str, &str); 3] = [
    (TRAIN, "train training trainset traindata"),
    ("validation", "validation val valid dev eval evaluation valset validset devset evalset"),
    ("test", "test testing testset testdata"),
];

/// The split that is called just this.
pub fn split_called(word: &str) -> Option<&'static str> {
    SPLITS.iter().find(|(_, words)| is_one_of(word, words)).map(|(split, _)| *split)
}

/// Runs of letters, which also end before a capital: `drugsTest_raw` has three.
pub fn words(name: &str) -> impl Iterator<Item = &str> {
    let mut rest = name;
    std::iter::from_fn(move || {
        rest = rest.trim_start_matches(|c: char| !c.is_alphabetic());
        let mut steps = rest.chars().zip(rest.char_indices().skip(1));
        let end =
            steps.find(|(last, (_, c))| !c.is_alphabetic() || (last.is_lowercase() && c.is_uppercase()));
        let word;
        (word, rest) = rest.split_at(end.map_or(rest.len(), |(_, (at, _))| at));
        (!word.is_empty()).then_some(word)
    })
}

/// The split that a name such as `train-00001.parquet` or `seg_test` belongs to.
pub fn split_named(name: &str) -> Option<&'static str> {
    let mut found = words(name).filter_map(split_called);
    found.next().filter(|first| found.all(|other| other == *first))
}

/// Keeps the rows of one split, and counts them all.
pub struct RowFilter {
    wanted: &'static str,
    rows: BTreeMap<&'static str, u64>,
}

impl RowFilter {
    pub fn new(folder: Option<&str>) -> Self {
        let wanted = if folder == Some(ALL) { ALL } else { folder.and_then(split_named).unwrap_or(TRAIN) };
        Self { wanted, rows: BTreeMap::new() }
    }

    /// A row that names no split is for training.
    pub fn admits(&mut self, name: Option<&str>) -> bool {
        let split = name.map_or(TRAIN, |name| split_named(name).unwrap_or(UNKNOWN));
        *self.rows.entry(split).or_default() += 1;
        self.wanted == ALL || self.wanted == split
    }

    pub fn known_splits(&self) -> impl Iterator<Item = &'static str> {
        self.rows.keys().copied().filter(|split| *split != UNKNOWN)
    }

    pub fn found_wanted(&self) -> bool {
        self.wanted == ALL || self.rows.contains_key(self.wanted)
    }

    /// Whether all the rows are of one split, and that is not the one wanted.
    pub fn met_only_another(&self) -> bool {
        self.rows.len() == 1 && !self.found_wanted()
    }

    /// If rows were passed over, what to tell the user.
    pub fn account(&self) -> Option<String> {
        if self.wanted == ALL || self.rows.keys().all(|split| *split == self.wanted) {
            return None;
        }
        let counts: Vec<_> = self.rows.iter().map(|(split, rows)| format!("{rows} {split}")).collect();
        let (counts, wanted) = (counts.join(", "), quoted(self.wanted));
        let outcome =
            if self.found_wanted() { format!("only {wanted} was read") } else { format!("none is {wanted}") };
        Some(format!(
            "A column names each row's split ({counts}), and {outcome}. Choose another with `folder` in a \
             mapping, or all rows with \"*\"."
        ))
    }
}
