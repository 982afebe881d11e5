//! Which part of an archive is read. Training and test data are never merged unless the user says so.

use std::collections::{BTreeMap, BTreeSet};

use crate::fault::{Stop, listed, quoted};
use crate::intake::Intake;
use crate::question::Question;
use crate::splits::{ALL, TRAIN, split_called, split_named, words};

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
        let is_split = splits.iter().flatten().collect::<BTreeSet<_>>().len() > 1;
        let agree = !(all_must_agree && splits.contains(&None));
        ((is_split && agree) || has_plain_splits(paths, level, &splits)).then_some(splits)
    })
}

/// Names that differ only in their split, as `seg_train` and `seg_test` do, are splits whatever lies
/// beside them. So is one that is just `test` or `validation`, beside anything else.
fn has_plain_splits(paths: &[&str], level: usize, splits: &[Option<&'static str>]) -> bool {
    let names =
        paths.iter().zip(splits).filter_map(|(path, split)| Some((path.split('/').nth(level)?, (*split)?)));
    let (mut seen, are_mixed) = (BTreeMap::new(), splits.iter().any(|split| *split != splits[0]));
    names.collect::<BTreeSet<_>>().into_iter().any(|(name, split)| {
        let stem = name.split('.').next().unwrap_or_default();
        let rest: Vec<&str> = words(stem).filter(|word| split_called(word).is_none()).collect();
        let is_held_out = rest.is_empty() && split != TRAIN && are_mixed;
        is_held_out || *seen.entry(rest).or_insert(split) != split
    })
}

/// Which of the paths to read. `None` if the mapping's `folder` matches none of them.
///
/// `are_folders` says that the paths are those of images' folders, which may be named for classes.
pub fn choose(paths: &[&str], are_folders: bool, intake: &mut Intake) -> Result<Option<Vec<bool>>, Stop> {
    let splits = splits(paths, are_folders);
    let of_split = |wanted| splits.iter().flatten().map(|split| *split == Some(wanted)).collect::<Vec<_>>();
    let chosen = match intake.mapping.part() {
        Some(ALL) => vec![true; paths.len()],
        Some(folder) => {
            let inside = format!("/{folder}/");
            let within: Vec<bool> = paths.iter().map(|path| format!("/{path}/").contains(&inside)).collect();
            match split_called(folder) {
                Some(split) if !within.contains(&true) => of_split(split),
                _ => within,
            }
        }
        None => {
            let Some(splits) = &splits else { return Ok(Some(vec![true; paths.len()])) };
            let names: BTreeSet<&str> = splits.iter().flatten().copied().collect();
            let remedy = "with `folder` in a mapping, or all of it with \"*\"";
            if !names.contains(TRAIN) {
                let question = Question::new(format!(
                    "The archive has the splits {}, and none for training. Choose one of them, or of {}, {remedy}.",
                    listed(&names),
                    listed(paths.iter().collect::<BTreeSet<_>>())
                ));
                let others = paths.iter().zip(splits).filter(|(_, split)| split.is_none());
                let others: BTreeSet<&str> = others.map(|(path, _)| *path).collect();
                return Err(Stop::Ask(question.folders(others).folders(names).folders([ALL])));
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
    let found = chosen.contains(&true);
    intake.found_folder |= found;
    Ok(found.then_some(chosen))
}

/// A `folder` that matches no path is a mistake, unless it is a split that the rows may name.
pub fn allow_no_match<'a>(paths: impl Iterator<Item = &'a str>, intake: &Intake) -> Result<(), Stop> {
    if intake.mapping.part().and_then(split_called).is_some() {
        return Ok(());
    }
    let paths: BTreeSet<_> = paths.collect();
    let question = Question::new(format!(
        "The mapping's `folder` matches nothing in the archive, which holds {}. Choose one of those.",
        listed(&paths)
    ));
    Err(Stop::Ask(question.folders(paths)))
}
