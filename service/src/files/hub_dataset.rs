//! Which files of a Hugging Face dataset repository are the dataset that the user means.

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use tunery_protocol::secret::Secret;
use utoipa::ToSchema;

use crate::{Error, Result, Service, hub};

const TABLES: &[&str] =
    &["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "xlsx", "txt", "gz", "zst", "zip", "tar", "tgz"];
const IMAGES: &[&str] = &["jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff"];
const NOT_DATA: &[&str] =
    &["", "dataset_info", "dataset_infos", "dataset_dict", "requirements", "readme", "license"];

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct HubDataset {
    /// Such as `openai/gsm8k`.
    pub dataset: String,
    /// `main` unless given.
    pub revision: Option<String>,
    /// The start of the paths to take, such as `main/test`. Needed when there are several training sets.
    pub path: Option<String>,
}

pub(super) struct Pinned {
    pub name: String,
    pub revision: String,
    pub paths: Vec<String>,
}

impl Service {
    pub(super) async fn pin_dataset(&self, wanted: &HubDataset, token: Option<&Secret>) -> Result<Pinned> {
        let name = &wanted.dataset;
        let revision = wanted.revision.as_deref().unwrap_or("main");
        let repository = self.hub_repository("datasets", name, revision, token).await?.ok_or_else(|| {
            let message = format!(
                "The dataset {name} has no revision {revision}, does not exist, or is private. Check the name, and \
                 give a `secret` that holds a Hugging Face token if it is private."
            );
            Error::not_found("dataset_not_found", message).about("huggingface.dataset")
        })?;
        let all: Vec<_> =
            repository.siblings.iter().map(|file: &hub::Sibling| file.rfilename.as_str()).collect();
        let (set, paths) = choose(&all, wanted.path.as_deref().unwrap_or_default())
            .map_err(|problem| Error::invalid_value("huggingface.path", problem))?;
        let name = format!("{name}/{set}").trim_end_matches('/').to_owned();
        Ok(Pinned { name, revision: repository.sha.to_string(), paths })
    }
}

/// One set of shards, or a whole tree of images. Splits and configurations are never merged.
fn choose(all: &[&str], start: &str) -> Result<(String, Vec<String>), String> {
    let has = |path: &str, extensions: &[&str]| {
        path.rsplit_once('.').is_some_and(|(_, extension)| extensions.contains(&&*extension.to_lowercase()))
    };
    let is_data = |path: &&str| {
        let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
        path.starts_with(start) && !NOT_DATA.contains(&name.split('.').next().unwrap_or_default())
    };
    let candidates: Vec<_> = all.iter().copied().filter(is_data).collect();
    let (images, tables): (Vec<_>, Vec<_>) = candidates
        .iter()
        .copied()
        .filter(|path| has(path, IMAGES) || has(path, TABLES))
        .partition(|p| has(p, IMAGES));
    // A few pictures beside the tables illustrate the dataset's card.
    let describes_images = |path: &&str| path.contains("metadata.") || has(path, &["txt"]);
    if !images.is_empty() && (images.len() > 20 || tables.iter().all(describes_images)) {
        return Ok((start.to_owned(), images.into_iter().chain(tables).map(str::to_owned).collect()));
    }

    let mut sets = BTreeMap::<String, Vec<String>>::new();
    // Numbers mark shards where some are padded with zeros: sample_1000 and sample_5000 are two sets.
    let sharded: HashSet<_> = tables
        .iter()
        .map(|path| at_number(path))
        .filter(|(_, rest)| rest.starts_with('0'))
        .map(|(stem, _)| stem)
        .collect();
    for path in tables {
        let set = Some(at_number(path).0).filter(|stem| sharded.contains(stem)).unwrap_or(path);
        sets.entry(set.to_owned()).or_default().push(path.to_owned());
    }
    let is_training =
        |set: &String| set.to_lowercase().split(|c: char| !c.is_alphabetic()).any(|w| w == "train");
    if sets.len() > 1 && sets.keys().filter(|set| is_training(set)).count() == 1 {
        sets.retain(|set, _| is_training(set));
    }
    let names: Vec<_> = sets.keys().take(30).cloned().collect();
    match (sets.pop_first(), sets.is_empty()) {
        (Some(only), true) => Ok(only),
        (Some(_), false) => {
            Err(format!("choose one of this dataset's sets by its start: {}", names.join(", ")))
        }
        (None, _) => Err("there is no data file there; check the repository's list of files".into()),
    }
}

/// Splits a path before the first number of three digits or more in its file name, if there is one.
fn at_number(path: &str) -> (&str, &str) {
    let name = path.rfind('/').map_or(0, |slash| slash + 1);
    let starts_number = |&at: &usize| {
        path.as_bytes().get(at..at + 3).is_some_and(|digits| digits.iter().all(u8::is_ascii_digit))
            && !path[..at].ends_with(|c: char| c.is_ascii_alphanumeric())
    };
    path.split_at((name..path.len()).find(starts_number).unwrap_or(path.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(all: &str, start: &str) -> Result<String, String> {
        choose(&all.split_whitespace().collect::<Vec<_>>(), start).map(|(_, paths)| paths.join(" "))
    }

    #[test]
    fn the_training_shards_are_taken_and_nothing_else() {
        let all = "README.md .gitattributes dataset_infos.json logo.png data/test-00000-of-00001.parquet
                   data/train-00000-of-00002-ab12.parquet data/train-00001-of-00002-cd34.parquet";
        let training = "data/train-00000-of-00002-ab12.parquet data/train-00001-of-00002-cd34.parquet";
        assert_eq!(chosen(all, "").unwrap(), training);
        assert_eq!(chosen(all, "data/test").unwrap(), "data/test-00000-of-00001.parquet");
        assert_eq!(chosen("README.md dolly-15k.jsonl", "").unwrap(), "dolly-15k.jsonl");
        for all in ["train-099.json train-100.json", "requirements_train.jsonl", "license_plate_01.jpg"] {
            assert_eq!(chosen(all, "").unwrap(), all);
        }
    }

    #[test]
    fn different_sets_are_never_merged() {
        for all in [
            "data/train_sft-00000-of-00001.parquet data/train_gen-00000-of-00001.parquet",
            "main/train-00000-of-00001.parquet socratic/train-00000-of-00001.parquet",
            "sample_1000.jsonl sample_5000.jsonl",
        ] {
            assert!(chosen(all, "").unwrap_err().contains("choose one"), "{all}");
        }
        assert!(chosen("README.md", "").unwrap_err().contains("no data file"));
    }

    #[test]
    fn images_come_with_their_captions() {
        assert_eq!(chosen("README.md t/a.png t/metadata.jsonl", "").unwrap(), "t/a.png t/metadata.jsonl");
    }
}
