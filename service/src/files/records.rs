//! What a dataset was understood as: its report, and its canonical records page by page.

use std::io::{self, Write};

use futures::TryStreamExt;
use serde::Serialize;
use serde_json::value::RawValue;
use tokio::io::AsyncBufReadExt;
use tokio_util::io::StreamReader;
use tunery_datasets::{Mapping, Report};
use utoipa::ToSchema;

use super::{FileRow, Purpose};
use crate::{
    Error, Result, Service,
    access::Caller,
    blobs::Blob,
    wire::{ListTag, Page, PageQuery, object_tag},
};

/// Part of the stored format: `files.record_offsets` has one entry for this many records.
const INDEX_STRIDE: u64 = 1000;
const PAGE_BYTES: usize = 16 << 20;

object_tag!(ReportTag = "file.report");

#[derive(Debug, Serialize, ToSchema)]
pub struct FileReport {
    #[schema(inline)]
    pub object: ReportTag,
    pub file_id: String,
    #[serde(flatten)]
    pub report: Report,
    /// What the file was read with.
    pub mapping: Option<Mapping>,
    /// How many records of `validation_file` are also in this one, if that was asked.
    pub overlap: Option<u64>,
}

/// One canonical record.
#[derive(Debug, Serialize, ToSchema)]
#[schema(value_type = Object)]
pub struct Record(Box<RawValue>);

impl Record {
    pub fn json(&self) -> &str {
        self.0.get()
    }
}

impl Service {
    pub async fn file_report(
        &self,
        caller: &Caller,
        id: &str,
        validation_file: Option<&str>,
    ) -> Result<FileReport> {
        let (file, report, records) = self.dataset(caller, id).await?;
        let overlap = match validation_file {
            Some(other) => Some(self.overlap(&records, &self.dataset(caller, other).await?.2).await?),
            None => None,
        };
        let mapping = file.mapping.map(|mapping| mapping.0);
        Ok(FileReport { object: ReportTag::Tag, file_id: id.to_owned(), report, mapping, overlap })
    }

    /// A record's id is its position among the canonical records, from 1.
    pub async fn list_records(&self, caller: &Caller, id: &str, query: &PageQuery) -> Result<Page<Record>> {
        let limit = query.rows(100)? as usize - 1;
        let after: u64 = (query.after.as_deref().unwrap_or("0").parse())
            .map_err(|_| Error::invalid_value("after", "give the `last_id` of the page before"))?;
        let (file, _, records) = self.dataset(caller, id).await?;
        let start =
            file.record_offsets.and_then(|offsets| offsets.get((after / INDEX_STRIDE) as usize).copied());
        let range = start.map(|start| start as u64..records.content.bytes).filter(|range| !range.is_empty());

        let (mut data, mut has_more) = (Vec::new(), false);
        if let Some(range) = range {
            let chunks = self.storage.read(&records.object_key, Some(range)).await?;
            let mut lines = StreamReader::new(chunks.map_err(io::Error::other)).lines();
            let (mut to_skip, mut bytes) = (after % INDEX_STRIDE, 0);
            while !has_more && let Some(line) = lines.next_line().await? {
                if to_skip > 0 {
                    to_skip -= 1;
                } else if data.len() == limit || bytes >= PAGE_BYTES {
                    has_more = true;
                } else {
                    bytes += line.len();
                    data.push(Record(RawValue::from_string(line)?));
                }
            }
        }
        let position = |offset: usize| (!data.is_empty()).then(|| (after + offset as u64).to_string());
        Ok(Page {
            object: ListTag::Tag,
            first_id: position(1),
            last_id: position(data.len()),
            data,
            has_more,
        })
    }

    pub(crate) async fn overlap(&self, training: &Blob, validation: &Blob) -> Result<u64> {
        let (training, validation) = (self.spool_blob(training).await?, self.spool_blob(validation).await?);
        let scratch = self.settings.scratch_dir.clone();
        Ok(tokio::task::spawn_blocking(move || {
            tunery_datasets::overlap(&training.path(), &validation.path(), &scratch)
        })
        .await??)
    }

    async fn dataset(&self, caller: &Caller, id: &str) -> Result<(FileRow, Report, Blob)> {
        if self.settled_file(caller, id).await?.purpose != Purpose::FineTune {
            let message =
                format!("{id} was stored without being read. Upload it with the purpose `fine-tune`.");
            return Err(Error::invalid("not_a_dataset", message));
        }
        let mut file = FileRow::load(self.db(), &caller.project_id, id).await?;
        match (file.report.take(), file.records_blob_id) {
            (Some(report), Some(records)) => Ok((file, report.0, Blob::load(self.db(), records).await?)),
            _ => Err(file.not_ready()),
        }
    }
}

/// Notes where every thousandth line starts as the lines are written.
pub(super) struct Indexed<W> {
    inner: W,
    bytes: u64,
    lines: u64,
    pub offsets: Vec<i64>,
}

impl<W> Indexed<W> {
    pub fn new(inner: W) -> Self {
        Self { inner, bytes: 0, lines: 0, offsets: vec![0] }
    }
}

impl<W: Write> Write for Indexed<W> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(buffer)?;
        for newline in memchr::memchr_iter(b'\n', &buffer[..written]) {
            self.lines += 1;
            if self.lines.is_multiple_of(INDEX_STRIDE) {
                self.offsets.push((self.bytes + newline as u64 + 1) as i64);
            }
        }
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
