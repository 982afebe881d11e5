//! The chore that turns an uploaded file into canonical records and a report.

use std::io::{BufWriter, Write};

use sqlx::types::Json;
use tunery_datasets::{Layout, Options, Report};

use super::{FileRow, FileStatus, Purpose, records::Indexed};
use crate::{
    Error, Result, Service,
    blobs::Blob,
    changes::{self, Topic},
    chores::Status,
    scratch::BUFFER_BYTES,
    text,
    webhooks::events,
};

struct Reading {
    report: Report,
    records: Blob,
    offsets: Vec<i64>,
    images: Option<Blob>,
}

impl Service {
    pub(crate) async fn read_file(&self, id: &str) -> Result<Status> {
        let Some(file) = FileRow::unsettled(self.db(), id).await? else { return Ok(Status::Done) };
        if file.purpose != Purpose::FineTune {
            self.settle(id, FileStatus::Processed, None, None).await?;
            return Ok(Status::Done);
        }
        let blob = file.blob(self.db()).await?;
        let reading = self.parse(file, &blob).await?;
        let (status, details) = match reading.report.refusal() {
            Some(why) => (FileStatus::Error, Some(why)),
            None => (FileStatus::Processed, invalid_records(&reading.report)),
        };
        self.settle(id, status, details.as_deref(), Some(&reading)).await?;
        Ok(Status::Done)
    }

    pub(crate) async fn reject_file(&self, id: &str, why: &str) -> Result<()> {
        self.settle(id, FileStatus::Error, Some(why), None).await
    }

    async fn parse(&self, file: FileRow, blob: &Blob) -> Result<Reading> {
        let (source, records, images) = (self.spool_blob(blob).await?, self.scratch()?, self.scratch()?);
        let album = images.0.try_clone()?;
        let options = Options {
            filename: file.filename,
            mapping: file.mapping.map(|mapping| mapping.0),
            limits: self.settings.dataset_limits.clone(),
            scratch: self.settings.scratch_dir.clone(),
        };
        let parsing = tokio::task::spawn_blocking(move || {
            let mut writer = BufWriter::with_capacity(BUFFER_BYTES, Indexed::new(&records.0));
            let report = tunery_datasets::read_with_pictures(&source.path(), &options, &mut writer, album)?;
            writer.flush()?;
            let mut offsets = writer.into_parts().0.offsets;
            // What was written before a file was refused is only a part of it.
            if report.refusal().is_some() {
                records.0.set_len(0)?;
                offsets.clear();
            }
            std::io::Result::Ok((report, offsets, records))
        });
        let (report, offsets, records) = parsing.await.map_err(|_| {
            Error::invalid(
                "reader_fault",
                "The reader failed on this file. Save it as JSONL, and tell the operator.",
            )
        })??;
        let records = self.store_blob(&file.project_id, records.into_stream()?).await?;
        let images = match report.layout.filter(|_| report.refusal().is_none()) {
            Some(Layout::LabelledImages | Layout::CaptionedImages) => {
                Some(self.store_blob(&file.project_id, images.into_stream()?).await?)
            }
            _ => None,
        };
        Ok(Reading { report, records, offsets, images })
    }

    async fn settle(
        &self,
        id: &str,
        status: FileStatus,
        details: Option<&str>,
        read: Option<&Reading>,
    ) -> Result<()> {
        let mut tx = self.db().begin().await?;
        let settled = sqlx::query(
"UPDATE files SET status = $2, status_details = $3, report = $4, records_blob_id = $5, record_offsets = $6,
                 images_blob_id = $7
             WHERE id = $1 AND status = 'uploaded'",
        )
        .bind(id)
        .bind(status)
        .bind(details.map(text::storable))
        .bind(read.map(|read| Json(&read.report)))
        .bind(read.map(|read| read.records.id))
        .bind(read.map(|read| &read.offsets))
        .bind(read.and_then(|read| Some(read.images.as_ref()?.id)))
        .execute(&mut *tx)
        .await?;
        if settled.rows_affected() == 1 {
            events::about_file(&mut tx, id).await?;
        }
        changes::announce(&mut *tx, Topic::Files).await?;
        Ok(tx.commit().await?)
    }
}

/// A sentence on the records that cannot be used, with the first of them, if there are any.
pub(crate) fn invalid_records(report: &Report) -> Option<String> {
    let first = report.first_error()?;
    let invalid = report.records.saturating_sub(report.valid_records);
    Some(format!("{invalid} of {} records are invalid. {first}", report.records))
}
