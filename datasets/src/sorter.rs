//! Sorts any number of small entries in fixed memory, by spilling sorted runs to a temporary file.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use crate::slice::Slice;

const MEMORY: usize = 8 << 20;

pub struct Sorter<const N: usize> {
    scratch: PathBuf,
    run_length: usize,
    entries: Vec<[u64; N]>,
    spill: Option<File>,
    runs: u64,
}

impl<const N: usize> Sorter<N> {
    pub fn new(scratch: &Path) -> Self {
        Self {
            scratch: scratch.to_owned(),
            run_length: MEMORY / (8 * N),
            entries: Vec::new(),
            spill: None,
            runs: 0,
        }
    }

    pub fn push(&mut self, entry: [u64; N]) -> io::Result<()> {
        self.entries.push(entry);
        if self.entries.len() < self.run_length {
            return Ok(());
        }
        self.entries.sort_unstable();
        let mut out = BufWriter::new(match &self.spill {
            Some(file) => file,
            None => self.spill.insert(tempfile::tempfile_in(&self.scratch)?),
        });
        self.entries.drain(..).flatten().try_for_each(|word| out.write_all(&word.to_le_bytes()))?;
        self.runs += 1;
        out.flush()
    }

    /// Visits the entries in ascending order.
    pub fn drain(mut self, mut visit: impl FnMut([u64; N]) -> io::Result<()>) -> io::Result<()> {
        self.entries.sort_unstable();
        let Some(spill) = self.spill.take() else { return self.entries.into_iter().try_for_each(visit) };
        let spill = Slice::whole(spill)?;
        let (length, run_bytes) = (self.run_length, (self.run_length * 8 * N) as u64);
        let buffer = (MEMORY / self.runs as usize).clamp(512, 64 << 10);
        let mut runs: Vec<Box<dyn Iterator<Item = io::Result<[u64; N]>>>> =
            vec![Box::new(self.entries.into_iter().map(Ok))];
        for run in 0..self.runs {
            let mut reader = BufReader::with_capacity(buffer, spill.part(run * run_bytes, run_bytes));
            runs.push(Box::new((0..length).map(move |_| {
                let mut words = [[0; 8]; N];
                reader.read_exact(words.as_flattened_mut())?;
                Ok(words.map(u64::from_le_bytes))
            })));
        }
        let mut heads = BinaryHeap::new();
        for (index, run) in runs.iter_mut().enumerate() {
            heads.extend(run.next().transpose()?.map(|entry| Reverse((entry, index))));
        }
        while let Some(Reverse((entry, index))) = heads.pop() {
            visit(entry)?;
            heads.extend(runs[index].next().transpose()?.map(|entry| Reverse((entry, index))));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spilled_runs_merge_in_order() {
        for count in [0, 6, 7, 8, 700, 703] {
            let mut entries: Vec<[u64; 2]> = (0..count).map(|n| [n * 7919 % 101, n]).collect();
            let mut sorter = Sorter { run_length: 7, ..Sorter::new(&std::env::temp_dir()) };
            entries.iter().for_each(|&entry| sorter.push(entry).unwrap());
            let mut merged = Vec::new();
            let collect = |entry| {
                merged.push(entry);
                Ok(())
            };
            sorter.drain(collect).unwrap();
            entries.sort();
            assert_eq!(merged, entries);
        }
    }
}
