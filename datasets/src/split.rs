//! Holding out a validation set, and measuring what two sets share.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use memchr::memmem;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

use crate::sorter::Sorter;

const MIN_DISTINCT: u64 = 200;
const MAX_VALIDATION: u64 = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    pub training: u64,
    pub validation: u64,
}

/// The part of a canonical line that the model is given: its opening turns, prompt, text or image.
///
/// Searching the bytes is exact, because every quote inside a JSON string has a backslash before it.
pub(crate) fn prompt_of(line: &[u8]) -> &[u8] {
    let end = if line.starts_with(br#"{"messages""#) {
        memmem::find(line, br#"{"role":"user""#).and_then(|user| {
            let rest = &line[user..];
            let answer = memmem::find(rest, br#",{"role":"assistant""#);
            let before = &rest[..answer.unwrap_or(rest.len())];
            Some(user + memmem::find(before, br#"],"chosen":"#).or(answer)?)
        })
    } else {
        [&br#","completion":"#[..], br#","label":"#, br#","text":"#]
            .iter()
            .find_map(|key| memmem::find(line, key))
    };
    &line[..end.unwrap_or(line.len())]
}

/// Records with the same label share a stratum, and so do all records without one.
fn stratum_of(line: &[u8]) -> u64 {
    let answer = &line[prompt_of(line).len()..];
    if answer.starts_with(br#","label":"#) { xxh3_64(answer) } else { 0 }
}

fn each_line(path: &Path, mut visit: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut reader = BufReader::with_capacity(256 << 10, File::open(path)?);
    let mut line = Vec::new();
    while reader.read_until(b'\n', &mut line)? > 0 {
        if !line.trim_ascii().is_empty() {
            visit(line.trim_ascii())?;
        }
        line.clear();
    }
    Ok(())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Divides canonical records, as `read` wrote them, keeping their order. About a tenth of each label
/// is held out, and about 2,000 records at most. Records that share a prompt stay on one side.
///
/// Gives `None`, having written nothing, under 200 distinct records or when no prompt can be spared.
/// Temporary files go beside `records`.
pub fn hold_out(
    records: &Path,
    seed: u64,
    training: &mut dyn Write,
    validation: &mut dyn Write,
) -> io::Result<Option<Split>> {
    let group_of = |line: &[u8]| xxh3_64_with_seed(prompt_of(line), seed);
    let mut sorter = Sorter::new(folder_of(records));
    let mut quotas = Quotas::default();
    each_line(records, |line| {
        let stratum = stratum_of(line);
        quotas.count(stratum);
        sorter.push([group_of(line), stratum, xxh3_64(line)])
    })?;

    // Sorting by the seeded hash both gathers each group and shuffles the groups.
    let (mut distinct, mut size, mut mixed) = (0, 0, false);
    let mut previous: Option<[u64; 3]> = None;
    sorter.drain(|entry| {
        match previous {
            Some([group, stratum, _]) if group == entry[0] => mixed |= stratum != entry[1],
            Some([group, stratum, _]) => {
                quotas.offer(group, stratum, size, mixed);
                (size, mixed) = (0, false);
            }
            None => {}
        }
        size += 1;
        distinct += u64::from(previous.replace(entry) != Some(entry));
        Ok(())
    })?;
    if let Some([group, stratum, _]) = previous {
        quotas.offer(group, stratum, size, mixed);
    }
    let held = quotas.into_held();
    if distinct < MIN_DISTINCT || held.is_empty() {
        return Ok(None);
    }

    let mut split = Split { training: 0, validation: 0 };
    each_line(records, |line| {
        let (out, count): (&mut dyn Write, _) = match held.contains(&group_of(line)) {
            true => (validation, &mut split.validation),
            false => (training, &mut split.training),
        };
        *count += 1;
        out.write_all(line)?;
        out.write_all(b"\n")
    })?;
    Ok(Some(split))
}

#[derive(Default)]
struct Stratum {
    records: u64,
    held: u64,
    /// The smallest group that was over the quota, as its size and its hash.
    spare: Option<(u64, u64)>,
}

#[derive(Default)]
struct Quotas {
    records: u64,
    strata: HashMap<u64, Stratum>,
    held: HashSet<u64>,
}

impl Quotas {
    fn count(&mut self, stratum: u64) {
        self.records += 1;
        self.strata.entry(stratum).or_default().records += 1;
    }

    /// A group with several labels stays in training, lest it take a label's only record with it.
    fn offer(&mut self, group: u64, stratum: u64, size: u64, mixed: bool) {
        let share = (MAX_VALIDATION as f64 / self.records as f64).min(0.1);
        let stratum = self.strata.entry(stratum).or_default();
        if mixed || stratum.records < 5 || size * 2 > stratum.records {
            return;
        }
        if stratum.held + size <= (stratum.records as f64 * share).round() as u64 {
            stratum.held += size;
            self.held.insert(group);
        } else if stratum.spare.is_none_or(|(smallest, _)| size < smallest) {
            stratum.spare = Some((size, group));
        }
    }

    fn into_held(mut self) -> HashSet<u64> {
        let unrepresented = self.strata.values().filter(|stratum| stratum.held == 0);
        self.held.extend(unrepresented.filter_map(|stratum| Some(stratum.spare?.1)));
        self.held
    }
}

/// How many of the canonical records in `validation` are also in `training`.
/// Temporary files go beside `training`.
pub fn overlap(training: &Path, validation: &Path) -> io::Result<u64> {
    let mut sorter = Sorter::new(folder_of(training));
    for (side, path) in [(0, training), (1, validation)] {
        each_line(path, |line| {
            let hash = xxh3_128(line);
            sorter.push([(hash >> 64) as u64, hash as u64, side])
        })?;
    }
    let (mut shared, mut trained) = (0, None);
    sorter.drain(|[high, low, side]| {
        match side {
            0 => trained = Some((high, low)),
            _ => shared += u64::from(trained == Some((high, low))),
        }
        Ok(())
    })?;
    Ok(shared)
}
