//! Where a field is in a record: a column, a nested path such as `answers.text[0]`, or several of
//! those joined with ` + `. With a test after it, as in `rating >= 4`, it gives true or false.

use std::borrow::Cow;
use std::cmp::Ordering::{self, Equal, Greater, Less};

use crate::json::structured;
use crate::value::{Value, same_name};

#[derive(Clone, Debug)]
enum Step {
    Key(String),
    /// From the end if negative.
    Index(i64),
}

const ORDERS: [(&str, &[Ordering]); 4] =
    [(" >= ", &[Greater, Equal]), (" <= ", &[Less, Equal]), (" > ", &[Greater]), (" < ", &[Less])];

#[derive(Clone, Debug)]
enum Test {
    Is(String),
    IsNot(String),
    /// Against a number, or else the number in a column.
    Order(&'static [Ordering], String),
}

impl Test {
    /// The path before the test, and the test.
    fn split(written: &str) -> Option<(&str, Self)> {
        let around = |sign| written.split_once(sign).map(|(path, operand)| (path, operand.trim().to_owned()));
        let is = around(" = ").map(|(path, word)| (path, Self::Is(word)));
        is.or_else(|| around(" != ").map(|(path, word)| (path, Self::IsNot(word)))).or_else(|| {
            ORDERS.iter().find_map(|(sign, orders)| {
                around(sign).map(|(path, bound)| (path, Self::Order(orders, bound)))
            })
        })
    }

    /// `None` if the value cannot be tested so.
    fn passes(&self, value: &Value, record: &Value) -> Option<bool> {
        let text = value.scalar()?;
        match self {
            Self::Is(word) => Some(Path::equal(text, word)),
            Self::IsNot(word) => Some(!Path::equal(text, word)),
            Self::Order(orders, bound) => {
                let bound = number(bound).or_else(|| number(record.get(bound)?.scalar()?))?;
                Some(orders.contains(&number(text)?.partial_cmp(&bound)?))
            }
        }
    }
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok()
}

#[derive(Clone, Debug)]
pub struct Path {
    pub written: String,
    /// Each is a column and the steps into it.
    parts: Vec<(String, Vec<Step>)>,
    test: Option<Test>,
}

impl Path {
    pub fn column(name: &str) -> Self {
        Self { written: name.to_owned(), parts: vec![(name.to_owned(), Vec::new())], test: None }
    }

    pub fn equals(column: &str, word: &str) -> Self {
        Self {
            written: format!("{column} = {word}"),
            test: Some(Test::Is(word.into())),
            ..Self::column(column)
        }
    }

    /// Numbers are equal by value, and words in any letter case.
    pub fn equal(a: &str, b: &str) -> bool {
        number(a)
            .zip(number(b))
            .map_or_else(|| a.trim().to_lowercase() == b.trim().to_lowercase(), |(a, b)| a == b)
    }

    /// `None` if it is not a well-formed path, though it may still be a column's name.
    pub fn parse(written: &str) -> Option<Self> {
        let (path, test) = Test::split(written).unzip();
        let parts = path.unwrap_or(written).split(" + ").map(|part| {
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
        Some(Self { written: written.to_owned(), parts: parts.collect::<Option<_>>()?, test })
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        let bound = match &self.test {
            Some(Test::Order(_, bound)) if number(bound).is_none() => Some(bound.as_str()),
            _ => None,
        };
        self.parts.iter().map(|(column, _)| column.as_str()).chain(bound)
    }

    pub fn reads(&self, name: &str) -> bool {
        self.columns().any(|column| same_name(column, name))
    }

    pub fn find<'v>(&self, record: &'v Value<'v>) -> Option<Cow<'v, Value<'v>>> {
        let Some(test) = &self.test else { return self.value(record) };
        // What cannot be tested, a blank included, is neither yes nor no.
        let value = self.value(record).filter(|value| !value.is_blank());
        let passes = value.and_then(|value| test.passes(&value, record));
        Some(Cow::Owned(passes.map_or(Value::text("unknown"), Value::Bool)))
    }

    fn value<'v>(&self, record: &'v Value<'v>) -> Option<Cow<'v, Value<'v>>> {
        if let [(column, steps)] = &self.parts[..] {
            return follow(record.get(column)?, steps);
        }
        let found = self.parts.iter().map(|(column, steps)| follow(record.get(column)?, steps));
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
