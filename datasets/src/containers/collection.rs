//! What the files of an archive add up to: shards of one dataset, or images with labels or captions.

use std::collections::{BTreeSet, HashSet};

use super::archive::{Contents, Member};
use super::file_names::{Pattern, label_pattern};
use super::text::Text;
use super::{Budget, Opened, extension, parts, read_opened};
use crate::Layout;
use crate::fault::{Flaw, Stop, flaw, listed, quoted};
use crate::gallery::{Exhibit, Gallery, folder_of, name_of, without_extension};
use crate::image::Picture;
use crate::intake::Intake;
use crate::value::{Value, is_one_of};

const DATA_EXTENSIONS: &str = "jsonl ndjson json csv tsv parquet xlsx";

fn is_data(member: &Member) -> bool {
    is_one_of(&extension(&member.path), DATA_EXTENSIONS)
}

fn no_such_part<'a>(paths: impl Iterator<Item = &'a str>) -> Stop {
    let some = listed(paths.collect::<BTreeSet<_>>());
    Stop::Ask(format!(
        "The mapping's `folder` matches nothing in the archive, which holds {some}. Choose one of those."
    ))
}

pub fn read(contents: Contents, budget: &Budget, intake: &mut Intake) -> Result<(), Stop> {
    let Contents { pictures, members } = contents;
    // A few images among more texts are illustrations.
    let texts = members.iter().filter(|member| member.is_text && !is_data(member)).count();
    if pictures.is_empty() || (pictures.len() * 3 < texts && intake.mapping.file_pattern.is_none()) {
        read_data(&members, budget, intake)
    } else {
        read_images(pictures, &members, budget, intake)
    }
}

fn select<'m>(members: Vec<&'m Member>, intake: &mut Intake) -> Result<Option<Vec<&'m Member>>, Stop> {
    let paths: Vec<&str> = members.iter().map(|member| member.path.as_str()).collect();
    let chosen = parts::choose(&paths, false, intake)?;
    Ok(chosen
        .map(|chosen| members.iter().zip(chosen).filter_map(|(member, is)| is.then_some(*member)).collect()))
}

fn read_members(members: &[&Member], budget: &Budget, intake: &mut Intake) -> Result<(), Stop> {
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

fn read_data(members: &[Member], budget: &Budget, intake: &mut Intake) -> Result<(), Stop> {
    if members.is_empty() {
        return Ok(());
    }
    let chosen = select(members.iter().collect(), intake)?;
    let chosen = chosen.ok_or_else(|| no_such_part(members.iter().map(|member| member.path.as_str())))?;
    // Names only decide between files; each file that is read is still judged by its content.
    let is_prose = |member: &Member| member.is_text && is_one_of(&extension(&member.path), "txt text md");
    let tests: [&dyn Fn(&Member) -> bool; 4] = [&is_data, &is_prose, &|member| member.is_text, &|_| true];
    let is_read = tests.into_iter().find(|test| chosen.iter().any(|member| test(member))).unwrap_or(tests[3]);
    let (read, skipped): (Vec<&Member>, Vec<&Member>) =
        chosen.into_iter().partition(|member| is_read(member));
    if !skipped.is_empty() {
        let names = listed(skipped.iter().map(|member| &member.path));
        intake.warn(
            None,
            "files_skipped",
            format!("Not read as data: {names}. Choose a file with `folder` in a mapping to read it."),
        );
    }
    let folders: BTreeSet<&str> = read.iter().map(|member| name_of(folder_of(&member.path))).collect();
    let is_filed =
        folders.len() > 1 && read.len() > folders.len() && read.iter().all(|member| is_prose(member));
    match intake.mapping.layout {
        Some(Layout::LabelledText)
            if folders.len() > 1 && intake.mapping.columns.is_empty() && !read.iter().any(|m| is_data(m)) =>
        {
            intake.fix_layout(Layout::LabelledText);
            read.iter().try_for_each(|member| {
                let label = Value::text(name_of(folder_of(&member.path)));
                let record = whole_text(member, intake)?
                    .map(|text| Value::object([("text", Value::text(text)), ("label", label)]));
                intake.push(None, record)
            })
        }
        None if is_filed && intake.mapping.format.is_none() => Err(Stop::Ask(format!(
            "The texts lie in the folders {}. In a mapping, set `layout` to labelled_text if those are classes, or else to text.",
            listed(folders)
        ))),
        _ => read_members(&read, budget, intake),
    }
}

/// A small file's text, without the white space around it.
fn whole_text(member: &Member, intake: &Intake) -> Result<Result<String, Flaw>, Stop> {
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
        Err(Stop::Ask(question)) => Ok(Err(named(flaw("invalid_encoding", question)))),
        other => other.map(|text| text.map_err(named)),
    }
}

/// The file beside an image that has its name and one of the `extensions`.
fn beside<'m>(members: &'m [Member], image: &str, extensions: &[&str]) -> Option<&'m Member> {
    let paths = extensions
        .iter()
        .flat_map(|extension| [without_extension(image), image].map(|stem| format!("{stem}.{extension}")));
    paths
        .filter_map(|path| members.binary_search_by(|member| member.path.cmp(&path)).ok())
        .map(|index| &members[index])
        .next()
}

fn read_images(
    pictures: Vec<Picture>,
    members: &[Member],
    budget: &Budget,
    intake: &mut Intake,
) -> Result<(), Stop> {
    let mapping = intake.mapping;
    let folders: Vec<&str> = pictures.iter().map(|picture| folder_of(&picture.place)).collect();
    let chosen = parts::choose(&folders, true, intake)?;

    let stems: HashSet<&str> = pictures.iter().map(|picture| without_extension(&picture.place)).collect();
    let is_table = |member: &&Member| is_data(member) && !stems.contains(without_extension(&member.path));
    let mut tables: Vec<&Member> =
        members.iter().filter(is_table).filter(|_| mapping.file_pattern.is_none()).collect();
    drop(stems);
    let is_metadata = |member: &&Member| name_of(&member.path).to_lowercase().starts_with("metadata.");
    let selected = select(tables.clone(), intake)?;
    if chosen.is_none() && selected.is_none() {
        return Err(no_such_part(folders.into_iter().chain(tables.iter().map(|table| table.path.as_str()))));
    }
    // Where `folder` names images only, a table that is not inside another part may list them.
    tables.retain(|table| {
        table
            .path
            .split('/')
            .skip(1)
            .chain([name_of(&table.path)])
            .all(|name| parts::split_named(name).is_none())
    });
    let mut tables = selected.unwrap_or(tables);
    if tables.iter().any(is_metadata) {
        tables.retain(is_metadata);
    }

    let chosen = chosen.unwrap_or_else(|| vec![true; pictures.len()]);
    let exhibits =
        pictures.into_iter().zip(chosen).map(|(picture, chosen)| Exhibit { picture, chosen, used: false });
    if tables.is_empty() {
        return read_by_structure(
            exhibits.filter(|exhibit| exhibit.chosen).map(|exhibit| exhibit.picture).collect(),
            members,
            intake,
        );
    }
    intake.gallery = Gallery::new(exhibits.collect());
    read_members(&tables, budget, intake)?;
    if let Some(question) = &mut intake.report.question {
        question.push_str(" Or choose one table with `folder`, or label the images by their folders with {\"file_pattern\": \"{label}/*\"}.");
        return Ok(());
    }
    let unused: Vec<_> =
        intake.gallery.exhibits.iter().filter(|exhibit| exhibit.chosen && !exhibit.used).collect();
    if !unused.is_empty() {
        let names = listed(unused.iter().map(|exhibit| &exhibit.picture.place));
        intake.warn(
            None,
            "unlisted_images",
            format!("No record names these images, so they are not used: {names}. Add records for them."),
        );
    }
    Ok(())
}

/// Images that no table lists: their captions or labels lie beside them, or their paths hold labels.
fn read_by_structure(pictures: Vec<Picture>, members: &[Member], intake: &mut Intake) -> Result<(), Stop> {
    let mapping = intake.mapping;
    let sidecars: [(Layout, &str, &[&str]); 2] = [
        (Layout::CaptionedImages, "text", &["txt", "TXT", "caption"]),
        (Layout::LabelledImages, "label", &["cls"]),
    ];
    for (layout, field, extensions) in sidecars {
        let mut found =
            pictures.iter().filter_map(|picture| beside(members, &picture.place, extensions)).peekable();
        // Object detection keeps boxes in such files, and those are no captions.
        let are_boxes = match found.peek() {
            Some(first) if field == "text" => whole_text(first, intake)?.is_ok_and(|text| {
                text.split_whitespace().count() >= 5
                    && text.split_whitespace().all(|word| word.parse::<f64>().is_ok())
            }),
            _ => false,
        };
        let is_asked_for = mapping.layout == Some(layout) && layout == Layout::CaptionedImages;
        let is_allowed = mapping.file_pattern.is_none() && mapping.layout.is_none_or(|given| given == layout);
        if is_asked_for || (is_allowed && !are_boxes && found.count() * 2 >= pictures.len()) {
            return push_images(pictures, layout, field, intake, |image, intake| {
                match beside(members, image, extensions) {
                    Some(member) => whole_text(member, intake),
                    None => {
                        let (image, extension) = (quoted(image), extensions[0]);
                        Ok(Err(flaw(
                            "missing_field",
                            format!(
                                "The image {image} has no .{extension} file beside it. Add one or remove the image."
                            ),
                        )))
                    }
                }
            });
        }
    }
    let paths: Vec<&str> = pictures.iter().map(|picture| picture.place.as_str()).collect();
    let pattern = match &mapping.file_pattern {
        Some(written) => Pattern::Written(written),
        None => label_pattern(&paths).ok_or_else(|| {
            Stop::Ask(format!(
                "The images, such as {}, have no labels or captions that could be found. Put each class in a folder, \
                 add a metadata.csv or a .txt beside each image, or set a `file_pattern` such as \"{{label}}_*\" in a mapping.",
                listed(paths.iter().take(3))
            ))
        })?,
    };
    let root = pattern.root(&paths);
    intake.report.file_pattern = Some(pattern.to_string());
    push_images(pictures, Layout::LabelledImages, "label", intake, |image, _| {
        Ok(pattern.label(&image[root..]).map(str::to_owned).ok_or_else(|| {
            let (image, pattern) = (quoted(image), quoted(&pattern.to_string()));
            flaw(
                "missing_field",
                format!(
                    "The image {image} has no label by the pattern {pattern}. Move, rename or remove it."
                ),
            )
        }))
    })
}

fn push_images(
    pictures: Vec<Picture>,
    layout: Layout,
    field: &str,
    intake: &mut Intake,
    describe: impl Fn(&str, &Intake) -> Result<Result<String, Flaw>, Stop>,
) -> Result<(), Stop> {
    intake.fix_layout(layout);
    pictures.into_iter().try_for_each(|picture| {
        let text = describe(&picture.place, intake)?;
        intake.push(
            None,
            text.map(|text| {
                Value::object([("image", Value::Image(picture.into())), (field, Value::text(text))])
            }),
        )
    })
}
