//! Takes records from the containers, settles each file's layout from its first records, writes the
//! canonical ones and keeps the report.

use std::io::{self, BufWriter, Write};
use std::mem;

use crate::fault::{Flaw, Stop, flaw, listed, quoted};
use crate::gallery::Gallery;
use crate::layouts::{self, Column, Facts, Field, Plan};
use crate::question::{Change, Question};
use crate::report::{NAME_CHARS, Place, shorten};
use crate::splits::{ALL, RowFilter, TRAIN, split_called};
use crate::tally::Tally;
use crate::value::Value;
use crate::{Layout, Mapping, Options, Report, Severity};

const SAMPLE_RECORDS: usize = 200;
const SAMPLE_BYTES: usize = 1 << 20;
pub const MAX_COLUMNS: usize = 500;

pub struct Intake<'a> {
    pub options: &'a Options,
    pub mapping: &'a Mapping,
    pub report: Report,
    /// The images of the archive being read.
    pub gallery: Gallery,
    /// The mapping's `folder` matched paths of an archive.
    pub found_folder: bool,
    rows: RowFilter,
    place: Place,
    out: BufWriter<&'a mut dyn Write>,
    tally: Tally,
    /// The current file's first records, held until its plan is made.
    sample: Vec<(Option<u64>, Result<Value<'static>, Flaw>)>,
    sample_bytes: usize,
    plan: Option<Plan>,
    keys: Vec<String>,
    canonical: String,
}

impl<'a> Intake<'a> {
    pub fn new(options: &'a Options, mapping: &'a Mapping, rows: RowFilter, out: &'a mut dyn Write) -> Self {
        Self {
            options,
            mapping,
            report: Report::default(),
            gallery: Gallery::default(),
            found_folder: false,
            rows,
            place: Place::default(),
            out: BufWriter::with_capacity(256 << 10, out),
            tally: Tally::new(&options.scratch),
            sample: Vec::new(),
            sample_bytes: 0,
            plan: None,
            keys: Vec::new(),
            canonical: String::new(),
        }
    }

    pub fn entered(&mut self, container: &str) {
        if !self.report.containers.iter().any(|known| known == container) {
            self.report.containers.push(container.to_owned());
        }
    }

    /// Notes something about the current file.
    pub fn warn(&mut self, line: Option<u64>, code: &'static str, message: impl Into<String>) {
        let place = Place { record: None, line, file: self.place.file.clone() };
        self.report.note(Severity::Warning, &place, flaw(code, message));
    }

    /// Starts on an archive's next file, whose columns may differ, or goes back to the archive itself.
    pub fn begin_file(&mut self, path: Option<&str>) -> Result<(), Stop> {
        self.settle()?;
        self.plan = None;
        self.place.file = path.map(Into::into);
        Ok(())
    }

    /// For records that come from an archive's structure, and so have the layout's own field names.
    pub fn fix_layout(&mut self, layout: Layout) {
        self.report.layout = Some(layout);
        self.plan = Some(Plan::canonical(layout));
    }

    pub fn is_at_start_of_file(&self) -> bool {
        self.plan.is_none() && self.sample.is_empty()
    }

    /// The current file's path in its archive; empty outside one.
    pub fn file(&self) -> &str {
        self.place.file.as_deref().unwrap_or_default()
    }

    pub fn push(&mut self, line: Option<u64>, record: Result<Value, Flaw>) -> Result<(), Stop> {
        if self.plan.is_some() || self.report.question.is_some() {
            return self.take(line, record);
        }
        self.sample_bytes += record.as_ref().map_or(0, Value::size);
        self.sample.push((line, record.map(Value::into_owned)));
        if self.is_sample_full() { self.settle() } else { Ok(()) }
    }

    fn is_sample_full(&self) -> bool {
        self.sample.len() >= SAMPLE_RECORDS || self.sample_bytes >= SAMPLE_BYTES
    }

    /// Makes the plan from the records held so far, and takes them.
    pub fn settle(&mut self) -> Result<(), Stop> {
        let is_partly_seen = self.is_sample_full();
        let sample = mem::take(&mut self.sample);
        self.sample_bytes = 0;
        let mut columns =
            Column::survey(sample.iter().filter_map(|(_, record)| record.as_ref().ok()), &self.gallery);
        for column in &mut columns {
            column.is_partly_seen = is_partly_seen;
            self.is_new_key(&column.name);
        }
        if let Some(column) = columns.iter().find(|column| column.is_garbled) {
            let message = format!(
                "{} has letters such as â€™ or Ã©, as UTF-8 has once it was opened in another encoding and \
                 saved. They would be learnt as they are. Export the original again.",
                quoted(&column.name)
            );
            self.warn(None, "garbled_text", message);
        }
        if !columns.is_empty() {
            let plan = layouts::plan(&columns, self.mapping);
            if self.report.samples.is_empty() || (plan.is_err() && self.report.question.is_none()) {
                self.report.samples = Column::samples(&columns);
            }
            match plan {
                Ok(plan) => self.adopt(plan, &columns),
                Err(question) => self.ask(question),
            }
        }
        sample.into_iter().try_for_each(|(line, record)| self.take(line, record))
    }

    fn adopt(&mut self, mut plan: Plan, columns: &[Column]) {
        for (index, column) in columns.iter().enumerate() {
            plan.meet(index, &column.name);
        }
        let is_chat = |layout| matches!(layout, Layout::Chat | Layout::Sharegpt | Layout::Alpaca);
        match self.report.layout {
            Some(earlier) if earlier == plan.layout || (is_chat(earlier) && is_chat(plan.layout)) => {}
            Some(earlier) => {
                let question = Question::new(format!(
                    "This file has the layout {}, but the archive's earlier files have {earlier}. Choose one \
                     file or folder with `folder` in a mapping.",
                    plan.layout
                ));
                return self
                    .ask(question.folders([self.file()]).model(Change::Folder(Some("FOLDER".into()))));
            }
            None => {
                self.report.layout = Some(plan.layout);
                self.report.fields = plan.fields();
                self.warn_of_unused(
                    columns.iter().map(|column| &*column.name).filter(|name| plan.drops(name)).collect(),
                );
            }
        }
        self.plan = Some(plan);
    }

    fn warn_of_unused(&mut self, names: Vec<&str>) {
        if !names.is_empty() {
            let message =
                format!("Not used for training: {}. Set a mapping if that loses meaning.", listed(names));
            self.warn(None, "unused_columns", message);
        }
    }

    fn ask(&mut self, question: Question) {
        let file =
            self.place.file.as_ref().map(|file| format!("{}: ", shorten(file, 300))).unwrap_or_default();
        if self.report.question.is_none() {
            self.report.question = Some(shorten(&(file + &question.text), 4000));
            self.report.answers = question.answers(self.mapping).collect();
        }
        self.report.layout = None;
        self.plan = None;
    }

    fn is_new_key(&mut self, key: &str) -> bool {
        let key = shorten(key, NAME_CHARS);
        let new = self.keys.len() < MAX_COLUMNS && !self.keys.contains(&key);
        if new {
            self.keys.push(key);
        }
        new
    }

    fn take(&mut self, line: Option<u64>, record: Result<Value, Flaw>) -> Result<(), Stop> {
        self.canonical.clear();
        record.iter().for_each(|record| self.meet_keys(record));
        let facts = match (&record, &self.plan) {
            (Err(flaw), _) => Err(flaw.clone()),
            (Ok(record), Some(plan)) => {
                let file = self.place.file.as_deref().unwrap_or_default();
                plan.convert(record, &mut |name| self.gallery.find(file, name), &mut self.canonical)
            }
            (Ok(_), None) => Err(flaw("missing_field", "The record is empty. Fill it in or remove it.")),
        };
        if facts.as_ref().is_ok_and(|facts| facts.in_other_split) || !self.is_of_wanted_split(&record) {
            return Ok(());
        }
        self.report.records += 1;
        if self.report.question.is_some() {
            return Ok(());
        }
        (self.place.record, self.place.line) = (Some(self.report.records), line);
        match facts {
            Ok(facts) => self.accept(facts)?,
            Err(flaw) => self.report.note(Severity::Error, &self.place, flaw),
        }
        Ok(())
    }

    fn is_of_wanted_split(&mut self, record: &Result<Value, Flaw>) -> bool {
        match (record, &self.plan) {
            (Ok(record), Some(plan)) if plan.has(Field::Split) => {
                self.rows.admits(plan.find(Field::Split, record).as_deref().and_then(Value::scalar))
            }
            _ => true,
        }
    }

    /// The split that the mapping asks for, unless the archive's paths have answered for it.
    fn split_asked_of_rows(&self) -> Option<&'static str> {
        self.mapping.part().filter(|_| !self.found_folder).and_then(split_called)
    }

    pub fn passed_over_its_only_split(&self) -> bool {
        self.rows.met_only_another() && self.report.valid_records == 0 && self.split_asked_of_rows().is_none()
    }

    fn report_splits(&mut self) {
        let is_missing =
            self.split_asked_of_rows().is_some_and(|split| split != TRAIN) && !self.rows.found_wanted();
        match self.rows.account() {
            Some(account) if is_missing || self.report.records == 0 => {
                self.ask(Question::new(account).folders(self.rows.known_splits().chain([ALL])));
            }
            Some(account) => self.report.warn("partly_read", account),
            None if is_missing => {
                let text =
                    "The mapping's `folder` matches nothing: the file has no such split. Leave it out.";
                self.ask(Question::new(text).answer(Change::Folder(None)));
            }
            None => {}
        }
    }

    /// A key may first appear long after the records that the plan was made from.
    fn meet_keys(&mut self, record: &Value) {
        for (index, (key, _)) in record.entries().iter().enumerate() {
            let Some(plan) = &mut self.plan else { return };
            if plan.meet(index, key) {
                let is_dropped = plan.drops(key);
                if self.is_new_key(key) && is_dropped {
                    self.warn_of_unused(vec![key]);
                }
            }
        }
    }

    fn accept(&mut self, mut facts: Facts) -> Result<(), Stop> {
        if facts.undesirable {
            self.report.undesirable_records += 1;
        } else {
            for warning in facts.warnings.drain(..) {
                self.report.note(Severity::Warning, &self.place, warning);
            }
            self.tally.add(&self.canonical, &facts, &self.place)?;
            self.canonical.push('\n');
            self.out.write_all(self.canonical.as_bytes()).map_err(Stop::Io)?;
        }
        self.report.valid_records += 1;
        Ok(())
    }

    pub fn finish(mut self, outcome: Result<(), Stop>) -> io::Result<Report> {
        // What was read before a refusal still shows the user what the file was taken for.
        let settled = self.settle();
        if outcome.is_ok() && settled.is_ok() {
            self.report_splits();
        }
        for stop in [outcome, settled].into_iter().filter_map(Result::err) {
            match stop {
                Stop::Io(error) => return Err(error),
                Stop::Ask(question) => self.ask(question),
                Stop::Refuse { line, flaw } => {
                    let place = Place { record: None, line, file: self.place.file.clone() };
                    self.report.note(Severity::Error, &place, flaw);
                }
            }
        }
        self.out.flush()?;
        self.report.columns = self.keys;
        if self.report.question.is_some() {
            (self.report.valid_records, self.report.undesirable_records) = (0, 0);
            self.report.fields.clear();
        } else {
            self.tally.finish(&mut self.report)?;
        }
        Ok(self.report)
    }
}
