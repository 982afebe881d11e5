//! What records mean: from a container's loose record to the canonical one.

mod chat;
mod column;
mod detect;
mod fields;
mod path;
mod preference;
mod tools;

use std::borrow::Cow;
use std::collections::BTreeMap;

pub use chat::is_turn;
pub use column::Column;
pub use detect::{check_mapping, plan};
pub use fields::is_column_name;

use self::chat::{Conversation, Role};
use self::fields::{Field, MEDIA, is_bookkeeping};
use self::path::Path;
use crate::Layout;
use crate::fault::{Flaw, flaw, quoted};
use crate::image::Picture;
use crate::json::{self, structured};
use crate::report::shorten;
use crate::value::{Value, is_one_of};

const MAX_LABEL_BYTES: usize = 256;
/// About 4,000 tokens of English.
const LONG_RECORD_CHARS: u64 = 16_000;

type Found<'v> = Option<Cow<'v, Value<'v>>>;
type FindImage<'a> = &'a mut dyn FnMut(&str) -> Result<Option<Picture>, Flaw>;

/// What the report needs to know of a valid record.
#[derive(Default)]
pub struct Facts {
    pub chars: u64,
    pub label: Option<String>,
    /// The hash of the image's bytes.
    pub image: Option<u64>,
    pub undesirable: bool,
    pub has_system: bool,
    /// No white space separates the prompt from the completion.
    pub runs_together: bool,
    /// Its image is in a part of the archive that is not being read, so it is no record of this file.
    pub in_other_split: bool,
    pub warnings: Vec<Flaw>,
}

impl Facts {
    fn warn(&mut self, code: &'static str, message: impl Into<String>) {
        if self.warnings.iter().all(|warning| warning.code != code) {
            self.warnings.push(flaw(code, message));
        }
    }

    fn count(&mut self, text: &str) {
        self.chars += text.chars().count() as u64;
    }

    fn check_answer(&mut self, answer: &str) {
        if !answer.contains("{{") {
            return;
        }
        let is_name = |name: &&str| {
            name.trim().starts_with(char::is_alphabetic)
                && name.len() <= 40
                && name.chars().all(|c| c.is_alphanumeric() || "_ ".contains(c))
        };
        if let Some(name) =
            answer.split("{{").skip(1).filter_map(|rest| Some(rest.split_once("}}")?.0)).find(is_name)
        {
            let message = format!(
                "The answer holds {{{{{name}}}}}, which would be learnt as written. Fill it in if it is a placeholder."
            );
            self.warn("placeholder", message);
        }
    }
}

/// A layout, and where each of its fields is.
pub struct Plan {
    pub layout: Layout,
    /// A field's first source that is not blank is its value.
    sources: Vec<(Field, Path)>,
    /// The user did not choose the layout, so nothing may be dropped on its account.
    guessed: bool,
}

impl Plan {
    fn new(layout: Layout, sources: Vec<(Field, Path)>, guessed: bool) -> Self {
        Self { layout, sources, guessed }
    }

    pub fn canonical(layout: Layout) -> Self {
        let sources = Field::required(layout).iter().map(|&field| (field, Path::column(field.name(layout))));
        Self::new(layout, sources.collect(), false)
    }

    /// The plan as a mapping's `columns` would give it.
    pub fn fields(&self, columns: &[Column]) -> BTreeMap<String, String> {
        let present = self
            .sources
            .iter()
            .rev()
            .filter(|(_, path)| columns.iter().any(|column| path.reads(&column.name)));
        present
            .map(|(field, path)| (field.name(self.layout).to_owned(), shorten(&path.written, 200)))
            .collect()
    }

    /// Whether a column goes unread though it may matter.
    pub fn drops(&self, column: &str) -> bool {
        !is_bookkeeping(column) && !self.sources.iter().any(|(_, path)| path.reads(column))
    }

    fn paths(&self, field: Field) -> impl Iterator<Item = &Path> {
        self.sources.iter().filter(move |(bound, _)| *bound == field).map(|(_, path)| path)
    }

    fn find<'v>(&self, field: Field, record: &'v Value<'v>) -> Found<'v> {
        self.paths(field).filter_map(|path| path.find(record)).find(|value| !value.is_blank())
    }

    fn source_name(&self, field: Field) -> String {
        quoted(self.paths(field).next().map_or(field.name(self.layout), |path| &path.written))
    }

    fn missing(&self, field: Field) -> Flaw {
        flaw(
            "missing_field",
            format!("{} is missing or empty. Fill it in or remove the record.", self.source_name(field)),
        )
    }

    fn require<'v>(&self, field: Field, record: &'v Value<'v>) -> Result<Cow<'v, Value<'v>>, Flaw> {
        self.find(field, record).ok_or_else(|| self.missing(field))
    }

    fn text<'v>(&self, field: Field, value: &'v Value) -> Result<&'v str, Flaw> {
        match value.items() {
            [only] => only.scalar(),
            _ => None,
        }
        .ok_or_else(|| {
            let name = self.source_name(field);
            flaw(
                "wrong_type",
                format!(
                    "{name} holds a list or an object, not one value. Map a path inside it, such as name[0]."
                ),
            )
        })
    }

    /// Appends the record's canonical form to `out`.
    pub fn convert(&self, record: &Value, find_image: FindImage, out: &mut String) -> Result<Facts, Flaw> {
        let mut facts = Facts::default();
        self.check_nothing_is_lost(record)?;
        match self.layout {
            Layout::Chat | Layout::Sharegpt | Layout::Alpaca => self.conversation(record, &mut facts, out)?,
            Layout::Preference => self.preference(record, &mut facts, out)?,
            _ => self.flat(record, find_image, &mut facts, out)?,
        }
        facts.undesirable |= self.mark(Field::Desirable, record)? == Some(false);
        facts.undesirable |= self.mark(Field::Undesirable, record)? == Some(true);
        if facts.chars > LONG_RECORD_CHARS && self.layout != Layout::Text {
            let message = format!(
                "The record has {} characters and may be cut at the job's `max_length`. Shorten it or raise that.",
                facts.chars
            );
            facts.warn("long_record", message);
        }
        Ok(facts)
    }

    /// Catches keys that change a record's meaning but came too late in the file to shape the plan.
    fn check_nothing_is_lost(&self, record: &Value) -> Result<(), Flaw> {
        let has_answers = !Field::optional(self.layout).is_empty();
        if !self.guessed || !has_answers || record.entries().len() <= Field::required(self.layout).len() {
            return Ok(());
        }
        for (key, _) in record.entries().iter().filter(|(key, value)| !value.is_blank() && self.drops(key)) {
            if is_one_of(key, MEDIA) {
                let message = format!(
                    "{} holds media, and only text can be trained on here. Remove the record, or set `layout` to ignore it.",
                    quoted(key)
                );
                return Err(flaw("unsupported_content", message));
            }
            let needs_turns = [Field::System, Field::Input, Field::History, Field::Tools];
            if self.layout == Layout::PromptCompletion
                && needs_turns.iter().any(|field| is_one_of(key, field.aliases()))
            {
                let message = format!(
                    "A prompt and completion have no place for {}. Set `layout` to alpaca in a mapping.",
                    quoted(key)
                );
                return Err(flaw("lost_field", message));
            }
        }
        Ok(())
    }

    /// The record's mark of good or bad. Where it has several, the one that says "bad" wins.
    fn mark(&self, field: Field, record: &Value) -> Result<Option<bool>, Flaw> {
        let bad = field == Field::Undesirable;
        if record.entries().len() == 1 && self.guessed {
            return Ok(None);
        }
        for path in self.paths(field) {
            let Some(value) = path.find(record).filter(|value| !value.is_blank()) else { continue };
            let flag = value.flag().ok_or_else(|| {
                let (name, field) = (quoted(&path.written), field.name(self.layout));
                let message = format!("{name} marks answers as good or bad, but here is neither. Make it true or false, or map `{field}` to \"\".");
                flaw("invalid_mark", message)
            })?;
            if flag == bad {
                return Ok(Some(bad));
            }
        }
        Ok(None)
    }

    /// The layouts whose records are one or two strings.
    fn flat(
        &self,
        record: &Value,
        find_image: FindImage,
        facts: &mut Facts,
        out: &mut String,
    ) -> Result<(), Flaw> {
        let mut prompt_ends_open = false;
        for (index, &field) in Field::required(self.layout).iter().enumerate() {
            let value = self.require(field, record)?;
            out.push(if index == 0 { '{' } else { ',' });
            json::write_text(out, field.name(self.layout));
            out.push(':');
            match field {
                Field::Label => json::write_text(out, facts.label.insert(self.label(&value)?)),
                Field::Image => {
                    let picture = match &*value {
                        Value::Image(picture) => Some((**picture).clone()),
                        _ => find_image(self.text(field, value.get("path").unwrap_or(&value))?.trim())?,
                    };
                    let Some(picture) = picture else {
                        facts.in_other_split = true;
                        return Ok(());
                    };
                    facts.image = Some(picture.content.map_err(|flaw| *flaw)?);
                    json::write_text(out, &picture.place);
                }
                _ => {
                    let text = self.text(field, &value)?;
                    facts.count(text);
                    if field == Field::Completion {
                        facts.check_answer(text);
                        facts.runs_together = prompt_ends_open && !text.starts_with(char::is_whitespace);
                    }
                    prompt_ends_open = !text.ends_with(char::is_whitespace);
                    json::write_text(out, text);
                }
            }
        }
        out.push('}');
        Ok(())
    }

    fn label(&self, value: &Value) -> Result<String, Flaw> {
        if value.items().len() > 1 {
            let message = "The record has several labels, and a classifier learns one. Keep one, or map a path such as labels[0].";
            return Err(flaw("invalid_label", message));
        }
        let label = match (value, self.text(Field::Label, value)?.trim()) {
            // A column of integers turns into floats when it passes through a data frame.
            (Value::Number(_), number) => number.strip_suffix(".0").unwrap_or(number),
            (_, label) => label,
        };
        if label.is_empty() || label.len() > MAX_LABEL_BYTES {
            let message = format!(
                "A label has 1 to {MAX_LABEL_BYTES} bytes. Check that {} holds classes.",
                self.source_name(Field::Label)
            );
            return Err(flaw("invalid_label", message));
        }
        Ok(label.to_owned())
    }

    /// The instruction and its input, as one user turn.
    fn request(&self, record: &Value) -> Result<Option<String>, Flaw> {
        let mut parts = Vec::new();
        for field in [Field::Prompt, Field::Input] {
            if let Some(value) = self.find(field, record) {
                parts.push(self.text(field, &value)?.to_owned());
            }
        }
        // Some files repeat the prompt under a second name.
        parts.dedup();
        Ok((!parts.is_empty()).then(|| parts.join("\n\n")))
    }

    /// The system prompt, tools and earlier turns that a record gives beside its messages.
    fn opening(&self, record: &Value) -> Result<Conversation<'static>, Flaw> {
        let mut conversation = Conversation::default();
        if let Some(system) = self.find(Field::System, record) {
            conversation.set_system(&system)?;
        }
        if let Some(tools) = self.find(Field::Tools, record) {
            conversation.tools = tools::definitions(&tools)?;
        }
        if let Some(history) = self.find(Field::History, record) {
            let history = structured(&history);
            let mut earlier = Conversation::default();
            earlier.add_turns(&history)?;
            conversation.append(earlier.into_owned());
        }
        Ok(conversation)
    }

    fn conversation(&self, record: &Value, facts: &mut Facts, out: &mut String) -> Result<(), Flaw> {
        let (turns, shaped, answer, shaped_answer);
        let mut conversation = self.opening(record)?;
        if self.layout == Layout::Alpaca {
            conversation
                .say(Role::User, self.request(record)?.ok_or_else(|| self.missing(Field::Prompt))?.into());
            answer = self.require(Field::Completion, record)?;
            let mut text = Cow::from(self.text(Field::Completion, &answer)?);
            if let Some(reasoning) = self.find(Field::Reasoning, record) {
                text = conversation.with_reasoning(self.text(Field::Reasoning, &reasoning)?, &text).into();
            }
            conversation.say(Role::Assistant, text);
        } else {
            turns = self.require(Field::Messages, record)?;
            shaped = structured(&turns);
            conversation.add_turns(&shaped)?;
            if let Some(found) =
                (!conversation.ends_in_answer()).then(|| self.find(Field::Completion, record)).flatten()
            {
                answer = found;
                shaped_answer = structured(&answer);
                conversation.make_context();
                conversation.add_answer(&answer, &shaped_answer)?;
            }
        }
        conversation.check(facts)?;
        out.push_str("{\"messages\":");
        chat::write_messages(out, &conversation.messages);
        conversation.write_tools(out);
        out.push('}');
        Ok(())
    }
}
