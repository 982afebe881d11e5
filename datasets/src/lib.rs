//! Bytes in, canonical records and a report out. Synchronous, with no network and no database.
//!
//! `containers` turns bytes into loosely shaped records, `layouts` works out what they mean and writes
//! their canonical form, and `intake` joins the two and keeps the report.

mod album;
mod containers;
mod fault;
mod gallery;
mod image;
mod intake;
mod json;
mod layouts;
mod options;
mod question;
mod report;
mod slice;
mod sorter;
mod split;
mod splits;
mod tally;
mod value;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

pub use album::index as picture_index;
pub use layouts::{Shape, shapes};
pub use options::{Format, Limits, Mapping, Mistake, Options};
pub use question::Answer;
pub use report::{ColumnSample, LabelCount, Layout, Lengths, Problem, Report, Severity};
pub use split::{Split, hold_out, overlap};

use crate::album::Album;
use crate::fault::Stop;
use crate::intake::Intake;
use crate::slice::Slice;
use crate::splits::{ALL, RowFilter};

/// Reads a user's file and writes its usable records to `records` as canonical JSONL.
///
/// Anything wrong with the file is in the report; an error is a fault of our own disks. When the
/// report has a [refusal](Report::refusal), what was written may be only a part of the file.
pub fn read(source: &Path, options: &Options, records: &mut dyn Write) -> io::Result<Report> {
    read_into(source, options, records, &Album::default())
}

/// Also writes the file's pictures to `pictures`, as a tar archive in which each is named by its `image_hash`.
/// A [`picture_index`] follows the archive's end.
pub fn read_with_pictures(
    source: &Path,
    options: &Options,
    records: &mut dyn Write,
    pictures: File,
) -> io::Result<Report> {
    let album = Album::new(pictures);
    let report = read_into(source, options, records, &album)?;
    album.finish().map(|()| report)
}

fn read_into(source: &Path, options: &Options, records: &mut dyn Write, album: &Album) -> io::Result<Report> {
    let source = Slice::whole(File::open(source)?)?;
    let mapping = options.mapping.clone().unwrap_or_default();
    let mut intake = Intake::new(options, &mapping, RowFilter::new(mapping.part()), records);
    if let Err(mistake) = mapping.check() {
        return intake.finish(Err(Stop::refuse("invalid_mapping", mistake.message)));
    }
    let mut outcome = containers::read(source.clone(), album, &mut intake);
    // Only at its end does a file turn out to be, say, a validation set that says so in every row.
    if outcome.is_ok() && intake.passed_over_its_only_split() {
        drop(intake);
        intake = Intake::new(options, &mapping, RowFilter::new(Some(ALL)), records);
        outcome = containers::read(source, album, &mut intake);
    }
    intake.finish(outcome)
}
