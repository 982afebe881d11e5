//! From bytes to loosely shaped records, judging each layer by its content.

mod archive;
mod collection;
mod data_frame;
mod delimited;
mod fasttext;
mod file_names;
mod images;
mod json;
mod parquet;
mod parts;
mod plain;
mod table;
mod text;
mod xlsx;

use std::cell::Cell;
use std::io::{self, Cursor, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};

use self::text::Text;
use crate::album::Album;
use crate::fault::{Stop, flaw};
use crate::image::has_image_magic;
use crate::intake::Intake;
use crate::question::{Change, Question};
use crate::slice::{Slice, Spool};
use crate::{Format, Layout, Limits};

const HEAD_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Gzip,
    Zstd,
    Zip,
    Tar,
    Parquet,
    Image,
    /// Something that cannot be read, and the remedy.
    Foreign(&'static str),
    Text,
}

impl Kind {
    fn of(head: &[u8]) -> Self {
        let at = |offset: usize, magic: &[u8]| head.get(offset..).is_some_and(|rest| rest.starts_with(magic));
        match head {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Zip,
            _ if at(257, b"ustar\0") || at(257, b"ustar  \0") => Self::Tar,
            [b'P', b'A', b'R', b'1', 0x15, ..] => Self::Parquet,
            _ if has_image_magic(head) => Self::Image,
            _ if at(0, b"\xd0\xcf\x11\xe0") => Self::Foreign(
                "an old or password-protected Office file. Save it as xlsx or CSV, without a password",
            ),
            _ if at(0, b"{\\rtf1") => {
                Self::Foreign("rich text, as TextEdit and WordPad save. Save it as plain text")
            }
            _ if at(0, b"%PDF-") => Self::Foreign("a PDF. Export its text as plain text or JSONL"),
            _ if at(0, b"7z\xbc\xaf")
                || at(0, b"Rar!\x1a")
                || at(0, b"\xfd7zXZ")
                || (at(0, b"BZh") && at(4, b"1AY&SY")) =>
            {
                Self::Foreign("packed with 7z, rar, xz or bzip2. Pack it with zip, tar, gzip or zstd")
            }
            _ if at(0, b"ARROW1\0") || at(0, b"\xff\xff\xff\xff") => {
                Self::Foreign("an Arrow file. Export it as Parquet")
            }
            _ if at(0, b"\xff\xfe\0\0") || at(0, b"\0\0\xfe\xff") => {
                Self::Foreign("UTF-32 text. Save it as UTF-8")
            }
            _ if at(0, b"version https://git-lfs") => {
                Self::Foreign("a Git LFS pointer, not the data. Run `git lfs pull` and upload the file again")
            }
            _ if text::is_binary(head) => Self::Foreign(
                "binary data of an unknown kind. Use JSONL, JSON, CSV, Parquet, xlsx, text, zip or tar",
            ),
            _ => Self::Text,
        }
    }
}

/// What is left of the limits that hold for an upload as a whole.
struct Budget<'a> {
    album: &'a Album,
    limits: &'a Limits,
    bytes: Cell<u64>,
    entries: Cell<u64>,
}

impl Budget<'_> {
    fn spend_bytes(&self, bytes: u64) -> io::Result<()> {
        self.bytes.set(self.bytes.get().checked_sub(bytes).ok_or_else(|| {
            let ratio = self.limits.expansion_ratio;
            let message = format!(
                "The file unpacks to over {ratio} times its size, which is the limit. Upload it unpacked."
            );
            io::Error::other(flaw("expansion_limit", message))
        })?);
        Ok(())
    }

    fn afford_entries(&self, entries: u64) -> Result<(), Stop> {
        if entries <= self.entries.get() {
            return Ok(());
        }
        let limit = self.limits.archive_entries;
        Err(Stop::refuse(
            "entry_limit",
            format!("The archive has more entries than the limit of {limit}. Split it."),
        ))
    }

    fn spend_entry(&self) -> Result<(), Stop> {
        self.afford_entries(1)?;
        self.entries.set(self.entries.get() - 1);
        Ok(())
    }

    fn deeper(&self, depth: u32) -> Result<u32, Stop> {
        if depth < self.limits.nesting {
            return Ok(depth + 1);
        }
        let message =
            format!("The file is packed in more layers than the limit of {depth}. Pack it only once.");
        Err(Stop::refuse("nesting_limit", message))
    }
}

/// Charges what a decompressor gives to the budget.
struct Metered<'a, R>(R, &'a Budget<'a>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        self.1.spend_bytes(read as u64)?;
        Ok(read)
    }
}

/// Bytes with their compression taken off, and what they turned out to be.
struct Opened<'a> {
    kind: Kind,
    stream: Box<dyn Read + 'a>,
    /// The same bytes, where they lie uncompressed in a file.
    slice: Option<Slice>,
    depth: u32,
}

impl<'a> Opened<'a> {
    fn new(
        mut stream: Box<dyn Read + 'a>,
        depth: u32,
        budget: &'a Budget,
        intake: &mut Intake,
    ) -> Result<Self, Stop> {
        let mut head = Vec::new();
        stream.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        let kind = Kind::of(&head);
        let stream = Cursor::new(head).chain(stream);
        let (name, inner): (_, Box<dyn Read>) = match kind {
            Kind::Gzip => ("gzip", Box::new(flate2::read::MultiGzDecoder::new(stream))),
            Kind::Zstd => ("zstd", Box::new(zstd::Decoder::new(stream)?)),
            _ => return Ok(Self { kind, stream: Box::new(stream), slice: None, depth }),
        };
        intake.entered(name);
        Self::new(Box::new(Metered(inner, budget)), budget.deeper(depth)?, budget, intake)
    }

    fn from_slice(slice: Slice, depth: u32, budget: &'a Budget, intake: &mut Intake) -> Result<Self, Stop> {
        let opened = Self::new(Box::new(slice.clone()), depth, budget, intake)?;
        Ok(Self { slice: (opened.depth == depth).then_some(slice), ..opened })
    }

    /// For the formats that are read from their end.
    fn into_slice(mut self, intake: &Intake) -> Result<Slice, Stop> {
        self.slice.map_or_else(|| Spool::new(&intake.options.scratch).keep(&mut self.stream), Ok)
    }
}

pub fn read(source: Slice, album: &Album, intake: &mut Intake) -> Result<(), Stop> {
    let options = intake.options;
    let limits = &options.limits;
    let bytes = source.length.max(1 << 20).saturating_mul(limits.expansion_ratio);
    let budget = Budget { album, limits, bytes: bytes.into(), entries: limits.archive_entries.into() };
    let opened = Opened::from_slice(source, 0, &budget, intake)?;
    read_opened(opened, &options.filename, &budget, intake)?;
    intake.settle()
}

fn read_opened(opened: Opened, name: &str, budget: &Budget, intake: &mut Intake) -> Result<(), Stop> {
    let unsupported = |what| Err(Stop::refuse("unsupported_file", format!("The file is {what}.")));
    let depth = opened.depth;
    match opened.kind {
        Kind::Parquet => {
            let slice = opened.into_slice(intake)?;
            contain_panics(|| parquet::read(slice, budget, intake))
        }
        Kind::Zip => {
            let zip = opened.into_slice(intake)?;
            if archive::is_document(&zip, budget)? {
                return contain_panics(|| xlsx::read(zip, budget, intake));
            }
            collection::read(archive::Unpacker::new(budget, intake).zip(&zip, depth)?, budget, intake)
        }
        Kind::Tar => collection::read(archive::Unpacker::new(budget, intake).tar(opened)?, budget, intake),
        Kind::Image => {
            unsupported("a single image. Upload a zip or tar of images, with their labels or captions")
        }
        Kind::Foreign(what) => unsupported(what),
        Kind::Text | Kind::Gzip | Kind::Zstd => read_text(opened.stream, name, intake),
    }
}

/// The Parquet and workbook libraries panic on some damaged files.
fn contain_panics(read: impl FnOnce() -> Result<(), Stop>) -> Result<(), Stop> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(Stop::damaged("its structure is not valid")))
}

/// A name's extension in lower case, not counting that of its compression.
fn extension(name: &str) -> String {
    let name = crate::gallery::name_of(name).to_lowercase();
    let name =
        [".gz", ".zst", ".zstd"].iter().find_map(|packing| name.strip_suffix(packing)).unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}

fn read_text(stream: impl Read, name: &str, intake: &mut Intake) -> Result<(), Stop> {
    let mut text = Text::new(stream, intake.mapping.text_encoding(), intake.options.limits.record_bytes)?;
    let outcome = read_syntax(&mut text, &extension(name), intake);
    text.report_encoding(intake);
    outcome
}

fn read_syntax(text: &mut Text, extension: &str, intake: &mut Intake) -> Result<(), Stop> {
    let format = intake.mapping.format;
    if format.map_or_else(|| json::is_json(text.rest(), extension), |format| format == Format::Json) {
        intake.entered("json");
        return json::read(text, intake);
    }
    let start = text.rest().trim_start().chars().take(14).collect::<String>().to_lowercase();
    if format.is_none() && ["<!doctype html", "<html", "<?xml"].iter().any(|tag| start.starts_with(tag)) {
        let question = Question::new(
            "The file is HTML or XML, as a failed download often is. Download the raw data again or, to \
             train on the markup itself, set `format` to text in a mapping.",
        );
        return Err(Stop::Ask(question.answer(Change::Format(Format::Text))));
    }
    if format.is_none() && intake.mapping.layout != Some(Layout::Text) && fasttext::is_fasttext(text.rest()) {
        return fasttext::read(text, intake);
    }
    match delimited::Dialect::sniff(text, extension, intake.mapping).filter(|_| format != Some(Format::Text))
    {
        Some(dialect) => delimited::read(text, dialect, intake),
        None => plain::read(text, intake),
    }
}
