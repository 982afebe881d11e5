//! Reading bytes through the public API, and writing each container.

use std::io::{Cursor, Seek, Write};
use std::sync::Arc;

use parquet::data_type::{ByteArray, ByteArrayType, Int64Type};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::{Value, json};
use tunery_datasets::{Layout, Limits, Options, Report};

#[derive(Debug)]
pub struct Read {
    pub report: Report,
    pub records: Vec<Value>,
    pub canonical: Vec<u8>,
}

pub fn read_as(filename: &str, bytes: impl AsRef<[u8]>, mapping: Value, limits: Limits) -> Read {
    let scratch = tempfile::tempdir().unwrap();
    let source = scratch.path().join("upload");
    std::fs::write(&source, bytes).unwrap();
    let mapping = serde_json::from_value(mapping).unwrap();
    let options = Options { filename: filename.into(), mapping, limits, scratch: scratch.path().into() };
    let mut canonical = Vec::new();
    let mut pictures = tempfile::tempfile().unwrap();
    let report =
        tunery_datasets::read_with_pictures(&source, &options, &mut canonical, pictures.try_clone().unwrap())
            .unwrap();
    assert_eq!(std::fs::read_dir(scratch.path()).unwrap().count(), 1, "a temporary file was left");
    let lines = std::str::from_utf8(&canonical).unwrap().lines();
    let records: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    if report.refusal().is_none() {
        assert_eq!(records.len() as u64, report.usable_records());
    }
    pictures.rewind().unwrap();
    assert_holds_each_picture(pictures, &records);
    Read { report, records, canonical }
}

fn assert_holds_each_picture(archive: std::fs::File, records: &[Value]) {
    let mut names = std::collections::HashSet::new();
    for entry in tar::Archive::new(archive).entries().unwrap() {
        let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
        std::io::copy(&mut entry, &mut bytes).unwrap();
        let hash = format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&bytes));
        assert_eq!(*entry.path_bytes(), *hash.as_bytes());
        assert!(names.insert(hash), "a picture was kept twice");
    }
    assert!(
        records.iter().filter_map(|record| record["image_hash"].as_str()).all(|hash| names.contains(hash))
    );
}

/// Under a name that gives no hint.
pub fn read(bytes: impl AsRef<[u8]>) -> Read {
    mapped(bytes, Value::Null)
}

pub fn mapped(bytes: impl AsRef<[u8]>, mapping: Value) -> Read {
    read_as("upload", bytes, mapping, Limits::default())
}

impl Read {
    /// The records of a file that has this layout and no error.
    #[track_caller]
    pub fn clean(&self, layout: Layout) -> &[Value] {
        assert_eq!((self.report.refusal(), self.report.first_error()), (None, None));
        assert_eq!(self.report.layout, Some(layout));
        &self.records
    }

    pub fn count(&self, code: &str) -> u64 {
        self.report.problem_counts.get(code).copied().unwrap_or(0)
    }

    /// The record and line of each problem with this code.
    pub fn places(&self, code: &str) -> Vec<(Option<u64>, Option<u64>)> {
        let problems = self.report.problems.iter().filter(|problem| problem.code == code);
        problems.map(|problem| (problem.record, problem.line)).collect()
    }

    #[track_caller]
    pub fn assert_refused(&self, code: &str) {
        let problem =
            self.report.problems.iter().find(|problem| problem.code == code && problem.record.is_none());
        assert_eq!(self.report.refusal(), Some(problem.unwrap_or_else(|| panic!("{self:?}")).to_string()));
    }

    #[track_caller]
    pub fn assert_asks(&self, words: &str) {
        assert!(
            self.report.question.as_ref().is_some_and(|question| question.contains(words)),
            "{:?}",
            self.report
        );
        assert_eq!(self.report.layout, None);
        assert!(self.report.refusal().unwrap().starts_with(self.report.question.as_ref().unwrap()));
        assert!(!self.report.answers.is_empty(), "{:?}", self.report);
    }

    pub fn field(&self, name: &str) -> Vec<&str> {
        self.records.iter().map(|record| record[name].as_str().unwrap()).collect()
    }
}

pub fn user(content: &str) -> Value {
    json!({"role": "user", "content": content})
}

pub fn assistant(content: &str) -> Value {
    json!({"role": "assistant", "content": content})
}

pub fn system(content: &str) -> Value {
    json!({"role": "system", "content": content})
}

pub fn jsonl(records: &[Value]) -> String {
    records.iter().map(|record| format!("{record}\n")).collect()
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(bytes.as_ref(), 1).unwrap()
}

pub fn zip<N: AsRef<str>, B: AsRef<[u8]>>(files: impl IntoIterator<Item = (N, B)>) -> Vec<u8> {
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in files {
        writer.start_file(name.as_ref(), zip::write::SimpleFileOptions::default()).unwrap();
        writer.write_all(bytes.as_ref()).unwrap();
    }
    writer.finish().unwrap().into_inner()
}

pub fn tar<N: AsRef<str>, B: AsRef<[u8]>>(files: impl IntoIterator<Item = (N, B)>) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.as_ref().len() as u64);
        builder.append_data(&mut header, name.as_ref(), bytes.as_ref()).unwrap();
    }
    builder.into_inner().unwrap()
}

pub fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

/// A workbook. Strings become inline texts, null an absent cell.
pub fn xlsx(sheets: &[(&str, Vec<Vec<Value>>)]) -> Vec<u8> {
    const OFFICE: &str = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let link = |id: usize, kind, target: &str| {
        format!(r#"<Relationship Id="r{id}" Type="{OFFICE}/{kind}" Target="{target}"/>"#)
    };
    let (mut files, mut names, mut links) = (Vec::new(), String::new(), String::new());
    for (id, (name, rows)) in (1..).zip(sheets) {
        let mut xml = String::new();
        for (number, row) in (1..).zip(rows) {
            let cells = ('A'..).zip(row).map(|(column, cell)| match cell {
                Value::Null => String::new(),
                Value::String(text) => {
                    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
                    format!(r#"<c r="{column}{number}" t="inlineStr"><is><t xml:space="preserve">{text}</t></is></c>"#)
                }
                other => format!(r#"<c r="{column}{number}"><v>{other}</v></c>"#),
            });
            xml += &format!(r#"<row r="{number}">{}</row>"#, cells.collect::<String>());
        }
        files.push((
            format!("xl/worksheets/sheet{id}.xml"),
            format!("<worksheet><sheetData>{xml}</sheetData></worksheet>"),
        ));
        names += &format!(r#"<sheet name="{name}" sheetId="{id}" r:id="r{id}"/>"#);
        links += &link(id, "worksheet", &format!("worksheets/sheet{id}.xml"));
    }
    let root = link(1, "officeDocument", "xl/workbook.xml");
    files.push(("_rels/.rels".into(), format!("<Relationships>{root}</Relationships>")));
    files.push((
        "xl/workbook.xml".into(),
        format!(r#"<workbook xmlns:r="{OFFICE}"><sheets>{names}</sheets></workbook>"#),
    ));
    files.push(("xl/_rels/workbook.xml.rels".into(), format!("<Relationships>{links}</Relationships>")));
    zip(files)
}

pub enum Leaf {
    Bytes(Vec<Vec<u8>>),
    Integers(Vec<i64>),
    /// Texts in a repeated group, with their repetition levels.
    Repeated(Vec<&'static str>, Vec<i16>),
}

pub fn parquet(schema: &str, leaves: Vec<Leaf>, huggingface: Option<Value>) -> Vec<u8> {
    let metadata = huggingface.map(|value| vec![KeyValue::new("huggingface".into(), value.to_string())]);
    let properties = WriterProperties::builder().set_key_value_metadata(metadata).build();
    let schema = parse_message_type(&format!("message m {{ {schema} }}")).unwrap();
    let mut writer = SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::new(properties)).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for leaf in leaves {
        let mut column = group.next_column().unwrap().unwrap();
        match leaf {
            Leaf::Bytes(values) => {
                let values: Vec<ByteArray> = values.into_iter().map(Into::into).collect();
                column.typed::<ByteArrayType>().write_batch(&values, None, None)
            }
            Leaf::Integers(values) => column.typed::<Int64Type>().write_batch(&values, None, None),
            Leaf::Repeated(texts, repeats) => {
                let values: Vec<ByteArray> = texts.into_iter().map(Into::into).collect();
                column.typed::<ByteArrayType>().write_batch(
                    &values,
                    Some(&vec![1; values.len()]),
                    Some(&repeats),
                )
            }
        }
        .unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    writer.into_inner().unwrap()
}

/// A grey PNG one pixel high, which differs for each width.
pub fn png(width: u32) -> Vec<u8> {
    let mut pixels = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    pixels.write_all(&vec![0; width as usize + 1]).unwrap();
    let header = [&b"IHDR"[..], &width.to_be_bytes(), &[0, 0, 0, 1, 8, 0, 0, 0, 0]].concat();
    let mut file = b"\x89PNG\r\n\x1a\n".to_vec();
    for chunk in [header, [b"IDAT".to_vec(), pixels.finish().unwrap()].concat(), b"IEND".to_vec()] {
        let mut crc = flate2::Crc::new();
        crc.update(&chunk);
        file.extend([&(chunk.len() as u32 - 4).to_be_bytes()[..], &chunk, &crc.sum().to_be_bytes()].concat());
    }
    file
}
