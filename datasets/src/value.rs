//! A record as any container gives it, borrowing its text where it can.

use std::borrow::Cow;

use crate::image::Picture;

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    /// A JSON number as it was written, so that no digit is lost.
    Number(Cow<'a, str>),
    Text(Cow<'a, str>),
    List(Vec<Value<'a>>),
    Object(Vec<(Cow<'a, str>, Value<'a>)>),
    /// An image stored in the record itself.
    Image(Box<Picture>),
}

/// Whether two names differ only in letter case, spaces and punctuation.
pub fn same_name(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|b| b.is_ascii_alphanumeric() || !b.is_ascii()).map(|b| b.to_ascii_lowercase())
    }
    // Trimming takes no-break spaces too.
    letters(a.trim()).eq(letters(b.trim()))
}

/// Whether `name` is one of the space-separated `names`.
pub fn is_one_of(name: &str, names: &str) -> bool {
    names.split(' ').any(|known| same_name(name, known))
}

/// The name of a column that has none.
pub fn column_name(index: usize) -> String {
    format!("column_{}", index + 1)
}

impl<'a> Value<'a> {
    pub fn object<const N: usize>(entries: [(&'a str, Value<'a>); N]) -> Self {
        Self::Object(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    pub fn text(text: impl Into<Cow<'a, str>>) -> Self {
        Self::Text(text.into())
    }

    pub fn entries(&self) -> &[(Cow<'a, str>, Value<'a>)] {
        if let Self::Object(entries) = self { entries } else { &[] }
    }

    /// A list's items; any other value is a list of itself.
    pub fn items(&self) -> &[Value<'a>] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
    }

    /// The value under a key, however that is spelled. Null counts as absent.
    pub fn get(&self, name: &str) -> Option<&Value<'a>> {
        let entries = self.entries();
        let exact = entries.iter().find(|(key, _)| key == name);
        let (_, value) = exact.or_else(|| entries.iter().find(|(key, _)| same_name(key, name)))?;
        (!matches!(value, Self::Null)).then_some(value)
    }

    /// The first that is present of the space-separated `names`.
    pub fn any(&self, names: &str) -> Option<&Value<'a>> {
        names.split(' ').find_map(|name| self.get(name))
    }

    /// A single value as text.
    pub fn scalar(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Number(text) => Some(text),
            Self::Bool(true) => Some("true"),
            Self::Bool(false) => Some("false"),
            _ => None,
        }
    }

    pub fn is_blank(&self) -> bool {
        match self {
            Self::Null => true,
            Self::Text(text) => text.trim_start().is_empty(),
            Self::List(items) => items.is_empty(),
            Self::Object(entries) => entries.is_empty(),
            _ => false,
        }
    }

    /// The value as a yes or a no, in the ways that people mark answers.
    pub fn flag(&self) -> Option<bool> {
        let text = self.scalar()?.trim();
        match text.parse::<f64>() {
            Ok(1.0) => Some(true),
            Ok(0.0 | -1.0) => Some(false),
            Ok(_) => None,
            _ if is_one_of(
                text,
                "true yes y good desirable chosen accept accepted correct up thumbs_up 👍",
            ) =>
            {
                Some(true)
            }
            _ if is_one_of(
                text,
                "false no n bad undesirable reject rejected incorrect wrong down thumbs_down 👎",
            ) =>
            {
                Some(false)
            }
            _ => None,
        }
    }

    /// Roughly the bytes that the value takes.
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::List(items) => items.iter().map(|item| item.size() + 2).sum(),
            Self::Object(entries) => entries.iter().map(|(key, value)| key.len() + value.size() + 2).sum(),
            _ => 4,
        }
    }

    pub fn into_owned(self) -> Value<'static> {
        let own = |text: Cow<'_, str>| Cow::Owned(text.into_owned());
        match self {
            Self::Null => Value::Null,
            Self::Bool(flag) => Value::Bool(flag),
            Self::Number(text) => Value::Number(own(text)),
            Self::Text(text) => Value::Text(own(text)),
            Self::List(items) => Value::List(items.into_iter().map(Self::into_owned).collect()),
            Self::Object(entries) => Value::Object(
                entries.into_iter().map(|(key, value)| (own(key), value.into_owned())).collect(),
            ),
            Self::Image(picture) => Value::Image(picture),
        }
    }
}
