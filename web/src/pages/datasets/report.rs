//! A report, arranged for a person.

use serde_json::json;
use tunery_service::{
    datasets::{LabelCount, Mapping, Problem, Report, Severity, shapes},
    files::records::FileReport,
};

const LABELS_UNFOLDED: usize = 12;

pub struct Reading {
    pub report: Report,
    pub mapping: Option<Mapping>,
}

/// The listed problems of one code.
pub struct Kind<'a> {
    pub code: &'a str,
    pub severity: Severity,
    pub count: u64,
    pub listed: Vec<&'a Problem>,
}

impl From<FileReport> for Reading {
    fn from(FileReport { report, mapping, .. }: FileReport) -> Self {
        Self { report, mapping }
    }
}

impl Reading {
    pub fn invalid(&self) -> u64 {
        self.report.records.saturating_sub(self.report.valid_records)
    }

    /// Errors first.
    pub fn problems(&self) -> Vec<Kind<'_>> {
        let mut kinds: Vec<Kind> = Vec::new();
        for problem in &self.report.problems {
            match kinds.iter_mut().find(|kind| kind.code == problem.code) {
                Some(kind) => kind.listed.push(problem),
                None => kinds.push(Kind {
                    code: &problem.code,
                    severity: problem.severity,
                    count: self.report.problem_counts.get(&problem.code).copied().unwrap_or(1),
                    listed: vec![problem],
                }),
            }
        }
        kinds.sort_by_key(|kind| kind.severity == Severity::Warning);
        kinds
    }

    /// The commonest, and the rest.
    pub fn labels(&self) -> (&[LabelCount], &[LabelCount]) {
        self.report.labels.split_at(self.report.labels.len().min(LABELS_UNFOLDED))
    }

    pub fn commonest_label(&self) -> u64 {
        self.report.labels.first().map_or(1, |count| count.records)
    }

    /// What the mapping form's script starts from.
    pub fn form_data(&self) -> String {
        let Report { layout, fields, answers, .. } = &self.report;
        let given = self.mapping.clone().unwrap_or_default();
        json!({"shapes": shapes(), "given": given, "layout": layout, "fields": fields, "answers": answers})
            .to_string()
    }
}
