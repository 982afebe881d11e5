//! Reading and checking conversations, in their many spellings.

use std::borrow::Cow;
use std::collections::VecDeque;

use super::Facts;
use super::fields::MEDIA;
use super::message::{Message, Role, role_named};
use super::tools;
use crate::fault::{Flaw, flaw, quoted};
use crate::json;
use crate::value::Value;

const ROLE_KEYS: &str = "role from speaker author sender";
const CONTENT_KEYS: &str = "content value text parts message";
/// The keys of an object that holds a whole exchange.
const ASKED_KEYS: &str = "user human input prompt question instruction";
const ANSWERED_KEYS: &str = "assistant gpt bot output response answer";

#[derive(Clone, Default)]
pub struct Conversation<'v> {
    pub messages: Vec<Message<'v>>,
    pub tools: Vec<Value<'static>>,
    calls_made: usize,
    unanswered_calls: VecDeque<String>,
    has_reasoning: bool,
}

pub fn is_turn(value: &Value) -> bool {
    value.any("role from speaker").is_some()
        && (value.any(CONTENT_KEYS).or(value.get("tool_calls"))).is_some()
}

/// Nearly every turn is only a role and a text, and need not be searched for the rest.
fn plain_turn<'v>(turn: &'v Value) -> Option<(Role, &'v str)> {
    let [(first_key, Value::Text(first)), (second_key, Value::Text(second))] = turn.entries() else {
        return None;
    };
    let (role, content) = match (&**first_key, &**second_key) {
        ("role", "content") | ("from", "value") => (first, second),
        ("content", "role") => (second, first),
        _ => return None,
    };
    role_named(role).and_then(|(role, is_call)| (!is_call).then_some((role, &**content)))
}

fn invalid(message: &str) -> Flaw {
    flaw("invalid_message", message)
}

fn text_of(value: &Value, keys: &str) -> Option<String> {
    value.any(keys)?.scalar().filter(|text| !text.is_empty()).map(str::to_owned)
}

impl<'v> Conversation<'v> {
    #[inline]
    pub fn say(&mut self, role: Role, content: Cow<'v, str>) {
        match role {
            Role::User | Role::Assistant => self.messages.push(Message::new(role, content)),
            Role::System | Role::Tool => self.push(Message::new(role, content)),
        }
    }

    fn push(&mut self, mut message: Message<'v>) {
        match message.role {
            // A system prompt is often both a key of the record and its first turn.
            Role::System if message.is_blank() || self.messages.last() == Some(&message) => return,
            Role::Assistant if !message.calls.is_empty() => {
                if !self.ends_in_answer() {
                    self.unanswered_calls.clear();
                }
                for call in &mut message.calls {
                    self.calls_made += 1;
                    // Nine letters and digits, the one form that every chat template accepts.
                    let id = call.id.get_or_insert_with(|| format!("call{:05}", self.calls_made));
                    self.unanswered_calls.push_back(id.clone());
                }
            }
            Role::Tool => match &message.call_id {
                Some(id) if self.unanswered_calls.front() != Some(id) => {}
                _ => message.call_id = self.unanswered_calls.pop_front(),
            },
            _ => {}
        }
        self.messages.push(message);
    }

    pub fn append(&mut self, mut other: Conversation<'v>) {
        self.has_reasoning |= other.has_reasoning;
        self.calls_made += other.calls_made;
        if self.tools.is_empty() {
            self.tools = other.tools;
        }
        self.messages.append(&mut other.messages);
    }

    pub fn into_owned(self) -> Conversation<'static> {
        let own = |m: Message| Message { content: Cow::Owned(m.content.into_owned()), ..m };
        Conversation { messages: self.messages.into_iter().map(own).collect(), ..self }
    }

    pub fn set_system(&mut self, system: &Value) -> Result<(), Flaw> {
        let mut message = Message::new(Role::System, Cow::Borrowed(""));
        Conversation::default().add_content(&mut message, system.any(CONTENT_KEYS).unwrap_or(system))?;
        self.say(Role::System, message.content.into_owned().into());
        Ok(())
    }

    pub fn ends_in_answer(&self) -> bool {
        self.messages.last().is_some_and(|message| message.role == Role::Assistant)
    }

    /// Keeps the answers so far from being learnt.
    pub fn make_context(&mut self) {
        self.messages.iter_mut().for_each(|message| message.unlearnt = message.role == Role::Assistant);
    }

    pub fn with_reasoning(&mut self, reasoning: &str, answer: &str) -> String {
        self.has_reasoning = true;
        format!("<think>\n{}\n</think>\n\n{answer}", reasoning.trim())
    }

    /// Adds an answer that is either turns or text; text stays text even when it looks like JSON.
    pub fn add_answer(&mut self, answer: &'v Value<'v>, shaped: &'v Value<'v>) -> Result<(), Flaw> {
        match answer.scalar() {
            Some(text) if !shaped.items().first().is_some_and(is_turn) => {
                self.say(Role::Assistant, text.into())
            }
            _ => self.add_turns(shaped)?,
        }
        Ok(())
    }

    pub fn add_turns(&mut self, turns: &'v Value<'v>) -> Result<(), Flaw> {
        if turns.scalar().is_some() {
            return Err(invalid(
                "The messages are text, not a list. Write them as a JSON list of {role, content}.",
            ));
        }
        self.messages.reserve(turns.items().len());
        for (index, turn) in turns.items().iter().enumerate() {
            if let Some((role, content)) = plain_turn(turn) {
                self.say(role, Cow::Borrowed(content));
                continue;
            }
            let added = match turn {
                Value::Text(text) if turns.items().iter().all(|turn| turn.scalar().is_some()) => {
                    self.say(if index % 2 == 0 { Role::User } else { Role::Assistant }, Cow::Borrowed(text));
                    Ok(())
                }
                _ => self.add_turn(turn),
            };
            added.map_err(|inner| flaw(inner.code, format!("Message {}: {}", index + 1, inner.message)))?;
        }
        Ok(())
    }

    fn add_turn(&mut self, turn: &'v Value<'v>) -> Result<(), Flaw> {
        let Some(name) = turn.any(ROLE_KEYS).and_then(Value::scalar) else { return self.add_exchange(turn) };
        let (role, is_call) = role_named(name).ok_or_else(|| {
            flaw(
                "unknown_role",
                format!("{} is not a role. Use system, user, assistant or tool.", quoted(name)),
            )
        })?;
        let mut message = Message::new(role, Cow::Borrowed(""));
        let earlier = self.messages.len();
        match turn.any(CONTENT_KEYS) {
            Some(calls) if is_call => message.calls = tools::calls(calls)?,
            Some(result)
                if role == Role::Tool
                    && result.items().iter().all(|part| tools::result_in(part).is_none()) =>
            {
                message.content = tools::result_text(result).into();
            }
            Some(content) => self.add_content(&mut message, content)?,
            None => {}
        }
        if self.messages.len() > earlier && message.is_blank() {
            // The turn only carried the results of tools, which are messages of their own now.
            return Ok(());
        }
        if let Some(tools) = turn.any("tools functions").filter(|tools| !tools.is_blank()) {
            self.tools = tools::definitions(tools)?;
        }
        if turn.any(MEDIA).is_some_and(|media| !media.is_blank()) {
            return Err(flaw(
                "unsupported_content",
                "It has images or sound, and only text can be trained on. Remove the record.",
            ));
        }
        message.name = text_of(turn, "name");
        match role {
            Role::Assistant => self.finish_answer(&mut message, turn)?,
            Role::Tool => message.call_id = text_of(turn, "tool_call_id"),
            _ => {}
        }
        self.push(message);
        Ok(())
    }

    fn finish_answer(&mut self, message: &mut Message<'v>, turn: &Value) -> Result<(), Flaw> {
        if let Some(calls) = turn.any("tool_calls function_call").filter(|calls| !calls.is_blank()) {
            message.calls.extend(tools::calls(calls)?);
        }
        if let Some(refusal) = text_of(turn, "refusal").filter(|_| message.is_blank()) {
            message.content = refusal.into();
        }
        if let Some(reasoning) = text_of(turn, "reasoning_content reasoning thinking") {
            message.content = self.with_reasoning(&reasoning, &message.content).into();
        }
        for key in ["weight", "train", "training", "loss", "loss_mask", "desirable", "label"] {
            let Some(mark) = turn.get(key).filter(|mark| !mark.is_blank()) else { continue };
            match mark.flag() {
                Some(learnt) => message.unlearnt |= !learnt,
                None if key == "label" => {}
                None => {
                    return Err(flaw(
                        "invalid_mark",
                        format!("`{key}` must be 1 to learn the answer or 0 not to."),
                    ));
                }
            }
        }
        message.unlearnt |= turn.any("mask masked").and_then(Value::flag) == Some(true);
        Ok(())
    }

    /// A question and its answer in one item: a pair, or an object with a key for each.
    fn add_exchange(&mut self, exchange: &'v Value<'v>) -> Result<(), Flaw> {
        let (asked, answered) = match exchange {
            Value::List(pair) if pair.len() == 2 => (pair.first(), pair.last()),
            _ => (exchange.any(ASKED_KEYS), exchange.any(ANSWERED_KEYS)),
        };
        let turns =
            [(Role::System, exchange.get("system")), (Role::User, asked), (Role::Assistant, answered)];
        let no_role = || invalid("There is no role. Write each message as {\"role\": …, \"content\": …}.");
        if turns.iter().all(|(_, text)| text.is_none()) {
            return Err(no_role());
        }
        for (role, text) in turns.into_iter().filter_map(|(role, text)| Some((role, text?))) {
            let mut message = Message::new(role, text.scalar().ok_or_else(no_role)?.into());
            if role == Role::Assistant {
                self.finish_answer(&mut message, exchange)?;
            }
            self.push(message);
        }
        Ok(())
    }

    /// Text, or the parts of OpenAI, Anthropic, Bedrock or Gemini.
    fn add_content(&mut self, message: &mut Message<'v>, content: &'v Value<'v>) -> Result<(), Flaw> {
        for part in content.items() {
            let kind = part.get("type").and_then(Value::scalar);
            let thought = part
                .get("thinking")
                .or_else(|| part.get("reasoning_content")?.get("reasoning_text")?.get("text"));
            let thought = thought
                .or_else(|| part.get("text").filter(|_| part.get("thought") == Some(&Value::Bool(true))));
            let text = part
                .any("text refusal")
                .or_else(|| part.any("content value").filter(|_| kind == Some("text")));
            if let Some(call) =
                part.any("tool_use function_call").or((kind == Some("tool_use")).then_some(part))
            {
                message.calls.extend(tools::calls(call)?);
            } else if let Some(result) = tools::result_in(part) {
                let text = result.any("content response").map(tools::result_text).unwrap_or_default();
                let (call_id, name) = (text_of(result, "tool_use_id id"), text_of(result, "name"));
                self.push(Message { call_id, name, ..Message::new(Role::Tool, text.into()) });
            } else if let Some(thought) = thought.and_then(Value::scalar) {
                message.append(self.with_reasoning(thought, "").into());
            } else if let Some(text) = text.unwrap_or(part).scalar() {
                message.append(text.into());
            } else {
                let what = kind.or(part.entries().first().map(|(key, _)| &**key)).unwrap_or("null");
                let message = format!(
                    "A part of the content is {}, and only text can be trained on. Remove it.",
                    quoted(what)
                );
                return Err(flaw("unsupported_content", message));
            }
        }
        Ok(())
    }

    /// Checks and counts each message.
    pub fn check_messages(&self, facts: &mut Facts) -> Result<(), Flaw> {
        for (index, message) in self.messages.iter().enumerate() {
            if message.is_blank() && message.role != Role::Tool {
                let message = format!("Message {} is empty. Fill it in or remove it.", index + 1);
                return Err(flaw("empty_message", message));
            }
            if message.role != Role::Assistant && !message.calls.is_empty() {
                return Err(invalid("Only the assistant can call tools. Correct the role."));
            }
            facts.count(&message.content);
            message.calls.iter().for_each(|call| facts.count(&call.arguments));
            facts.has_system |= message.role == Role::System;
            if message.role == Role::Assistant && !message.unlearnt {
                facts.check_answer(&message.content);
            }
        }
        if self.has_reasoning {
            let message = "The reasoning is put before the answer, in <think> tags, and is learnt with \
                it. Remove it to learn answers alone.";
            facts.warn("reasoning", message);
        }
        Ok(())
    }

    /// Checks the conversation as a record to learn from.
    pub fn check(&self, facts: &mut Facts) -> Result<(), Flaw> {
        self.check_messages(facts)?;
        let with_role = |role| self.messages.iter().filter(move |message| message.role == role);
        if with_role(Role::Assistant).next().is_none() {
            return Err(flaw(
                "no_assistant_message",
                "The record has no assistant message, so nothing to learn. Add one.",
            ));
        }
        facts.undesirable = with_role(Role::Assistant).all(|message| message.unlearnt);
        if with_role(Role::User).next().is_none() {
            facts.warn(
                "no_user_turn",
                "The record has no user turn, so it teaches speaking unasked. Add one if it was lost.",
            );
        } else if self.messages.last().is_some_and(|message| message.role == Role::User) {
            facts.warn(
                "unanswered_turn",
                "The last user turn has no answer and teaches nothing. Answer or remove it.",
            );
        }
        Ok(())
    }

    pub fn write_tools(&self, out: &mut String) {
        if !self.tools.is_empty() {
            out.push_str(",\"tools\":");
            json::write_list(out, &self.tools, json::write);
        }
    }
}
