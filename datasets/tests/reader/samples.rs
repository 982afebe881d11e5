//! Public files that stay out of the repository. `TUNERY_SAMPLES` names their folder, whose
//! `INDEX.tsv` gives each file's layout and count.

use std::io::Write;
use std::path::PathBuf;

use serde_json::Value;
use tunery_datasets::Limits;

use crate::support::*;

#[test]
fn public_files_give_their_layout_count_and_findings() {
    let Some(folder) = std::env::var_os("TUNERY_SAMPLES").map(PathBuf::from) else {
        // Written past the harness, which would hide it.
        return writeln!(
            std::io::stderr(),
            "\nNOT RUN: the public samples, because TUNERY_SAMPLES is not set."
        )
        .unwrap();
    };
    let index = std::fs::read_to_string(folder.join("INDEX.tsv")).unwrap();
    assert!(index.lines().count() > 1);
    for row in index.lines().skip(1) {
        let [name, layout, records, ..] = row.split('\t').collect::<Vec<_>>()[..] else { panic!("{row}") };
        let file = std::fs::read(folder.join(name)).unwrap();
        let read = read_as(name, &file, Value::Null, Limits::default());
        assert_eq!(read.report.layout.map(|found| found.to_string()).as_deref(), Some(layout), "{name}");
        assert!(
            records == "any" || records == read.report.records.to_string(),
            "{name}: {}",
            read.report.records
        );
        assert_eq!(read.report.valid_records + read.count("missing_image"), read.report.records, "{name}");
        check_findings(name, &file, &read);
    }
}

fn check_findings(name: &str, file: &[u8], read: &Read) {
    let report = &read.report;
    let records_with = |code| read.places(code).iter().filter_map(|(record, _)| *record).collect::<Vec<_>>();
    let messages = || read.records.iter().flat_map(|record| record["messages"].as_array().unwrap());
    let calls = || messages().filter(|message| message["tool_calls"][0]["function"]["arguments"].is_string());
    match name {
        "openai_toy_chat_fine_tuning.jsonl" => {
            assert_eq!(["no_system_turn", "no_user_turn", "long_record"].map(records_with), [[3], [4], [5]]);
        }
        "openai_drone_training.jsonl" => {
            assert_eq!(calls().filter(|message| message["content"].is_null()).count(), 4);
            assert!(read.records.iter().all(|record| record["tools"].as_array().unwrap().len() == 16));
        }
        "bedrock_tooluse_top_level_system.jsonl" => {
            assert!(read.records.iter().all(|record| record["messages"][0]["role"] == "system"));
        }
        "llamafactory_kto_en_demo.json" => {
            assert_eq!(
                (report.undesirable_records, read.records.len(), read.count("undesirable_answers")),
                (150, 150, 1)
            );
        }
        "fastchat_dummy_conversation.json" => {
            assert_eq!(
                read.records.iter().map(|record| record["messages"].as_array().unwrap().len()).max(),
                Some(6)
            );
        }
        "llamafactory_glaive_toolcall_en_demo.json" => {
            assert_eq!(
                (calls().count(), messages().filter(|message| message["tool_call_id"].is_string()).count()),
                (211, 211)
            );
            assert_eq!(
                (read.records.iter().filter(|record| record["tools"].is_null()).count(), report.duplicates),
                (109, 35)
            );
        }
        "llamafactory_identity.json" => assert_eq!(read.count("placeholder"), 85),
        "llms_from_scratch_instruction_data.json" => {
            assert_eq!(
                messages()
                    .filter(|message| message["content"].as_str().unwrap().contains("\n\n")
                        && message["role"] == "user")
                    .count(),
                1100 - 775
            );
        }
        "mlx_wwdc25_valid.jsonl" => {
            assert_eq!((report.distinct_prompts, report.duplicates), (44, 21));
            assert_eq!(read.count("repeated_prompts"), 1);
        }
        "torchtune_hh_rlhf_tiny.json" => {
            assert_eq!((messages().count(), &read.records[0]["chosen"][0]), (1, &assistant("Fix the hole.")));
        }
        "mlx_wikisql_train.jsonl" => {
            assert_eq!((report.duplicates, report.lengths.as_ref().unwrap().max), (1, 882))
        }
        "tinyshakespeare.txt" => assert!(read.field("text").concat().as_bytes() == file),
        "banking77_train.csv" => {
            assert_eq!((report.classes, report.labels[0].records, report.labels[76].records), (77, 187, 35));
            assert_eq!(
                (
                    read.field("text").iter().filter(|text| text.contains('\n')).count(),
                    read.count("grouped_by_label")
                ),
                (10, 1)
            );
            let [_, validation] = crate::split::hold_out(file, 1).unwrap();
            assert!(
                report
                    .labels
                    .iter()
                    .all(|class| validation.iter().any(|record| record["label"] == class.label))
            );
        }
        "captions_monkey_island_metadata.jsonl" => assert_eq!(read.count("missing_image"), 1262),
        _ => {}
    }
}
