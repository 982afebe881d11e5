//! CSV and its kin: telling them from prose, and splitting their rows.
//!
//! The splitting is our own because CSV libraries accept a quote that is never closed, and silently
//! fold the rows after it into one cell.

use std::borrow::Cow;

use super::table::{self, Cells, Table};
use super::text::Text;
use crate::fault::{Stop, flaw};
use crate::intake::{Intake, MAX_COLUMNS};
use crate::value::is_one_of;
use crate::{Format, Layout, Mapping};

const DELIMITERS: [u8; 4] = *b"\t,;|";
/// The delimiter of a table with one column, whose rows may hold any other.
const NONE: u8 = b'\n';

#[derive(Clone, Copy)]
pub struct Dialect {
    delimiter: u8,
    /// Many tab-separated files use no quoting, and their quotes are part of the text.
    quoting: bool,
}

struct Row<'a> {
    cells: Cells<'a>,
    length: usize,
    /// A cell opens with a quote but is not a quoted cell.
    misquoted: bool,
    /// A cell that is not quoted holds a quote.
    has_bare_quote: bool,
}

/// Excel's line that names the delimiter.
fn declared_delimiter(text: &str) -> Option<u8> {
    match text.lines().next()?.trim_matches('"').as_bytes() {
        &[b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', delimiter] => Some(delimiter),
        _ => None,
    }
}

impl Dialect {
    /// `None` if the text is not a table.
    pub fn sniff(text: &Text, extension: &str, mapping: &Mapping) -> Option<Self> {
        if let Some(delimiter) = mapping.delimiter_byte().or_else(|| declared_delimiter(text.rest())) {
            return Some(Self::with(delimiter, text));
        }
        let is_table = mapping.format == Some(Format::Table) || mapping.header.is_some();
        let is_expected = is_table || is_one_of(extension, "csv tsv tab") || !mapping.columns.is_empty();
        let mut best = None;
        for delimiter in DELIMITERS {
            let dialect = Self::with(delimiter, text);
            let rows = dialect.sample(text);
            let width = table::usual_width(&rows);
            let names = table::named_header(&rows, mapping)
                .map_or(0, |(index, names)| names * usize::from(rows[index].len() > 1));
            let body: Vec<_> = rows.iter().skip_while(|row| row.len() != width).collect();
            let percent = 100 * body.iter().filter(|row| row.len() == width).count()
                / rows.len().min(body.len() + 1).max(1);
            // In prose, a space follows each comma.
            let is_prose = delimiter != b'\t'
                && rows
                    .iter()
                    .all(|row| row.iter().skip(1).all(|cell| cell.is_empty() || cell.starts_with(' ')));
            let is_indented = body.iter().all(|row| row[0].is_empty());
            let fits = match names {
                2.. => is_expected || (width > 1 && percent >= 60) || (!is_prose && body.len() == rows.len()),
                _ if width < 2 => names == 1 && is_expected,
                1 => is_expected || (percent >= 60 && !is_prose),
                0 if !is_expected && mapping.layout == Some(Layout::Text) => false,
                0 if is_expected => percent >= 50 && !(is_prose && rows[0].len() == 1),
                0 => percent >= 90 && body.len() > 2 && !is_prose && !is_indented,
            };
            if fits && best.is_none_or(|(score, _)| (names, percent) > score) {
                best = Some(((names, percent), dialect));
            }
        }
        let single = Self { delimiter: NONE, quoting: true };
        let first_line = text.rest().trim_start().lines().next().unwrap_or_default();
        let is_one_column = is_one_of(first_line, "text sentence")
            && first_line.trim_matches('"').starts_with(char::is_alphabetic);
        match best {
            _ if is_one_column && best.is_none_or(|((names, _), _)| names < 2) => Some(single),
            Some((_, dialect)) => Some(dialect),
            None => (is_table || is_one_of(extension, "csv tsv")).then_some(single),
        }
    }

    fn with(delimiter: u8, text: &Text) -> Self {
        let quoted = Self { delimiter, quoting: true };
        let is_unquoted =
            delimiter == b'\t' && quoted.rows(text).any(|row| row.misquoted || row.has_bare_quote);
        Self { delimiter, quoting: !is_unquoted }
    }

    fn rows<'t>(self, text: &'t Text) -> impl Iterator<Item = Row<'t>> {
        let (mut rest, at_end) = (text.rest(), text.at_end);
        std::iter::from_fn(move || {
            let row = self.row(rest, at_end).filter(|row| row.length > 0)?;
            rest = &rest[row.length..];
            Some(row)
        })
    }

    fn sample<'t>(self, text: &'t Text) -> Vec<Cells<'t>> {
        let rows = self.rows(text).skip(usize::from(declared_delimiter(text.rest()).is_some()));
        rows.map(|row| row.cells).filter(|cells| !table::is_filler(cells)).take(table::SAMPLE_ROWS).collect()
    }

    /// Among tabs a stray quote is text, unless two of them seem to have swallowed whole rows.
    fn is_doubtful(self, row: &Row, written: &str) -> bool {
        if self.delimiter != b'\t' {
            return row.misquoted;
        }
        let is_whole_row = |line: &str| line.split('\t').count() == row.cells.len();
        written.lines().nth(1).is_some() && written.lines().all(is_whole_row)
    }

    fn unpadded(self, text: &str) -> &str {
        text.trim_start_matches(|c| c == ' ' && self.delimiter != b' ')
    }

    /// The row at the start of `text`. `None` if more text is needed.
    fn row(self, text: &str, at_end: bool) -> Option<Row<'_>> {
        let mut row = Row { cells: Vec::new(), length: 0, misquoted: false, has_bare_quote: false };
        loop {
            let rest = &text[row.length..];
            let opens = self.quoting && self.unpadded(rest).starts_with('"');
            let quoted = if opens { Some(self.quoted_cell(rest, at_end)?) } else { None };
            row.misquoted |= matches!(quoted, Some(None));
            let (cell, length) = quoted.flatten().unwrap_or_else(|| {
                let length = memchr::memchr2(self.delimiter, b'\n', rest.as_bytes()).unwrap_or(rest.len());
                row.has_bare_quote |= rest[..length].contains('"');
                (rest[..length].into(), length)
            });
            // A table is refused at one column over the limit, so further cells need not be kept.
            if row.cells.len() <= MAX_COLUMNS {
                row.cells.push(cell);
            }
            let end = rest.as_bytes().get(length);
            row.length += length + usize::from(end.is_some());
            match end {
                None => return at_end.then_some(row),
                Some(b'\n') => return Some(row),
                Some(_) => {}
            }
        }
    }

    /// The cell and its length, or `Some(None)` if its quotes do not close it. `None` if more text is needed.
    fn quoted_cell(self, text: &str, at_end: bool) -> Option<Option<(Cow<'_, str>, usize)>> {
        let start = text.find('"')? + 1;
        let mut at = start;
        loop {
            let Some(quote) = memchr::memchr(b'"', &text.as_bytes()[at..]) else {
                return at_end.then_some(None);
            };
            at += quote + 1;
            if text[at..].starts_with('"') {
                at += 1;
                continue;
            }
            let after = self.unpadded(&text[at..]);
            let closes = after.bytes().next().is_none_or(|byte| byte == self.delimiter || byte == b'\n');
            let cell = &text[start..at - 1];
            let cell = || if cell.contains('"') { cell.replace("\"\"", "\"").into() } else { cell.into() };
            return Some(closes.then(|| (cell(), text.len() - after.len())));
        }
    }
}

pub fn read(text: &mut Text, dialect: Dialect, intake: &mut Intake) -> Result<(), Stop> {
    intake.entered(if dialect.delimiter == b'\t' { "tsv" } else { "csv" });
    while dialect.sample(text).len() < 3 && text.rest().len() <= text.record_bytes && text.fill()? {}
    let mut table = Table::new(&dialect.sample(text), true, intake)?;
    if declared_delimiter(text.rest()).is_some() {
        text.skip_line()?;
    }
    loop {
        let Some(row) = dialect.row(text.rest(), text.at_end) else {
            if text.rest().len() > text.record_bytes {
                return Err(text.too_large());
            }
            text.fill()?;
            continue;
        };
        let length = row.length;
        if length == 0 {
            return Ok(());
        }
        if length > text.record_bytes {
            return Err(text.too_large());
        }
        let mut sound = text.check_encoding(length);
        if dialect.is_doubtful(&row, &text.rest()[..length]) {
            let message = "A cell opens with a quote that does not close at its end. Put the whole cell \
                in quotes and double those inside it.";
            sound = Err(flaw("stray_quote", message));
        }
        table.push(text.line, row.cells, sound, intake)?;
        text.advance(length);
    }
}
