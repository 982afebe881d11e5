//! Sorts sketches into buckets of equal width, and makes curves of those.

use std::collections::BTreeMap;

use super::{
    Curve, Fault, Line,
    sketch::{Key, Numbers, Point, Sketch, merge_into},
};

/// An answer has at most so many, the first by name.
const MOST_CURVES: usize = 256;

pub(super) struct Plot {
    from: f64,
    width: f64,
    last_bucket: u32,
    curves: BTreeMap<Key, BTreeMap<u32, Sketch>>,
    pub truncated: bool,
}

impl Plot {
    pub fn new(from: f64, to: f64, buckets: u32) -> Self {
        let width = ((to - from) / f64::from(buckets)).max(f64::MIN_POSITIVE);
        Self { from, width, last_bucket: buckets - 1, curves: BTreeMap::new(), truncated: false }
    }

    /// Whether the sketch can stand for its points at this grain.
    pub fn is_fine_enough(&self, sketch: &Sketch) -> bool {
        sketch.to - sketch.from <= self.width
    }

    pub fn add(&mut self, key: Key, sketch: Sketch) {
        let bucket = ((sketch.from.midpoint(sketch.to) - self.from) / self.width) as u32;
        merge_into(self.curves.entry(key).or_default(), bucket.min(self.last_bucket), sketch);
        if self.curves.len() > MOST_CURVES {
            self.curves.pop_last();
            self.truncated = true;
        }
    }

    pub fn into_curves(self) -> Vec<Curve> {
        self.curves.into_iter().map(|(key, buckets)| curve(key, &buckets)).collect()
    }
}

fn curve(Key { name, node, gpu }: Key, buckets: &BTreeMap<u32, Sketch>) -> Curve {
    let numbers: Vec<Numbers> = buckets.values().filter_map(|sketch| sketch.numbers).collect();
    let by_x = |a: &Point, b: &Point| a.0.total_cmp(&b.0);
    let mut points: Vec<Point> = Vec::new();
    points.extend(numbers.iter().map(|bucket| bucket.first).min_by(by_x));
    points.extend(numbers.iter().flat_map(|bucket| [bucket.low, bucket.high]));
    points.extend(numbers.iter().map(|bucket| bucket.last).max_by(by_x));
    points.sort_by(by_x);
    points.dedup();
    let mut means: Vec<Point> = numbers.iter().map(|bucket| bucket.mean).collect();
    means.sort_by(by_x);
    let count = numbers.iter().map(|bucket| bucket.count).sum();
    let line = |points: Vec<Point>| {
        let (x, y) = points.into_iter().unzip();
        Line { x, y }
    };
    Curve {
        name,
        node,
        gpu,
        count,
        means: (count > points.len() as u64).then(|| line(means)),
        points: line(points),
        not_finite: buckets.values().filter_map(|sketch| sketch.fault).map(|(x, y)| Fault { x, y }).collect(),
    }
}
