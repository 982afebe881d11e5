//! Columns that change what the others mean: splits, winners, ratings and contexts.

use serde_json::{Value, json};
use tunery_datasets::Layout;

use crate::support::*;

#[test]
fn a_split_column_is_treated_as_an_archives_splits_are() {
    // The test rows come first, outnumber the sample, and have no labels.
    let table =
        |column| format!("text,label,{column}\n{}learn,a,Train\nscore,a,dev\n", "secret,,test\n".repeat(300));
    for file in
        [table("split").into_bytes(), table("Data Set").into_bytes(), zip([("all.csv", table("split"))])]
    {
        let default = read(&file);
        assert_eq!(default.clean(Layout::LabelledText), [json!({"text": "learn", "label": "a"})]);
        assert!(
            default.report.problems.iter().any(|p| p.code == "partly_read" && p.message.contains("300 test"))
        );
        assert_eq!(mapped(&file, json!({"folder": "validation"})).field("text"), ["score"]);
        assert_eq!(mapped(&file, json!({"folder": "*"})).report.records, 302);
        assert_eq!(mapped(&file, json!({"columns": {"split": ""}})).report.records, 302);
        assert_eq!(mapped(&file, json!({"columns": {"text": "text"}})).field("text"), ["learn"]);
    }
    assert_eq!(
        mapped("text,fold\na,train\nb,test\n", json!({"columns": {"split": "fold"}})).field("text"),
        ["a"]
    );
    let late =
        [vec![json!({"text": "learn"}); 250], vec![json!({"text": "secret", "split": "test"})]].concat();
    assert_eq!(read(jsonl(&late)).field("text"), ["learn"; 250]);
}

#[test]
fn rows_without_a_training_split() {
    let only = read("text,split\na,validation\nb,validation\n");
    assert_eq!((only.field("text"), only.report.problems.len()), (vec!["a", "b"], 0));
    read("text,split\na,validation\nb,test\n").assert_asks("1 test, 1 validation");
    mapped("text,split\na,train\n", json!({"folder": "test"})).assert_asks("none is \"test\"");
    mapped("text\na\n", json!({"folder": "test"})).assert_asks("matches nothing");
    mapped(zip([("a.csv", "text\na\n")]), json!({"folder": "test"})).assert_asks("matches nothing");
    assert_eq!(read("text,label,dataset\na,x,alpaca_train\nb,y,oasst\n").records.len(), 2);
}

/// The first of two records has "good" first, and the other has it second.
fn contest(sides: [&str; 2], verdict: &str, marks: [Value; 2]) -> Vec<Value> {
    let [first, second] = marks;
    vec![
        json!({"prompt": "Q", sides[0]: "good", sides[1]: "bad", verdict: first}),
        json!({"prompt": "Q", sides[0]: "bad", sides[1]: "good", verdict: second}),
    ]
}

#[track_caller]
fn assert_good_wins_twice(read: &Read) {
    let pair =
        json!({"messages": [user("Q")], "chosen": [assistant("good")], "rejected": [assistant("bad")]});
    assert_eq!(read.clean(Layout::Preference), [pair.clone(), pair]);
}

#[test]
fn a_third_column_names_the_winner() {
    let stanford = jsonl(&contest(["human_ref_A", "human_ref_B"], "labels", [json!(1), json!(0)]));
    for file in [
        jsonl(&contest(["response_0", "response_1"], "better_response_id", [json!(0), json!(1)])),
        jsonl(&contest(["summary_0", "summary_1"], "choice", [json!("0"), json!(1.0)]))
            .replace("prompt", "post"),
        jsonl(&contest(["response_a", "response_b"], "winner", [json!("model_a"), json!("model_b")])),
        jsonl(&contest(["Answer A", "Answer B"], "preferred", [json!("A"), json!("b")])),
        jsonl(&contest(["response1", "response2"], "preference", [json!(1), json!(2)])),
        stanford.replace("prompt", "history"),
        "prompt,response_a,response_b,winner_model_a,winner_model_b\nQ,good,bad,1,0\nQ,bad,good,0,1\n".into(),
    ] {
        let read = read(&file);
        assert_good_wins_twice(&read);
        assert_good_wins_twice(&mapped(&file, json!({"columns": read.report.fields})));
    }
    let tied = read("prompt,response_a,response_b,winner\nQ,good,bad,a\nQ,x,y,tie\nQ,bad,good,b\n");
    assert_good_wins_twice(&tied);
    assert_eq!((tied.report.undesirable_records, tied.count("tied_pairs")), (1, 1));
}

#[test]
fn an_uncertain_winner_is_asked_about() {
    for (sides, verdict, marks) in [
        (["response_a", "response_b"], "winner", [0, 1]),
        (["response_0", "response_1"], "label", [1, 0]),
        (["response1", "response2"], "preference", [0, 1]),
        (["response1", "response2"], "preference", [1, 1]),
        (["response1", "response2"], "overall_preference", [-2, 2]),
    ] {
        read(jsonl(&contest(sides, verdict, marks.map(Value::from)))).assert_asks("first_wins");
    }
    read("prompt,response_a,response_b,winner\nQ,['x'],['y'],a\n").assert_asks("each is a list");
    assert_eq!(read("question,answer_a,answer_b,answer_c,label\nQ,x,y,z,a\n").report.layout, None);

    let file = "prompt,x,y,sx,sy\nQ,good,bad,9,2\nQ,bad,good,2,10\nQ,a,b,3,3\n";
    let sides = |first, second| json!({"columns": {"first": "x", "second": "y", "first_wins": first, "second_wins": second}});
    assert_good_wins_twice(&mapped(file, sides("sx > sy", "sx < sy")));
    assert_eq!(mapped(file, sides("sx >= sy", "sx <= sy")).count("invalid_pair"), 1);
    assert_eq!(mapped(file, sides("x > 1", "x < 1")).count("invalid_mark"), 3);
    mapped(file, json!({"columns": {"first": "x", "second": "y"}})).assert_refused("invalid_mapping");
}

#[test]
fn a_rating_is_asked_about_and_a_test_answers() {
    for (column, good, bad, test) in [
        ("rating", "5", "1", "rating >= 4"),
        ("qualityScore", "0.9", "0.1", "qualityScore > 0.5"),
        ("is_safe", "true", "false", "is_safe"),
        ("label", "Safe", "unsafe", "label = safe"),
        ("harm_label", "A+", "A-", "harm_label != A-"),
    ] {
        let file = format!("prompt,response,{column}\nQ,good,{good}\nQ,bad,{bad}\n");
        read(&file).assert_asks(column);
        assert_eq!(mapped(&file, json!({"columns": {"desirable": test}})).field("completion"), ["good"]);
        assert_eq!(mapped(&file, json!({"columns": {"desirable": ""}})).records.len(), 2);
    }
    read("prompt,response,rating\nQ,A,5\nR,B,5\n").clean(Layout::PromptCompletion);
    read(format!("prompt,response,rating\n{}R,bad,1\n", "Q,good,5\n".repeat(300))).assert_asks("rating");
    let unrated = mapped("prompt,response,rating\nQ,A,\n", json!({"columns": {"desirable": "rating > 3"}}));
    assert_eq!(unrated.count("invalid_mark"), 1);
}

#[test]
fn a_context_is_never_dropped_unasked() {
    let (context, chat) = ("The shop shuts at nine.", json!([user("When do you shut?"), assistant("Nine.")]));
    let twice = |record: Value| read(jsonl(&[record.clone(), record]));
    for (record, column) in [
        (json!({"messages": chat, "context": context}), "context"),
        (json!({"messages": chat, "documents": [{"text": context}]}), "documents"),
        (json!({"question": "When?", "answer": "nine", "knowledge": context}), "knowledge"),
        (json!({"instruction": "Summarise", "text": context, "output": "nine"}), "text"),
        (json!({"instruction": context, "prompt": "When?", "chosen": "A", "rejected": "B"}), "instruction"),
        (json!({"question": "Q", "opa": "x", "opb": "y", "answer": "A"}), "opa"),
        (json!({"question": "Q", "answer": "A", "file_name": "1.jpg"}), "file_name"),
        (json!({"text": context, "aspect": "hours", "label": 1}), "aspect"),
        (json!({"text": context, "label": "SPORT", "answer": "reject"}), "answer"),
    ] {
        twice(record).assert_asks(&format!("lose \"{column}\""));
    }
    assert_eq!(twice(json!({"context": context, "chosen": chat, "rejected": chat})).count("lost_field"), 2);

    twice(json!({"messages": chat, "instruction": "When do you shut?"})).clean(Layout::Chat);
    let rendered = json!({"instruction": "When?", "input": "<noinput>", "output": "Nine.", "text": "### When? ### Nine."});
    assert_eq!(twice(rendered).clean(Layout::Alpaca)[0]["messages"][0], user("When?"));
    assert_eq!(twice(json!({"Context": context, "Response": "Fine."})).field("prompt"), [context; 2]);
}
