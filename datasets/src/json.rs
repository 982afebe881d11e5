//! JSON text to values and back.
//!
//! The parser is our own because datasets need what strict parsers refuse or lose: Python's spellings
//! (`NaN`, `True`, single quotes), trailing commas, numbers digit for digit, an error for a repeated
//! key, and knowing a value that is cut short from one that is wrong.

use std::borrow::Cow;
use std::fmt::Write;

use wide::u8x16;

use crate::value::Value;

const MAX_DEPTH: usize = 100;
/// Values in one record. A parsed value takes many times the bytes of its text.
pub const MAX_VALUES: usize = 250_000;

#[derive(Debug, PartialEq)]
pub enum Error {
    /// The text ended inside the value.
    Incomplete,
    TooManyValues,
    Syntax {
        at: usize,
        cause: &'static str,
    },
}

/// The value at the start of `text`, and the bytes it took.
pub fn parse_prefix(text: &str) -> Result<(Value<'_>, usize), Error> {
    let mut parser = Parser { text, at: 0, values: 0, in_cell: false };
    let mut value = Value::Null;
    parser.value(0, &mut value)?;
    Ok((value, parser.at))
}

pub fn parse(text: &str) -> Option<Value<'_>> {
    Parser { text, at: 0, values: 0, in_cell: false }.whole()
}

fn parse_cell(text: &str) -> Option<Value<'_>> {
    Parser { text, at: 0, values: 0, in_cell: true }.whole()
}

/// Tables hold lists and objects as text. This gives them back their shape.
pub fn structured<'v>(value: &'v Value<'v>) -> Cow<'v, Value<'v>> {
    match value {
        Value::Text(text) if text.trim_start().starts_with(['[', '{']) => {
            parse_cell(text).map_or(Cow::Borrowed(value), Cow::Owned)
        }
        _ => Cow::Borrowed(value),
    }
}

/// The length of the run of bytes that are not `quote`, a backslash or a control character.
#[inline(always)]
fn plain_run(bytes: &[u8], quote: u8) -> usize {
    let first_in = |block: &[u8; 16]| {
        let block = u8x16::from_array(*block);
        let is = |byte| block.simd_eq(u8x16::splat(byte));
        let found = (is(quote) | is(b'\\') | block.simd_eq(block & u8x16::splat(0x1f))).to_bitmask();
        (found != 0).then(|| found.trailing_zeros() as usize)
    };
    for (index, block) in bytes.as_chunks().0.iter().enumerate() {
        if let Some(at) = first_in(block) {
            return index * 16 + at;
        }
    }
    match bytes.last_chunk() {
        // This block overlaps the one before, in which nothing was found.
        Some(block) => first_in(block).map_or(bytes.len(), |at| bytes.len() - 16 + at),
        None => bytes.iter().take_while(|&&b| b >= 0x20 && b != quote && b != b'\\').count(),
    }
}

/// The slot holds null, which need not be dropped.
#[inline(always)]
fn fill<'a>(slot: &mut Value<'a>, value: Value<'a>) {
    std::mem::forget(std::mem::replace(slot, value));
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    values: usize,
    /// NumPy prints a list of objects with line breaks for commas, and pandas saves that in cells.
    in_cell: bool,
}

impl<'a> Parser<'a> {
    fn whole(mut self) -> Option<Value<'a>> {
        let mut value = Value::Null;
        self.value(0, &mut value).ok()?;
        self.text[self.at..].trim().is_empty().then_some(value)
    }

    fn wrong<T>(&self, cause: &'static str) -> Result<T, Error> {
        Err(Error::Syntax { at: self.at, cause })
    }

    fn byte(&self) -> Result<u8, Error> {
        self.text.as_bytes().get(self.at).copied().ok_or(Error::Incomplete)
    }

    #[inline(always)]
    fn token(&mut self) -> Result<u8, Error> {
        loop {
            match self.byte()? {
                b' ' | b'\n' | b'\t' | b'\r' => self.at += 1,
                byte => return Ok(byte),
            }
        }
    }

    /// Values are built where they will stay: handing them up took a third of the parser's time.
    #[inline(always)]
    fn value(&mut self, depth: usize, slot: &mut Value<'a>) -> Result<(), Error> {
        self.values += 1;
        if self.values > MAX_VALUES {
            return Err(Error::TooManyValues);
        }
        match self.token()? {
            b'{' | b'[' if depth == MAX_DEPTH => self.wrong("brackets are nested more than 100 deep")?,
            b'{' => self.object(depth, slot)?,
            b'[' => self.list(depth, slot)?,
            quote @ (b'"' | b'\'') => match self.plain_string(quote) {
                Some(text) => fill(slot, Value::text(text)),
                None => fill(slot, Value::text(self.escaped_string(quote)?)),
            },
            _ => fill(slot, self.word()?),
        }
        Ok(())
    }

    /// Steps over the opening bracket or a comma; false once it has stepped over `close`.
    #[inline(always)]
    fn next_item(&mut self, first: bool, close: u8) -> Result<bool, Error> {
        match self.token()? {
            _ if first => self.at += 1,
            b',' => self.at += 1,
            byte if byte == close => {}
            b'{' if self.in_cell && self.text[..self.at].ends_with("}\n ") => {}
            _ => {
                return self.wrong(
                    "a comma or a closing bracket is missing, or a quote inside a text is not escaped",
                );
            }
        }
        let closed = self.token()? == close;
        self.at += usize::from(closed);
        Ok(!closed)
    }

    fn list(&mut self, depth: usize, slot: &mut Value<'a>) -> Result<(), Error> {
        let mut items = Vec::with_capacity(4);
        while self.next_item(items.is_empty(), b']')? {
            self.value(depth + 1, items.push_mut(Value::Null))?;
        }
        fill(slot, Value::List(items));
        Ok(())
    }

    fn object(&mut self, depth: usize, slot: &mut Value<'a>) -> Result<(), Error> {
        let mut entries: Vec<(Cow<'a, str>, Value<'a>)> = Vec::with_capacity(2);
        while self.next_item(entries.is_empty(), b'}')? {
            let quote @ (b'"' | b'\'') = self.byte()? else {
                return self.wrong("a key in straight quotes was expected");
            };
            match self.plain_string(quote) {
                Some(key) => entries.push((key.into(), Value::Null)),
                None => entries.push((self.escaped_string(quote)?.into(), Value::Null)),
            }
            let ((key, value), earlier) = entries.split_last_mut().expect("an entry was just added");
            // Only the first keys are compared, which keeps huge objects linear.
            if earlier.iter().take(32).any(|(other, _)| other == key) {
                return self.wrong("an object has the same key twice");
            }
            if self.token()? != b':' {
                return self.wrong("a colon is missing after a key");
            }
            self.at += 1;
            self.value(depth + 1, value)?;
        }
        fill(slot, Value::Object(entries));
        Ok(())
    }

    fn word(&mut self) -> Result<Value<'a>, Error> {
        let rest = &self.text[self.at..];
        let length = rest.bytes().take_while(|b| b.is_ascii_alphanumeric() || b"+-.".contains(b)).count();
        let value = match &rest[..length] {
            _ if length == rest.len() => return Err(Error::Incomplete),
            "true" | "True" => Value::Bool(true),
            "false" | "False" => Value::Bool(false),
            "null" | "None" | "NaN" | "nan" | "Infinity" | "-Infinity" => Value::Null,
            number if serde_json::from_str::<serde::de::IgnoredAny>(number).is_ok() => {
                Value::Number(number.into())
            }
            _ => return self.wrong("a value was expected"),
        };
        self.at += length;
        Ok(value)
    }

    /// The string that starts here, if it needs no unescaping.
    #[inline(always)]
    fn plain_string(&mut self, quote: u8) -> Option<&'a str> {
        let rest = &self.text[self.at + 1..];
        let length = plain_run(rest.as_bytes(), quote);
        (rest.as_bytes().get(length) == Some(&quote)).then(|| {
            self.at += length + 2;
            &rest[..length]
        })
    }

    fn escaped_string(&mut self, quote: u8) -> Result<String, Error> {
        self.at += 1;
        // Room for the text up to the next quote is nearly always room for it all.
        let room = memchr::memchr(quote, &self.text.as_bytes()[self.at..]).unwrap_or(0);
        let mut unescaped = String::with_capacity(room);
        loop {
            let start = self.at;
            self.at += plain_run(&self.text.as_bytes()[start..], quote);
            let run = &self.text[start..self.at];
            let byte = self.byte()?;
            if byte == b'\n' {
                return self.wrong("the line ends inside a text; write a line break as \\n");
            }
            self.at += 1;
            unescaped.push_str(run);
            if byte == quote {
                return Ok(unescaped);
            }
            unescaped.push(if byte == b'\\' { self.escape()? } else { byte.into() });
        }
    }

    #[inline(always)]
    fn escape(&mut self) -> Result<char, Error> {
        let letter = self.byte()?;
        self.at += 1;
        let code = match letter {
            b'"' | b'\'' | b'\\' | b'/' => letter.into(),
            b'n' => 0x0a,
            b't' => 0x09,
            b'r' => 0x0d,
            b'b' => 0x08,
            b'f' => 0x0c,
            b'x' => self.hex(2)?,
            b'U' => self.hex(8)?,
            b'u' => self.utf16()?,
            _ => return self.wrong("a backslash starts no known escape; write it as \\\\"),
        };
        char::from_u32(code).map_or_else(|| self.wrong("a \\u escape is half of a character"), Ok)
    }

    fn utf16(&mut self) -> Result<u32, Error> {
        let high = self.hex(4)?;
        if !(0xd800..0xdc00).contains(&high) {
            return Ok(high);
        }
        for expected in *b"\\u" {
            if self.byte()? != expected {
                return Ok(high);
            }
            self.at += 1;
        }
        Ok(match self.hex(4)? {
            low @ 0xdc00..0xe000 => 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00),
            _ => high,
        })
    }

    fn hex(&mut self, digits: usize) -> Result<u32, Error> {
        let mut code = 0;
        for _ in 0..digits {
            let Some(digit) = char::from(self.byte()?).to_digit(16) else {
                return self.wrong("an escape lacks its hexadecimal digits; write a backslash as \\\\");
            };
            code = code << 4 | digit;
            self.at += 1;
        }
        Ok(code)
    }
}

pub fn write_text(out: &mut String, mut text: &str) {
    out.push('"');
    loop {
        let run = plain_run(text.as_bytes(), b'"');
        out.push_str(&text[..run]);
        match text.as_bytes().get(run) {
            None => break,
            Some(b'"') => out.push_str("\\\""),
            Some(b'\\') => out.push_str("\\\\"),
            Some(b'\n') => out.push_str("\\n"),
            Some(b'\t') => out.push_str("\\t"),
            Some(b'\r') => out.push_str("\\r"),
            Some(control) => write!(out, "\\u{control:04x}").expect("a string takes any text"),
        }
        text = &text[run + 1..];
    }
    out.push('"');
}

pub fn write_list<T>(out: &mut String, items: &[T], write_item: impl Fn(&mut String, &T)) {
    write_between(out, ['[', ']'], items, write_item);
}

fn write_between<T>(
    out: &mut String,
    brackets: [char; 2],
    items: &[T],
    write_item: impl Fn(&mut String, &T),
) {
    out.push(brackets[0]);
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            out.push(',');
        }
        write_item(out, item);
    }
    out.push(brackets[1]);
}

pub fn write(out: &mut String, value: &Value) {
    match value {
        Value::Null => out.push_str("null"),
        Value::Bool(_) | Value::Number(_) => out.extend(value.scalar()),
        Value::Text(text) => write_text(out, text),
        Value::Image(picture) => write_text(out, &picture.place),
        Value::List(items) => write_list(out, items, write),
        Value::Object(entries) => write_between(out, ['{', '}'], entries, |out, (key, value)| {
            write_text(out, key);
            out.push(':');
            write(out, value);
        }),
    }
}

pub fn to_string(value: &Value) -> String {
    let mut out = String::new();
    write(&mut out, value);
    out
}
