//! What is worth drawing of a run of points. Sketches merge in any order, and no extreme is lost by it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::{jobs::journal::Kind, wire::Timestamp};

/// JSON has no numbers for these.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub enum NotFinite {
    #[serde(rename = "NaN")]
    Nan,
    Infinity,
    #[serde(rename = "-Infinity")]
    NegativeInfinity,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Key {
    pub name: String,
    pub node: Option<i32>,
    pub gpu: Option<i64>,
}

/// An x and a y.
pub(super) type Point = (f64, f64);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Numbers {
    pub count: u64,
    pub mean: Point,
    pub first: Point,
    pub last: Point,
    pub low: Point,
    pub high: Point,
}

impl Numbers {
    fn merge(self, other: Self) -> Self {
        let count = self.count + other.count;
        // Not by sums, which a diverging loss can overflow.
        let share = other.count as f64 / count as f64;
        let mix = |ours: f64, theirs: f64| (ours * (1.0 - share) + theirs * share).clamp(f64::MIN, f64::MAX);
        Self {
            count,
            mean: (mix(self.mean.0, other.mean.0), mix(self.mean.1, other.mean.1)),
            first: if other.first.0 < self.first.0 { other.first } else { self.first },
            last: if other.last.0 >= self.last.0 { other.last } else { self.last },
            low: if other.low.1 < self.low.1 { other.low } else { self.low },
            high: if other.high.1 > self.high.1 { other.high } else { self.high },
        }
    }
}

/// The stored form. Fields may be added only with a default.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Sketch {
    pub from: f64,
    pub to: f64,
    pub numbers: Option<Numbers>,
    /// The first value that was not finite.
    pub fault: Option<(f64, NotFinite)>,
}

impl Sketch {
    fn of(x: f64, value: &Value) -> Option<Self> {
        let at =
            |y| Numbers { count: 1, mean: (x, y), first: (x, y), last: (x, y), low: (x, y), high: (x, y) };
        let (numbers, fault) = match value {
            Value::Number(y) => (Some(at(y.as_f64()?)), None),
            Value::String(_) => (None, Some((x, NotFinite::deserialize(value).ok()?))),
            _ => return None,
        };
        Some(Self { from: x, to: x, numbers, fault })
    }

    pub fn merge(&mut self, other: &Self) {
        (self.from, self.to) = (self.from.min(other.from), self.to.max(other.to));
        self.numbers = self.numbers.into_iter().chain(other.numbers).reduce(Numbers::merge);
        self.fault = self.fault.into_iter().chain(other.fault).min_by(|a, b| a.0.total_cmp(&b.0));
    }
}

pub(super) fn merge_into<K: Ord>(sketches: &mut BTreeMap<K, Sketch>, key: K, sketch: Sketch) {
    sketches.entry(key).and_modify(|held| held.merge(&sketch)).or_insert(sketch);
}

/// The curves that one entry of the journal adds to, or a span of entries.
pub(crate) struct Piece {
    pub(super) kind: Kind,
    /// The number of its first entry.
    pub(super) start: i64,
    pub(super) curves: Vec<(Key, Sketch)>,
}

impl Piece {
    pub(crate) fn of_entry(
        number: i64,
        kind: Kind,
        step: Option<i64>,
        time: Timestamp,
        node: Option<i32>,
        data: &Value,
    ) -> Self {
        let x = step.map_or_else(|| time.seconds(), |step| step as f64);
        let gpus = data["gpus"].as_array().filter(|_| kind == Kind::Telemetry).into_iter().flatten();
        let gpus = gpus.filter_map(|gpu| Some((Some(gpu["index"].as_i64()?), gpu)));
        let mut curves = Vec::new();
        for (gpu, values) in [(None, data)].into_iter().chain(gpus) {
            let values = values.as_object().into_iter().flatten();
            for (name, value) in values.filter(|(name, _)| gpu.is_none() || *name != "index") {
                curves.extend(
                    Sketch::of(x, value).map(|sketch| (Key { name: name.clone(), node, gpu }, sketch)),
                );
            }
        }
        Self { kind, start: number, curves }
    }
}
