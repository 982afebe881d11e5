//! A job's headline numbers.

use serde_json::Value;
use tunery_protocol::run_folder::Metrics;

use super::Subject;

/// Of a fine-tune, in this order. A method has only some of them.
const HEADLINES: [(&str, &str); 5] = [
    ("train_loss", "Training loss"),
    ("full_valid_loss", "Validation loss"),
    ("full_valid_accuracy", "Validation accuracy"),
    ("tokens_per_second", "Tokens a second"),
    ("examples_per_second", "Examples a second"),
];
/// A command may log any number of its own.
const MOST_HEADLINES: usize = 4;

pub struct Figure {
    pub name: String,
    pub value: f64,
    pub is_percentage: bool,
}

impl Figure {
    fn of_recipe(metric: &str, name: &str, value: &Value) -> Option<Self> {
        let is_percentage = metric.ends_with("accuracy");
        let value = value.as_f64()? * if is_percentage { 100.0 } else { 1.0 };
        Some(Self { name: name.into(), value, is_percentage })
    }
}

pub fn headlines(subject: &Subject) -> Vec<Figure> {
    let mut metrics =
        subject.progress.validation.as_ref().map(|point| point.data.clone()).unwrap_or_default();
    metrics.extend(subject.progress.latest.clone());
    if subject.fine_tune().is_none() {
        let own = metrics.into_iter().filter(|(name, _)| !["step", "total_steps"].contains(&name.as_str()));
        let figure = |(name, value): (String, Value)| {
            Some(Figure { name, value: value.as_f64()?, is_percentage: false })
        };
        return own.filter_map(figure).take(MOST_HEADLINES).collect();
    }
    if metrics.contains_key("tokens_per_second") {
        metrics.remove("examples_per_second");
    }
    HEADLINES
        .iter()
        .filter_map(|&(metric, name)| Figure::of_recipe(metric, name, metrics.get(metric)?))
        .collect()
}

/// All that an evaluation measured.
pub fn scores(metrics: &Metrics) -> Vec<Figure> {
    let score =
        |(metric, value): (&String, _)| Figure::of_recipe(metric, metric.strip_prefix("full_valid_")?, value);
    metrics.iter().filter_map(score).collect()
}
