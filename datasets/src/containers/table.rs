//! Rows of cells, from a text file or a sheet: finding the header and naming each cell.

use std::borrow::Cow;

use crate::Mapping;
use crate::fault::{Flaw, Stop, flaw, quoted};
use crate::image::has_image_extension;
use crate::intake::{Intake, MAX_COLUMNS};
use crate::layouts::is_column_name;
use crate::report::{NAME_CHARS, shorten};
use crate::value::{Value, column_name, same_name};

pub const SAMPLE_ROWS: usize = 200;
/// The header is looked for this far down.
const TITLE_ROWS: usize = 20;
const FORMULA_ERRORS: [&str; 5] = ["#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#ERROR!"];

pub type Cells<'a> = Vec<Cow<'a, str>>;

/// Rows that hold nothing: blank ones, code fences, and the rule under a Markdown header.
pub fn is_filler(cells: &[Cow<str>]) -> bool {
    let is_rule = |cell: &str| cell.trim().bytes().all(|byte| b"-:".contains(&byte)) && cell.contains("---");
    match cells {
        [only] if only.starts_with("```") && only[3..].chars().all(char::is_alphabetic) => true,
        _ => cells.iter().all(|cell| {
            cell.trim_start().is_empty() || *cell == "\u{1a}" || (cells.len() > 1 && is_rule(cell))
        }),
    }
}

fn filled(cells: &[Cow<str>]) -> usize {
    cells.iter().filter(|cell| !cell.trim().is_empty()).count()
}

fn commonest(counts: Vec<usize>) -> usize {
    let frequency = |count: &usize| (counts.iter().filter(|other| *other == count).count(), *count);
    counts.iter().copied().max_by_key(frequency).unwrap_or(0)
}

pub fn usual_width(rows: &[Cells]) -> usize {
    commonest(rows.iter().map(Vec::len).collect())
}

/// Whether a cell's text comes again in its column, as a label does and a heading does not.
fn recurs(rows: &[Cells], row: usize, column: usize) -> bool {
    rows.iter().any(|other| *other != rows[row] && other.get(column) == rows[row].get(column))
}

/// The row that has the most names known to us or to the mapping, and how many it has.
pub fn named_header(rows: &[Cells], mapping: &Mapping) -> Option<(usize, usize)> {
    let is_name = |cell: &str| {
        is_column_name(cell) || mapping.columns.values().any(|path| !path.is_empty() && same_name(path, cell))
    };
    let scored = rows.iter().enumerate().take(TITLE_ROWS).filter_map(|(index, row)| {
        let named: Vec<usize> = (0..row.len()).filter(|&column| is_name(&row[column])).collect();
        let is_first = rows[..index].iter().all(|above| filled(above) < filled(row));
        let fits = match named[..] {
            [] => false,
            [column] => is_first && !recurs(rows, index, column) && row.iter().all(|cell| cell.len() <= 64),
            _ => is_first || !named.iter().any(|&column| recurs(rows, index, column)),
        };
        fits.then_some((index, named.len()))
    });
    scored.rev().max_by_key(|(_, names)| *names)
}

/// Whether a row without a known name still reads like headings and not like the rows below it.
fn reads_like_header(rows: &[Cells], index: usize) -> bool {
    rows[index].iter().map(|cell| cell.trim()).enumerate().all(|(column, cell)| {
        let is_data = cell.split_whitespace().count() > 4
            || cell.len() > 64
            || cell.parse::<f64>().is_ok()
            || cell.ends_with(['.', '!', '?'])
            || has_image_extension(cell);
        cell.is_empty() || !(is_data || recurs(rows, index, column))
    })
}

/// Whether the first row is the `0,1,2` that pandas writes over columns without names.
fn is_numbering(rows: &[Cells]) -> bool {
    let [first, second, ..] = rows else { return false };
    let numbers = first.iter().skip(usize::from(first[0].is_empty()));
    filled(first) > 1
        && numbers.zip(0..).all(|(cell, number)| *cell == number.to_string())
        && second.iter().any(|cell| cell.parse::<f64>().is_err())
}

pub struct Table {
    names: Vec<String>,
    header: Option<Vec<String>>,
    /// Rows still to come above the header or, without one, above the data.
    titles: usize,
    /// The most cells that a row may have, and how many of them may be filled. Sheets have no such limit.
    width: Option<(usize, usize)>,
    /// The file puts spaces around its delimiters.
    padded: bool,
}

impl Table {
    /// `rows` are the first that are not fillers. In a `delimited` file, a cell too many means a lost quote.
    pub fn new(rows: &[Cells], delimited: bool, intake: &mut Intake) -> Result<Self, Stop> {
        let usual = commonest(rows.iter().map(|row| filled(row)).collect());
        let first = rows.iter().take(TITLE_ROWS).position(|row| filled(row) > 1 || usual < 2).unwrap_or(0);
        let named = named_header(rows, intake.mapping).map(|(index, _)| index);
        let is_numbering = intake.mapping.header.is_none() && is_numbering(rows);
        let header = match intake.mapping.header {
            _ if rows.is_empty() => None,
            Some(true) => named.or(Some(first)),
            Some(false) => None,
            None if is_numbering => Some(0),
            None => named.or_else(|| reads_like_header(rows, first).then_some(first)),
        };
        let titles = header.unwrap_or(if intake.mapping.header.is_some() { 0 } else { first });
        let body = &rows[titles..];
        let reach =
            |row: &Cells| row.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |last| last + 1);
        let columns = match header {
            Some(index) if delimited => reach(&rows[index]),
            None if delimited => usual_width(body),
            _ => body.iter().map(reach).max().unwrap_or(0),
        };
        if columns > MAX_COLUMNS {
            return Err(Stop::refuse(
                "too_many_columns",
                format!("The table has over {MAX_COLUMNS} columns. Remove those not needed."),
            ));
        }
        if header.is_none() && intake.mapping.header.is_none() && !rows.is_empty() {
            let message = "The table seems to have no header, so its first row is read as a record. If \
                it has one, set `header` to true in a mapping; if it is prose, set `layout` to text.";
            intake.warn(None, "no_header", message);
        }
        let headings = header.map_or(&[][..], |index| &rows[index]);
        let padded = delimited
            && columns > 1
            && body.iter().all(|row| {
                row.iter().skip(1).take(columns - 1).all(|cell| cell.is_empty() || cell.starts_with(' '))
            });
        Ok(Self {
            names: (0..columns).map(|index| name(if is_numbering { &[] } else { headings }, index)).collect(),
            header: header.map(|_| headings.iter().map(|cell| cell.trim().to_owned()).collect()),
            titles,
            width: delimited.then(|| (headings.len().max(usual_width(body)), columns)),
            padded: padded || (delimited && headings.get(1).is_some_and(|cell| cell.starts_with(' '))),
        })
    }

    pub fn push(
        &mut self,
        line: u64,
        mut cells: Cells,
        sound: Result<(), Flaw>,
        intake: &mut Intake,
    ) -> Result<(), Stop> {
        if is_filler(&cells) {
            return Ok(());
        }
        if self.titles > 0 {
            self.titles -= 1;
            let title = cells.iter().find(|cell| !cell.trim().is_empty()).map_or("", |cell| cell.trim());
            let message = format!(
                "{} is taken for a title above the table, and skipped. Remove the row to be sure.",
                quoted(title)
            );
            intake.warn(Some(line), "title_row", message);
            return Ok(());
        }
        // Files that were joined end to end repeat their header, with its byte-order mark.
        let bare = cells.iter().map(|cell| cell.trim_start_matches('\u{feff}').trim());
        if self.header.as_ref().is_some_and(|header| bare.eq(header.iter().map(String::as_str))) {
            return Ok(());
        }
        if let Some(cell) = cells.iter().find(|cell| FORMULA_ERRORS.contains(&cell.as_ref())) {
            let message = format!(
                "A cell is {cell}, which a spreadsheet leaves of text that starts with =, + or -, and of a \
                 formula that fails. Restore the text."
            );
            intake.warn(Some(line), "formula_error", message);
        }
        let record = sound.and_then(|()| self.check_width(&cells)).map(|()| {
            if self.padded {
                cells.iter_mut().for_each(|cell| *cell = cell.trim_matches(' ').to_owned().into());
            }
            cells.resize(self.names.len(), Cow::Borrowed(""));
            Value::Object(
                self.names
                    .iter()
                    .map(|name| name.as_str().into())
                    .zip(cells.into_iter().map(Value::Text))
                    .collect(),
            )
        });
        intake.push(Some(line), record)
    }

    fn check_width(&self, cells: &[Cow<str>]) -> Result<(), Flaw> {
        match self.width {
            Some((most, named))
                if cells.len() > most || filled(cells.get(named..).unwrap_or_default()) > 0 =>
            {
                let message = format!(
                    "The row has {} cells and the table {named} columns. Put quotes around a cell that \
                     holds the delimiter, or name every column.",
                    cells.len()
                );
                Err(flaw("ragged_row", message))
            }
            _ => Ok(()),
        }
    }
}

/// Columns of the same name are numbered, so that none of them is taken without asking.
fn name(headings: &[Cow<str>], index: usize) -> String {
    let heading = headings.get(index).map_or("", |heading| heading.trim());
    let count = |headings: &[Cow<str>]| headings.iter().filter(|other| other.trim() == heading).count();
    match heading {
        "" => column_name(index),
        _ if count(headings) > 1 => {
            format!("{} ({})", shorten(heading, NAME_CHARS), count(&headings[..=index]))
        }
        _ => shorten(heading, NAME_CHARS),
    }
}
