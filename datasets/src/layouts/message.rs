//! One turn of a conversation, and its canonical form.

use std::borrow::Cow;

use super::tools::{self, Call};
use crate::json;
use crate::value::is_one_of;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message<'v> {
    pub role: Role,
    pub content: Cow<'v, str>,
    pub calls: Vec<Call>,
    pub call_id: Option<String>,
    pub name: Option<String>,
    /// An assistant turn that is context only.
    pub unlearnt: bool,
}

impl<'v> Message<'v> {
    pub fn new(role: Role, content: Cow<'v, str>) -> Self {
        Self { role, content, calls: Vec::new(), call_id: None, name: None, unlearnt: false }
    }

    pub fn append(&mut self, text: Cow<'v, str>) {
        if self.content.is_empty() {
            self.content = text;
        } else {
            self.content.to_mut().push_str(&text);
        }
    }

    #[inline]
    pub fn is_blank(&self) -> bool {
        self.calls.is_empty() && self.content.chars().all(char::is_whitespace)
    }
}

/// The role, and whether the turn's text is a call to a tool.
pub fn role_named(name: &str) -> Option<(Role, bool)> {
    Some(match name {
        "user" | "human" => (Role::User, false),
        "assistant" | "gpt" => (Role::Assistant, false),
        "system" => (Role::System, false),
        _ if is_one_of(name, "system developer") => (Role::System, false),
        _ if is_one_of(name, "user human prompter") => (Role::User, false),
        _ if is_one_of(name, "assistant gpt model bot ai chatbot chatgpt bard bing") => {
            (Role::Assistant, false)
        }
        _ if is_one_of(name, "function_call tool_call") => (Role::Assistant, true),
        _ if is_one_of(
            name,
            "tool function observation function_response tool_response tool_result ipython",
        ) =>
        {
            (Role::Tool, false)
        }
        _ => return None,
    })
}

pub fn write_messages(out: &mut String, messages: &[Message]) {
    json::write_list(out, messages, |out, message| {
        out.push_str(match message.role {
            Role::System => r#"{"role":"system","content":"#,
            Role::User => r#"{"role":"user","content":"#,
            Role::Assistant => r#"{"role":"assistant","content":"#,
            Role::Tool => r#"{"role":"tool","content":"#,
        });
        if message.content.is_empty() && !message.calls.is_empty() {
            out.push_str("null");
        } else {
            json::write_text(out, &message.content);
        }
        if !message.calls.is_empty() {
            out.push_str(r#","tool_calls":"#);
            json::write_list(out, &message.calls, tools::write_call);
        }
        for (key, text) in [(r#","tool_call_id":"#, &message.call_id), (r#","name":"#, &message.name)] {
            if let Some(text) = text {
                out.push_str(key);
                json::write_text(out, text);
            }
        }
        out.push_str(if message.unlearnt { r#","weight":0}"# } else { "}" });
    });
}
