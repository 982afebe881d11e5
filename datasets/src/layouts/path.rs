//! Where a field is in a record: a column, a nested path such as `answers.text[0]`, or several of
//! those joined with ` + `.

use std::borrow::Cow;

use crate::json::structured;
use crate::value::{Value, same_name};

#[derive(Clone, Debug)]
enum Step {
    Key(String),
    /// From the end if negative.
    Index(i64),
}

#[derive(Clone, Debug)]
pub struct Path {
    pub written: String,
    /// Each is a column and the steps into it.
    parts: Vec<(String, Vec<Step>)>,
}

impl Path {
    pub fn column(name: &str) -> Self {
        Self { written: name.to_owned(), parts: vec![(name.to_owned(), Vec::new())] }
    }

    /// `None` if it is not a well-formed path, though it may still be a column's name.
    pub fn parse(written: &str) -> Option<Self> {
        let parts = written.split(" + ").map(|part| {
            let mut steps = Vec::new();
            for segment in part.trim().split('.') {
                let mut pieces = segment.split('[');
                steps.push(Step::Key(pieces.next().filter(|key| !key.is_empty())?.to_owned()));
                for index in pieces {
                    steps.push(Step::Index(index.strip_suffix(']')?.parse().ok()?));
                }
            }
            let Step::Key(column) = steps.remove(0) else { return None };
            Some((column, steps))
        });
        Some(Self { written: written.to_owned(), parts: parts.collect::<Option<_>>()? })
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|(column, _)| column.as_str())
    }

    pub fn reads(&self, name: &str) -> bool {
        self.columns().any(|column| same_name(column, name))
    }

    pub fn find<'v>(&self, record: &'v Value<'v>) -> Option<Cow<'v, Value<'v>>> {
        let mut found = self.parts.iter().map(|(column, steps)| follow(record.get(column)?, steps));
        if self.parts.len() == 1 {
            return found.next()?;
        }
        let mut texts = Vec::new();
        for value in found.flatten() {
            for item in value.items().iter().filter(|item| !item.is_blank()) {
                texts.push(item.scalar().map_or_else(|| crate::json::to_string(item), str::to_owned));
            }
        }
        Some(Cow::Owned(Value::text(texts.join("\n\n"))))
    }
}

fn follow<'v>(value: &'v Value<'v>, steps: &[Step]) -> Option<Cow<'v, Value<'v>>> {
    let Some((step, rest)) = steps.split_first() else { return Some(Cow::Borrowed(value)) };
    if let Cow::Owned(parsed) = structured(value) {
        return Some(Cow::Owned(follow(&parsed, steps)?.into_owned().into_owned()));
    }
    let next = match (step, value) {
        (Step::Index(index), Value::List(items)) => {
            items.get(usize::try_from(if *index < 0 { items.len() as i64 + index } else { *index }).ok()?)?
        }
        (Step::Key(key), Value::List(items)) => items.get(key.parse::<usize>().ok()?)?,
        (Step::Key(key), _) => value.get(key)?,
        (Step::Index(_), _) => return None,
    };
    follow(next, rest)
}
