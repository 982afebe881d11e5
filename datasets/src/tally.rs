//! The report's figures over all canonical records, in bounded memory.

use std::collections::{BinaryHeap, HashMap};
use std::io;
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use crate::fault::{Stop, flaw, quoted};
use crate::layouts::Facts;
use crate::report::{LISTED_PER_CODE, Place, shorten};
use crate::sorter::Sorter;
use crate::split::Identity;
use crate::{LabelCount, Layout, Lengths, Report, Severity};

const MAX_CLASSES: usize = 100_000;
const LISTED_LABELS: usize = 1000;
/// Lengths are counted in buckets that keep this many leading bits.
const LENGTH_BITS: u32 = 6;

pub struct Tally {
    /// For each record: the hash of its prompt, that of the whole, its number, and its line or 0.
    hashes: Sorter<4>,
    lengths: Histogram,
    labels: HashMap<String, u64>,
    last_label: String,
    label_changes: u64,
    with_system: u64,
    first_without_system: Option<Place>,
}

impl Tally {
    pub fn new(scratch: &Path) -> Self {
        Self {
            hashes: Sorter::new(scratch),
            lengths: Histogram::default(),
            labels: HashMap::new(),
            last_label: String::new(),
            label_changes: 0,
            with_system: 0,
            first_without_system: None,
        }
    }

    pub fn add(&mut self, line: &str, facts: &Facts, place: &Place) -> Result<(), Stop> {
        let [prompt_hash, record_hash] = Identity::of(line.as_bytes()).hashes(0);
        let line_number = place.line.filter(|_| place.file.is_none());
        let entry = [prompt_hash, record_hash, place.record.unwrap_or(0), line_number.unwrap_or(0)];
        self.hashes.push(entry).map_err(Stop::Io)?;
        if facts.chars > 0 {
            self.lengths.add(facts.chars);
        }
        self.with_system += u64::from(facts.has_system);
        if !facts.has_system && self.first_without_system.is_none() {
            self.first_without_system = Some(place.clone());
        }
        facts.label.as_ref().map_or(Ok(()), |label| self.add_label(label))
    }

    fn add_label(&mut self, label: &String) -> Result<(), Stop> {
        if *label != self.last_label {
            self.last_label.clone_from(label);
            self.label_changes += 1;
        }
        if let Some(count) = self.labels.get_mut(label) {
            *count += 1;
        } else if self.labels.len() < MAX_CLASSES {
            self.labels.insert(label.clone(), 1);
        } else {
            let message = format!(
                "There are over {MAX_CLASSES} different labels. Map `label` to the column of classes."
            );
            return Err(Stop::refuse("too_many_labels", message));
        }
        Ok(())
    }

    pub fn finish(self, report: &mut Report) -> io::Result<()> {
        let records = report.usable_records();
        report.lengths = self.lengths.summary();
        if let Some(place) = self.first_without_system.filter(|_| self.with_system * 2 > records) {
            let others = self.with_system;
            let message = format!(
                "This record has no system turn, though {others} of {records} do. Add one if it was lost."
            );
            report.note(Severity::Warning, &place, flaw("no_system_turn", message));
        }
        if report.undesirable_records > 0 && report.layout == Some(Layout::Preference) {
            let (ties, all) = (report.undesirable_records, report.records);
            let message =
                format!("In {ties} of {all} pairs neither answer wins, so they are left out of training.");
            report.warn("tied_pairs", message);
        } else if report.undesirable_records > 0 {
            let message = format!(
                "{} of {} records are marked as answers to avoid, and are left out of training. If the mark \
                 means something else, map `desirable` to \"\".",
                report.undesirable_records, report.records
            );
            report.warn("undesirable_answers", message);
        }
        report_labels(self.labels, self.label_changes, report);
        report_repeats(self.hashes, report)
    }
}

fn report_labels(labels: HashMap<String, u64>, changes: u64, report: &mut Report) {
    let mut labels: Vec<(String, u64)> = labels.into_iter().collect();
    labels.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    let (Some((commonest, most)), Some((rarest, fewest))) = (labels.first(), labels.last()) else { return };
    let (commonest, rarest, records) = (quoted(commonest), quoted(rarest), report.usable_records());
    report.classes = labels.len() as u64;
    if report.classes == 1 {
        report.warn(
            "one_label",
            format!("Every record has the label {commonest}. A classifier needs two or more."),
        );
    } else if records >= 20 && report.classes * 2 > records {
        let message =
            "Most labels occur only once. Check that the label column holds classes, not ids or scores.";
        report.warn("rare_labels", message);
    } else if *most >= fewest * 10 {
        let message = format!(
            "{commonest} has {most} records and {rarest} only {fewest}. Add records of the rare labels."
        );
        report.warn("unbalanced_labels", message);
    }
    if report.layout == Some(Layout::LabelledText)
        && records >= 200
        && changes == report.classes
        && changes > 1
    {
        let message = "The records are grouped by label, so a validation set cut from the end would \
            miss most labels. Use the automatic hold-out, or shuffle before you split.";
        report.warn("grouped_by_label", message);
    }
    let mut spellings = HashMap::new();
    for (label, _) in &labels {
        let other = *spellings.entry(xxh3_64(label.to_lowercase().as_bytes())).or_insert(label);
        if other != label {
            let (other, label) = (quoted(other), quoted(label));
            let message =
                format!("{other} and {label} count as two labels. Spell them alike if they are one.");
            report.warn("similar_labels", message);
        }
    }
    let listed = labels.iter().take(LISTED_LABELS);
    report.labels =
        listed.map(|(label, records)| LabelCount { label: shorten(label, 256), records: *records }).collect();
}

fn report_repeats(hashes: Sorter<4>, report: &mut Report) -> io::Result<()> {
    let mut earliest = BinaryHeap::new();
    let mut original: Option<[u64; 3]> = None;
    hashes.drain(|[prompt, whole, record, line]| {
        match original {
            Some([p, w, first]) if (p, w) == (prompt, whole) => {
                report.duplicates += 1;
                earliest.push((record, line, first));
                if earliest.len() as u64 > LISTED_PER_CODE {
                    earliest.pop();
                }
            }
            _ => {
                report.distinct_prompts += u64::from(original.is_none_or(|[p, ..]| p != prompt));
                original = Some([prompt, whole, record]);
            }
        }
        Ok(())
    })?;
    for (record, line, first) in earliest.into_sorted_vec() {
        let place = Place { record: Some(record), line: (line > 0).then_some(line), file: None };
        let message = format!("This record repeats record {first}. Remove it unless it should count twice.");
        report.note(Severity::Warning, &place, flaw("duplicate", message));
    }
    if let Some(count) = report.problem_counts.get_mut("duplicate") {
        *count = report.duplicates;
    }
    let (records, prompts) = (report.usable_records(), report.distinct_prompts);
    match records - report.duplicates - prompts {
        0 => {}
        conflicts if report.classes > 0 => {
            let message = format!(
                "{conflicts} records repeat another's input under a different label. Keep one label for each."
            );
            report.warn("conflicting_labels", message);
        }
        _ => {
            let message = format!(
                "{records} records share {prompts} prompts, so a random split would leak. The automatic \
                 hold-out keeps each prompt on one side; do the same in a validation file of your own."
            );
            report.warn("repeated_prompts", message);
        }
    }
    Ok(())
}

#[derive(Default)]
struct Histogram {
    /// By the number of bits dropped from a length, and then by those kept.
    buckets: Vec<u64>,
    range: Option<(u64, u64)>,
    total: u64,
}

impl Histogram {
    fn add(&mut self, length: u64) {
        let dropped = (u64::BITS - length.leading_zeros()).saturating_sub(LENGTH_BITS);
        let bucket = (dropped as usize) << LENGTH_BITS | (length >> dropped) as usize;
        if bucket >= self.buckets.len() {
            self.buckets.resize(bucket + 1, 0);
        }
        self.buckets[bucket] += 1;
        let (min, max) = self.range.unwrap_or((length, length));
        self.range = Some((min.min(length), max.max(length)));
        self.total += length;
    }

    fn summary(&self) -> Option<Lengths> {
        let (min, max) = self.range?;
        let count: u64 = self.buckets.iter().sum();
        let percentile = |percent: u64| {
            let mut seen = 0;
            let reached = self.buckets.iter().position(|records| {
                seen += records;
                seen * 100 >= count * percent
            });
            reached.map_or(max, |bucket| {
                min.max((bucket as u64 % (1 << LENGTH_BITS)) << (bucket >> LENGTH_BITS))
            })
        };
        Some(Lengths {
            min,
            median: percentile(50),
            p90: percentile(90),
            p99: percentile(99),
            max,
            total: self.total,
        })
    }
}
