//! Holding out a validation set, and measuring what two sets share.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::sync::LazyLock;

use memchr::memmem::Finder;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::sorter::Sorter;

const MIN_DISTINCT: u64 = 200;
const MAX_VALIDATION: u64 = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    pub training: u64,
    pub validation: u64,
}

/// A canonical line, in the two parts that make it the record it is.
pub(crate) struct Identity<'a> {
    /// What the model is given: the opening turns, the prompt, the text, or the image's hash.
    pub prompt: &'a [u8],
    pub answer: &'a [u8],
}

impl<'a> Identity<'a> {
    /// Searching the bytes is exact, because every quote inside a JSON string has a backslash before it.
    pub fn of(line: &'a [u8]) -> Self {
        static FINDERS: LazyLock<[Finder; 6]> = LazyLock::new(|| {
            [
                r#"{"role":"user""#,
                r#"{"role":"assistant""#,
                r#","completion":"#,
                r#","label":"#,
                r#","text":"#,
                r#","image_hash":"#,
            ]
            .map(Finder::new)
        });
        let [user, assistant, answers @ .., image_hash] = &*FINDERS;
        let find = |from: usize, key: &Finder| key.find(&line[from..]).map(|at| from + at);
        let end = if line.starts_with(br#"{"messages""#) {
            find(0, user).and_then(|user| {
                // Only a preference pair has a list that opens with an answer.
                let answer = find(user, assistant)?;
                Some(if line[..answer].ends_with(br#"],"chosen":["#) { answer - 12 } else { answer - 1 })
            })
        } else {
            answers.iter().find_map(|key| find(0, key))
        };
        let (prompt, answer) = line.split_at(end.unwrap_or(line.len()));
        match line.starts_with(br#"{"image""#).then(|| find(prompt.len(), image_hash)).flatten() {
            Some(hash) => Self { prompt: &line[hash..], answer: &line[prompt.len()..hash] },
            None => Self { prompt, answer },
        }
    }

    /// The hash of the prompt, and that of the whole.
    pub fn hashes(&self, seed: u64) -> [u64; 2] {
        let prompt = xxh3_64_with_seed(self.prompt, seed);
        [prompt, xxh3_64_with_seed(self.answer, prompt)]
    }

    /// Records with the same label share a stratum, and so do all records without one.
    fn stratum(&self) -> u64 {
        if self.answer.starts_with(br#","label":"#) { xxh3_64(self.answer) } else { 0 }
    }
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

/// Divides canonical records, as `read` wrote them, keeping their order. About a tenth of each label
/// is held out, and about 2,000 records at most. Records that share a prompt stay on one side.
///
/// Gives `None`, having written nothing, under 200 distinct records or when no prompt can be spared.
pub fn hold_out(
    records: &Path,
    seed: u64,
    scratch: &Path,
    training: &mut dyn Write,
    validation: &mut dyn Write,
) -> io::Result<Option<Split>> {
    let mut sorter = Sorter::new(scratch);
    let mut quotas = Quotas::default();
    each_line(records, |line| {
        let identity = Identity::of(line);
        let ([group, whole], stratum) = (identity.hashes(seed), identity.stratum());
        quotas.count(stratum);
        sorter.push([group, stratum, whole])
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
        let [group, _] = Identity::of(line).hashes(seed);
        let (out, count): (&mut dyn Write, _) = match held.contains(&group) {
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
pub fn overlap(training: &Path, validation: &Path, scratch: &Path) -> io::Result<u64> {
    let mut sorter = Sorter::new(scratch);
    for (side, path) in [(0, training), (1, validation)] {
        each_line(path, |line| {
            let [prompt, whole] = Identity::of(line).hashes(0);
            sorter.push([prompt, whole, side])
        })?;
    }
    let (mut shared, mut trained) = (0, None);
    sorter.drain(|[prompt, whole, side]| {
        match side {
            0 => trained = Some((prompt, whole)),
            _ => shared += u64::from(trained == Some((prompt, whole))),
        }
        Ok(())
    })?;
    Ok(shared)
}
