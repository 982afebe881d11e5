//! What particular programs do to the files that they save.

use serde_json::json;
use tunery_datasets::Layout;

use crate::support::*;

#[test]
fn pandas_numbers_columns_floats_labels_and_prints_arrays() {
    let clean = [
        json!({"text": "A dull long film", "label": "0"}),
        json!({"text": "What a fine film", "label": "1"}),
    ];
    let rows = "A dull long film,0.0\nWhat a fine film,1.0\n".repeat(2);
    for header in ["text,label", "0,1"] {
        assert_eq!(read(format!("{header}\n{rows}")).clean(Layout::LabelledText)[..2], clean);
    }
    let lists = read("text,labels\na,['x']\nb,\"['x', 'y']\"\n");
    assert_eq!((lists.field("label"), lists.count("invalid_label")), (vec!["x"], 1));

    let array =
        "id,messages\n1,\"[{'content': 'Q', 'role': 'user'}\n {'content': 'A', 'role': 'assistant'}]\"\n";
    assert_eq!(read(array).clean(Layout::Chat), [json!({"messages": [user("Q"), assistant("A")]})]);
}

#[test]
fn merged_cells_give_their_text_to_each_row() {
    let rows =
        json!([["question", "answer", "context"], ["Q", "A", "C"], ["R", "B", null], ["S", "D", null]]);
    let workbook = xlsx(&[("Sheet1", serde_json::from_value(rows).unwrap())]);
    let mut parts = zip::ZipArchive::new(std::io::Cursor::new(workbook)).unwrap();
    let merged = zip((0..parts.len()).map(|index| {
        let part = parts.by_index(index).unwrap();
        let (name, xml) = (part.name().unwrap().into_owned(), std::io::read_to_string(part).unwrap());
        (
            name,
            xml.replace("</sheetData>", r#"</sheetData><mergeCells><mergeCell ref="C2:C3"/></mergeCells>"#),
        )
    }));
    let read = read(merged);
    let asked: Vec<_> =
        read.clean(Layout::Alpaca).iter().map(|record| &record["messages"][0]["content"]).collect();
    assert_eq!(asked, ["Q\n\nC", "R\n\nC", "S"]);
}

#[test]
fn what_a_spreadsheet_or_an_editor_spoilt_is_named() {
    let spoilt = read("question,answer\nWhy?,#NAME?\nWhat?,Itâ€™s fine\n");
    assert_eq!((spoilt.places("formula_error"), spoilt.count("garbled_text")), (vec![(None, Some(2))], 1));
    read(r"{\rtf1\ansi Some words}").assert_refused("unsupported_file");
}

#[test]
fn fasttext_lines_are_labelled_texts() {
    let read = read("__label__spam Win, now\n\n__label__a __label__b Both\n__label__ham\tSee you");
    assert_eq!((read.field("text"), read.field("label")), (vec!["Win, now", "See you"], vec!["spam", "ham"]));
    assert_eq!(read.places("invalid_label"), [(Some(2), Some(3))]);
}

#[test]
fn macos_writes_accents_apart_from_their_letters() {
    let table = "file_name,label\ncaf\u{e9}.png,a\n".as_bytes().to_vec();
    assert_eq!(
        read(zip([("cafe\u{301}.png", png(1)), ("metadata.csv", table)])).field("image"),
        ["cafe\u{301}.png"]
    );
}

#[test]
fn a_zip_that_cannot_be_unpacked_is_not_called_damaged() {
    // The flag for a password, and the method bzip2.
    for (offset, value) in [(6, 1), (8, 12)] {
        read(zip_with_header_byte(offset, value)).assert_refused("unsupported_file");
    }
}

#[test]
fn deflate64_is_unpacked() {
    // A Deflate stream without long matches is also a Deflate64 stream.
    assert_eq!(read(zip_with_header_byte(8, 9)).field("text"), ["a"]);
}

fn zip_with_header_byte(offset: usize, value: u8) -> Vec<u8> {
    let mut file = zip([("a.csv", "text\na\n")]);
    let directory = memchr::memmem::rfind(&file, b"PK\x01\x02").unwrap();
    (file[offset], file[directory + 2 + offset]) = (value, value);
    file
}
