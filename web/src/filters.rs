//! How times, sizes and numbers are shown. A module with templates imports this one.

use std::fmt::Display;

use askama::{Result, Values, filter_fn, filters::Safe};
use chrono::{DateTime, Utc};
use serde::Serialize;
use tunery_service::wire::Timestamp;

/// Templates pass values behind any number of references.
pub trait Number {
    fn get(&self) -> f64;
}

macro_rules! numbers {
    ($($kind:ty),*) => {$(
        impl Number for $kind {
            fn get(&self) -> f64 {
                *self as f64
            }
        }
    )*};
}
numbers!(i32, i64, u32, u64, usize, f32, f64);

impl Number for Timestamp {
    fn get(&self) -> f64 {
        self.0.timestamp() as f64
    }
}

impl<T: Number> Number for &T {
    fn get(&self) -> f64 {
        T::get(self)
    }
}

/// The address of a file of `static/`.
#[filter_fn]
pub fn asset(name: &str, _: &dyn Values) -> Result<String> {
    Ok(crate::assets::address(name))
}

/// `5 min ago` or `in 3 d`, of a timestamp or of Unix seconds, with the exact time as its title.
#[filter_fn]
pub fn ago(time: impl Number, _: &dyn Values) -> Result<Safe<String>> {
    let time = DateTime::from_timestamp(time.get() as i64, 0).unwrap_or_default();
    let seconds = (Utc::now() - time).num_seconds();
    let around = |span: String| if seconds < 0 { format!("in {span}") } else { format!("{span} ago") };
    let text = match seconds.abs() {
        0..5 => "just now".into(),
        span @ 5..60 => around(format!("{span} s")),
        span @ 60..3600 => around(format!("{} min", span / 60)),
        span @ 3600..172_800 => around(format!("{} h", span / 3600)),
        span @ 172_800..2_592_000 => around(format!("{} d", span / 86_400)),
        _ => time.format("%-d %b %Y").to_string(),
    };
    Ok(Safe(format!(
        r#"<time datetime="{}" title="{}">{text}</time>"#,
        time.format("%FT%TZ"),
        time.format("%F %T UTC")
    )))
}

/// `2 h 5 min`, of seconds.
#[filter_fn]
pub fn duration(seconds: impl Number, _: &dyn Values) -> Result<String> {
    let (whole, unit, rest, smaller) = match seconds.get().round().max(0.0) as u64 {
        span @ 0..60 => (span, "s", 0, ""),
        span @ 60..3600 => (span / 60, "min", span % 60, "s"),
        span @ 3600..86_400 => (span / 3600, "h", span % 3600 / 60, "min"),
        span => (span / 86_400, "d", span % 86_400 / 3600, "h"),
    };
    Ok(if rest == 0 { format!("{whole} {unit}") } else { format!("{whole} {unit} {rest} {smaller}") })
}

/// `1.5 GB`, of bytes.
#[filter_fn]
pub fn size(bytes: impl Number, _: &dyn Values) -> Result<String> {
    Ok(scaled(bytes.get(), [" B", " kB", " MB", " GB", " TB"]))
}

/// `1.5M`.
#[filter_fn]
pub fn compact(number: impl Number, _: &dyn Values) -> Result<String> {
    Ok(scaled(number.get(), ["", "k", "M", "B", "T"]))
}

fn scaled(mut number: f64, units: [&str; 5]) -> String {
    let mut unit = 0;
    while number.abs() >= 999.5 && unit < units.len() - 1 {
        (number, unit) = (number / 1000.0, unit + 1);
    }
    format!("{}{}", trimmed(format!("{number:.*}", usize::from(number.abs() < 100.0))), units[unit])
}

/// `1,234,567`, or four significant digits of what is not whole: `0.1235`, `2e-5`.
#[filter_fn]
pub fn number(value: impl Number, _: &dyn Values) -> Result<String> {
    let value = value.get();
    Ok(match value.abs() {
        size if !size.is_finite() || size == 0.0 => size.to_string(),
        size if !(1e-3..1e15).contains(&size) => {
            format!("{:e}", format!("{value:.3e}").parse().unwrap_or(value))
        }
        size if size < 999.95 => trimmed(format!("{value:.*}", (3.0 - size.log10().floor()) as usize)),
        size => {
            let digits = format!("{size:.0}");
            let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
            format!("{}{}", if value < 0.0 { "-" } else { "" }, groups.collect::<Vec<_>>().join(","))
        }
    })
}

fn trimmed(number: String) -> String {
    if number.contains('.') { number.trim_end_matches('0').trim_end_matches('.').into() } else { number }
}

/// What the API calls an enum's value, such as `validating_files`; of anything else, its JSON.
#[filter_fn]
pub fn wire(value: impl Serialize, _: &dyn Values) -> Result<String> {
    Ok(match serde_json::to_value(value).map_err(askama::Error::custom)? {
        serde_json::Value::String(name) => name,
        other => other.to_string(),
    })
}

/// `Validating files`, of `validating_files`.
#[filter_fn]
pub fn words(name: impl Display, _: &dyn Values) -> Result<String> {
    let name = name.to_string().replace('_', " ");
    let mut letters = name.chars();
    Ok(letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect())
}

/// A message of the service's, with what it puts in backticks as code.
#[filter_fn]
pub fn prose(message: impl Display, _: &dyn Values) -> Result<Safe<String>> {
    let Ok(text) = askama::filters::escape(message, askama::filters::Html);
    let text = text.to_string();
    if !text.matches('`').count().is_multiple_of(2) {
        return Ok(Safe(text));
    }
    let mark = |(index, part): (usize, &str)| match index % 2 {
        0 => part.to_owned(),
        _ => format!("<code>{part}</code>"),
    };
    Ok(Safe(text.split('`').enumerate().map(mark).collect()))
}
