//! Labels that are written in images' paths.

use std::collections::HashSet;
use std::fmt;

use crate::fault::{Flaw, flaw, quoted};
use crate::gallery::{folder_of, name_of, without_extension};
use crate::splits::split_named;
use crate::value::is_one_of;

/// Names that say what a thing is stored as, not what it shows.
const NOT_CLASSES: &str = "images image img imgs jpegimages masks mask annotations trimaps labels data \
    photos photo \
    pic dsc dscn dscf pxl frame screenshot scan file sample";

pub enum Pattern<'a> {
    /// Matched against the end of the path, with or without its extension. `*` stops at a slash.
    Written(&'a str),
    /// The folder that is this many above the image's own.
    Folder(usize),
    /// The name up to its closing number, as in `Bengal_12.jpg` and `cat.0.jpg`.
    Numbered,
}

impl fmt::Display for Pattern<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Written(pattern) => f.write_str(pattern),
            Self::Folder(above) => write!(f, "{{label}}{}", "/*".repeat(above + 1)),
            Self::Numbered => f.write_str("{label}_*"),
        }
    }
}

/// The pattern that sorts the images into classes, if one plainly does.
pub fn label_pattern(paths: &[&str]) -> Option<Pattern<'static>> {
    [Pattern::Folder(0), Pattern::Folder(1), Pattern::Numbered].into_iter().find(|pattern| {
        let root = pattern.root(paths);
        let labels = paths.iter().filter_map(|path| pattern.label(&path[root..]));
        let (mut labelled, mut classes) = (0, HashSet::new());
        for label in labels {
            labelled += 1;
            classes.insert(label);
        }
        let likely: Vec<_> = classes.iter().filter(|class| !is_one_of(class, NOT_CLASSES)).collect();
        let is_plain = match pattern {
            Pattern::Numbered => labelled * 10 >= paths.len() * 9 && labelled > classes.len(),
            _ => labelled * 2 > paths.len(),
        };
        is_plain && likely.len() >= 2 && !likely.iter().all(|class| split_named(class).is_some())
    })
}

impl Pattern<'_> {
    /// The length of the start that all the paths share and that holds no label.
    pub fn root(&self, paths: &[&str]) -> usize {
        let (Self::Folder(_), Some(first), Some(last)) = (self, paths.first(), paths.last()) else {
            return 0;
        };
        // The paths are sorted, so what the first and last share, all do.
        let shared = first.bytes().zip(last.bytes()).take_while(|(a, b)| a == b).count();
        memchr::memrchr(b'/', &first.as_bytes()[..shared]).map_or(0, |slash| slash + 1)
    }

    pub fn require_label<'p>(&self, path: &'p str, root: usize) -> Result<&'p str, Flaw> {
        self.label(&path[root..]).ok_or_else(|| {
            let (path, pattern) = (quoted(path), quoted(&self.to_string()));
            flaw(
                "missing_field",
                format!("{path} has no label by the pattern {pattern}. Move, rename or remove it."),
            )
        })
    }

    pub fn label<'p>(&self, path: &'p str) -> Option<&'p str> {
        match self {
            Self::Folder(above) => folder_of(path).rsplit('/').nth(*above),
            Self::Numbered => {
                let stem = without_extension(name_of(path));
                let before = stem.trim_end_matches(')').trim_end_matches(|c: char| c.is_ascii_digit());
                let label = before.trim_end_matches(['_', '-', '.', ' ', '(']);
                let is_hash = label.len() >= 8 && label.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
                Some(label).filter(|_| before != stem && label.starts_with(char::is_alphabetic) && !is_hash)
            }
            Self::Written(pattern) => {
                let slashes = pattern.matches('/').count();
                let start = path.rmatch_indices('/').nth(slashes).map_or(0, |(slash, _)| slash + 1);
                let (before, after) = pattern.split_once("{label}")?;
                [without_extension(&path[start..]), &path[start..]]
                    .into_iter()
                    .find_map(|name| capture(before, after, name))
            }
        }
        .filter(|label| !label.is_empty())
    }
}

/// The longest label, from the earliest start, that lets the rest of `name` match.
fn capture<'p>(before: &str, after: &str, name: &'p str) -> Option<&'p str> {
    let cuts = || (0..=name.len()).filter(|&at| name.is_char_boundary(at));
    let ends: Vec<usize> = cuts().filter(|&end| matches(after, &name[end..])).collect();
    cuts().filter(|&start| matches(before, &name[..start])).find_map(|start| {
        let limit = name[start..].find('/').map_or(name.len(), |slash| start + slash);
        ends.iter().rfind(|&&end| start < end && end <= limit).map(|&end| &name[start..end])
    })
}

fn matches(pattern: &str, text: &str) -> bool {
    let part_matches = |(pattern, text): (&str, &str)| {
        let Some((head, rest)) = pattern.split_once('*') else { return pattern == text };
        let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
        let inner = text.strip_prefix(head).and_then(|text| text.strip_suffix(tail));
        inner
            .and_then(|inner| {
                middle.split('*').try_fold(inner, |rest, piece| Some(rest.split_once(piece)?.1))
            })
            .is_some()
    };
    pattern.matches('/').count() == text.matches('/').count()
        && pattern.split('/').zip(text.split('/')).all(part_matches)
}
