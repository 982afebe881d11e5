//! Each layout in its common spellings, and the records that it refuses.

use serde_json::{Value, json};
use tunery_datasets::Layout;

use crate::support::*;

/// Twice, since a file of one object may also be a wrapper of records.
fn read_record(record: &Value) -> Read {
    read(jsonl(&[record.clone(), record.clone()]))
}

#[track_caller]
fn assert_all_give(records: Value, layout: Layout, canonical: &Value) {
    for record in records.as_array().unwrap() {
        assert_eq!(read_record(record).clean(layout)[0], *canonical, "{record}");
    }
}

#[test]
fn chat_in_every_spelling() {
    let canonical = json!({"messages": [system("S"), user("Q"), assistant("A")]});
    let parts = json!([{"type": "text", "text": "Q"}]);
    let chats = json!([
        canonical,
        {"system": "S", "messages": [user("Q"), assistant("A")]},
        {"system": "S", "messages": [system("S"), user("Q"), assistant("A")]},
        {" Messages": [{"Role": "Developer", "Content": "S"}, {"role": " USER ", "content": parts}, {"role": "assistant", "content": "A", "weight": 1, "tool_calls": null}]},
        {"system": [{"text": "S"}], "messages": [{"role": "user", "content": [{"text": "Q"}]}, assistant("A")]},
        {"systemInstruction": {"parts": [{"text": "S"}]}, "contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
        {"prompt": [system("S"), user("Q")], "completion": [assistant("A")]},
        {"messages": [system("S"), user("Q")], "response": "A"},
        {"prompt": "Q", "messages": canonical["messages"], "response": "other"},
        {"conversation": [{"system": "S", "input": "Q", "output": "A"}]},
        {"messages": canonical["messages"].to_string()},
        canonical["messages"],
    ]);
    assert_all_give(chats, Layout::Chat, &canonical);
    let turns = json!([{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]);
    assert_all_give(json!([{"id": 1, "conversations": turns}]), Layout::Sharegpt, &canonical);
    let alpacas = json!([
        {"system": "S", "instruction": "Q", "input": "", "output": "A"},
        {"system_prompt": "S", "question": "Q", "response": "A"},
        {"system": "S", "prompt": "Q", "completion": "A"},
    ]);
    assert_all_give(alpacas, Layout::Alpaca, &canonical);
}

#[test]
fn tools_in_every_spelling() {
    let function = json!({"name": "add", "parameters": {"type": "object"}});
    let call = json!({"id": "call00001", "type": "function", "function": {"name": "add", "arguments": "{\"n\":12345678901234567890}"}});
    let canonical = json!({
        "messages": [user("Q"), {"role": "assistant", "content": null, "tool_calls": [call]}, {"role": "tool", "content": "7", "tool_call_id": "call00001"}, assistant("A")],
        "tools": [{"type": "function", "function": function}],
    });
    let arguments = json!({"n": 12345678901234567890u64});
    let around = |call: Value, result: Value| json!([user("Q"), call, result, assistant("A")]);
    let chats = json!([
        canonical,
        {"functions": [function], "messages": around(json!({"role": "assistant", "function_call": call["function"]}), json!({"role": "function", "content": "7"}))},
        {"tools": [{"name": "add", "input_schema": {"type": "object"}}], "messages": around(
            json!({"role": "assistant", "content": [{"type": "tool_use", "id": "call00001", "name": "add", "input": arguments}]}),
            json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call00001", "content": "7"}]}))},
        {"toolConfig": {"tools": [{"toolSpec": {"name": "add", "inputSchema": {"json": {"type": "object"}}}}]}, "messages": around(
            json!({"role": "assistant", "content": [{"toolUse": {"toolUseId": "call00001", "name": "add", "input": arguments}}]}),
            json!({"role": "user", "content": [{"toolResult": {"toolUseId": "call00001", "content": [{"text": "7"}]}}]}))},
        {"messages": [{"role": "user", "content": "Q", "functions": json!([function]).to_string()}, canonical["messages"][1], canonical["messages"][2], assistant("A")]},
        {"tools": [{"functionDeclarations": [function]}], "contents": around(
            json!({"role": "model", "parts": [{"functionCall": {"name": "add", "args": arguments}}]}),
            json!({"role": "user", "parts": [{"functionResponse": {"response": 7}}]}))},
    ]);
    assert_all_give(chats, Layout::Chat, &canonical);
    let said = json!({"name": "add", "arguments": arguments}).to_string();
    let turns = [("human", "Q"), ("function_call", &said), ("observation", "7"), ("gpt", "A")]
        .map(|(from, value)| json!({"from": from, "value": value}));
    assert_all_give(
        json!([{"conversations": turns, "tools": json!([function]).to_string()}]),
        Layout::Sharegpt,
        &canonical,
    );
}

#[test]
fn alpaca_keeps_input_history_and_reasoning() {
    let records = json!([{"instruction": "Q", "input": "C", "output": "A"}, {"instruction": "Q", "context": "C", "response": "A"}, {"question": "Q", "context": "C", "answer": "A"}]);
    assert_all_give(records, Layout::Alpaca, &json!({"messages": [user("Q\n\nC"), assistant("A")]}));
    let history = json!([{"instruction": "Q", "output": "A", "history": [["Q0", "A0"]]}]);
    assert_all_give(
        history,
        Layout::Alpaca,
        &json!({"messages": [user("Q0"), assistant("A0"), user("Q"), assistant("A")]}),
    );

    let reasoned = json!({"messages": [user("Q"), assistant("<think>\nR\n</think>\n\nA")]});
    assert_all_give(
        json!([{"Question": "Q", "Complex_CoT": "R", "Response": "A"}]),
        Layout::Alpaca,
        &reasoned,
    );
    let turn = json!({"role": "assistant", "content": "A", "reasoning_content": "R"});
    assert_all_give(json!([{"messages": [user("Q"), turn]}]), Layout::Chat, &reasoned);
}

#[test]
fn flat_layouts() {
    let pairs = json!([{"prompt": "Q ", "completion": "4"}, {"question": "Q ", "answer": 4}, {"input": "Q ", "output": "4"}]);
    assert_all_give(pairs, Layout::PromptCompletion, &json!({"prompt": "Q ", "completion": "4"}));
    assert_all_give(
        json!([{"text": "T", "url": "u", "id": 1}, {"content": "T"}]),
        Layout::Text,
        &json!({"text": "T"}),
    );
    let labelled = json!([{"sentence": "T", "label": 1, "idx": 0}, {"review": "T", "sentiment": " 1 "}, {"text": "T", "labels": [1]}, {"query": "T", "intent": 1}, {"text": "T", "label": 1, "user": "ann"}, {"text": "T", "airline_sentiment": 1}]);
    assert_all_give(labelled, Layout::LabelledText, &json!({"text": "T", "label": "1"}));
}

#[test]
fn preference_pairs_in_every_spelling() {
    let prompt = json!([system("S"), user("Q")]);
    let canonical = json!({"messages": prompt, "chosen": [assistant("A")], "rejected": [assistant("B")]});
    let whole = |answer| json!([system("S"), user("Q"), assistant(answer)]);
    let pairs = json!([
        canonical,
        {"system": "S", "question": "Q", "chosen": "A", "rejected": "B"},
        {"chosen": whole("A"), "rejected": whole("B")},
        {"prompt": "Q", "chosen": whole("A"), "rejected": whole("B"), "messages": whole("A")},
        {"messages": whole("A"), "chosen": "A", "rejected": "B"},
        {"input": {"messages": prompt}, "preferred_output": [assistant("A")], "non_preferred_output": [assistant("B")]},
        {"input": {"messages": prompt}, "preferred_completion": [assistant("A")], "non_preferred_completion": [assistant("B")]},
        {"system": "S", "conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}},
        {"system": "S", "chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"system": "S", "prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": "A", "rejected": "B"},
    ]);
    assert_all_give(pairs, Layout::Preference, &canonical);
    assert_eq!(
        read_record(&json!({"chosen": whole("A"), "rejected": whole("A")})).count("identical_pair"),
        2
    );
}

#[test]
fn undesirable_answers_are_never_trainable() {
    let chat = |answer| json!([user("Q"), assistant(answer)]);
    let unweighted = json!({"role": "assistant", "content": "bad", "weight": 0});
    for [good, bad] in [
        [json!({"messages": chat("good"), "label": true}), json!({"messages": chat("bad"), "label": false})],
        [
            json!({"prompt": "Q", "completion": "good", "label": 1}),
            json!({"prompt": "Q", "completion": "bad", "label": "0"}),
        ],
        [
            json!({"instruction": "Q", "output": "good"}),
            json!({"instruction": "Q", "output": "bad", "kto_tag": "False"}),
        ],
        [json!({"messages": chat("good")}), json!({"messages": chat("bad"), "undesirable": true})],
        [json!({"messages": chat("good")}), json!({"messages": [user("Q"), unweighted]})],
    ] {
        // The mark first shows long after the records that the layout is judged by.
        let read = read(jsonl(&[vec![good; 250], vec![bad]].concat()));
        assert_eq!((read.report.refusal(), read.report.first_error()), (None, None));
        assert_eq!(
            (read.report.valid_records, read.report.undesirable_records, read.count("undesirable_answers")),
            (251, 1, 1)
        );
        assert!(!String::from_utf8(read.canonical).unwrap().contains("bad"));
    }
    let corrected = json!({"messages": [user("Q"), unweighted, user("No"), assistant("good")]});
    assert_all_give(json!([corrected]), Layout::Chat, &corrected);
}

#[test]
fn an_invalid_record_is_named_with_its_cause() {
    let chat = |turn: Value| json!({"messages": [user("Q"), turn]});
    let (good_chat, good_pair) =
        (chat(assistant("A")), json!({"prompt": "Q", "chosen": "A", "rejected": "B"}));
    let (good_flat, good_label) =
        (json!({"prompt": "Q", "completion": "A"}), json!({"text": "T", "label": "a"}));
    for (good, bad, code) in [
        (&good_chat, json!({"messages": [user("Q")]}), "no_assistant_message"),
        (&good_chat, json!({"text": "T"}), "missing_field"),
        (&good_chat, json!({"messages": "Q"}), "invalid_message"),
        (&good_chat, chat(json!({"content": "A"})), "invalid_message"),
        (&good_chat, chat(assistant(" ")), "empty_message"),
        (&good_chat, chat(json!({"role": "narrator", "content": "A"})), "unknown_role"),
        (&good_chat, chat(json!({"role": "assistant", "content": "A", "weight": 0.5})), "invalid_mark"),
        (
            &good_chat,
            chat(json!({"role": "assistant", "content": [{"type": "image_url"}]})),
            "unsupported_content",
        ),
        (
            &good_chat,
            chat(json!({"role": "assistant", "function_call": {"name": "f", "arguments": "{"}})),
            "invalid_tool_call",
        ),
        (&good_chat, json!({"messages": good_chat["messages"], "tools": [{}]}), "invalid_tools"),
        (&good_chat, json!({"messages": good_chat["messages"], "image": "a.jpg"}), "unsupported_content"),
        (&good_chat, json!({"messages": good_chat["messages"], "label": "so-so"}), "invalid_mark"),
        (
            &good_chat,
            chat(json!({"role": "assistant", "content": "A", "images": ["a.jpg"]})),
            "unsupported_content",
        ),
        (&good_pair, json!({"chosen": "A", "rejected": "B"}), "invalid_pair"),
        (
            &good_pair,
            json!({"chosen": [user("Q"), assistant("A")], "rejected": [user("R"), assistant("B")]}),
            "invalid_pair",
        ),
        (&good_flat, json!({"prompt": "Q", "completion": {"a": 1}}), "wrong_type"),
        (&good_flat, json!({"prompt": "Q", "completion": "A", "system": "S"}), "lost_field"),
        (&good_label, json!({"text": "T", "label": ["a", "b"]}), "invalid_label"),
    ] {
        let read = read(jsonl(&[vec![good.clone(); 200], vec![bad.clone()]].concat()));
        let error = read.report.first_error().unwrap_or_else(|| panic!("{bad}"));
        assert_eq!((&*error.code, error.record, read.records.len()), (code, Some(201), 200), "{bad}");
        assert!(error.to_string().starts_with("Line 201: "));
    }
}

#[test]
fn a_column_that_changes_the_meaning_is_asked_about() {
    for (record, column) in [
        (json!({"question": "Q", "choices": ["a", "b"], "answer": 1}), "choices"),
        (json!({"text": "T", "summary": "S"}), "summary"),
        (json!({"text": "T", "stars": 5}), "stars"),
        (json!({"text": "T", "target": "A long sentence. ".repeat(9)}), "target"),
        (json!({"text": "T", "hypothesis": "H", "label": 1}), "hypothesis"),
        (json!({"problem": "P", "solution": "S", "answer": "4"}), "solution"),
        (json!({"prompt": "Q", "completion": "A", "rejected": "B"}), "rejected"),
        (json!({"question": "Q", "answers": {"text": ["A"]}}), "answers.text[0]"),
    ] {
        read_record(&record).assert_asks(column);
    }
    read("text,text,label\na,b,c\n").assert_asks("text (2)");
    assert_eq!(read("text,label,notes\na,b,c\n").count("unused_columns"), 1);
}
