//! What a mapping says of the layout, before any data is seen.

use super::fields::Field;
use crate::fault::{listed, quoted};
use crate::{Layout, Mapping};

/// Where a mapping's fields fit several layouts, the first is meant.
const LAYOUTS: [Layout; 9] = [
    Layout::Text,
    Layout::LabelledText,
    Layout::LabelledImages,
    Layout::CaptionedImages,
    Layout::PromptCompletion,
    Layout::Alpaca,
    Layout::Chat,
    Layout::Sharegpt,
    Layout::Preference,
];

const CONTEST: [&str; 4] = ["first", "second", "first_wins", "second_wins"];

/// The fields that a mapping's `columns` may name for a layout.
#[derive(Debug, serde::Serialize)]
pub struct Shape {
    pub layout: Layout,
    pub required: Vec<&'static str>,
    pub optional: Vec<&'static str>,
}

/// One for each layout, and last a second for preference pairs, in which a column says who wins.
pub fn shapes() -> Vec<Shape> {
    let shape = |layout| {
        let names = |fields: &[Field]| -> Vec<_> { fields.iter().map(|field| field.name(layout)).collect() };
        let mut optional = names(Field::optional(layout));
        optional.retain(|name| !CONTEST.contains(name));
        Shape { layout, required: names(Field::required(layout)), optional }
    };
    let contest = Shape { required: CONTEST.to_vec(), ..shape(Layout::Preference) };
    LAYOUTS.into_iter().map(shape).chain([contest]).collect()
}

pub fn check_mapping(mapping: &Mapping) -> Result<(), String> {
    mapped_layout(mapping).map(drop)
}

/// The layout whose required fields the mapping gives. Without any, they are still to be detected.
pub fn mapped_layout(mapping: &Mapping) -> Result<Option<Layout>, String> {
    let mut fields = Vec::new();
    for (name, path) in &mapping.columns {
        let names = || listed(Field::ALL.map(|field| field.name(Layout::Chat)));
        let field = Field::named(name).ok_or_else(|| {
            format!(
                "{} is not a field. In `columns`, each key is one of {}, and its value is your column.",
                quoted(name),
                names()
            )
        })?;
        if fields.contains(&field) || path.len() > 1000 {
            return Err(format!("{} is given twice, or its path is over 1,000 bytes.", quoted(name)));
        }
        fields.extend((!path.is_empty()).then_some(field));
    }

    if !matches!(
        CONTEST
            .iter()
            .filter(|name| mapping.columns.get(**name).is_some_and(|path| !path.is_empty()))
            .count(),
        0 | 4
    ) {
        return Err(format!("The fields {} go together. Give all four.", listed(CONTEST)));
    }
    let is_complete = |layout| Field::required(layout).iter().all(|field| fields.contains(field));
    let alpaca_words = mapping.columns.contains_key("instruction");
    let candidates: Vec<Layout> = (LAYOUTS.into_iter())
        .filter(|&layout| {
            mapping
                .layout
                .map_or(!alpaca_words || layout != Layout::PromptCompletion, |given| given == layout)
        })
        .filter(|&layout| fields.iter().all(|field| field.is_in(layout)))
        .collect();
    if let Some(&layout) = candidates.iter().find(|&&layout| is_complete(layout)) {
        return Ok(Some(layout));
    }
    let names = |layout, fields: &[Field]| listed(fields.iter().map(|field| field.name(layout)));
    match (mapping.layout, candidates.is_empty()) {
        (_, false) => Ok(None),
        (Some(layout), true) => Err(format!(
            "The layout {layout} takes the fields {}. Change `columns` or `layout`.",
            names(layout, &[Field::required(layout), Field::optional(layout)].concat())
        )),
        (None, true) => {
            Err(format!("No layout has all of the fields {}. Leave one out.", names(Layout::Chat, &fields)))
        }
    }
}
