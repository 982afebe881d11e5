use serde_json::{Value, json};
use tunery_datasets::{Lengths, Report};

use crate::support::*;

#[test]
fn it_counts_labels_lengths_and_duplicates() {
    let rows: String = (1..=40).map(|length| format!("{},common\n", "é".repeat(length))).collect();
    let read = read(format!("text,label\n{rows}\né,common\néé,Common\n"));
    let labels: Vec<_> = read.report.labels.iter().map(|count| (&*count.label, count.records)).collect();
    assert_eq!((labels, read.report.classes), (vec![("common", 41), ("Common", 1)], 2));
    assert_eq!(
        read.report.lengths,
        Some(Lengths { min: 1, median: 19, p90: 36, p99: 40, max: 40, total: 823 })
    );
    assert_eq!((read.report.duplicates, read.report.distinct_prompts), (1, 40));
    assert_eq!(read.places("duplicate"), [(Some(41), Some(43))]);
    assert_eq!(
        ["similar_labels", "unbalanced_labels", "conflicting_labels"].map(|code| read.count(code)),
        [1; 3]
    );
}

#[test]
fn it_stays_small_and_keeps_the_first_error() {
    let chat = |turn: Value| json!({"messages": [user("Q"), turn]});
    let warned = vec![chat(assistant("I am {{name}}")); 500];
    let wrong = vec![chat(json!({"role": "\0".repeat(5000), "content": "A"})); 100];
    let read = read(jsonl(&[warned, wrong].concat()));
    assert_eq!(["placeholder", "duplicate", "unknown_role"].map(|code| read.count(code)), [500, 499, 100]);
    assert_eq!((read.report.problems.len(), read.report.first_error().unwrap().record), (60, Some(501)));
    let stored = serde_json::to_string(&read.report).unwrap();
    assert!(stored.len() < 30_000 && !stored.contains("\\u0000"));
    assert_eq!(serde_json::from_str::<Report>(&stored).unwrap(), read.report);
}

#[test]
fn a_fault_of_ours_is_an_error_and_not_a_report() {
    let source = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&source, "text\nsome words\n").unwrap();
    let options = tunery_datasets::Options {
        filename: String::new(),
        mapping: None,
        limits: Default::default(),
        scratch: std::env::temp_dir(),
    };
    let mut full_disk = &mut [0u8; 4][..];
    assert!(tunery_datasets::read(source.path(), &options, &mut full_disk).is_err());
}
