//! The images of an archive, and finding the one that a table's row names.

use std::collections::HashSet;

use unicode_normalization::UnicodeNormalization;
use xxhash_rust::xxh3::xxh3_64;

use crate::fault::{Flaw, flaw, quoted};
use crate::image::{Picture, has_image_extension};

#[derive(Default)]
pub struct Gallery {
    /// In order of place.
    pub pictures: Vec<Picture>,
    /// For each picture, whether it is in the part of the archive that is being read.
    chosen: Vec<bool>,
    /// For each picture, whether some record names it.
    used: Vec<bool>,
    /// The hash of each folded stem, with its picture's index; sorted.
    stems: Vec<(u64, usize)>,
    /// The folded names of the folders that hold images.
    folders: HashSet<String>,
}

pub fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

pub fn name_of(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

pub fn without_extension(path: &str) -> &str {
    path.rsplit_once('.').filter(|(_, extension)| !extension.contains('/')).map_or(path, |(stem, _)| stem)
}

/// A path with forward slashes and no dots for folders. `None` if it leads out of its root.
pub fn enclosed(path: &str) -> Option<String> {
    if matches!(path.as_bytes(), [b'/' | b'\\', ..] | [_, b':', b'/' | b'\\', ..]) || path.contains('\0') {
        return None;
    }
    let mut parts = Vec::new();
    for part in path.split(['/', '\\']) {
        match part {
            "" | "." => {}
            ".." => parts.truncate(parts.len().checked_sub(1)?),
            _ => parts.push(part),
        }
    }
    Some(parts.join("/"))
}

fn bare(path: &str) -> &str {
    if has_image_extension(path) { without_extension(path) } else { path }
}

/// macOS writes an accent apart from its letter, where a table has the two as one character.
fn folded(name: &str) -> String {
    if name.is_ascii() { name.to_ascii_lowercase() } else { name.to_lowercase().nfc().collect() }
}

fn parent_name(path: &str) -> String {
    folded(name_of(folder_of(path)))
}

fn stem_hash(path: &str) -> u64 {
    xxh3_64(folded(name_of(bare(path))).as_bytes())
}

/// How many of their last parts two paths share.
fn shared_ending(a: &str, b: &str) -> usize {
    a.rsplit('/').zip(b.rsplit('/')).take_while(|(a, b)| folded(a) == folded(b)).count()
}

impl Gallery {
    pub fn new(pictures: Vec<Picture>, chosen: Vec<bool>) -> Self {
        let mut stems: Vec<_> = pictures.iter().map(|picture| stem_hash(&picture.place)).zip(0..).collect();
        stems.sort_unstable();
        // Collecting would reserve room for a folder for every picture.
        let mut folders = HashSet::new();
        for picture in &pictures {
            folders.insert(parent_name(&picture.place));
        }
        Self { used: vec![false; pictures.len()], pictures, chosen, stems, folders }
    }

    pub fn chosen(&self) -> impl Iterator<Item = &Picture> {
        self.pictures.iter().zip(&self.chosen).filter_map(|(picture, chosen)| chosen.then_some(picture))
    }

    pub fn unused(&self) -> impl Iterator<Item = &Picture> {
        (0..self.pictures.len()).filter(|&at| self.chosen[at] && !self.used[at]).map(|at| &self.pictures[at])
    }

    fn with_stem_of(&self, name: &str) -> impl Iterator<Item = usize> {
        let hash = stem_hash(name);
        let from = self.stems.partition_point(|(stem, _)| *stem < hash);
        self.stems[from..].iter().take_while(move |(stem, _)| *stem == hash).map(|(_, index)| *index)
    }

    pub fn may_hold(&self, name: &str) -> bool {
        !self.stems.is_empty() && self.with_stem_of(name.trim()).next().is_some()
    }

    /// The image that `table` calls `name`, or `None` if that is outside the part being read.
    pub fn find(&mut self, table: &str, name: &str) -> Result<Option<Picture>, Flaw> {
        let exact = |path: String| self.pictures.binary_search_by(|picture| (*picture.place).cmp(&path)).ok();
        let beside_table = enclosed(&format!("./{}/{name}", folder_of(table)));
        let index = match beside_table.and_then(exact).or_else(|| enclosed(name).and_then(exact)) {
            Some(index) => index,
            None => self.closest(&name.replace('\\', "/"))?,
        };
        self.used[index] = true;
        Ok(self.chosen[index].then(|| self.pictures[index].clone()))
    }

    /// Tables often give a path from the author's machine, or a name without folder or extension.
    fn closest(&self, name: &str) -> Result<usize, Flaw> {
        // Where the archive has a folder `dog`, a missing `dog/1.jpg` must not become `cat/1.jpg`.
        let needed = if name.contains('/') && self.folders.contains(&parent_name(name)) { 2 } else { 1 };
        let mut matches = Vec::new();
        for index in self.with_stem_of(name) {
            let place = &*self.pictures[index].place;
            let place = if has_image_extension(name) { place } else { bare(place) };
            let shared = shared_ending(place, name);
            if shared >= needed {
                matches.push((shared, self.chosen[index], index));
            }
        }
        matches.sort_unstable();
        let name = quoted(name);
        match matches[..] {
            [.., (a, a_chosen, _), (b, b_chosen, _)] if (a, a_chosen) == (b, b_chosen) => Err(flaw(
                "ambiguous_image",
                format!("Several images are called {name}. Give the folder too."),
            )),
            [.., (_, _, index)] => Ok(index),
            [] if self.pictures.is_empty() => Err(flaw(
                "missing_image",
                format!(
                    "The image {name} is missing. Upload this file and its images together, as one zip \
                     or tar."
                ),
            )),
            [] => Err(flaw(
                "missing_image",
                format!("The image {name} is not in the archive. Add it or correct the name."),
            )),
        }
    }
}
