//! JSON Lines, concatenated values, arrays, and objects that wrap the records. All are streamed.

use std::borrow::Cow;

use super::data_frame::{self, LIST_KEYS};
use super::text::Text;
use crate::fault::{Flaw, Stop, flaw, listed, quoted};
use crate::intake::Intake;
use crate::json::{Error, MAX_VALUES, parse, parse_prefix};
use crate::layouts::{is_column_name, is_turn};
use crate::question::{Change, Question};
use crate::value::{Value, column_name, is_one_of, same_name};

/// Lines that people leave around JSON: comments, and the fences of a copied code block.
const ASIDES: [&str; 3] = ["//", "#", "```"];

pub fn is_json(head: &str, extension: &str) -> bool {
    let is_aside = |line: &&str| line.trim().is_empty() || ASIDES.iter().any(|mark| line.starts_with(mark));
    let skipped: usize = head.split_inclusive('\n').take_while(is_aside).map(str::len).sum();
    let body = head[skipped..].trim_start();
    let is_named_so = is_one_of(extension, "json jsonl ndjson");
    let mut signs = body.chars().filter(|c| !c.is_whitespace());
    let opens = match (signs.next(), signs.next()) {
        (Some('{'), Some('"' | '\'' | '}' | '“')) | (Some('['), Some('{' | ']')) => true,
        (Some('{' | '['), _) if is_named_so => true,
        (Some('['), Some('"' | '[')) => !matches!(parse_prefix(body), Err(Error::Syntax { .. })),
        _ => false,
    };
    // A broken first line must not turn the rest into plain text.
    let lines: Vec<&str> = body.lines().filter(|line| !is_aside(line)).take(20).collect();
    let objects = lines.iter().filter(|line| line.starts_with('{') && parse(line).is_some()).count();
    opens
        || (objects > 0 && (is_named_so || objects * 2 > lines.len()))
        || (is_named_so && extension != "json")
}

enum Parsed<T> {
    /// What was made of the value, and its length.
    Whole(T, usize),
    Broken {
        at: usize,
        cause: &'static str,
    },
    CutShort,
    TooLarge,
}

/// Parses the value at the start of the window, widening that as needed. Does not advance.
fn peek<T>(text: &mut Text, look: impl FnOnce(Value, &Text, usize) -> T) -> Result<Parsed<T>, Stop> {
    loop {
        match parse_prefix(text.rest()) {
            Ok((_, length)) if length > text.record_bytes => return Ok(Parsed::TooLarge),
            Ok((value, length)) => return Ok(Parsed::Whole(look(value, text, length), length)),
            Err(Error::Syntax { at, cause }) => return Ok(Parsed::Broken { at, cause }),
            Err(Error::TooManyValues) => return Ok(Parsed::TooLarge),
            Err(Error::Incomplete) if text.rest().len() > text.record_bytes => return Ok(Parsed::TooLarge),
            Err(Error::Incomplete) => {}
        }
        if !text.fill()? {
            return Ok(Parsed::CutShort);
        }
    }
}

struct Reader<'r, 't, 'i> {
    text: &'r mut Text<'t>,
    intake: &'r mut Intake<'i>,
    /// The white space before the next value, if that is the first thing on its line.
    indent: Option<usize>,
}

pub fn read(text: &mut Text, intake: &mut Intake) -> Result<(), Stop> {
    let mut reader = Reader { text, intake, indent: Some(0) };
    if reader.next_sign()? == Some(b'{') {
        reader.sole_object()?;
    }
    while let Some(sign) = reader.next_sign()? {
        if sign == b'[' && !reader.list_is_a_record()? {
            reader.list(true)?;
        } else {
            reader.record(false, true)?;
        }
    }
    Ok(())
}

impl Reader<'_, '_, '_> {
    /// Advances to the next value or bracket, and gives its first byte.
    fn next_sign(&mut self) -> Result<Option<u8>, Stop> {
        loop {
            self.text.want(8)?;
            let rest = self.text.rest();
            let Some(first) = rest.chars().next() else { return Ok(None) };
            if first == '\n' || (self.indent.is_some() && ASIDES.iter().any(|mark| rest.starts_with(mark))) {
                self.text.skip_line()?;
                self.indent = Some(0);
            } else if first.is_whitespace() || matches!(first, ',' | '\u{feff}' | '\0' | '\u{1a}' | '\u{1e}')
            {
                self.text.advance(first.len_utf8());
                self.indent = self.indent.map(|indent| indent + 1);
            } else {
                return Ok(rest.bytes().next());
            }
        }
    }

    fn step(&mut self, bytes: usize) {
        self.text.advance(bytes);
        self.indent = None;
    }

    fn invalid(&self, cause: &str) -> Stop {
        let flaw = flaw(
            "invalid_json",
            format!("This is not valid JSON: {cause}. Correct it, or export the file again."),
        );
        Stop::Refuse { line: Some(self.text.line), flaw }
    }

    fn too_large(&self) -> Stop {
        if self.text.rest().len() > self.text.record_bytes {
            return self.text.too_large();
        }
        let flaw = flaw(
            "record_too_large",
            format!(
                "A record holds over {MAX_VALUES} values, which is the limit. Split it or, if it is a \
                 whole table, save that as JSON Lines."
            ),
        );
        Stop::Refuse { line: Some(self.text.line), flaw }
    }

    /// Takes the next value as a record or, if it is not `wanted`, steps over it.
    fn record(&mut self, in_list: bool, wanted: bool) -> Result<(), Stop> {
        let line = self.text.line;
        let push = |value: Value, text: &Text, length| match wanted {
            true => self
                .intake
                .push(Some(line), text.check_encoding(length).and_then(|()| as_record(value, in_list))),
            false => Ok(()),
        };
        let cause = match peek(self.text, push)? {
            Parsed::Whole(pushed, length) => {
                self.step(length);
                return pushed;
            }
            Parsed::TooLarge => return Err(self.too_large()),
            Parsed::CutShort if in_list => return Err(Stop::damaged("the list of records never ends")),
            Parsed::CutShort => "the file ends inside the record".to_owned(),
            Parsed::Broken { at, cause } => {
                let before = &self.text.rest().as_bytes()[..at];
                let line_start = memchr::memrchr(b'\n', before).map_or(0, |at| at + 1);
                let column = String::from_utf8_lossy(&before[line_start..]).chars().count()
                    + 1
                    + match line_start {
                        0 => self.indent.unwrap_or(0),
                        _ => 0,
                    };
                format!(
                    "{cause} (line {}, column {column})",
                    line + memchr::memchr_iter(b'\n', before).count() as u64
                )
            }
        };
        if in_list && self.indent.is_none() {
            return Err(self.invalid(&cause));
        }
        if wanted {
            self.intake.push(
                Some(line),
                Err(flaw(
                    "invalid_json",
                    format!("This is not valid JSON: {cause}. Correct or remove the record."),
                )),
            )?;
        }
        self.skip_broken_record(in_list)
    }

    /// A record on one line ends with it. One on several ends where the next starts, as far indented.
    fn skip_broken_record(&mut self, in_list: bool) -> Result<(), Stop> {
        let first_line = self.text.rest().lines().next().unwrap_or_default().trim_end();
        let (spans_lines, indent) = (in_list || first_line == "{", self.indent);
        self.text.skip_line()?;
        self.indent = Some(0);
        while let Some(sign) = self.next_sign()?.filter(|_| spans_lines) {
            if (sign == b'{' && self.indent <= indent)
                || (sign == b']' && (self.indent < indent || self.indent == Some(0)))
            {
                break;
            }
            self.text.skip_line()?;
            self.indent = Some(0);
        }
        Ok(())
    }

    fn list(&mut self, wanted: bool) -> Result<(), Stop> {
        self.step(1);
        loop {
            match self.next_sign()? {
                None => return Err(Stop::damaged("the list of records never ends")),
                Some(b']') => break,
                Some(_) => self.record(true, wanted)?,
            }
        }
        self.step(1);
        Ok(())
    }

    /// Whether the list that starts here is one conversation or one row, not a list of records.
    fn list_is_a_record(&mut self) -> Result<bool, Stop> {
        self.text.want(64 << 10)?;
        let inside = self.text.rest()[1..].trim_start();
        if inside.starts_with(['[', ']']) {
            return Ok(false);
        }
        if inside.starts_with('{') {
            // A first item too long for the window shows what it is by its first key.
            let opens_as_turn =
                ["\"role\"", "\"from\""].iter().any(|key| inside[1..].trim_start().starts_with(key));
            return Ok(parse_prefix(inside).map_or(opens_as_turn, |(first, _)| is_turn(&first)));
        }
        let is_alone = self.intake.is_at_start_of_file();
        let follows = |_: Value, text: &Text, length| text.rest()[length..].trim_start().starts_with('[');
        Ok(!is_alone || matches!(peek(self.text, follows)?, Parsed::Whole(true, _)))
    }

    /// Reads the file's first object if it holds the records, and leaves it if it is one of them.
    fn sole_object(&mut self) -> Result<(), Stop> {
        if self.intake.mapping.records.is_some() {
            return self.wrapper();
        }
        let length = match peek(self.text, |_, _, _| ())? {
            Parsed::Whole((), length) => length,
            Parsed::TooLarge => return self.wrapper(),
            Parsed::Broken { .. } | Parsed::CutShort => return Ok(()),
        };
        self.text.want(length + 4096)?;
        let (object, after) = self.text.rest().split_at(length);
        let is_sole = self.text.at_end && after.trim().trim_matches('`').is_empty();
        let Some(object) = is_sole.then(|| parse(object)).flatten() else { return Ok(()) };
        let entries = object.entries();
        if entries.iter().any(|(_, value)| value.items().first().is_some_and(is_turn)) {
            return Ok(());
        }
        let sound = self.text.check_encoding(length);
        let push = |row| self.intake.push(None, sound.clone().map(|()| row));
        if let Some(pushed) = data_frame::rows(&object).map(|mut rows| rows.try_for_each(push)) {
            self.step(length);
            return pushed;
        }
        let is_record = entries.iter().filter(|(key, _)| is_column_name(key)).count() >= 2;
        let holds_records = |(key, value): &(Cow<str>, Value)| match value {
            Value::List(items) if items.first().is_none_or(|first| first.scalar().is_none()) => {
                is_one_of(key, LIST_KEYS) || (!is_record && matches!(items.first(), Some(Value::Object(_))))
            }
            Value::List(_) => entries.len() == 1 && is_one_of(key, LIST_KEYS),
            _ => false,
        };
        if entries.iter().any(holds_records) { self.wrapper() } else { Ok(()) }
    }

    /// Streams the list of records out of an object such as `{"version": 1, "data": […]}`.
    fn wrapper(&mut self) -> Result<(), Stop> {
        let (too_large, chosen) = (self.too_large(), self.intake.mapping.records.as_deref());
        let (mut lists, mut others) = (Vec::new(), Vec::new());
        self.step(1);
        while self.next_sign()? != Some(b'}') {
            let Parsed::Whole(Some(key), length) =
                peek(self.text, |key, _, _| key.scalar().map(str::to_owned))?
            else {
                return Err(self.invalid("a key or a closing bracket is missing"));
            };
            self.step(length);
            if self.next_sign()? != Some(b':') {
                return Err(self.invalid("a colon is missing after a key"));
            }
            self.step(1);
            let is_list = self.next_sign()? == Some(b'[');
            self.text.want(4096)?;
            let is_chosen = chosen.is_some_and(|chosen| same_name(chosen, &key));
            let of_objects =
                is_list && self.text.rest()[1..].trim_start().starts_with('{') && !self.list_is_a_record()?;
            if of_objects || (is_list && (is_chosen || is_one_of(&key, LIST_KEYS))) {
                self.list(is_chosen || (chosen.is_none() && lists.is_empty()))?;
                lists.push(key);
            } else {
                self.record(true, false)?;
                others.push(key);
            }
            if lists.len() + others.len() > 1000 {
                return Err(too_large);
            }
        }
        self.step(1);
        if chosen.map_or(lists.len() > 1, |chosen| !lists.iter().any(|key| same_name(key, chosen))) {
            let question = Question::new(format!(
                "The file's lists of records are: {}. Choose one with `records` in a mapping.",
                listed(&lists)
            ));
            return Err(Stop::Ask(question.one_of(&lists, Change::Records)));
        }
        let read = chosen.or(lists.first().map(String::as_str)).ok_or(too_large)?;
        if !others.is_empty() {
            let message = format!(
                "The records were read from {}. Not used: {}. Copy into each record what it needs.",
                quoted(read),
                listed(others)
            );
            self.intake.warn(None, "unused_columns", message);
        }
        Ok(())
    }
}

/// Gives names to a record that has none.
fn as_record(value: Value, in_list: bool) -> Result<Value, Flaw> {
    // A record that went through a JSON encoder twice.
    if let Some(inner @ Value::Object(_)) =
        value.scalar().filter(|text| text.starts_with('{')).and_then(parse)
    {
        return Ok(inner.into_owned());
    }
    Ok(match value {
        Value::Object(_) => value,
        Value::Text(_) if in_list => Value::object([("text", value)]),
        Value::List(ref items) if items.first().is_some_and(is_turn) => Value::object([("messages", value)]),
        Value::List(items) => {
            Value::Object((0..).map(|index| column_name(index).into()).zip(items).collect())
        }
        _ => {
            return Err(flaw(
                "invalid_json",
                "A record must be a JSON object, in { and }. Correct or remove this one.",
            ));
        }
    })
}
