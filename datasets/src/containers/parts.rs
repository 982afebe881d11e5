//! Which part of an archive is read. Training and test data are never merged unless the user says so.

use std::collections::BTreeSet;

use crate::fault::{Stop, listed, quoted};
use crate::intake::Intake;
use crate::value::is_one_of;

pub const TRAIN: &str = "train";
const SPLITS: [(&str, &str); 3] = [
    (TRAIN, "train training"),
    ("validation", "validation val valid dev eval evaluation"),
    ("test", "test testing"),
];

/// The split that a name such as `train-00001.parquet` or `seg_test` belongs to.
pub fn split_named(name: &str) -> Option<&'static str> {
    let has = |words: &str| name.split(|c: char| !c.is_alphabetic()).any(|word| is_one_of(word, words));
    let mut found = SPLITS.iter().filter(|(_, words)| has(words)).map(|(split, _)| *split);
    found.next().filter(|_| found.next().is_none())
}

/// For each path, its split at the first depth where the paths fall into several.
///
/// With `all_must_agree`, that takes a split for every path: among classes, `train` may be a vehicle.
fn splits(paths: &[&str], all_must_agree: bool) -> Option<Vec<Option<&'static str>>> {
    let depth = paths.iter().map(|path| path.split('/').count()).max()?;
    (0..depth).find_map(|level| {
        let mut last = ("", None);
        let splits: Vec<_> = (paths.iter().map(|path| path.split('/').nth(level).unwrap_or_default()))
            .map(|name| {
                if name != last.0 {
                    last = (name, split_named(name));
                }
                last.1
            })
            .collect();
        let unsplit = splits.iter().filter(|split| split.is_none()).count();
        let is_split = splits.iter().flatten().collect::<BTreeSet<_>>().len() > 1;
        (is_split && !(all_must_agree && unsplit > 0 && !both_plain(paths, level))).then_some(splits)
    })
}

/// Folders called just `train` and `test` are splits whatever lies beside them.
fn both_plain(paths: &[&str], level: usize) -> bool {
    let names: BTreeSet<&str> = paths.iter().filter_map(|path| path.split('/').nth(level)).collect();
    names.iter().filter(|name| SPLITS.iter().any(|(_, words)| is_one_of(name, words))).count() > 1
}

/// Which of the paths to read. `None` if the mapping's `folder` matches none of them.
///
/// `are_folders` says that the paths are those of images' folders, which may be named for classes.
pub fn choose(paths: &[&str], are_folders: bool, intake: &mut Intake) -> Result<Option<Vec<bool>>, Stop> {
    let splits = splits(paths, are_folders);
    let of_split = |wanted| splits.iter().flatten().map(|split| *split == Some(wanted)).collect::<Vec<_>>();
    let chosen = match intake.mapping.folder.as_deref().map(|folder| folder.trim_matches('/')) {
        Some("*") => vec![true; paths.len()],
        Some(folder) => {
            let (inside, is_split) =
                (format!("/{folder}/"), SPLITS.iter().find(|(_, words)| is_one_of(folder, words)));
            let within: Vec<bool> = paths.iter().map(|path| format!("/{path}/").contains(&inside)).collect();
            match is_split {
                Some((split, _)) if !within.contains(&true) => of_split(split),
                _ => within,
            }
        }
        None => {
            let Some(splits) = &splits else { return Ok(Some(vec![true; paths.len()])) };
            let names: BTreeSet<&str> = splits.iter().flatten().copied().collect();
            let remedy = "with `folder` in a mapping, or all of it with \"*\"";
            if !names.contains(TRAIN) {
                return Err(Stop::Ask(format!(
                    "The archive has the splits {}. Choose one {remedy}.",
                    listed(names)
                )));
            }
            if !intake.report.problem_counts.contains_key("partly_read") {
                let (all, read) = (listed(names), quoted(TRAIN));
                intake.warn(
                    None,
                    "partly_read",
                    format!("Of the archive's splits {all}, only {read} was read. Choose another {remedy}."),
                );
            }
            of_split(TRAIN)
        }
    };
    Ok(chosen.contains(&true).then_some(chosen))
}
