//! Each container, and the ways that people save them.

use serde_json::{Value, json};
use tunery_datasets::{Layout, Limits};

use crate::support::*;

const CSV: &str = "text,label\n\"Café, please\",NA\nnull,007\n\"two\nlines\",1\n";

fn expected() -> [Value; 3] {
    [("Café, please", "NA"), ("null", "007"), ("two\nlines", "1")]
        .map(|(text, label)| json!({"text": text, "label": label}))
}

fn windows_1252(text: &str) -> Vec<u8> {
    encoding_rs::WINDOWS_1252.encode(text).0.into_owned()
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let body = CSV.strip_prefix("text,label\n").unwrap();
    let semicolons = "text;label\nCafé, please;NA\nnull;007\n\"two\nlines\";1\n";
    let texts = [
        CSV.to_owned(),
        format!("\u{feff}{CSV}"),
        CSV.replace('\n', "\r\n"),
        CSV.replace('\n', "\r"),
        CSV.trim_end().to_owned(),
        format!("\n\n{}\n  \n,\n", CSV.replace("007\n", "007\n\n,\n")),
        semicolons.to_owned(),
        format!("sep=;\n{semicolons}"),
        semicolons.replace(';', "\t"),
        semicolons.replace(';', "|"),
        semicolons.replace(';', "; "),
        format!("Support tickets, March\n\n{CSV}"),
        format!("Exported by,Ann\nDate,2024\n{CSV}"),
        format!(" TEXT , Label\n{body}"),
        format!("```csv\n{CSV}```\n"),
        CSV.replace("007\n", "007\ntext,label\n"),
        "label,id,text,\nNA,1,\"Café, please\",\n007,2,null,\n1,3,\"two\nlines\",\n".to_owned(),
    ];
    let marked = format!("\u{feff}{CSV}");
    let encoded = [
        windows_1252(CSV),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(CSV, u16::to_le_bytes),
        utf16(CSV, u16::to_be_bytes),
    ];
    for file in texts.map(String::into_bytes).into_iter().chain(encoded) {
        let read = read_as("misleading.jsonl.gz.txt", &file, Value::Null, Limits::default());
        assert_eq!(read.clean(Layout::LabelledText), expected(), "{}", String::from_utf8_lossy(&file));
    }
}

#[test]
fn json_reads_the_same_in_every_shape() {
    let records = expected();
    let lines = jsonl(&records);
    let by_column = |name: &str| records.iter().map(|record| record[name].clone()).collect::<Vec<_>>();
    let by_index =
        |values: Vec<Value>| Value::Object((0..).map(|index| index.to_string()).zip(values).collect());
    let rows: Vec<_> = records.iter().map(|record| json!([record["text"], record["label"]])).collect();
    for file in [
        lines.clone(),
        lines.replace('\n', "\r"),
        lines.replace('\n', ""),
        lines.replace('\n', ",\n\n \n\u{feff}"),
        lines.replace("\"1\"", "1"),
        lines.replace("\"1\"", "1.0"),
        lines.replace('"', "'"),
        lines.replacen("\"text\"", "\" Text \"", 1),
        format!("// exported\n```json\n{lines}```"),
        json!(records).to_string(),
        format!("{:#}", json!(records)),
        format!("[\n{}]", lines.replace('\n', ",\n")),
        records.iter().map(|record| format!("{record:#}\n")).collect(),
        format!("{:#}", json!({"version": 2, "data": records})),
        json!({"text": by_column("text"), "label": by_column("label")}).to_string(),
        json!({"text": by_index(by_column("text")), "label": by_index(by_column("label"))}).to_string(),
        json!({"columns": ["text", "label"], "data": rows}).to_string(),
        by_index(records.to_vec()).to_string(),
        json!(lines.lines().collect::<Vec<_>>()).to_string(),
    ] {
        assert_eq!(read(&file).clean(Layout::LabelledText), records, "{file}");
    }
    assert_eq!(read(format!("{:#}", records[0])).clean(Layout::LabelledText), &records[..1]);
    assert_eq!(read(r#"["one", "two"]"#).field("text"), ["one", "two"]);
}

#[test]
fn records_may_straddle_the_windows_that_a_file_is_read_in() {
    let texts: Vec<String> = (0..9000).map(|n| format!("{n} é😀 \"q\"\n{}", "x".repeat(n % 97))).collect();
    let records: Vec<Value> = texts.iter().map(|text| json!({"text": text})).collect();
    let csv: String = texts.iter().map(|text| format!("\"{}\"\n", text.replace('"', "\"\""))).collect();
    let limits = Limits { record_bytes: 1000, ..Limits::default() };
    for file in
        [json!({"data": records}).to_string(), jsonl(&records), format!("text\n{csv}").replace('\n', "\r\n")]
    {
        assert!(read_as("", file, Value::Null, limits.clone()).clean(Layout::Text) == records);
    }
}

#[test]
fn a_broken_record_is_named_and_the_rest_are_read() {
    let lines = read(
        "oops\n{\"text\":\"a\"}\n\n{\"text\": \"b\n{\"text\":\"c\",\"text\":\"d\"}\n{\"text\":\"e\"}\n{\"text\":\"f\"}\n{\"text\":\"g\"}\n{\"text\":\"h\"}\n{\"te",
    );
    assert_eq!(lines.field("text"), ["a", "e", "f", "g", "h"]);
    let places = [(1, 1), (3, 4), (4, 5), (9, 10)].map(|(record, line)| (Some(record), Some(line)));
    assert_eq!((lines.places("invalid_json"), lines.report.refusal()), (places.to_vec(), None));

    let pretty = format!("{:#}", json!([{"text": "a"}, {"text": "b", "meta": [{"n": 1}]}, {"text": "c"}]));
    let pretty = read(pretty.replace("\"b\",", "\"b\""));
    assert_eq!(
        (pretty.field("text"), pretty.places("invalid_json")),
        (vec!["a", "c"], vec![(Some(2), Some(5))])
    );

    let table = read("text,label\nfine,a\none, too many,b\n\"never closed,a\nlast,b\n");
    assert_eq!(table.field("text"), ["fine", "last"]);
    assert_eq!(table.places("ragged_row"), [(Some(2), Some(3))]);
    assert_eq!(table.places("stray_quote"), [(Some(3), Some(4))]);
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    let lines = jsonl(&expected());
    let table = parquet("required binary text (UTF8);", vec![Leaf::Bytes(vec![b"a".to_vec()])], None);
    let array = json!(expected()).to_string().into_bytes();
    for whole in [array, gzip(&lines), zstd(&lines), zip([("a", &lines)]), gzip(tar([("a", &lines)])), table]
    {
        read(&whole[..whole.len() - 5]).assert_refused("damaged_file");
    }
    read(&tar([("a.jsonl", &lines), ("b.jsonl", &lines)])[..1024]).assert_refused("damaged_file");
}

#[test]
fn quotes_in_an_unquoted_tsv_are_text_or_an_error_but_never_join_rows() {
    let plain = read("sentence\tlabel\n\"so it starts\t0\nhe said \"no\"\t1\n\"whole\"\t0\n");
    assert_eq!(plain.field("text"), ["\"so it starts", "he said \"no\"", "\"whole\""]);
    let doubtful = read("sentence\tlabel\n\"so it starts\t0\nand ends\"\t1\n");
    assert_eq!((doubtful.count("stray_quote"), doubtful.records.len()), (1, 0));
}

#[test]
fn a_table_without_a_header_keeps_its_first_row() {
    let rows: String =
        (0..6).map(|n| format!("{}\tThis is message {n}\n", ["text", "question"][n % 2])).collect();
    let labelled = read(rows);
    assert_eq!(
        labelled.clean(Layout::LabelledText)[0],
        json!({"text": "This is message 0", "label": "text"})
    );
    assert_eq!((labelled.records.len(), labelled.count("no_header")), (6, 1));
    let unclear = "Who are you?,A model.\nWhere are you?,On a cluster.\nWhy?,To learn.\n";
    read(unclear).assert_asks("column_2");
    assert_eq!(mapped(unclear, json!({"layout": "text"})).field("text"), [unclear]);
}

#[test]
fn encodings_are_guessed_only_on_evidence() {
    let table = |text: &str| format!("text,label\n{text},a\n");
    let russian = "Сегодня очень хорошая погода и мы пойдём гулять в парк с друзьями, а вечером вернёмся домой читать книги и пить чай с вареньем".replace(',', "");
    let guessed = read(encoding_rs::WINDOWS_1251.encode(&table(&russian)).0);
    assert_eq!((guessed.field("text"), guessed.count("guessed_encoding")), (vec![&*russian], 1));

    let polish = encoding_rs::WINDOWS_1250.encode(&table("Zażółć gęślą")).0.into_owned();
    read(&polish).assert_asks("`encoding`");
    assert_eq!(mapped(&polish, json!({"encoding": "windows-1250"})).field("text"), ["Zażółć gęślą"]);

    for (text, times) in [("£5", 1), ("£5", 200), ("naïve “café” – it’s", 50)] {
        let late =
            format!("text,label\n{}{}", "plain,a\n".repeat(40_000), format!("{text},b\n").repeat(times));
        assert_eq!(read(windows_1252(&late)).field("text").last(), Some(&text));
    }
    let damaged = read([table("né à Noël").as_bytes(), b"bro\xffken,a\n"].concat());
    assert_eq!(
        (damaged.field("text"), damaged.places("invalid_encoding")),
        (vec!["né à Noël"], vec![(Some(2), Some(3))])
    );
}

#[test]
fn prose_is_plain_text_and_none_of_it_is_lost() {
    for text in [
        "Roses are red, they say\nViolets are blue, I hear\nSugar is sweet, no doubt\nAnd so, are you\n"
            .to_owned(),
        "[Verse 1]\nLa la la\n".to_owned(),
        "# Notes\n\nSome words\n\nQuestion, answer\nand more\n".to_owned(),
        "int a;\nint b;\nint c;\nrun();\n".to_owned(),
        "\tOne paragraph.\n\tAnother one.\n\tA third.\n".to_owned(),
        "A paragraph of some length. It goes on.\n\n".repeat(500),
        "語".repeat(5000),
    ] {
        let read = read(&text);
        read.clean(Layout::Text);
        assert_eq!(read.field("text").concat(), text);
        assert!(read.report.lengths.unwrap().max <= 4000);
    }
}

#[test]
fn other_kinds_of_file_are_refused_by_name() {
    for (file, name) in [
        (b"%PDF-1.7".to_vec(), "PDF"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1".to_vec(), "Office"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "LFS"),
        (zip([("[Content_Types].xml", ""), ("word/document.xml", "")]), "document"),
        (png(1), "single image"),
        ((0..=255).collect(), "binary"),
        (b"<!DOCTYPE html><title>Not found</title>".to_vec(), "HTML"),
        (Vec::new(), "no records"),
    ] {
        assert!(read(file).report.refusal().unwrap().contains(name), "{name}");
    }
}

#[test]
fn a_workbook_gives_its_table_or_asks_which() {
    let table = |text: &str| {
        vec![
            vec![json!("Tickets")],
            vec![],
            vec![json!(null), json!("Text"), json!("Label")],
            vec![json!(null), json!(text), json!(2.0)],
            vec![json!(null), json!("no label")],
        ]
    };
    let one = read(xlsx(&[("Notes", vec![vec![json!("Fill in the next sheet")]]), ("Data", table("007"))]));
    assert_eq!(one.records, [json!({"text": "007", "label": "2"})]);
    assert_eq!((one.places("missing_field"), one.count("partly_read")), (vec![(Some(2), Some(5))], 1));

    let two = xlsx(&[("March", table("a")), ("April", table("b"))]);
    read(&two).assert_asks("\"March\", \"April\"");
    assert_eq!(mapped(&two, json!({"sheet": "april"})).field("text"), ["b"]);
}

#[test]
fn parquet_gives_nested_turns_and_class_names() {
    let schema = "required group messages (LIST) { repeated group list { required group element { required binary role (UTF8); required binary content (UTF8); } } }";
    let leaves =
        [vec!["user", "assistant"], vec!["Hi", "Hello"]].map(|texts| Leaf::Repeated(texts, vec![0, 1]));
    assert_eq!(
        read(parquet(schema, leaves.into(), None)).clean(Layout::Chat),
        [json!({"messages": [user("Hi"), assistant("Hello")]})]
    );

    let leaves =
        vec![Leaf::Bytes(vec![b"a".to_vec(), b"b".to_vec(), b"c".to_vec()]), Leaf::Integers(vec![1, 0, -1])];
    let features = json!({"info": {"features": {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}}}});
    let classes =
        read(gzip(parquet("required binary text (UTF8); required int64 label;", leaves, Some(features))));
    assert_eq!(
        (classes.field("label"), classes.places("missing_field")),
        (vec!["pos", "neg"], vec![(Some(3), None)])
    );
}

#[test]
fn a_record_over_the_limit_refuses_the_file() {
    let long = "x".repeat(2000);
    let limits = Limits { record_bytes: 1000, ..Limits::default() };
    for file in [
        jsonl(&[json!({"text": "a"}), json!({"text": long})]).into_bytes(),
        json!({"text": long}).to_string().into_bytes(),
        json!({"messages": [user(&long)]}).to_string().into_bytes(),
        format!("text,label\n{long},a\n").into_bytes(),
        xlsx(&[("Data", vec![vec![json!("text")], vec![json!(long)]])]),
        parquet("required binary text (UTF8);", vec![Leaf::Bytes(vec![long.clone().into()])], None),
    ] {
        read_as("", file, Value::Null, limits.clone()).assert_refused("record_too_large");
    }
    assert_eq!(read(format!("{{\"text\":{}", "[".repeat(100_000))).count("invalid_json"), 1);
}

#[test]
fn a_deep_parquet_schema_is_refused_without_overflowing_the_stack() {
    // The number of fields as a Thrift varint, and the groups among them.
    for (count, groups) in [(&[0xff, 0x0f][..], 2046), (&[0x81, 0x80, 0x04], 1 << 16)] {
        let group = b"\x35\0\x18\x01a\x15\x02\0".repeat(groups);
        let footer =
            [b"\x15\x02\x19\xfc", count, &group, b"\x15\x02\x25\0\x18\x01a\0\x16\0\x19\x0c\0"].concat();
        let length = (footer.len() as u32).to_le_bytes();
        read([b"PAR1", &footer[..], &length, b"PAR1"].concat()).assert_refused("too_many_columns");
    }
}
