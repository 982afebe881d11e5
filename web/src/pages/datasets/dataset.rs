//! One dataset: its report, its records, or the form that maps it.

use askama::Template;
use axum::{
    extract::{Path, Query},
    response::Response,
};
use serde::{Deserialize, Serialize};
use tunery_service::{
    Error,
    datasets::Severity,
    files::{File, FileStatus, Purpose},
};

use super::{
    Standing,
    records::{Extent, Form, Records},
    report::Reading,
};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Tab {
    #[default]
    Report,
    Records,
    Record,
    Mapping,
}

#[derive(Deserialize)]
pub struct View {
    #[serde(default)]
    tab: Tab,
    /// The position of the first record to show.
    from: Option<u64>,
}

#[derive(Template)]
#[template(path = "datasets/dataset.html")]
struct DatasetPage {
    frame: Frame,
    file: File,
    tab: Tab,
    reading: Option<Reading>,
    records: Option<Records>,
}

impl DatasetPage {
    fn standing(&self) -> Standing {
        if self.file.purpose != Purpose::FineTune && self.file.status == FileStatus::Processed {
            return Standing { tone: "", words: "Stored" };
        }
        let reading = self.reading.as_ref();
        let has_question = reading.is_some_and(|reading| reading.report.question.is_some());
        Standing::of(self.file.status, has_question, reading.is_some_and(|reading| reading.invalid() > 0))
    }

    fn api(&self, path: impl AsRef<str>) -> String {
        self.frame.in_project(format!("/v1/files/{}/{}", self.file.id, path.as_ref()))
    }
}

pub async fn page(reader: Reader, Path(id): Path<String>, Query(view): Query<View>) -> Result<Response> {
    let Reader { service, caller, .. } = &reader;
    let file = service.get_file(caller, &id).await?;
    let frame = reader.frame(Section::Datasets, &file.filename);
    let reading = match (file.status, file.purpose) {
        (FileStatus::Processed | FileStatus::Error, Purpose::FineTune) => {
            match service.file_report(caller, &id, None).await {
                Ok(report) => Some(Reading::from(report)),
                // Its bytes never came, or could not be read at all. The file says why.
                Err(Error::Refused(refusal)) if refusal.code == "file_unusable" => None,
                Err(error) => return Err(error.into()),
            }
        }
        _ => None,
    };
    let tab = match view.tab {
        Tab::Mapping if !frame.can_change => Tab::Report,
        Tab::Records | Tab::Record if file.status != FileStatus::Processed => Tab::Report,
        tab => tab,
    };
    let extent = match tab {
        Tab::Report => Some(Extent::PREVIEW),
        Tab::Records => Some(Extent::PAGE),
        Tab::Record => Some(Extent::ONE),
        Tab::Mapping => None,
    };
    let records = match reading.as_ref().zip(extent) {
        Some((reading, extent)) => {
            Records::load(service, caller, &id, &reading.report, view.from.unwrap_or(1), extent).await?
        }
        None => None,
    };
    render(DatasetPage { frame, file, tab, reading, records })
}
