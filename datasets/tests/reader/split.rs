use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::*;

fn stored(file: impl AsRef<[u8]>) -> NamedTempFile {
    let stored = NamedTempFile::new().unwrap();
    std::fs::write(&stored, read(file).canonical).unwrap();
    stored
}

/// The training and validation records, which together are all of the file's.
pub fn hold_out(file: impl AsRef<[u8]>, seed: u64) -> Option<[Vec<Value>; 2]> {
    let (records, mut training, mut validation) = (stored(file), Vec::new(), Vec::new());
    let Some(split) = tunery_datasets::hold_out(
        records.path(),
        seed,
        &std::env::temp_dir(),
        &mut training,
        &mut validation,
    )
    .unwrap() else {
        assert!(training.is_empty() && validation.is_empty());
        return None;
    };
    let sorted = |bytes: Vec<u8>| {
        let mut lines: Vec<String> = String::from_utf8(bytes).unwrap().lines().map(Into::into).collect();
        lines.sort();
        lines
    };
    assert!(sorted([&training[..], &validation].concat()) == sorted(std::fs::read(&records).unwrap()));
    let sides = [training, validation].map(|bytes| {
        serde_json::Deserializer::from_slice(&bytes).into_iter().map(Result::unwrap).collect::<Vec<Value>>()
    });
    assert_eq!([split.training, split.validation], [sides[0].len() as u64, sides[1].len() as u64]);
    Some(sides)
}

fn lines(count: usize, record: impl Fn(usize) -> Value) -> String {
    jsonl(&(0..count).map(record).collect::<Vec<_>>())
}

#[test]
fn it_takes_200_distinct_records_and_follows_the_seed() {
    let texts = |distinct| lines(400, |n| json!({"text": format!("text {}", n % distinct)}));
    assert_eq!(hold_out(texts(199), 1), None);
    let [_, validation] = hold_out(texts(200), 1).unwrap();
    assert_eq!(validation.len(), 40);
    assert_eq!(hold_out(texts(200), 1).unwrap()[1], validation);
    assert_ne!(hold_out(texts(200), 2).unwrap()[1], validation);
    assert_eq!(hold_out(lines(300, |n| json!({"prompt": "Q", "completion": n})), 1), None);
}

#[test]
fn each_label_gives_a_tenth_and_none_leaves_training() {
    let label = |n| {
        [(0, "only"), (10, "few"), (110, "some")]
            .iter()
            .find(|(last, _)| n <= *last)
            .map_or("many", |(_, label)| label)
    };
    // The one record of "only" shares its text with one of "many".
    let file = lines(511, |n| json!({"text": format!("text {}", n % 510), "label": label(n)}));
    for seed in 0..5 {
        let mut held = BTreeMap::new();
        for record in &hold_out(&file, seed).unwrap()[1] {
            *held.entry(record["label"].as_str().unwrap().to_owned()).or_insert(0) += 1;
        }
        assert_eq!(json!(held), json!({"few": 1, "many": 40, "some": 10}));
    }
}

#[test]
fn records_that_share_a_prompt_stay_together() {
    let prompt = |n: usize| format!("Q{} \"label\":", n % 50);
    let layouts: [(&str, &dyn Fn(usize) -> Value); 3] = [
        ("/prompt", &|n| json!({"prompt": prompt(n), "completion": n})),
        (
            "/messages/0/content",
            &|n| json!({"messages": [user(&prompt(n)), assistant("A"), user("More"), assistant(&n.to_string())]}),
        ),
        ("/messages/0/content", &|n| json!({"prompt": prompt(n), "chosen": n, "rejected": "B"})),
    ];
    for (pointer, record) in layouts {
        let prompts = |side: Vec<Value>| {
            side.iter().map(|record| record.pointer(pointer).unwrap().to_string()).collect::<HashSet<_>>()
        };
        let [training, validation] = hold_out(lines(300, record), 7).unwrap().map(prompts);
        assert!(training.is_disjoint(&validation) && validation.len() == 5);
    }
}

#[test]
fn overlap_counts_validation_records_that_training_has() {
    let overlap = |training: &[u8], validation: &[u8]| {
        tunery_datasets::overlap(stored(training).path(), stored(validation).path(), &std::env::temp_dir())
            .unwrap()
    };
    assert_eq!(overlap(b"text,label\na,1\nb,1\nb,1\n", b"label;text\n1;b\n1;b\n2;a\n1;c\n"), 2);
    // Images are the same by content, not by name.
    let training = zip([("a/1.png", png(1)), ("b/1.png", png(2))]);
    assert_eq!(
        overlap(&training, &zip([("a/1.png", png(3)), ("b/1.png", png(4)), ("b/copy.png", png(2))])),
        1
    );
}
