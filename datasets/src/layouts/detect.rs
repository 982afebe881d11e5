//! Choosing a layout and a column for each of its fields, or else asking.

use super::column::Column;
use super::fields::Field::{self, *};
use super::mapping::mapped_layout;
use super::path::Path;
use super::{Plan, leftovers, winner};
use crate::fault::{listed, quoted};
use crate::question::{Change, Question};
use crate::value::{column_name, is_one_of, same_name};
use crate::{Layout, Mapping};

/// The plan for a file with these columns, or the question to put to the user.
pub fn plan(columns: &[Column], mapping: &Mapping) -> Result<Plan, Question> {
    let mut detector = Detector { columns, mapping, sources: Vec::new() };
    detector.run().map_err(|mut question| {
        let paths: Vec<_> = columns.iter().flat_map(|column| &column.paths).map(|(path, _)| path).collect();
        let nested = if paths.is_empty() { String::new() } else { format!(" (holding {})", listed(paths)) };
        // A doubt that names a remedy needs no other.
        let remedy = if question.text.contains(" Map ") { "" } else { " Say which to use with a mapping." };
        let names = listed(columns.iter().map(|column| &column.name));
        question.text = format!("{} The columns are {names}{nested}.{remedy}", question.text);
        if question.has_answers() { question } else { with_usual_layouts(question, columns) }
    })
}

fn with_usual_layouts(question: Question, columns: &[Column]) -> Question {
    [["prompt", "completion"], ["text", "label"]].into_iter().fold(question, |question, [first, second]| {
        let pair = |a: &str, b: &str| Change::Columns(vec![(first, a.to_owned()), (second, b.to_owned())]);
        match columns {
            [a, b] if !a.is_nested() && !b.is_nested() => question.answer(pair(&a.name, &b.name)),
            _ => question.model(pair("COLUMN", "COLUMN")),
        }
    })
}

struct Detector<'a> {
    columns: &'a [Column],
    mapping: &'a Mapping,
    sources: Vec<(Field, Path)>,
}

impl<'a> Detector<'a> {
    fn run(&mut self) -> Result<Plan, Question> {
        self.bind_mapped()?;
        let mapped = mapped_layout(self.mapping)?;
        if mapped.is_none() && self.mapping.layout.is_none_or(|layout| layout == Layout::Preference) {
            self.bind_contest()?;
        }
        let layout = match mapped.or(self.mapping.layout) {
            Some(layout) => layout,
            None => self.guess_layout()?,
        };
        for &field in Field::required(layout) {
            self.bind_required(field, layout)?;
        }
        for &field in Field::optional(layout) {
            // A user who names the prompt has said what the model is to see.
            if !(mapped.is_some()
                && self.mapping_names(Prompt)
                && matches!(field, Input | Messages | Reasoning))
            {
                self.bind_optional(field, layout);
            }
        }
        let guessed = mapped.is_none() && self.mapping.layout.is_none();
        if guessed {
            self.check_leftovers(layout)?;
        }
        let sharegpt = self.bound(Messages).is_some_and(|column| column.sharegpt);
        let layout = if layout == Layout::Chat && sharegpt { Layout::Sharegpt } else { layout };
        Ok(Plan::new(layout, std::mem::take(&mut self.sources), guessed))
    }

    fn mapping_names(&self, field: Field) -> bool {
        self.mapping.columns.keys().any(|name| Field::named(name) == Some(field))
    }

    fn bind_mapped(&mut self) -> Result<(), Question> {
        let exists = |name: &str| self.columns.iter().any(|column| same_name(&column.name, name));
        for (name, written) in self.mapping.columns.iter().filter(|(_, written)| !written.is_empty()) {
            let is_column = self.columns.iter().any(|column| column.name.trim() == written.trim());
            let path = Path::parse(written).filter(|path| !is_column && path.columns().all(exists));
            let path = path.or_else(|| exists(written).then(|| Path::column(written))).ok_or_else(|| {
                let question = Question::new(format!(
                    "The mapping names {}, which is not a column. If a table has no header, set \
                    `header` to false.",
                    quoted(written)
                ));
                if written.starts_with("column_") { question.answer(Change::NoHeader) } else { question }
            })?;
            self.sources.extend(Field::named(name).map(|field| (field, path)));
        }
        Ok(())
    }

    /// Binds two answers and the column that says which wins, if the file has no plainer pairs.
    fn bind_contest(&mut self) -> Result<(), Question> {
        if !self.offers(Rejected, Layout::Preference) && !self.has(Chosen) {
            self.sources.extend(winner::detect(self.columns).transpose()?.into_iter().flatten());
        }
        Ok(())
    }

    fn has(&self, field: Field) -> bool {
        self.sources.iter().any(|(bound, _)| *bound == field)
    }

    fn bound(&self, field: Field) -> Option<&'a Column> {
        let mut paths = self.sources.iter().filter(|(bound, _)| *bound == field);
        paths.find_map(|(_, path)| self.columns.iter().find(|column| path.reads(&column.name)))
    }

    fn is_free(&self, name: &str) -> bool {
        !self.sources.iter().any(|(_, path)| path.reads(name))
    }

    fn free(&self) -> impl Iterator<Item = &'a Column> {
        self.columns.iter().filter(|column| self.is_free(&column.name))
    }

    /// The free columns that bear one of the names, in the order of the names.
    fn named(&self, names: &str) -> Vec<&'a Column> {
        names
            .split(' ')
            .flat_map(|name| self.free().filter(move |column| same_name(&column.name, name)))
            .collect()
    }

    /// The free columns that could be the field, the likeliest first.
    fn candidates(&self, field: Field, layout: Layout) -> Vec<&'a Column> {
        let mut found = self.named(field.aliases());
        match field {
            Messages => {
                found.retain(|column| {
                    column.has_turns()
                        || column.has_objects()
                        || is_one_of(&column.name, "messages conversations")
                });
                if found.is_empty() {
                    let is_other = |name| {
                        [Chosen, Rejected, Completion, History].iter().any(|f| is_one_of(name, f.aliases()))
                    };
                    found =
                        self.free().filter(|column| column.has_turns() && !is_other(&column.name)).collect();
                }
            }
            Image => {
                found.retain(|column| column.has_images());
                if found.is_empty() {
                    found =
                        self.free().filter(|column| column.has_images() && !column.has_labels()).collect();
                }
            }
            Prompt if found.is_empty() && self.named(Text.aliases()).is_empty() => {
                found = self.named("context");
                found.retain(|column| column.has_sentences());
            }
            Prompt | Completion => found.retain(|column| !column.is_nested()),
            Label if found.is_empty() => {
                let is_label = |name: &str| {
                    name.rsplit(['_', ' '])
                        .next()
                        .is_some_and(|word| is_one_of(word, "label sentiment category class intent"))
                        || is_one_of(name, "label_id class_id class_index")
                };
                found = self.free().filter(|column| is_label(&column.name)).collect();
            }
            Label if layout == Layout::LabelledText => {
                found.retain(|column| column.may_be_labels() || !column.has_sentences())
            }
            Text if found.is_empty() && layout != Layout::Text => found = self.named(Prompt.aliases()),
            _ => {}
        }
        found.sort_by_key(|column| column.filled == 0);
        found
    }

    fn offers(&self, field: Field, layout: Layout) -> bool {
        self.has(field) || !self.candidates(field, layout).is_empty()
    }

    fn guess_layout(&mut self) -> Result<Layout, Question> {
        if let Some(layout) = self.guess_headerless() {
            return Ok(layout);
        }
        let fits = |layout| {
            Field::required(layout).iter().all(|&field| self.offers(field, layout))
                && self.sources.iter().all(|(field, _)| field.is_in(layout))
        };
        if fits(Layout::Preference) {
            return Ok(Layout::Preference);
        }
        if fits(Layout::Chat) {
            return Ok(Layout::Chat);
        }
        if fits(Layout::Alpaca) {
            let extras = [System, Tools, History, Reasoning]
                .into_iter()
                .any(|field| self.offers(field, Layout::Alpaca));
            let prompts = self.named("prompt query user input context passage question").len();
            let needs_turns = extras || prompts > 1 || !self.named("instruction instructions").is_empty();
            return Ok(if needs_turns || !fits(Layout::PromptCompletion) {
                Layout::Alpaca
            } else {
                Layout::PromptCompletion
            });
        }
        match (fits(Layout::LabelledImages), fits(Layout::CaptionedImages)) {
            (true, true) => Err(Question::new("The images have both labels and captions.")
                .answer(Change::Layout(Layout::LabelledImages))
                .answer(Change::Layout(Layout::CaptionedImages))),
            (true, false) => Ok(Layout::LabelledImages),
            (false, true) => Ok(Layout::CaptionedImages),
            _ if fits(Layout::LabelledText) => Ok(Layout::LabelledText),
            _ if fits(Layout::Text) => Ok(Layout::Text),
            _ => Err(Question::new("The layout is not clear from the columns' names.")),
        }
    }

    /// Two columns without names are understood only if one plainly holds the other's labels.
    fn guess_headerless(&mut self) -> Option<Layout> {
        let [first, second] = self.columns else { return None };
        if first.name != column_name(0) || second.name != column_name(1) || !self.sources.is_empty() {
            return None;
        }
        let (input, label) = if second.has_labels() { (first, second) } else { (second, first) };
        let (layout, field) = match () {
            () if !label.has_labels() => return None,
            () if input.has_images() => (Layout::LabelledImages, Image),
            () if input.has_sentences() => (Layout::LabelledText, Text),
            () => return None,
        };
        self.sources = vec![(field, Path::column(&input.name)), (Label, Path::column(&label.name))];
        Some(layout)
    }

    fn bind_required(&mut self, field: Field, layout: Layout) -> Result<(), Question> {
        if self.has(field) {
            return Ok(());
        }
        let name = field.name(layout);
        let found = self.candidates(field, layout);
        let Some(best) = found.first() else {
            let question = Question::new(format!("No column seems to be the `{name}` of {layout}."));
            return Err(question.model(Change::AddColumns(vec![(name, "COLUMN".into())])));
        };
        // The field's own name settles the matter. Otherwise a rival must have a role of its own.
        let is_rival = |other: &&&Column| {
            let is_input = field == Prompt && is_one_of(&other.name, Input.aliases());
            let settled = same_name(&best.name, name) || field == Image || is_input;
            other.filled > 0 && (same_name(&other.name, &best.name) || !settled)
        };
        if let Some(rival) = found[1..].iter().find(is_rival) {
            let (best, rival) = (&best.name, &rival.name);
            let text = format!("Either {} or {} could be the `{name}`.", quoted(best), quoted(rival));
            return Err(
                Question::new(text).one_of([best, rival], |column| Change::AddColumns(vec![(name, column)]))
            );
        }
        self.sources.push((field, Path::column(&best.name)));
        if field == Messages {
            self.bind_aliases(field, "messages conversations");
        }
        Ok(())
    }

    /// Binds every name of the field, since a key may first appear long after the sampled records.
    fn bind_optional(&mut self, field: Field, layout: Layout) {
        if self.mapping_names(field) {
            return;
        }
        match field {
            Prompt => {
                let mut found = self.named(Prompt.aliases());
                // Without another prompt, these are what the two answers reply to.
                if self.bound(Messages).is_none() && !self.bound(Chosen).is_some_and(Column::has_turns) {
                    found.extend(self.named("context post article"));
                    found.extend(self.named("history").into_iter().filter(|column| !column.has_lists()));
                }
                self.sources.extend(found.first().map(|column| (Prompt, Path::column(&column.name))));
            }
            Split => {
                let found = self.named(Split.aliases()).into_iter().find(|c| c.names_splits());
                let is_unseen = self.columns.iter().all(|c| c.filled == 0 || !same_name(&c.name, "split"));
                let name = found.map(|column| &*column.name).or(is_unseen.then_some("split"));
                self.sources.extend(name.map(|name| (Split, Path::column(name))));
            }
            FirstWins | SecondWins => {}
            Messages if layout == Layout::Preference => {
                self.bind_aliases(field, "messages conversations conversation")
            }
            Completion => self.bind_aliases(field, "completion response output answer"),
            _ => self.bind_aliases(field, field.aliases()),
        }
    }

    fn bind_aliases(&mut self, field: Field, names: &str) {
        for name in names.split(' ') {
            let column = self.columns.iter().find(|column| same_name(&column.name, name));
            let is_mark = matches!(field, Desirable | Undesirable);
            if self.is_free(name) && column.is_none_or(|column| !is_mark || column.has_flags()) {
                self.sources.push((field, Path::column(column.map_or(name, |column| &column.name))));
            }
        }
    }

    fn check_leftovers(&self, layout: Layout) -> Result<(), Question> {
        let read: Vec<_> =
            Field::ALL.into_iter().filter_map(|field| Some((field, self.bound(field)?))).collect();
        let doubt = |column: &Column| {
            let name = quoted(&column.name);
            let (remedy, fields): (_, &[&'static str]) = match layout {
                Layout::Chat | Layout::Sharegpt | Layout::Preference if column.has_prose() => {
                    (" Map it as `system` to keep it.", &["system"])
                }
                Layout::Alpaca | Layout::PromptCompletion if column.has_prose() => (
                    " Map it as `input` or `system`, or join it to the `prompt` with \" + \".",
                    &["input", "system"],
                ),
                _ => ("", &[]),
            };
            let question = Question::new(format!(
                "Read as {layout}, the file would lose {name}; if it may, set `layout` to {layout}.{remedy}"
            ));
            let keeping = fields.iter().map(|&field| Change::AddColumns(vec![(field, column.name.clone())]));
            keeping.chain([Change::Layout(layout)]).fold(question, Question::answer)
        };
        let filled = || self.free().filter(|column| column.filled > 0);
        if let Some(column) = filled().find(|column| leftovers::matters(column, layout, &read)) {
            return Err(doubt(column));
        }
        let is_marked = [Desirable, Undesirable]
            .into_iter()
            .any(|mark| self.mapping_names(mark) || self.bound(mark).is_some());
        if let Some(column) = filled().find(|column| leftovers::is_verdict(column))
            && Desirable.is_in(layout)
            && !is_marked
        {
            let question = Question::new(format!(
                "{} may say that some answers are bad. Map `desirable` to a test that the good ones pass, \
                 such as \"rating >= 4\" or \"label = safe\", or to \"\" to learn them all.",
                quoted(&column.name)
            ));
            let desirable = |test| Change::AddColumns(vec![("desirable", test)]);
            let lowest = desirable(format!("{} >= LOWEST", column.name));
            return Err(question.model(lowest).answer(desirable(String::new())));
        }
        // Only one column can be the input, though several names were bound in case.
        let inputs = self.sources.iter().filter(|(field, _)| *field == Input);
        let mut filled =
            inputs.filter_map(|(_, path)| self.columns.iter().find(|c| c.filled > 0 && path.reads(&c.name)));
        filled.nth(1).map_or(Ok(()), |column| Err(doubt(column)))
    }
}
