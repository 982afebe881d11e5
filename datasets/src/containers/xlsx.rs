//! Excel workbooks, streamed a row at a time.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufReader, Read};

use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx, XlsxError};
use zip::ZipArchive;

use super::archive::zip_fault;
use super::table::{self, Cells, SAMPLE_ROWS, Table};
use super::{Budget, Metered};
use crate::fault::{Stop, listed, quoted};
use crate::intake::{Intake, MAX_COLUMNS};
use crate::question::{Change, Question};
use crate::slice::Slice;
use crate::splits::{TRAIN, split_named};

/// Every part but the sheets is held in memory, the table of all distinct texts among them.
const MAX_PART_BYTES: u64 = 100 << 20;

type Workbook = Xlsx<BufReader<Slice>>;

struct Row {
    number: u64,
    cells: Cells<'static>,
    has_error: bool,
}

fn fault(error: XlsxError) -> Stop {
    match error {
        XlsxError::Io(error) => error.into(),
        other => Stop::damaged(other),
    }
}

/// Cells that are merged down a column. The sheet holds their text in the first row only.
struct Merges {
    /// The last row of each, by its first row and its column.
    ends: HashMap<(u64, usize), u64>,
    /// For each column, the last row of its current merge and the text.
    open: BTreeMap<usize, (u64, Cow<'static, str>)>,
}

impl Merges {
    fn of(workbook: &mut Workbook, sheet: &str) -> Result<Self, Stop> {
        let ranges = workbook.merge_cells_by_sheet_name(sheet).map_err(fault)?;
        let ends = ranges.iter().map(|range| {
            ((u64::from(range.start.0) + 1, range.start.1 as usize), u64::from(range.end.0) + 1)
        });
        Ok(Self { ends: ends.collect(), open: BTreeMap::new() })
    }

    fn fill(&mut self, row: &mut Row) {
        if table::is_filler(&row.cells) {
            return;
        }
        self.open.retain(|_, (last, _)| row.number <= *last);
        for (&column, (_, text)) in &self.open {
            row.cells.resize(row.cells.len().max(column + 1), "".into());
            row.cells[column] = text.clone();
        }
        for (column, text) in row.cells.iter().enumerate() {
            self.open
                .extend(self.ends.get(&(row.number, column)).map(|last| (column, (*last, text.clone()))));
        }
    }
}

pub fn read(source: Slice, budget: &Budget, intake: &mut Intake) -> Result<(), Stop> {
    let mut zip = ZipArchive::new(BufReader::new(source)).map_err(zip_fault)?;
    if zip.index_for_name("xl/workbook.xml").is_none() {
        let message = "The file is a document, but not an xlsx workbook. Save it as xlsx, CSV or plain text.";
        return Err(Stop::refuse("unsupported_file", message));
    }
    intake.entered("xlsx");
    // The sizes that a zip declares can lie, so the limits are tried on what really unpacks.
    for index in 0..zip.len() {
        let part = zip.by_index(index).map_err(zip_fault)?;
        let most = if part.name_raw().starts_with(b"xl/worksheets/") { u64::MAX } else { MAX_PART_BYTES };
        if io::copy(&mut Metered(part, budget).take(most), &mut io::sink())? == most {
            let message =
                format!("The workbook holds over {MAX_PART_BYTES} bytes of text. Save the sheet as CSV.");
            return Err(Stop::refuse("workbook_too_large", message));
        }
    }
    let mut workbook = Xlsx::new(zip.into_inner()).map_err(fault)?;
    let Some((sheet, sample)) = choose_sheet(&mut workbook, intake)? else { return Ok(()) };
    let mut table = Table::new(&sample, false, intake)?;
    let mut merges = Merges::of(&mut workbook, &sheet)?;
    each_row(&mut workbook, &sheet, intake.options.limits.record_bytes, |mut row| {
        merges.fill(&mut row);
        budget.spend_bytes(row.cells.iter().map(|cell| cell.len() as u64).sum())?;
        if row.has_error {
            let message =
                "A formula here gives an error, and its cell is read as empty. Correct the formula.";
            intake.warn(Some(row.number), "formula_error", message);
        }
        table.push(row.number, row.cells, Ok(()), intake).map(|()| true)
    })
}

/// The sheet to read and its first rows. `None` if the workbook is empty.
fn choose_sheet(
    workbook: &mut Workbook,
    intake: &mut Intake,
) -> Result<Option<(String, Vec<Cells<'static>>)>, Stop> {
    let (mapping, record_bytes) = (intake.mapping, intake.options.limits.record_bytes);
    let sheets: Vec<_> = workbook
        .sheets_metadata()
        .iter()
        .filter(|sheet| sheet.typ == SheetType::WorkSheet)
        .cloned()
        .collect();
    let ask = |names: Vec<&String>| {
        let text =
            format!("The workbook's sheets are {}. Choose one with `sheet` in a mapping.", listed(&names));
        Stop::Ask(Question::new(text).one_of(names, Change::Sheet))
    };
    let chosen = if let Some(wanted) = &mapping.sheet {
        let found =
            sheets.iter().find(|sheet| sheet.name.trim().to_lowercase() == wanted.trim().to_lowercase());
        found.ok_or_else(|| ask(sheets.iter().map(|sheet| &sheet.name).collect()))?.name.clone()
    } else {
        let (mut filled, mut tables) = (Vec::new(), Vec::new());
        for sheet in sheets.iter().filter(|sheet| sheet.visible == SheetVisible::Visible) {
            let sample = first_rows(workbook, &sheet.name, record_bytes)?;
            filled.extend((!sample.is_empty()).then_some(&sheet.name));
            tables.extend(table::named_header(&sample, mapping).map(|_| &sheet.name));
        }
        if tables.len() > 1 {
            tables.retain(|name| split_named(name) == Some(TRAIN));
        }
        match (&filled[..], &tables[..]) {
            ([], _) => return Ok(None),
            ([only], _) => (*only).clone(),
            (_, [best]) => {
                let (read, all) = (quoted(best), listed(&filled));
                intake.warn(
                    None,
                    "partly_read",
                    format!(
                        "Of the sheets {all}, only {read} was read. Choose another with `sheet` in a mapping."
                    ),
                );
                (*best).clone()
            }
            _ => return Err(ask(filled)),
        }
    };
    let sample = first_rows(workbook, &chosen, record_bytes)?;
    Ok(Some((chosen, sample)))
}

fn first_rows(workbook: &mut Workbook, sheet: &str, record_bytes: u64) -> Result<Vec<Cells<'static>>, Stop> {
    let (mut rows, mut bytes) = (Vec::new(), 0);
    each_row(workbook, sheet, record_bytes, |row| {
        bytes += row.cells.iter().map(|cell| cell.len()).sum::<usize>();
        rows.extend((!table::is_filler(&row.cells)).then_some(row.cells));
        Ok(rows.len() < SAMPLE_ROWS && bytes < 1 << 20)
    })?;
    Ok(rows)
}

/// Visits rows for as long as `visit` gives true.
fn each_row(
    workbook: &mut Workbook,
    sheet: &str,
    record_bytes: u64,
    mut visit: impl FnMut(Row) -> Result<bool, Stop>,
) -> Result<(), Stop> {
    let mut reader = workbook.worksheet_cells_reader(sheet).map_err(fault)?;
    let empty = |number| Row { number, cells: Vec::new(), has_error: false };
    let (mut row, mut bytes) = (empty(0), 0);
    while let Some(cell) = reader.next_cell().map_err(fault)? {
        let (number, column) = (u64::from(cell.get_position().0) + 1, cell.get_position().1 as usize);
        if number != row.number {
            bytes = 0;
            if !visit(std::mem::replace(&mut row, empty(number)))? {
                return Ok(());
            }
        }
        row.has_error |= matches!(cell.get_value(), DataRef::Error(_));
        let text = cell_text(cell.get_value());
        bytes += text.len() as u64;
        if bytes > record_bytes {
            return Err(Stop::record_too_large(Some(number), record_bytes));
        }
        if !text.is_empty() {
            let column = column.min(MAX_COLUMNS);
            row.cells.resize(row.cells.len().max(column + 1), "".into());
            row.cells[column] = text.into();
        }
    }
    visit(row).map(drop)
}

fn cell_text(cell: &DataRef) -> String {
    match cell {
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
            text.replace("\r\n", "\n")
        }
        DataRef::SharedString(text) => text.replace("\r\n", "\n"),
        DataRef::Int(number) => number.to_string(),
        // Excel shows 15 digits, which hides the noise of binary fractions.
        DataRef::Float(number) => format!("{number:.14e}").parse().unwrap_or(*number).to_string(),
        DataRef::Bool(flag) => flag.to_string(),
        DataRef::DateTime(moment) => {
            let (year, month, day, hour, minute, second, _) = moment.to_ymd_hms_milli();
            let (date, time) =
                (format!("{year:04}-{month:02}-{day:02}"), format!("{hour:02}:{minute:02}:{second:02}"));
            match moment.as_f64() {
                days if days < 1.0 => time,
                days if moment.is_duration() => {
                    format!("{}:{minute:02}:{second:02}", days as u64 * 24 + u64::from(hour))
                }
                days if days.fract() == 0.0 => date,
                _ => format!("{date} {time}"),
            }
        }
        DataRef::Error(_) | DataRef::Empty => String::new(),
    }
}
