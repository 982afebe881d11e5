//! Which of the columns that a layout leaves unread would change what the model learns.

use super::column::Column;
use super::fields::Field::{self, *};
use super::fields::is_bookkeeping;
use crate::Layout;
use crate::splits::words;
use crate::value::is_one_of;

/// Part of the question or the answer, in a way that only the user can tell.
const PARTS: &str = "choices options option_a option_0 option_1 choice_a choice_0 choice_1 opa answer_a \
    ending_0 chosen rejected answers responses completions summary highlights hypothesis premise text_2 \
    text_b text_pair sentence_2 question_2 response_a response_b response_0 response_1 response_2 translation";
/// What a label is about, where that is not the whole text or image.
const SUBJECTS: &str = "aspect aspect_term claim entity xmin x_min bbox";
/// What an answer is drawn from, or told by.
const CONTEXTS: &str = "context contexts knowledge document documents passage passages paragraph evidence \
    schema table background article text source instruction persona character";
/// The last words of the names of columns that judge an answer.
const VERDICTS: &str = "label rating score reward helpfulness correctness safe unsafe harmful toxic \
    hallucination hallucinated verdict";

/// A judgement of the answers that may differ between them, and so may say that some are bad.
pub fn is_verdict(column: &Column) -> bool {
    let is_named_so = words(&column.name).last().is_some_and(|word| is_one_of(word, VERDICTS));
    is_named_so && column.may_vary() && !is_bookkeeping(&column.name)
}

/// Text that the model should see, and that the columns being `read` do not repeat.
fn is_context(column: &Column, read: &[(Field, &Column)]) -> bool {
    let example = column.example.trim();
    let is_within = |other: &Column| {
        other.example.lines().max_by_key(|line| line.len()).is_some_and(|line| example.contains(line))
    };
    let repeats = |(field, other): &(Field, &Column)| {
        other.example.contains(example)
            // The record again, as one text.
            || (matches!(field, Prompt | Messages) && is_within(other))
    };
    let is_provenance = is_one_of(&column.name, "source") && column.may_be_labels();
    is_one_of(&column.name, CONTEXTS) && column.has_prose() && !is_provenance && !read.iter().any(repeats)
}

pub fn matters(column: &Column, layout: Layout, read: &[(Field, &Column)]) -> bool {
    let name = column.name.as_str();
    let is = |field: Field| is_one_of(name, field.aliases());
    match layout {
        Layout::Chat | Layout::Sharegpt => is(Chosen) || is(Rejected) || is_context(column, read),
        Layout::Preference => is_context(column, read),
        _ if is_one_of(name, PARTS) => true,
        Layout::Alpaca | Layout::PromptCompletion => {
            is(Input) || is(Chosen) || is(Rejected) || column.has_images() || is_context(column, read)
        }
        Layout::CaptionedImages => false,
        _ if is_one_of(name, SUBJECTS) => true,
        Layout::LabelledImages => false,
        _ if (is(Prompt) || is(Input) || is(Completion)) && column.has_sentences() => true,
        // An annotation tool's "accept" or "reject" of the label.
        Layout::LabelledText => is(Completion) && column.has_flags(),
        Layout::Text => {
            let is_aside = is_bookkeeping(name) || is_one_of(name, "title author split");
            let is_content = column.may_be_labels() || column.has_sentences() || is_one_of(name, "cats");
            column.has_images() || (!is_aside && is_content)
        }
    }
}
