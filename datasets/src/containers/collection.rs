//! What the files of an archive add up to: shards of one dataset, texts filed by class, or images.

use std::collections::BTreeSet;

use super::archive::{Contents, Member};
use super::file_names::Pattern;
use super::text::Text;
use super::{Budget, Opened, extension, images, parts, read_opened};
use crate::Layout;
use crate::fault::{Flaw, Stop, flaw, listed, quoted};
use crate::intake::Intake;
use crate::question::{Change, Question};
use crate::value::{Value, is_one_of};

const DATA_EXTENSIONS: &str = "jsonl ndjson json csv tsv parquet xlsx";

pub fn is_data(member: &Member) -> bool {
    is_one_of(&extension(&member.path), DATA_EXTENSIONS)
}

pub fn read(contents: Contents, budget: &Budget, intake: &mut Intake) -> Result<(), Stop> {
    let Contents { pictures, members } = contents;
    let texts = members.iter().filter(|member| member.is_text && !is_data(member)).count();
    // A few images among many texts are illustrations.
    if pictures.is_empty() || (pictures.len() * 3 < texts && intake.mapping.file_pattern.is_none()) {
        read_data(&members, budget, intake)
    } else {
        images::read(pictures, &members, budget, intake)
    }
}

pub fn warn_of_skipped(skipped: &[&Member], intake: &mut Intake) {
    if !skipped.is_empty() {
        let names = listed(skipped.iter().map(|member| &member.path));
        let message = format!("Not read as data: {names}. To read one, name it as `folder` in a mapping.");
        intake.warn(None, "files_skipped", message);
    }
}

pub fn select<'m>(members: Vec<&'m Member>, intake: &mut Intake) -> Result<Option<Vec<&'m Member>>, Stop> {
    let paths: Vec<&str> = members.iter().map(|member| member.path.as_str()).collect();
    let chosen = parts::choose(&paths, false, intake)?;
    Ok(chosen
        .map(|chosen| members.iter().zip(chosen).filter_map(|(member, is)| is.then_some(*member)).collect()))
}

pub fn read_members(members: &[&Member], budget: &Budget, intake: &mut Intake) -> Result<(), Stop> {
    for member in members {
        intake.begin_file(Some(&member.path))?;
        if intake.report.question.is_some() {
            break;
        }
        let opened = Opened::from_slice(member.bytes.clone(), 0, budget, intake)?;
        read_opened(opened, &member.path, budget, intake)?;
    }
    intake.begin_file(None)
}

pub fn read_data(members: &[Member], budget: &Budget, intake: &mut Intake) -> Result<(), Stop> {
    if members.is_empty() {
        return Ok(());
    }
    let chosen = select(members.iter().collect(), intake)?;
    if chosen.is_none() {
        parts::allow_no_match(members.iter().map(|member| member.path.as_str()), intake)?;
    }
    let chosen = chosen.unwrap_or_else(|| members.iter().collect());
    // Names only decide between files; each file that is read is still judged by its content.
    let is_prose = |member: &Member| member.is_text && is_one_of(&extension(&member.path), "txt text md");
    let tests: [&dyn Fn(&Member) -> bool; 4] = [&is_data, &is_prose, &|member| member.is_text, &|_| true];
    let is_read = tests.into_iter().find(|test| chosen.iter().any(|member| test(member))).unwrap_or(tests[3]);
    let (read, skipped): (Vec<&Member>, Vec<&Member>) =
        chosen.into_iter().partition(|member| is_read(member));
    warn_of_skipped(&skipped, intake);
    let paths: Vec<&str> = read.iter().map(|member| member.path.as_str()).collect();
    let (pattern, mapping) = (Pattern::Folder(0), intake.mapping);
    let root = pattern.root(&paths);
    let folders: BTreeSet<&str> = paths.iter().filter_map(|path| pattern.label(&path[root..])).collect();
    let is_filed =
        folders.len() > 1 && mapping.columns.is_empty() && !read.iter().any(|member| is_data(member));
    match mapping.layout {
        Some(Layout::LabelledText) if is_filed => {
            intake.fix_layout(Layout::LabelledText);
            read.iter().try_for_each(|member| {
                let record = whole_text(member, intake)?.and_then(|text| {
                    let label = pattern.require_label(&member.path, root)?;
                    Ok(Value::object([("text", Value::text(text)), ("label", Value::text(label))]))
                });
                intake.push(None, record)
            })
        }
        None if is_filed && read.len() > folders.len() && mapping.format.is_none() => {
            let question = Question::new(format!(
                "The texts lie in the folders {}. In a mapping, set `layout` to labelled_text if those \
                 are classes, or else to text.",
                listed(folders)
            ));
            let layouts = [Layout::LabelledText, Layout::Text].map(Change::Layout);
            Err(Stop::Ask(layouts.into_iter().fold(question, Question::answer)))
        }
        _ => read_members(&read, budget, intake),
    }
}

/// A small file's text, without the white space around it.
pub fn whole_text(member: &Member, intake: &Intake) -> Result<Result<String, Flaw>, Stop> {
    let limit = intake.options.limits.record_bytes;
    if member.bytes.length > limit {
        return Err(Stop::record_too_large(None, limit));
    }
    let read = || {
        let mut text = Text::new(member.bytes.clone(), intake.mapping.text_encoding(), limit)?;
        text.want(usize::MAX)?;
        Ok(text.check_encoding(text.rest().len()).map(|()| text.rest().trim().to_owned()))
    };
    let named = |flaw: Flaw| Flaw { message: format!("{}: {flaw}", quoted(&member.path)), ..flaw };
    match read() {
        Err(Stop::Ask(question)) => Ok(Err(named(flaw("invalid_encoding", question.text)))),
        other => other.map(|text| text.map_err(named)),
    }
}
