use serde_json::json;
use tunery_datasets::{Layout, Mapping};

use crate::support::*;

#[test]
fn a_question_lists_the_columns_and_a_mapping_answers_it() {
    let file = "Frage;Antwort\nWer bist du?;Ein Modell.\nWo?;Hier.\n";
    let asked = read(file);
    asked.assert_asks("\"Frage\", \"Antwort\"");
    assert_eq!((asked.report.columns, asked.report.records), (vec!["Frage".into(), "Antwort".into()], 2));
    let answered = mapped(file, json!({"columns": {"prompt": "frage", "completion": "Antwort"}}));
    assert_eq!(answered.clean(Layout::PromptCompletion)[1], json!({"prompt": "Wo?", "completion": "Hier."}));
    mapped(file, json!({"columns": {"text": "Titel"}})).assert_asks("\"Titel\", which is not a column");
}

#[test]
fn paths_reach_into_nested_values_and_json_cells() {
    let mapping = json!({"columns": {"prompt": "context + q.text", "completion": "answers.text[-1]"}});
    let record = json!({"context": "C", "q": {"text": "Q"}, "answers": {"text": ["no", "A"]}});
    let table = "context,q,answers\nC,{'text': 'Q'},\"{'text': ['no', 'A']}\"\n";
    for file in [&record.to_string(), table] {
        assert_eq!(
            mapped(file, mapping.clone()).clean(Layout::PromptCompletion),
            [json!({"prompt": "C\n\nQ", "completion": "A"})]
        );
    }
    assert_eq!(mapped("a.b,c\n1,2\n", json!({"columns": {"text": "a.b"}})).field("text"), ["1"]);
}

#[test]
fn a_partial_mapping_leaves_the_rest_to_detection() {
    let file = "text,stars\nGood,5\n";
    assert_eq!(
        mapped(file, json!({"columns": {"label": "stars"}})).clean(Layout::LabelledText),
        [json!({"text": "Good", "label": "5"})]
    );
    assert_eq!(mapped(file, json!({"layout": "text"})).clean(Layout::Text), [json!({"text": "Good"})]);
    assert_eq!(mapped(file, json!({"format": "text"})).field("text"), [file]);
    let headless = json!({"header": false, "delimiter": ",", "columns": {"text": "column_1"}});
    assert_eq!(mapped(file, headless).field("text"), ["text", "Good"]);
}

#[test]
fn a_mapping_keeps_marks_unless_it_turns_them_off() {
    let file = "q,a,label\nQ,good,true\nQ,bad,false\n";
    assert_eq!(
        mapped(file, json!({"columns": {"prompt": "q", "completion": "a"}})).field("completion"),
        ["good"]
    );
    assert_eq!(mapped(file, json!({"columns": {"desirable": ""}})).field("completion"), ["good", "bad"]);
}

#[test]
fn one_of_several_lists_is_chosen_by_key() {
    let file = json!({"train": [{"text": "a"}], "test": [{"text": "b"}]}).to_string();
    read(&file).assert_asks("`records`");
    assert_eq!(mapped(&file, json!({"records": "test"})).field("text"), ["b"]);
}

#[test]
fn mistakes_show_without_the_data() {
    for (mapping, words) in [
        (json!({"columns": {"my_column": "prompt"}}), "is not a field"),
        (json!({"layout": "text", "columns": {"label": "a"}}), "takes the fields"),
        (json!({"columns": {"label": "a", "chosen": "b"}}), "No layout"),
        (json!({"columns": {"prompt": "a", "instruction": "b"}}), "twice"),
        (json!({"delimiter": "||"}), "one ASCII character"),
        (json!({"encoding": "klingon"}), "not a known encoding"),
        (json!({"file_pattern": "*_*"}), "{label}"),
    ] {
        let mistake =
            serde_json::from_value::<Mapping>(mapping.clone()).unwrap().check().unwrap_err().message;
        assert!(mistake.contains(words), "{mistake}");
        mapped("text\na\n", mapping).assert_refused("invalid_mapping");
    }
    assert!(serde_json::from_value::<Mapping>(json!({"colums": {}})).is_err());
}
