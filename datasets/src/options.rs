//! What a caller may tell the reader: limits, and a user's answers to the report's questions.

use std::collections::BTreeMap;
use std::path::PathBuf;

use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Layout;
use crate::fault::quoted;
use crate::layouts;

#[derive(Clone, Debug)]
pub struct Options {
    /// A hint at most: it only breaks ties that the content leaves open.
    pub filename: String,
    pub mapping: Option<Mapping>,
    pub limits: Limits,
    /// An existing folder for temporary files, which have no names and vanish when closed.
    pub scratch: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Limits {
    /// The size of one record, as UTF-8.
    pub record_bytes: u64,
    /// Files and folders in an archive, those of inner archives included.
    pub archive_entries: u64,
    /// Layers of compression and archiving: a `.tar.gz` has two.
    pub nesting: u32,
    /// Bytes unpacked for each byte of the file, which counts as 1 MiB if it is smaller.
    pub expansion_ratio: u64,
    /// Width times height of one image.
    pub image_pixels: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            record_bytes: 16 << 20,
            archive_entries: 5_000_000,
            nesting: 4,
            expansion_ratio: 200,
            image_pixels: 150_000_000,
        }
    }
}

/// How to read a file whose report asked a question, or that was understood wrongly.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Mapping {
    /// Needed only where `columns` does not imply it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
    /// For each field of the layout, the column or nested path that holds it: `answers.text[0]`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub columns: BTreeMap<String, String>,
    /// The syntax of a text file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<Format>,
    /// Whether a table has a header row. Without one, its columns are `column_1`, `column_2`, …
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header: Option<bool>,
    /// The one character between a table's cells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delimiter: Option<String>,
    /// A text encoding's name, such as `utf-8`, `windows-1251` or `shift_jis`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<String>,
    /// The sheet of a workbook.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sheet: Option<String>,
    /// The part of an archive to read: a folder, a file, or a split such as `train`. `*` is all of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// Where an image's file name holds its label: `{label}_*` for `Bengal_12.jpg`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file_pattern: Option<String>,
    /// The key of the list of records, in a JSON file that is one object.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub records: Option<String>,
}

/// The syntax of a text file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Json,
    Table,
    Text,
}

#[derive(Debug)]
pub struct Mistake {
    /// The key of the mapping that is at fault.
    pub key: &'static str,
    pub message: String,
}

impl Mapping {
    /// Finds the mistakes that show without the data.
    pub fn check(&self) -> Result<(), Mistake> {
        let wrong = |key, message: &str| Err(Mistake { key, message: message.to_owned() });
        layouts::check_mapping(self).map_err(|message| Mistake { key: "columns", message })?;
        if self.delimiter.is_some() && self.delimiter_byte().is_none() {
            return wrong("delimiter", "`delimiter` must be one ASCII character, such as \";\" or a tab.");
        }
        if let Some(name) = self.encoding.as_ref().filter(|_| self.text_encoding().is_none()) {
            let message =
                format!("{} is not a known encoding. Try utf-8, utf-16le or windows-1252.", quoted(name));
            return wrong("encoding", &message);
        }
        if let Some(pattern) = &self.file_pattern {
            if pattern.matches("{label}").count() != 1 || pattern.matches('*').count() > 3 {
                let message = "`file_pattern` needs one {label} and at most three *, as in \"{label}_*\".";
                return wrong("file_pattern", message);
            }
            if !self.columns.is_empty() || self.layout.is_some_and(|layout| layout != Layout::LabelledImages)
            {
                let message = "`file_pattern` labels images by itself. Leave out `columns` and `layout`.";
                return wrong("file_pattern", message);
            }
        }
        Ok(())
    }

    pub(crate) fn part(&self) -> Option<&str> {
        self.folder.as_deref().map(|folder| folder.trim_matches('/'))
    }

    pub(crate) fn delimiter_byte(&self) -> Option<u8> {
        match self.delimiter.as_ref()?.as_bytes() {
            b"\\t" | b"tab" => Some(b'\t'),
            &[byte] if !b"\"\r\n".contains(&byte) => Some(byte),
            _ => None,
        }
    }

    pub(crate) fn text_encoding(&self) -> Option<&'static Encoding> {
        Encoding::for_label_no_replacement(self.encoding.as_ref()?.as_bytes())
    }
}
