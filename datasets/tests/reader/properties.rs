//! Seeded, so that a failure repeats. `PROPTEST_CASES` makes a longer run.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tunery_datasets::Layout;

use crate::support::*;

fn seeded(cases: u32) -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Any text that every container can hold, rich in what containers treat specially.
fn text() -> impl Strategy<Value = String> {
    "([ ,;|\"'\\\\\n{}\\[\\]#<&-]|[a-z0-9]|NA|null|007|\\PC){1,24}"
        .prop_filter("blank", |text| !text.trim().is_empty())
}

fn any_json() -> impl Strategy<Value = Value> {
    let text = || vec(any::<char>(), 0..20).prop_map(String::from_iter);
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        text().prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 20, 4, move |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            vec((text(), inner), 0..4).prop_map(Value::from_iter)
        ]
    })
}

/// The same rows in every container.
fn containers(names: [&str; 2], rows: &[[String; 2]]) -> Vec<Vec<u8>> {
    let records: Vec<Value> = rows.iter().map(|row| json!({names[0]: row[0], names[1]: row[1]})).collect();
    let table = || std::iter::once(names.map(String::from)).chain(rows.iter().cloned());
    let delimited = |delimiter: &str| {
        let quote = |cell: String| match cell.contains(['"', '\n']) || cell.contains(delimiter) {
            true => format!("\"{}\"", cell.replace('"', "\"\"")),
            false => cell,
        };
        table().map(|row| row.map(quote).join(delimiter) + "\n").collect::<String>()
    };
    let schema = names.map(|name| format!("required binary {name} (UTF8);")).concat();
    let leaves =
        [0, 1].map(|column| Leaf::Bytes(rows.iter().map(|row| row[column].clone().into()).collect()));
    let lines = jsonl(&records);
    vec![
        lines.clone().into(),
        json!(records).to_string().into(),
        records.iter().map(|record| format!("{record:#}")).collect::<String>().into(),
        delimited(",").into(),
        delimited(";").replace('\n', "\r\n").into(),
        utf16(&format!("\u{feff}{}", delimited("\t")), u16::to_le_bytes),
        parquet(&schema, leaves.into(), None),
        xlsx(&[("Data", table().map(|row| row.map(Value::from).into()).collect())]),
        gzip(&lines),
        zstd(delimited(",")),
        zip([("data", &lines)]),
        tar([("data.csv", delimited(","))]),
    ]
}

fn specimens() -> Vec<Vec<u8>> {
    let rows = [["Who, \"me\"?", "Yes"], ["Why\nnot", "Because é"]].map(|row| row.map(String::from));
    let call = json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"a\": [1.5e3]}"}}]});
    let chat = json!({"messages": [user("Q"), call, {"role": "tool", "content": "7"}], "tools": [{"name": "f"}], "label": true});
    let pair = json!({"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": [user("Q"), assistant("B")]});
    let images =
        [("a/1.png", png(1)), ("b/2.png", png(2)), ("labels.csv", b"file,label\na/1.png,x\n".to_vec())];
    let texts = [
        format!("{:#}", json!({"data": [chat, chat]})),
        jsonl(&[pair]),
        json!({"text": {"0": "a"}, "label": {"0": 1}}).to_string(),
    ];
    [
        containers(["prompt", "completion"], &rows),
        texts.map(String::into_bytes).into(),
        vec![tar(images.clone()), zip(images)],
    ]
    .concat()
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn any_records_in_any_container_read_back_equal(rows in vec([text(), text()], 1..8)) {
        let expected: Vec<Value> = rows.iter().map(|[prompt, completion]| json!({"prompt": prompt, "completion": completion})).collect();
        for file in containers(["prompt", "completion"], &rows) {
            let read = read(&file);
            prop_assert_eq!(read.clean(Layout::PromptCompletion), &expected, "{}", String::from_utf8_lossy(&file));
        }
    }

    #[test]
    fn conversations_in_any_container_read_back_equal(turns in vec([text(), text()], 1..4)) {
        let messages: Value = turns.iter().flat_map(|[asked, answered]| [user(asked), assistant(answered)]).collect();
        for file in containers(["id", "messages"], &[["1".into(), messages.to_string()]]) {
            let read = read(file);
            prop_assert_eq!(read.clean(Layout::Chat), [json!({"messages": messages})]);
        }
    }

    #[test]
    fn json_is_read_and_written_as_serde_does_and_the_canonical_form_is_fixed(value in any_json()) {
        let tools = json!([{"type": "function", "function": {"name": "f", "value": value}}]);
        let record = json!({"messages": [user("Q"), assistant("A")], "tools": tools});
        let escaped = |c: char| match c.is_ascii() {
            true => c.to_string(),
            false => c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04X}")).collect(),
        };
        let first = read(format!("{record:#}").chars().map(escaped).collect::<String>());
        prop_assert_eq!(first.clean(Layout::Chat), [record]);
        prop_assert_eq!(&read(&first.canonical).canonical, &first.canonical);
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn no_bytes_cause_a_panic(bytes in vec(any::<u8>(), 0..200), syntax in "([\\[\\]{}\",:'\\\\ \n\t;é1-]|\"(text|data|role|messages)\"|label){0,40}") {
        for file in [bytes, syntax.into()] {
            let report = read(file).report;
            prop_assert!(report.layout.is_some() || report.refusal().is_some());
        }
    }

    #[test]
    fn no_damage_causes_a_panic(which: Index, changes in vec(any::<(Index, u8)>(), 0..4), cut: Option<Index>) {
        static SPECIMENS: std::sync::LazyLock<Vec<Vec<u8>>> = std::sync::LazyLock::new(specimens);
        let mut file = which.get(&SPECIMENS).clone();
        for (at, byte) in changes {
            *at.get_mut(&mut file) = byte;
        }
        file.truncate(cut.map_or(usize::MAX, |cut| cut.index(file.len())));
        let report = read(file).report;
        prop_assert!(report.layout.is_some() || report.refusal().is_some());
    }
}
