//! What a file's first records show about each of its columns.

use std::collections::HashSet;

use super::chat::is_turn;
use crate::gallery::Gallery;
use crate::image::has_image_extension;
use crate::intake::MAX_COLUMNS;
use crate::json::{self, structured};
use crate::report::{ColumnSample, NAME_CHARS, shorten};
use crate::splits::{split_called, split_named};
use crate::value::{Value, same_name};

const SAMPLE_VALUES: usize = 3;
const SAMPLE_CHARS: usize = 120;
/// Beyond this many columns, each shows one shorter value and no paths, so that the report stays small.
const WIDE_COLUMNS: usize = 50;

#[derive(Default)]
pub struct Column {
    pub name: String,
    /// Paths to single values inside the column's first nested value, each with its value.
    pub paths: Vec<(String, String)>,
    first_values: Vec<String>,
    /// The turns say `from`, not `role`.
    pub sharegpt: bool,
    /// Some text has the signs of UTF-8 that was decoded as Windows-1252.
    pub is_garbled: bool,
    /// The file may go on beyond the records surveyed.
    pub is_partly_seen: bool,
    /// The texts of the first value that is not blank.
    pub example: String,
    /// Each of these counts values that are not blank.
    pub filled: usize,
    nested: usize,
    lists: usize,
    turns: usize,
    objects: usize,
    images: usize,
    flags: usize,
    numbers: usize,
    sentences: usize,
    short_values: HashSet<String>,
    long_values: usize,
}

impl Column {
    pub fn survey<'v>(records: impl Iterator<Item = &'v Value<'v>>, gallery: &Gallery) -> Vec<Column> {
        let mut columns: Vec<Column> = Vec::new();
        for record in records {
            let entries = &record.entries()[..record.entries().len().min(MAX_COLUMNS)];
            for (key, value) in entries {
                // Spellings are one column, unless a record has both.
                let is_alone = |name: &str| entries.iter().all(|(other, _)| other != name);
                let known = columns.iter().position(|column| column.name == *key).or_else(|| {
                    columns.iter().position(|column| same_name(&column.name, key) && is_alone(&column.name))
                });
                if known.is_none() && columns.len() < MAX_COLUMNS {
                    columns.push(Column { name: key.to_string(), ..Column::default() });
                } else if known.is_none() {
                    continue;
                }
                let index = known.unwrap_or(columns.len() - 1);
                columns[index].add(value, gallery);
            }
        }
        columns
    }

    pub fn samples(columns: &[Column]) -> Vec<ColumnSample> {
        let mut samples = Vec::new();
        let mut add =
            |name: &str, examples| samples.push(ColumnSample { column: shorten(name, NAME_CHARS), examples });
        for column in columns {
            if columns.len() > WIDE_COLUMNS {
                let first = column.first_values.iter().take(1);
                add(&column.name, first.map(|value| shorten(value, SAMPLE_CHARS / 3)).collect());
            } else {
                add(&column.name, column.first_values.clone());
                column.paths.iter().for_each(|(path, value)| add(path, vec![value.clone()]));
            }
        }
        samples
    }

    fn add(&mut self, value: &Value, gallery: &Gallery) {
        if value.is_blank() {
            return;
        }
        self.filled += 1;
        if self.filled <= SAMPLE_VALUES {
            self.first_values.push(shown(value));
        }
        let shaped = structured(value);
        if self.filled == 1 {
            collect_texts(&shaped, &mut self.example);
        }
        self.is_garbled |= is_garbled(value);
        self.lists += usize::from(matches!(*shaped, Value::List(_)));
        if let Some(turn) = shaped.items().first().filter(|first| is_turn(first)) {
            self.turns += 1;
            self.sharegpt |= turn.get("role").is_none() && turn.get("from").is_some();
        }
        self.objects += usize::from(
            matches!(&*shaped, Value::List(items) if matches!(items.first(), Some(Value::Object(_)))),
        );
        if self.paths.is_empty() && matches!(*shaped, Value::List(_) | Value::Object(_)) {
            collect_paths(&self.name, &shaped, &mut self.paths);
        }
        let Some(text) = value.scalar().map(str::trim) else {
            self.images += usize::from(matches!(value, Value::Image(_)));
            self.nested += 1;
            return;
        };
        let flag = value.flag().is_some();
        self.flags += usize::from(flag);
        self.numbers += usize::from(!flag && text.parse::<f64>().is_ok());
        self.sentences += usize::from(text.split_whitespace().nth(2).is_some() || text.len() > 40);
        self.images +=
            usize::from(text.len() < 1000 && (has_image_extension(text) || gallery.may_hold(text)));
        if text.len() <= 64 {
            self.short_values.insert(text.to_owned());
        } else {
            self.long_values += 1;
        }
    }

    fn mostly(&self, count: usize) -> bool {
        count * 2 > self.filled
    }

    pub fn is_nested(&self) -> bool {
        self.mostly(self.nested)
    }

    pub fn has_lists(&self) -> bool {
        self.mostly(self.lists)
    }

    pub fn holds_only(&self, test: impl Fn(&str) -> bool) -> bool {
        self.nested + self.long_values == 0 && self.short_values.iter().all(|value| test(value))
    }

    /// Short values, and perhaps more than one: a file sorted by this column opens with just one.
    pub fn may_vary(&self) -> bool {
        self.short_values.len() + usize::from(self.is_partly_seen) > 1 && !self.has_sentences()
    }

    /// Under a vaguer name than `split`, only the splits' own names count: `alpaca_train` may be a source.
    pub fn names_splits(&self) -> bool {
        if same_name(&self.name, "split") {
            return self.short_values.iter().any(|value| split_named(value).is_some());
        }
        self.filled > 0 && self.holds_only(|value| split_called(value).is_some())
    }

    /// Running text, as opposed to a name or an address.
    pub fn has_prose(&self) -> bool {
        self.example.split_whitespace().nth(2).is_some()
            || (self.example.len() > 20 && !self.example.is_ascii())
    }

    pub fn has_turns(&self) -> bool {
        self.mostly(self.turns)
    }

    pub fn has_objects(&self) -> bool {
        self.mostly(self.objects)
    }

    pub fn has_images(&self) -> bool {
        self.mostly(self.images)
    }

    pub fn has_sentences(&self) -> bool {
        self.mostly(self.sentences)
    }

    /// Marks of good and bad, as opposed to classes or scores.
    pub fn has_flags(&self) -> bool {
        self.filled == 0 || (self.flags * 2 >= self.filled && self.numbers == 0)
    }

    /// Short values that recur, or too few values to tell.
    pub fn may_be_labels(&self) -> bool {
        let recur = self.short_values.len() * 4 <= self.filled * 3;
        self.filled > 0 && self.nested + self.long_values == 0 && (recur || self.filled < 4)
    }

    pub fn has_labels(&self) -> bool {
        self.may_be_labels() && self.short_values.len() < self.filled && !self.has_sentences()
    }
}

fn shown(value: &Value) -> String {
    match (value, value.scalar()) {
        (Value::Image(picture), _) => shorten(&picture.place, SAMPLE_CHARS),
        (_, Some(text)) => shorten(text, SAMPLE_CHARS),
        (_, None) => shorten(&json::to_string(value), SAMPLE_CHARS),
    }
}

fn is_garbled(value: &Value) -> bool {
    match value {
        Value::Text(text) => ["â€™", "â€œ", "Ã©", "Ã¼", "Ã¶", "Ã³"].iter().any(|sign| text.contains(sign)),
        Value::List(items) => items.iter().any(is_garbled),
        _ => value.entries().iter().any(|(_, value)| is_garbled(value)),
    }
}

fn collect_texts(value: &Value, texts: &mut String) {
    match value {
        Value::List(items) => items.iter().for_each(|item| collect_texts(item, texts)),
        Value::Object(entries) => entries.iter().for_each(|(_, value)| collect_texts(value, texts)),
        _ => texts.extend([value.scalar().unwrap_or_default(), "\n"]),
    }
}

fn collect_paths(path: &str, value: &Value, paths: &mut Vec<(String, String)>) {
    match value {
        _ if paths.len() == 6 || path.len() > NAME_CHARS => {}
        Value::List(items) => {
            items.iter().take(1).for_each(|item| collect_paths(&format!("{path}[0]"), item, paths))
        }
        Value::Object(entries) => {
            entries.iter().for_each(|(key, value)| collect_paths(&format!("{path}.{key}"), value, paths));
        }
        _ => paths.push((path.to_owned(), shown(value))),
    }
}
