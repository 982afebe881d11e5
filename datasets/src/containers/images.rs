//! Archives of images: described by a table, by a file beside each image, or by their paths.

use super::archive::Member;
use super::collection::{is_data, read_data, read_members, select, warn_of_skipped, whole_text};
use super::file_names::{Pattern, label_pattern};
use super::text::Text;
use super::{Budget, parts};
use crate::Layout;
use crate::fault::{Flaw, Stop, flaw, listed, quoted};
use crate::gallery::{Gallery, folder_of, name_of, without_extension};
use crate::image::Picture;
use crate::intake::Intake;
use crate::question::{Change, Question};
use crate::value::Value;

/// Fewer images than this, beside a data file that names none of them, are a repository's illustrations.
const FEW_IMAGES: usize = 20;
const SMALL_FILE_BYTES: u64 = 4096;

/// A kind of file that lies beside each image, under the same name.
struct Sidecar {
    layout: Layout,
    field: &'static str,
    extensions: &'static [&'static str],
}

const SIDECARS: [Sidecar; 2] = [
    Sidecar { layout: Layout::CaptionedImages, field: "text", extensions: &["txt", "TXT", "caption"] },
    Sidecar { layout: Layout::LabelledImages, field: "label", extensions: &["cls"] },
];

impl Sidecar {
    fn of<'m>(&self, image: &str, members: &'m [Member]) -> Option<&'m Member> {
        let stems = [without_extension(image), image];
        let mut paths =
            self.extensions.iter().flat_map(|extension| stems.map(|stem| format!("{stem}.{extension}")));
        paths.find_map(|path| Some(&members[members.binary_search_by(|member| member.path.cmp(&path)).ok()?]))
    }

    fn describes(&self, images: &[&str], members: &[Member], intake: &Intake) -> Result<bool, Stop> {
        let mut found = images.iter().filter_map(|image| self.of(image, members));
        let Some(first) = found.next() else { return Ok(false) };
        if let Some(layout) = intake.mapping.layout {
            return Ok(layout == self.layout);
        }
        // Object detection keeps boxes in such files, and those are no captions.
        let is_box = |text: String| {
            text.split_whitespace().count() >= 5
                && text.split_whitespace().all(|word| word.parse::<f64>().is_ok())
        };
        Ok((1 + found.count()) * 2 >= images.len() && !whole_text(first, intake)?.is_ok_and(is_box))
    }

    fn text(&self, image: &str, members: &[Member], intake: &Intake) -> Result<Result<String, Flaw>, Stop> {
        let Some(member) = self.of(image, members) else {
            let (image, extension) = (quoted(image), self.extensions[0]);
            let message =
                format!("The image {image} has no .{extension} file beside it. Add one or remove the image.");
            return Ok(Err(flaw("missing_field", message)));
        };
        whole_text(member, intake)
    }
}

/// Whether an image has the same path but for the extension.
fn lies_beside_image(member: &Member, pictures: &[Picture]) -> bool {
    let stem = without_extension(&member.path);
    [stem, &format!("{stem}.")].into_iter().any(|start| {
        let from = pictures.partition_point(|picture| *picture.place < *start);
        let mut near = pictures[from..].iter().take(16);
        near.any(|picture| without_extension(&picture.place) == stem)
    })
}

fn is_metadata(member: &Member) -> bool {
    name_of(&member.path).to_lowercase().starts_with("metadata.")
}

/// Whether a file seems to list the images. One that is not text is taken to.
fn names_images(member: &Member, intake: &Intake) -> bool {
    if !member.is_text || is_metadata(member) {
        return true;
    }
    Text::new(member.bytes.clone(), intake.mapping.text_encoding(), 0).map_or(true, |head| {
        let cells = head.rest().split(['\n', '\t', ',', ';', '|', '"', '\\']).map(str::trim);
        let (mut named, lines) =
            (cells.filter(|cell| intake.gallery.may_hold(cell)), head.rest().lines().count());
        // One number that happens to be an image's name proves nothing.
        named.any(|cell| lines > 2 || cell.parse::<f64>().is_err())
    })
}

pub fn read(
    pictures: Vec<Picture>,
    members: &[Member],
    budget: &Budget,
    intake: &mut Intake,
) -> Result<(), Stop> {
    let loose: Vec<&Member> = members.iter().filter(|member| !lies_beside_image(member, &pictures)).collect();
    let runs = || pictures.chunk_by(|a, b| folder_of(&a.place) == folder_of(&b.place));
    let folders: Vec<&str> = runs().map(|run| folder_of(&run[0].place)).collect();
    let chosen = parts::choose(&folders, true, intake)?;
    let names_a_table = chosen.is_none();
    if names_a_table && select(loose.clone(), intake)?.is_none() {
        let paths = folders.iter().copied().chain(loose.iter().map(|member| member.path.as_str()));
        parts::allow_no_match(paths, intake)?;
    }
    let chosen = runs().zip(chosen.unwrap_or_else(|| vec![true; folders.len()]));
    let chosen = chosen.flat_map(|(run, is_chosen)| std::iter::repeat_n(is_chosen, run.len())).collect();
    intake.gallery = Gallery::new(pictures, chosen);
    if intake.mapping.file_pattern.is_some() {
        return read_by_structure(members, intake).map(drop);
    }

    let (data, notes): (Vec<&Member>, Vec<&Member>) = loose.into_iter().partition(|member| is_data(member));
    let (tables, unrelated): (Vec<&Member>, Vec<&Member>) =
        data.into_iter().partition(|member| names_images(member, intake));
    if !tables.is_empty() {
        warn_of_skipped(&unrelated, intake);
        return read_tables(tables, budget, intake);
    }
    let has_other_data = unrelated.iter().any(|member| member.bytes.length > SMALL_FILE_BYTES);
    let are_illustrations = has_other_data && intake.gallery.pictures.len() < FEW_IMAGES;
    if !are_illustrations && !names_a_table && read_by_structure(members, intake)? {
        warn_of_skipped(&unrelated, intake);
        return Ok(());
    }
    let lists: Vec<&Member> =
        notes.into_iter().filter(|member| member.is_text && names_images(member, intake)).collect();
    if !lists.is_empty() && !are_illustrations {
        return read_tables(lists, budget, intake);
    }
    if !unrelated.is_empty() {
        return read_data(members, budget, intake);
    }
    let question = Question::new(format!(
        "The images, such as {}, have no labels or captions that could be found. Put each class in a \
         folder, add a metadata.csv or a .txt beside each image, or set a `file_pattern` such as \
         \"{{label}}_*\" in a mapping.",
        listed(intake.gallery.pictures.iter().take(3).map(|picture| &picture.place))
    ));
    Err(Stop::Ask(question.model(Change::FilePattern("{label}_*".into()))))
}

fn read_tables(mut tables: Vec<&Member>, budget: &Budget, intake: &mut Intake) -> Result<(), Stop> {
    // Where `folder` picks images and no table, any table may list them: other rows are passed over.
    tables = select(tables.clone(), intake)?.unwrap_or(tables);
    if tables.iter().any(|table| is_metadata(table)) {
        tables.retain(|table| is_metadata(table));
    }
    read_members(&tables, budget, intake)?;
    let remedy = "choose one table with `folder`, or label the images by their folders with \
        {\"file_pattern\": \"{label}/*\"}";
    let with_remedies = |question: Question| {
        let choices = tables.iter().map(|table| &table.path).filter(|_| tables.len() > 1);
        question.folders(choices).answer(Change::FilePattern("{label}/*".into()))
    };
    if let Some(question) = &mut intake.report.question {
        question.push_str(&format!(" Or {remedy}."));
        intake.report.answers.extend(with_remedies(Question::new("")).answers(intake.mapping));
        return Ok(());
    }
    if intake.report.layout == Some(Layout::Text) && intake.mapping.layout.is_none() {
        let names = listed(tables.iter().map(|table| &table.path));
        let question = Question::new(format!(
            "{names} names images but was not understood as a table. In a mapping, set its `delimiter`, \
             {remedy}."
        ));
        return Err(Stop::Ask(with_remedies(question.model(Change::Delimiter("CHARACTER".into())))));
    }
    let names = listed(intake.gallery.unused().map(|picture| &picture.place));
    if !names.is_empty() {
        intake.warn(
            None,
            "unlisted_images",
            format!("No record names these images, so they are not used: {names}. Add records for them."),
        );
    }
    Ok(())
}

/// False if neither files beside the images nor their paths describe them.
fn read_by_structure(members: &[Member], intake: &mut Intake) -> Result<bool, Stop> {
    let (gallery, mapping) = (std::mem::take(&mut intake.gallery), intake.mapping);
    let paths: Vec<&str> = gallery.chosen().map(|picture| &*picture.place).collect();
    let push = |picture: &Picture, field, text: Result<String, Flaw>, intake: &mut Intake| {
        let image = Value::Image(picture.clone().into());
        intake.push(None, text.map(|text| Value::object([("image", image), (field, Value::text(text))])))
    };
    for sidecar in &SIDECARS {
        if mapping.file_pattern.is_none() && sidecar.describes(&paths, members, intake)? {
            intake.fix_layout(sidecar.layout);
            for picture in gallery.chosen() {
                push(picture, sidecar.field, sidecar.text(&picture.place, members, intake)?, intake)?;
            }
            return Ok(true);
        }
    }
    let pattern = mapping.file_pattern.as_deref().map(Pattern::Written).or_else(|| label_pattern(&paths));
    let Some(pattern) =
        pattern.filter(|_| mapping.layout.is_none_or(|layout| layout == Layout::LabelledImages))
    else {
        intake.gallery = gallery;
        return Ok(false);
    };
    let root = pattern.root(&paths);
    intake.report.file_pattern = Some(pattern.to_string());
    intake.fix_layout(Layout::LabelledImages);
    for picture in gallery.chosen() {
        push(picture, "label", pattern.require_label(&picture.place, root).map(str::to_owned), intake)?;
    }
    Ok(true)
}
