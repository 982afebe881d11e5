//! What records mean: from a container's loose record to the canonical one.

mod chat;
mod column;
mod detect;
mod facts;
mod fields;
mod leftovers;
mod mapping;
mod message;
mod path;
mod preference;
mod tools;
mod winner;

use std::borrow::Cow;
use std::collections::BTreeMap;

pub use chat::is_turn;
pub use column::Column;
pub use detect::plan;
pub use facts::Facts;
pub use fields::{Field, is_column_name};
pub use mapping::{Shape, check_mapping, shapes};

use self::chat::Conversation;
use self::fields::{MEDIA, is_bookkeeping};
use self::message::{Role, write_messages};
use self::path::Path;
use crate::Layout;
use crate::fault::{Flaw, flaw, quoted};
use crate::image::Picture;
use crate::intake::MAX_COLUMNS;
use crate::json::{self, structured};
use crate::report::{NAME_CHARS, shorten};
use crate::value::{Value, is_one_of, same_name};

const MAX_LABEL_BYTES: usize = 256;
/// About 4,000 tokens of English.
const LONG_RECORD_CHARS: u64 = 16_000;

type Found<'v> = Option<Cow<'v, Value<'v>>>;
type FindImage<'a> = &'a mut dyn FnMut(&str) -> Result<Option<Picture>, Flaw>;

/// What Alpaca's generators write where an instruction has no input.
fn is_placeholder(input: &str) -> bool {
    input.trim_start().starts_with('<') && same_name(input, "noinput")
}

struct Source {
    field: Field,
    path: Path,
    /// Some record has had its column. Most of a field's names never appear, and are not searched for.
    met: bool,
}

/// A layout, and where each of its fields is.
pub struct Plan {
    pub layout: Layout,
    /// A field's first source that is not blank is its value.
    sources: Vec<Source>,
    /// The user did not choose the layout, so nothing may be dropped on its account.
    guessed: bool,
    /// By field, whether any of its sources is met. Most have none, and every record asks for each.
    met: [bool; Field::ALL.len()],
    keys: Vec<String>,
    /// Keys that change a record's meaning but have no place in the layout.
    barred: Vec<(String, Flaw)>,
}

impl Plan {
    fn new(layout: Layout, sources: Vec<(Field, Path)>, guessed: bool) -> Self {
        let sources = sources.into_iter().map(|(field, path)| Source { field, path, met: false }).collect();
        Self { layout, sources, guessed, met: Default::default(), keys: Vec::new(), barred: Vec::new() }
    }

    pub fn canonical(layout: Layout) -> Self {
        let sources = Field::required(layout).iter().map(|&field| (field, Path::column(field.name(layout))));
        Self::new(layout, sources.collect(), false)
    }

    /// Must be shown each key of a record, with its index, before `convert`. True if the key is new.
    pub fn meet(&mut self, index: usize, key: &str) -> bool {
        if self.keys.get(index).is_some_and(|known| known == key)
            || self.keys.iter().any(|known| known == key)
        {
            return false;
        }
        if self.keys.len() < MAX_COLUMNS && key.len() <= 1000 {
            self.keys.push(key.to_owned());
        }
        for source in self.sources.iter_mut().filter(|source| source.path.reads(key)) {
            (source.met, self.met[source.field as usize]) = (true, true);
        }
        if let Some(flaw) = self.objection_to(key)
            && !self.barred.iter().any(|(barred, _)| same_name(barred, key))
        {
            self.barred.push((key.to_owned(), flaw));
        }
        true
    }

    fn objection_to(&self, key: &str) -> Option<Flaw> {
        let has_answers = Field::System.is_in(self.layout) || self.layout == Layout::PromptCompletion;
        let needs_turns = [Field::System, Field::Input, Field::History, Field::Tools];
        let name = quoted(key);
        if !self.guessed || !has_answers || !self.drops(key) {
            None
        } else if is_one_of(key, MEDIA) {
            let message = format!(
                "{name} holds media, and only text can be trained on here. Remove the record, or set \
                 `layout` in a mapping to ignore it."
            );
            Some(flaw("unsupported_content", message))
        } else if self.layout == Layout::PromptCompletion
            && needs_turns.iter().any(|field| is_one_of(key, field.aliases()))
        {
            let message = format!(
                "A prompt and completion have no place for {name}. Set `layout` to alpaca in a mapping."
            );
            Some(flaw("lost_field", message))
        } else {
            None
        }
    }

    /// The plan as a mapping's `columns` would give it.
    pub fn fields(&self) -> BTreeMap<String, String> {
        let met = self.sources.iter().rev().filter(|source| source.met);
        met.map(|source| {
            let side = source.field.side().filter(|_| self.has(Field::FirstWins));
            (
                side.unwrap_or(source.field.name(self.layout)).to_owned(),
                shorten(&source.path.written, NAME_CHARS),
            )
        })
        .collect()
    }

    /// Whether a column goes unread though it may matter.
    pub fn drops(&self, column: &str) -> bool {
        !is_bookkeeping(column) && !self.sources.iter().any(|source| source.path.reads(column))
    }

    fn paths(&self, field: Field) -> impl Iterator<Item = &Path> {
        let sources = if self.has(field) { &self.sources[..] } else { &[] };
        sources.iter().filter(move |source| source.met && source.field == field).map(|source| &source.path)
    }

    /// Whether some record has had the field.
    pub fn has(&self, field: Field) -> bool {
        self.met[field as usize]
    }

    #[inline]
    pub fn find<'v>(&self, field: Field, record: &'v Value<'v>) -> Found<'v> {
        self.paths(field).filter_map(|path| path.find(record)).find(|value| !value.is_blank())
    }

    fn source_name(&self, field: Field) -> String {
        quoted(self.paths(field).next().map_or(field.name(self.layout), |path| &path.written))
    }

    fn require<'v>(&self, field: Field, record: &'v Value<'v>) -> Result<Cow<'v, Value<'v>>, Flaw> {
        self.find(field, record).ok_or_else(|| {
            let name = self.source_name(field);
            flaw("missing_field", format!("{name} is missing or empty. Fill it in or remove the record."))
        })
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
        let is_filled = |key: &str| record.get(key).is_some_and(|value| !value.is_blank());
        if let Some((_, flaw)) = self.barred.iter().find(|(key, _)| is_filled(key)) {
            return Err(flaw.clone());
        }
        match self.layout {
            Layout::Chat | Layout::Sharegpt | Layout::Alpaca => self.conversation(record, &mut facts, out)?,
            Layout::Preference => self.preference(record, &mut facts, out)?,
            _ => self.flat(record, find_image, &mut facts, out)?,
        }
        facts.undesirable |= self.mark(Field::Desirable, record)? == Some(false);
        facts.undesirable |= self.mark(Field::Undesirable, record)? == Some(true);
        if facts.chars > LONG_RECORD_CHARS && self.layout != Layout::Text {
            let message = format!(
                "The record has {} characters and may be cut at the job's `max_length`. Shorten it or \
                 raise that.",
                facts.chars
            );
            facts.warn("long_record", message);
        }
        Ok(facts)
    }

    /// The record's mark of good or bad. Where it has several, the one that says "bad" wins.
    fn mark(&self, field: Field, record: &Value) -> Result<Option<bool>, Flaw> {
        let bad = field == Field::Undesirable;
        for path in self.paths(field) {
            let Some(value) = path.find(record).filter(|value| !value.is_blank()) else { continue };
            let flag = value.flag().ok_or_else(|| {
                let (name, field) = (quoted(&path.written), field.name(self.layout));
                let message = format!(
                    "{name} marks answers as good or bad, but here is neither. Make \
                    it true or false, or map `{field}` to \"\"."
                );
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
        let mut image_hash = None;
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
                    image_hash = Some(picture.content.map_err(|flaw| *flaw)?);
                    json::write_text(out, &picture.place);
                }
                _ => {
                    let text = self.text(field, &value)?;
                    facts.count(text);
                    if field == Field::Completion {
                        facts.check_answer(text);
                    }
                    json::write_text(out, text);
                }
            }
        }
        if let Some(hash) = image_hash {
            out.push_str(&format!(",\"image_hash\":\"{hash:016x}\""));
        }
        out.push('}');
        Ok(())
    }

    fn label(&self, value: &Value) -> Result<String, Flaw> {
        let shaped = structured(value);
        let value = if matches!(*shaped, Value::List(_)) { &*shaped } else { value };
        if value.items().len() > 1 {
            let message = "The record has several labels, and a classifier learns one. Keep one, or map \
                a path such as labels[0].";
            return Err(flaw("invalid_label", message));
        }
        let label = self.text(Field::Label, value)?.trim();
        // A column of integers turns into floats when it passes through a data frame.
        let label = label.strip_suffix(".0").filter(|whole| whole.parse::<i64>().is_ok()).unwrap_or(label);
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
    fn request(&self, record: &Value) -> Result<String, Flaw> {
        let mut request = self.text(Field::Prompt, &*self.require(Field::Prompt, record)?)?.to_owned();
        if let Some(input) = self.find(Field::Input, record) {
            let input = self.text(Field::Input, &input)?;
            // Some files repeat the prompt under a second name.
            if input != request && !is_placeholder(input) {
                request = format!("{request}\n\n{input}");
            }
        }
        Ok(request)
    }

    /// Adds the system prompt, tools and earlier turns that a record gives beside its messages.
    fn open(&self, record: &Value, conversation: &mut Conversation) -> Result<(), Flaw> {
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
        Ok(())
    }

    fn conversation(&self, record: &Value, facts: &mut Facts, out: &mut String) -> Result<(), Flaw> {
        let (turns, shaped, answer, shaped_answer);
        let mut conversation = Conversation::default();
        self.open(record, &mut conversation)?;
        if self.layout == Layout::Alpaca {
            conversation.say(Role::User, self.request(record)?.into());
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
        write_messages(out, &conversation.messages);
        conversation.write_tools(out);
        out.push('}');
        Ok(())
    }
}
