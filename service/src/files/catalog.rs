//! The project's datasets, each with the head of its report.

use sqlx::{FromRow, types::Json};
use tunery_datasets::Layout;

use super::File;
use crate::{
    Result, Service,
    access::Caller,
    wire::{Page, PageQuery},
};

#[derive(Debug, FromRow)]
pub struct Dataset {
    #[sqlx(flatten)]
    pub file: File,
    layout: Option<Json<Option<Layout>>>,
    /// This and the next are null until the file has been read.
    pub records: Option<i64>,
    pub valid_records: Option<i64>,
    pub has_question: bool,
    pub is_mapped: bool,
}

impl Dataset {
    pub fn layout(&self) -> Option<Layout> {
        self.layout.as_ref()?.0
    }
}

impl Service {
    /// Newest first. `named` is a part of the file's name, in any letter case.
    pub async fn list_datasets(
        &self,
        caller: &Caller,
        named: &str,
        query: &PageQuery,
    ) -> Result<Page<Dataset>> {
        let rows = query.rows(100)?;
        let datasets = sqlx::query_as(
            "SELECT f.id, filename, purpose, f.bytes, sha256, status, status_details, created_at, expires_at,
                    report->'layout' AS layout, (report->>'records')::bigint AS records,
                    (report->>'valid_records')::bigint AS valid_records,
                    report->>'question' IS NOT NULL AS has_question, mapping IS NOT NULL AS is_mapped
             FROM files f LEFT JOIN blobs b ON b.id = f.blob_id
             WHERE f.project_id = $1 AND purpose = 'fine-tune' AND ($2::text IS NULL OR f.id < $2)
               AND strpos(lower(filename), lower($3)) > 0
             ORDER BY f.id DESC LIMIT $4",
        )
        .bind(&caller.project_id)
        .bind(&query.after)
        .bind(named)
        .bind(rows)
        .fetch_all(self.db())
        .await?;
        Ok(Page::new(datasets, rows, |dataset: &Dataset| dataset.file.id.clone()))
    }
}
