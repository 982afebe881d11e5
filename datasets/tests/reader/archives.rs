use serde_json::{Value, json};
use tunery_datasets::{Layout, Limits};

use crate::support::*;

fn line(text: &str) -> Vec<u8> {
    jsonl(&[json!({"text": text})]).into_bytes()
}

#[test]
fn shards_are_read_in_order_and_clutter_is_ignored() {
    let files = [
        ("data/part-2.csv", b"text\nc\n".to_vec()),
        ("data/part-1.jsonl.gz", gzip(line("b"))),
        ("data/part-0.jsonl", line("a")),
        ("data/rest.zip", zip([("part-3.jsonl", line("d"))])),
        ("__MACOSX/data/._part-0.jsonl", vec![0; 99]),
        ("data/.DS_Store", vec![0; 99]),
        ("README.md", b"# Data".to_vec()),
        ("dataset_infos.json", b"{}".to_vec()),
    ];
    for archive in [zip(files.clone()), tar(files.clone()), zstd(tar(files))] {
        let read = read(archive);
        assert_eq!((read.field("text"), read.report.problems.len()), (vec!["a", "b", "c", "d"], 0));
    }
}

#[test]
fn a_problem_names_its_file() {
    let read = read(zip([
        ("a.jsonl", line("a")),
        ("b.jsonl", [line("b"), line("")].concat()),
        ("load.py", b"pass".to_vec()),
    ]));
    assert!(read.report.first_error().unwrap().to_string().starts_with("Line 2 (b.jsonl): "));
    assert_eq!((read.places("missing_field"), read.count("files_skipped")), (vec![(Some(3), Some(2))], 1));
}

#[test]
fn splits_are_never_merged_unasked() {
    for names in [
        ["x/train.jsonl", "x/dev.jsonl"],
        ["train/0.jsonl", "validation/0.jsonl"],
        ["a_train-01.jsonl", "a_val-01.jsonl"],
        ["drugsTrain_raw.jsonl", "drugsVal_raw.jsonl"],
        ["trainset.jsonl", "devset.jsonl"],
    ] {
        let archive = zip(names.into_iter().zip([line("learn"), line("score")]));
        let default = read(&archive);
        assert_eq!((default.field("text"), default.count("partly_read")), (vec!["learn"], 1));
        assert_eq!(mapped(&archive, json!({"folder": "validation"})).field("text"), ["score"]);
        assert_eq!(mapped(&archive, json!({"folder": names[1]})).field("text"), ["score"]);
        assert_eq!(mapped(&archive, json!({"folder": "*"})).records.len(), 2);
        mapped(&archive, json!({"folder": "elsewhere"})).assert_asks("matches nothing");
    }
    read(zip([("data.jsonl", line("a")), ("test.jsonl", line("b"))])).assert_asks("splits");
    read(zip([("data.jsonl", line("a")), ("blood_test.jsonl", line("b"))])).clean(Layout::Text);
    read(zip([("dev.jsonl", line("a")), ("test.jsonl", line("b"))])).assert_asks("splits");
    read(zip([("a.jsonl", line("a")), ("b.csv", b"prompt,completion\nQ,A\n".to_vec())]))
        .assert_asks("earlier files");
}

#[test]
fn texts_in_folders_are_labelled_only_if_the_user_says_so() {
    let archive = tar([("r/neg/1.txt", "Dull"), ("r/pos/1.txt", "Fine\n"), ("r/pos/2.txt", "Good")]);
    read(&archive).assert_asks("labelled_text");
    let labelled = mapped(&archive, json!({"layout": "labelled_text"}));
    assert_eq!(
        (labelled.field("text"), labelled.field("label")),
        (vec!["Dull", "Fine", "Good"], vec!["neg", "pos", "pos"])
    );
    assert_eq!(mapped(&archive, json!({"layout": "text"})).clean(Layout::Text).len(), 3);
}

#[test]
fn paths_and_links_never_leave_the_archive() {
    for name in ["../a.jsonl", "/a.jsonl", "a/../../a.jsonl", "..\\a.jsonl", "C:\\a.jsonl"] {
        read(zip([(name, line("a"))])).assert_refused("unsafe_path");
    }
    let outside = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&outside, line("outside")).unwrap();
    for kind in [tar::EntryType::Symlink, tar::EntryType::Link] {
        let (mut builder, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_entry_type(kind);
        header.set_size(0);
        builder.append_link(&mut header, "a.jsonl", outside.path()).unwrap();
        let read = read(builder.into_inner().unwrap());
        assert_eq!((read.records.len(), read.count("link_skipped")), (0, 1));
    }
}

#[test]
fn each_limit_admits_up_to_it_and_refuses_past_it() {
    let three = [("a.jsonl", line("a")), ("b.jsonl", line("b")), ("c.jsonl", line("c"))];
    let big = line(&"x".repeat(500_000)).repeat(3);
    let entries = |archive_entries| Limits { archive_entries, ..Limits::default() };
    let nesting = |nesting| Limits { nesting, ..Limits::default() };
    let expansion = |expansion_ratio| Limits { expansion_ratio, ..Limits::default() };
    for (file, enough, short, code) in [
        (zip(three.clone()), entries(3), entries(2), "entry_limit"),
        (tar(three.clone()), entries(3), entries(2), "entry_limit"),
        (zip([("inner.tgz", gzip(tar(three)))]), nesting(3), nesting(2), "nesting_limit"),
        (gzip(gzip(line("a"))), nesting(2), nesting(1), "nesting_limit"),
        (zstd(&big), expansion(2), expansion(1), "expansion_limit"),
        (zip([("a.jsonl", &big)]), expansion(2), expansion(1), "expansion_limit"),
    ] {
        read_as("", &file, Value::Null, enough).clean(Layout::Text);
        read_as("", &file, Value::Null, short).assert_refused(code);
    }
}
