//! Tool definitions, calls and results, brought to OpenAI's current form.

use crate::fault::{Flaw, flaw, quoted};
use crate::json::{self, structured};
use crate::value::{Value, is_one_of};

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub id: Option<String>,
    name: String,
    /// A JSON object.
    pub arguments: String,
}

fn name_of<'v>(function: &'v Value) -> Option<&'v str> {
    function.get("name")?.scalar().filter(|name| !name.trim().is_empty())
}

pub fn calls(value: &Value) -> Result<Vec<Call>, Flaw> {
    let invalid = |message: String| flaw("invalid_tool_call", message);
    let read = |call: &Value| {
        let function = call.get("function").unwrap_or(call);
        let name = name_of(function).ok_or_else(|| {
            invalid("A tool call has no name. Write it as {\"name\": …, \"arguments\": {…}}.".into())
        })?;
        let arguments =
            match function.any("arguments args input parameters").filter(|given| !given.is_blank()) {
                None => "{}".to_owned(),
                Some(given) => match (given, &*structured(given)) {
                    (Value::Text(text), Value::Object(_))
                        if serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok() =>
                    {
                        text.to_string()
                    }
                    (_, object @ Value::Object(_)) => json::to_string(object),
                    _ => {
                        return Err(invalid(format!(
                            "The arguments of {} are not a JSON object. Correct them.",
                            quoted(name)
                        )));
                    }
                },
            };
        let id = call.any("id tool_use_id").and_then(Value::scalar).filter(|id| !id.is_empty());
        Ok(Call { id: id.map(str::to_owned), name: name.to_owned(), arguments })
    };
    structured(value).items().iter().map(read).collect()
}

pub fn write_call(out: &mut String, call: &Call) {
    let function =
        Value::object([("name", Value::text(&call.name)), ("arguments", Value::text(&call.arguments))]);
    let id = Value::text(call.id.as_deref().unwrap_or_default());
    json::write(out, &Value::object([("id", id), ("type", Value::text("function")), ("function", function)]));
}

/// The tool's result, if this part of a message's content is one.
pub fn result_in<'v>(part: &'v Value<'v>) -> Option<&'v Value<'v>> {
    let is_result = part.get("type").and_then(Value::scalar) == Some("tool_result");
    part.any("tool_result function_response").or(is_result.then_some(part))
}

/// Text and parts of text as they are; any other result as JSON.
pub fn result_text(result: &Value) -> String {
    if let Some(text) = result.scalar() {
        return text.to_owned();
    }
    let part_text = |part: &Value| {
        let is_part = part.entries().iter().all(|(key, _)| is_one_of(key, "type text json"));
        part.any("text json").filter(|_| is_part).map(result_text)
    };
    let parts: Option<String> = result.items().iter().map(part_text).collect();
    parts.filter(|_| !result.is_blank()).unwrap_or_else(|| json::to_string(result))
}

pub fn definitions(value: &Value) -> Result<Vec<Value<'static>>, Flaw> {
    let shaped = structured(value);
    let mut tools = Vec::new();
    for entry in shaped.get("tools").unwrap_or(&shaped).items() {
        let entry = structured(entry);
        for tool in entry.get("function_declarations").unwrap_or(&entry).items() {
            let function = tool.any("function tool_spec").unwrap_or(tool);
            if name_of(function).is_none() {
                let message = "A tool has no name. Write tools as a JSON list of {\"type\": \
                    \"function\", \"function\": {\"name\": …}}.";
                return Err(flaw("invalid_tools", message));
            }
            let entries = function.entries().iter().filter(|(key, _)| key != "type").map(|(key, value)| {
                match key.trim().to_lowercase().as_str() {
                    "parameters" => ("parameters".into(), structured(value).into_owned()),
                    "input_schema" | "inputschema" => {
                        ("parameters".into(), value.get("json").unwrap_or(value).clone())
                    }
                    key => (key.to_owned().into(), value.clone()),
                }
            });
            let function = Value::Object(entries.collect());
            tools.push(
                Value::object([("type", Value::text("function")), ("function", function)]).into_owned(),
            );
        }
    }
    Ok(tools)
}
