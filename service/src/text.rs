//! Checks on callers' text, and repairs to text that we must store whatever it holds.

use serde_json::Value;
use tunery_protocol::site::{PLAIN_NAME_RULE, is_plain_name};

use crate::{Error, Result};

pub fn check_name(param: &str, name: &str) -> Result<()> {
    if is_plain_name(name) { Ok(()) } else { Err(Error::invalid_value(param, PLAIN_NAME_RULE)) }
}

pub fn check_length(param: &str, text: &str, max: usize) -> Result<()> {
    match text.chars().count() {
        length if (1..=max).contains(&length) => Ok(()),
        length => Err(Error::invalid_value(param, format!("use 1 to {max} characters, not {length}"))),
    }
}

/// At most so many characters, with a mark where it was cut.
pub fn shortened(text: &str, most: usize) -> String {
    if text.chars().nth(most).is_none() {
        text.to_owned()
    } else {
        text.chars().take(most - 1).chain(['…']).collect()
    }
}

/// PostgreSQL cannot store NUL, and a traceback or a record may hold one.
pub fn storable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

pub fn storable_json(mut value: Value) -> Value {
    mend(&mut value);
    value
}

fn mend(value: &mut Value) {
    match value {
        Value::String(text) if text.contains('\0') => *text = storable(text),
        Value::Array(items) => items.iter_mut().for_each(mend),
        Value::Object(fields) => {
            if fields.keys().any(|name| name.contains('\0')) {
                *fields =
                    std::mem::take(fields).into_iter().map(|(name, own)| (storable(&name), own)).collect();
            }
            fields.values_mut().for_each(mend);
        }
        _ => {}
    }
}
