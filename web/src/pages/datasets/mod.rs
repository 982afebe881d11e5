//! Datasets: the list, where they are added, and each one's page.

mod dataset;
mod records;
mod report;

use askama::Template;
use axum::{extract::Query, response::Response, routing::get};
use serde::Deserialize;
use tunery_service::{
    files::{FileStatus, catalog::Dataset},
    wire::{Page, PageQuery},
};

use super::Routes;
use crate::{
    SAMPLE_DATASET,
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

const DATASETS_SHOWN: u32 = 50;

pub fn routes() -> Routes {
    Routes::new()
        .route("/datasets", get(list))
        .route("/datasets/{id}", get(dataset::page))
        .route("/samples/facts.jsonl", get(async || SAMPLE_DATASET))
}

/// A file's status, in the terms of what a person can do with it.
struct Standing {
    tone: &'static str,
    words: &'static str,
}

impl Standing {
    fn of(status: FileStatus, has_question: bool, has_invalid_records: bool) -> Self {
        let (tone, words) = match status {
            FileStatus::Uploaded => ("info", "Being read"),
            FileStatus::Error if has_question => ("warn", "Needs a mapping"),
            FileStatus::Error => ("bad", "Unusable"),
            FileStatus::Processed if has_invalid_records => ("warn", "Some invalid"),
            FileStatus::Processed => ("good", "Ready"),
        };
        Self { tone, words }
    }
}

#[derive(Deserialize)]
struct ListQuery {
    #[serde(default)]
    name: String,
    after: Option<String>,
}

#[derive(Template)]
#[template(path = "datasets/list.html")]
struct List {
    frame: Frame,
    datasets: Page<Dataset>,
    name: String,
    is_first: bool,
    /// The names of those that an import may send.
    secrets: Vec<String>,
}

impl List {
    fn standing(&self, dataset: &Dataset) -> Standing {
        Standing::of(dataset.file.status, dataset.has_question, dataset.valid_records < dataset.records)
    }

    fn is_reading(&self) -> bool {
        self.datasets.data.iter().any(|dataset| dataset.file.status == FileStatus::Uploaded)
    }

    fn address(&self) -> String {
        format!(
            "/datasets?name={}&",
            url::form_urlencoded::byte_serialize(self.name.as_bytes()).collect::<String>()
        )
    }
}

async fn list(reader: Reader, Query(ListQuery { name, after }): Query<ListQuery>) -> Result<Response> {
    let Reader { service, caller, .. } = &reader;
    let (frame, is_first) = (reader.frame(Section::Datasets, "Datasets"), after.is_none());
    let page = PageQuery { after, limit: Some(DATASETS_SHOWN) };
    let datasets = service.list_datasets(caller, name.trim(), &page).await?;
    let mut secrets = Vec::new();
    if frame.can_change {
        let stored = service.list_secrets(caller, &PageQuery::default()).await?.data;
        secrets.extend(stored.into_iter().map(|secret| secret.name));
    }
    render(List { frame, datasets, name, is_first, secrets })
}
