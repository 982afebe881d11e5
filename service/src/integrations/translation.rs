//! A job in MLflow's terms. One name that MLflow refuses would cost a whole batch, so all are made acceptable.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use crate::text;

const KEY_BYTES: usize = 250;
const VALUE_CHARACTERS: usize = 5000;
/// Fields of a job that never change, as MLflow demands of params. `env` is left out: it may hold credentials.
const PARAMS: &[&str] = &[
    "model",
    "model_revision",
    "training_file",
    "validation_file",
    "from_checkpoint",
    "seed",
    "command",
    "code",
    "environment",
    "inputs",
    "distribution",
];
const TAGS: &[&str] = &["kind", "compute", "metadata", "dry_run", "fine_tuned_model", "gpu_hours", "error"];

pub type Pairs = BTreeMap<String, String>;

#[derive(Serialize)]
pub struct Metric {
    key: String,
    value: f64,
    timestamp: i64,
    step: i64,
}

/// `job` is as the API shows it.
pub fn params(job: &Value) -> Pairs {
    let mut pairs = Pairs::new();
    for (name, value) in job["hyperparameters"].as_object().into_iter().flatten() {
        flatten(name, value, &mut pairs);
    }
    flatten("method", &job["method"]["type"], &mut pairs);
    PARAMS.iter().for_each(|field| flatten(field, &job[field], &mut pairs));
    pairs
}

pub fn tags(job: &Value) -> Pairs {
    let mut pairs = Pairs::new();
    TAGS.iter().for_each(|field| flatten(&format!("tunery.{field}"), &job[field], &mut pairs));
    pairs
}

pub fn metrics(step: i64, timestamp: i64, values: &Value) -> impl Iterator<Item = Metric> {
    let values = values.as_object().into_iter().flatten().filter(|(name, _)| *name != "step");
    values.filter_map(move |(name, value)| {
        Some(Metric { key: key(name), value: value.as_f64()?, timestamp, step })
    })
}

fn flatten(name: &str, value: &Value, pairs: &mut Pairs) {
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            fields.iter().for_each(|(field, value)| flatten(&format!("{name}.{field}"), value, pairs))
        }
        other => {
            let shown = other.as_str().map_or_else(|| other.to_string(), String::from);
            pairs.insert(key(name), text::shortened(&shown, VALUE_CHARACTERS));
        }
    }
}

/// MLflow allows few characters, and reads a key as a relative path.
fn key(name: &str) -> String {
    let mut plain = String::new();
    for c in name.chars() {
        match c {
            c if c.is_ascii_alphanumeric() || "_-. /".contains(c) => plain.push(c),
            c if c.is_ascii() => plain.push('_'),
            c => plain += &format!("u{:04x}", u32::from(c)),
        }
    }
    let mut segments =
        plain[..plain.len().min(KEY_BYTES)].split('/').filter(|segment| !segment.is_empty()).peekable();
    if segments.peek().is_none() {
        return "_".to_owned();
    }
    let undotted =
        |segment: &str| segment.strip_prefix('.').map_or(segment.to_owned(), |rest| format!("_{rest}"));
    segments.map(undotted).collect::<Vec<_>>().join("/")
}
