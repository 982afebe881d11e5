//! A page of canonical records, cut down to what a browser can show.

use serde::Deserialize;
use serde_json::Value;
use tunery_service::{
    Result, Service,
    access::Caller,
    datasets::{Layout, Report},
    wire::PageQuery,
};

#[derive(Clone, Copy)]
pub struct Extent {
    pub records: u64,
    /// Of each text.
    chars: usize,
    lines: usize,
    label_chars: usize,
    /// Of each list of turns or calls.
    items: usize,
}

impl Extent {
    pub const PREVIEW: Self = Self { records: 4, chars: 400, lines: 8, label_chars: 40, items: 6 };
    pub const PAGE: Self = Self { records: 24, chars: 1000, lines: 20, label_chars: 40, items: 12 };
    pub const ONE: Self = Self { records: 1, chars: 200_000, lines: 10_000, label_chars: 1000, items: 1000 };
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Conversations,
    Table(&'static [&'static str]),
    Pictures,
}

pub struct Records {
    pub form: Form,
    pub shown: Vec<Record>,
    pub total: u64,
    /// The position of the first one shown, from 1.
    pub first: u64,
    pub extent: Extent,
}

/// Any layout's canonical form.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Record {
    #[serde(skip)]
    pub number: u64,
    #[serde(skip)]
    pub is_cut: bool,
    pub messages: Vec<Turn>,
    pub chosen: Vec<Turn>,
    pub rejected: Vec<Turn>,
    tools: Option<Value>,
    #[serde(skip)]
    pub tools_text: Option<String>,
    prompt: Option<String>,
    completion: Option<String>,
    pub text: Option<String>,
    pub label: Option<String>,
    pub image: String,
    pub image_hash: String,
}

#[derive(Deserialize)]
pub struct Turn {
    pub role: String,
    pub name: Option<String>,
    pub content: Option<String>,
    #[serde(default)]
    pub tool_calls: Vec<Call>,
    weight: Option<u8>,
}

#[derive(Deserialize)]
pub struct Call {
    pub function: Function,
}

#[derive(Deserialize)]
pub struct Function {
    pub name: String,
    pub arguments: String,
}

impl Turn {
    pub fn is_unlearnt(&self) -> bool {
        self.weight == Some(0)
    }
}

impl Record {
    /// In the order of a table's headings.
    pub fn cells(&self) -> Vec<&String> {
        [&self.prompt, &self.completion, &self.text, &self.label].into_iter().flatten().collect()
    }

    fn cut(&mut self, extent: Extent) {
        self.tools_text = self.tools.take().map(|tools| format!("{tools:#}"));
        let mut texts = Vec::new();
        for turns in [&mut self.messages, &mut self.chosen, &mut self.rejected] {
            self.is_cut |= turns.len() > extent.items;
            turns.truncate(extent.items);
            for turn in turns {
                self.is_cut |= turn.tool_calls.len() > extent.items;
                turn.tool_calls.truncate(extent.items);
                texts.extend([&mut turn.name, &mut turn.content].into_iter().flatten());
                for Call { function } in &mut turn.tool_calls {
                    texts.extend([&mut function.name, &mut function.arguments]);
                }
            }
        }
        let plain = [&mut self.tools_text, &mut self.prompt, &mut self.completion, &mut self.text];
        for text in texts.into_iter().chain(plain.into_iter().flatten()) {
            self.is_cut |= shorten(text, extent.chars, extent.lines);
        }
        self.is_cut |=
            self.label.as_mut().is_some_and(|label| shorten(label, extent.label_chars, extent.lines));
    }
}

/// True if something was cut off.
fn shorten(text: &mut String, chars: usize, lines: usize) -> bool {
    let end = text.char_indices().nth(chars).map_or(text.len(), |(at, _)| at);
    let end = text[..end].match_indices('\n').nth(lines - 1).map_or(end, |(at, _)| at);
    let is_cut = end < text.len();
    if is_cut {
        text.replace_range(end.., "…");
    }
    is_cut
}

impl Records {
    /// `None` for a file that has no records to train on.
    pub async fn load(
        service: &Service,
        caller: &Caller,
        id: &str,
        report: &Report,
        from: u64,
        extent: Extent,
    ) -> Result<Option<Self>> {
        let Some(layout) = report.layout.filter(|_| report.refusal().is_none()) else { return Ok(None) };
        let total = report.usable_records();
        let first = from.clamp(1, total);
        let query = PageQuery { after: Some((first - 1).to_string()), limit: Some(extent.records as u32) };
        let mut shown = Vec::new();
        for (record, number) in service.list_records(caller, id, &query).await?.data.iter().zip(first..) {
            let mut record = Record { number, ..serde_json::from_str(record.json())? };
            record.cut(extent);
            shown.push(record);
        }
        let form = match layout {
            Layout::Chat | Layout::Sharegpt | Layout::Alpaca | Layout::Preference => Form::Conversations,
            Layout::PromptCompletion => Form::Table(&["Prompt", "Completion"]),
            Layout::Text => Form::Table(&["Text"]),
            Layout::LabelledText => Form::Table(&["Text", "Label"]),
            Layout::LabelledImages | Layout::CaptionedImages => Form::Pictures,
        };
        Ok(Some(Self { form, shown, total, first, extent }))
    }

    pub fn is_single(&self) -> bool {
        self.extent.records == 1
    }

    pub fn last(&self) -> u64 {
        self.first + self.shown.len() as u64 - 1
    }

    pub fn previous(&self) -> Option<u64> {
        (self.first > 1).then(|| self.first.saturating_sub(self.extent.records).max(1))
    }

    pub fn next(&self) -> Option<u64> {
        (self.last() < self.total).then(|| self.last() + 1)
    }
}
