//! Preference pairs: a shared prompt, and the better and the worse way to go on from it.

use super::chat::{Conversation, is_turn};
use super::fields::Field;
use super::message::{Role, write_messages};
use super::{Facts, Plan, is_placeholder, tools};
use crate::fault::{Flaw, flaw};
use crate::json::structured;
use crate::value::Value;

const SPEAKERS: [(&str, Role); 2] = [("\n\nHuman:", Role::User), ("\n\nAssistant:", Role::Assistant)];

/// The turns of a text in the form "Human: … Assistant: …".
fn transcript(text: &str) -> Option<Conversation<'static>> {
    let mut rest = text.trim_start().strip_prefix("Human:").filter(|rest| rest.contains(SPEAKERS[1].0))?;
    let (mut conversation, mut role) = (Conversation::default(), Role::User);
    loop {
        let next = rest.match_indices('\n').find_map(|(at, _)| {
            SPEAKERS.iter().find_map(|(marker, role)| Some((at, *role, rest[at..].strip_prefix(marker)?)))
        });
        let said = rest[..next.map_or(rest.len(), |(at, ..)| at)].trim();
        // A prompt ends with a bare "Assistant:".
        if next.is_some() || !said.is_empty() {
            conversation.say(role, said.to_owned().into());
        }
        let Some(next) = next else { return Some(conversation) };
        (_, role, rest) = next;
    }
}

/// One side of a pair: an answer, or the whole conversation that ends in it.
fn side(value: &Value, has_prompt: bool) -> Result<Conversation<'static>, Flaw> {
    if let Some(conversation) = value.scalar().filter(|_| !has_prompt).and_then(transcript) {
        return Ok(conversation);
    }
    let shaped = structured(value);
    let mut conversation = Conversation::default();
    match value.get("messages") {
        Some(turns) => conversation.add_turns(turns)?,
        None => conversation
            .add_answer(value.items().first().filter(|_| is_one_text(value)).unwrap_or(value), &shaped)?,
    }
    Ok(conversation.into_owned())
}

fn is_one_text(value: &Value) -> bool {
    matches!(value.items(), [Value::Text(_)])
}

impl Plan {
    /// Adds the prompt that the record gives apart from its answers.
    fn add_prompt(&self, record: &Value, conversation: &mut Conversation<'static>) -> Result<(), Flaw> {
        let Some(prompt) = self.find(Field::Messages, record).or_else(|| self.find(Field::Prompt, record))
        else {
            return Ok(());
        };
        let shaped = structured(&prompt);
        if let Some(tools) = shaped.get("tools") {
            conversation.tools = tools::definitions(tools)?;
        }
        let turns = shaped.get("messages").unwrap_or(&shaped);
        if turns.items().first().is_some_and(is_turn) {
            let mut read = Conversation::default();
            read.add_turns(turns)?;
            conversation.append(read.into_owned());
        } else if let Some(read) = prompt.scalar().and_then(transcript) {
            conversation.append(read);
        } else {
            conversation.say(Role::User, self.request(record)?.into());
        }
        Ok(())
    }

    fn wins(&self, field: Field, record: &Value) -> Result<bool, Flaw> {
        self.find(field, record).and_then(|mark| mark.flag()).ok_or_else(|| {
            let name = self.source_name(field);
            flaw("invalid_mark", format!("{name} is neither true nor false here. Say which answer wins."))
        })
    }

    pub(super) fn preference(&self, record: &Value, facts: &mut Facts, out: &mut String) -> Result<(), Flaw> {
        let invalid = |message| Err(flaw("invalid_pair", message));
        let read_side = |field| {
            let value = self.require(field, record)?;
            let is_whole = value.scalar().is_some_and(|text| text.starts_with(SPEAKERS[0].0));
            side(&value, !is_whole && self.find(Field::Prompt, record).is_some())
        };
        let (mut chosen, mut rejected) = (read_side(Field::Chosen)?, read_side(Field::Rejected)?);
        if self.has(Field::FirstWins) {
            match (self.wins(Field::FirstWins, record)?, self.wins(Field::SecondWins, record)?) {
                (true, true) => return invalid("Both answers are marked as the winner. Correct the marks."),
                (true, false) => {}
                (false, true) => std::mem::swap(&mut chosen, &mut rejected),
                (false, false) => facts.undesirable = true,
            }
        }
        let mut prompt = Conversation::default();
        self.open(record, &mut prompt)?;
        if chosen.messages.first().is_some_and(|first| first.role == Role::Assistant) {
            self.add_prompt(record, &mut prompt)?;
            // Some files keep the whole chosen conversation as `messages`.
            prompt.messages.pop_if(|last| chosen.messages.last() == Some(last));
        } else {
            // Both sides are whole conversations. Identical ones still keep their last turn as the answer.
            let pairs = chosen.messages.iter().zip(&rejected.messages);
            let most = chosen.messages.len().min(rejected.messages.len()).saturating_sub(1);
            let shared = pairs.take(most).take_while(|(a, b)| a == b).count();
            rejected.messages.drain(..shared);
            if chosen.messages.first().is_some_and(|first| first.role == Role::System) {
                prompt.messages.retain(|message| message.content != chosen.messages[0].content);
            }
            let answer = chosen.messages.split_off(shared);
            prompt.append(std::mem::take(&mut chosen));
            chosen.messages = answer;
        }
        if prompt.messages.iter().all(|message| message.role != Role::User) {
            return invalid(
                "The two answers have no prompt in common. Add a `prompt`, or start both with the same \
                 user turn.",
            );
        }
        if let Some(input) = self.find(Field::Input, record).as_deref().and_then(Value::scalar)
            && !is_placeholder(input)
            && !prompt.messages.iter().any(|message| message.content.contains(input.trim()))
        {
            let message = format!(
                "The prompt's turns lack what {} says. Put it into them, or map it as `system`, and `input` to \"\".",
                self.source_name(Field::Input)
            );
            return Err(flaw("lost_field", message));
        }
        for side in [&chosen, &rejected] {
            if side.messages.first().is_none_or(|first| first.role != Role::Assistant) {
                return invalid(
                    "After their shared turns, both sides must go on with an assistant message. Correct \
                     the pair.",
                );
            }
        }
        for part in [&prompt, &chosen, &rejected] {
            part.check_messages(facts)?;
        }
        if chosen.messages == rejected.messages {
            facts.warn(
                "identical_pair",
                "The chosen and rejected answers are the same, so the pair teaches nothing. Remove it.",
            );
        }
        for (key, part) in
            [("{\"messages\":", &prompt), (",\"chosen\":", &chosen), (",\"rejected\":", &rejected)]
        {
            out.push_str(key);
            write_messages(out, &part.messages);
        }
        prompt.write_tools(out);
        out.push('}');
        Ok(())
    }
}
