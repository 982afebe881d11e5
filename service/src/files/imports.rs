//! Files that the service fetches itself: from a URL, a listed bucket prefix, or a Hugging Face dataset.

use futures::{StreamExt, TryStreamExt};
use object_store::GetOptions;
use reqwest::Response;
use serde::{Deserialize, Serialize};
use url::{Position, Url};
use utoipa::ToSchema;

use super::{File, FileInfo, Purpose, Source, hub_dataset::HubDataset, origin::Origin};
use crate::{
    ByteStream, Error, Result, Service,
    access::Caller,
    outbound,
    scratch::Scratch,
    storage::{self, Storage},
};

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewImport {
    /// An `https://` address, or an `s3://`, `gs://` or `az://` object or prefix that the operator has listed.
    #[schema(value_type = Option<String>)]
    pub url: Option<Url>,
    #[schema(inline)]
    pub huggingface: Option<HubDataset>,
    /// The name of a project secret, sent as the bearer token. It must list the host of `url` among its `hosts`.
    pub secret: Option<String>,
    pub filename: Option<String>,
    /// `fine-tune` unless given.
    pub purpose: Option<Purpose>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "from", rename_all = "snake_case")]
pub(crate) enum Import {
    Web {
        url: Url,
        secret: Option<String>,
    },
    Bucket {
        url: Url,
    },
    /// Pinned, so that shards of two revisions are never mixed.
    Hub {
        dataset: String,
        revision: String,
        paths: Vec<String>,
        secret: Option<String>,
    },
}

impl Import {
    /// Without the login and the query, which may be credentials.
    pub fn place(&self) -> String {
        match self {
            Self::Web { url, .. } | Self::Bucket { url } => {
                format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterPath])
            }
            Self::Hub { dataset, revision, .. } => format!("{dataset}@{revision}"),
        }
    }
}

impl Service {
    pub async fn import_file(&self, caller: &Caller, new: NewImport) -> Result<File> {
        let last_segment = |url: &Url| {
            let segment = url.path_segments().and_then(|mut all| all.rfind(|segment| !segment.is_empty()));
            segment.unwrap_or(outbound::host(url)).to_owned()
        };
        let (name, import) = match (new.url, new.huggingface) {
            (Some(url), None) if matches!(url.scheme(), "s3" | "gs" | "az") => {
                self.require_listed(&url)?;
                if new.secret.is_some() {
                    return Err(Error::invalid_value(
                        "secret",
                        "buckets are read with the service's keys; leave it out",
                    ));
                }
                (last_segment(&url), Import::Bucket { url })
            }
            (Some(url), None) => {
                self.outbound.check(&url).map_err(|error| error.about("url"))?;
                self.token_for(&url, &caller.project_id, new.secret.as_deref()).await?;
                (last_segment(&url), Import::Web { url, secret: new.secret })
            }
            (None, Some(wanted)) => {
                let token = self.token_for_hub(&caller.project_id, new.secret.as_deref()).await?;
                let pinned = self.pin_dataset(&wanted, token.as_ref()).await?;
                let (revision, paths) = (pinned.revision, pinned.paths);
                (pinned.name, Import::Hub { dataset: wanted.dataset, revision, paths, secret: new.secret })
            }
            _ => {
                return Err(Error::invalid(
                    "invalid_source",
                    "Give either `url` or `huggingface`, and not both.",
                ));
            }
        };
        let info = FileInfo {
            filename: new.filename.unwrap_or(name),
            purpose: new.purpose.unwrap_or(Purpose::FineTune),
            expires_after_seconds: None,
        };
        self.add_file(caller, &info, Source::Pending { origin: Origin::Import(import), bytes: 0 }, None).await
    }

    /// The import's bytes. Several files come as one tar archive.
    pub(super) async fn download(&self, project_id: &str, import: &Import) -> Result<ByteStream> {
        match import {
            Import::Web { url, secret } => {
                let token = self.token_for(url, project_id, secret.as_deref()).await?;
                self.body(url, self.outbound.get(url, token.as_ref()).await?)
            }
            Import::Hub { dataset, revision, paths, secret } => {
                let token = self.token_for_hub(project_id, secret.as_deref()).await?;
                let mut archive = Archive::new(self)?;
                for path in paths {
                    let file = ["datasets", dataset, "resolve", revision, path];
                    let url = self.hub_url(file.into_iter().flat_map(|part| part.split('/')));
                    let body = self.body(&url, self.hub_get(&url, token.as_ref()).await?)?;
                    if paths.len() == 1 {
                        return Ok(body);
                    }
                    archive = archive.add(path.clone(), self.spool(body).await?).await?;
                }
                archive.into_stream()
            }
            Import::Bucket { url } => self.download_prefix(&self.listed_bucket(url)?).await,
        }
    }

    async fn download_prefix(&self, bucket: &Storage) -> Result<ByteStream> {
        let most = self.settings.dataset_limits.archive_entries as usize;
        let objects = bucket.list(most + 1).await.map_err(unreadable)?;
        if objects.is_empty() || objects.len() > most {
            let message =
                format!("The prefix must hold 1 to {most} objects. Check it, or choose a narrower one.");
            return Err(Error::invalid("download_failed", message));
        }
        self.check_file_size(objects.iter().map(|(_, object)| object.size).sum())?;
        let mut archive = Archive::new(self)?;
        for (name, object) in &objects {
            let body = bucket
                .read_object(&object.location, GetOptions::new())
                .await
                .map_err(unreadable)?
                .map_err(unreadable)
                .boxed();
            if objects.len() == 1 {
                return Ok(body);
            }
            archive = archive.add(name.clone(), self.spool(body).await?).await?;
        }
        archive.into_stream()
    }

    fn body(&self, url: &Url, response: Response) -> Result<ByteStream> {
        if !response.status().is_success() {
            let (host, status) = (outbound::host(url), response.status());
            let message =
                format!("{host} answered {status}. Check the address, and name a `secret` if it is private.");
            return Err(Error::invalid("download_failed", message));
        }
        self.check_file_size(response.content_length().unwrap_or(0))?;
        let url = url.clone();
        let chunks = response.bytes_stream().map_err(move |error| outbound::unreachable(&url, error));
        Ok(self.within_file_limit(chunks).boxed())
    }

    pub(crate) fn listed_bucket(&self, url: &Url) -> Result<Storage> {
        self.require_listed(url)?;
        storage::connect(url, self.settings.storage.instance_credentials).map_err(unreadable)
    }

    fn require_listed(&self, url: &Url) -> Result<()> {
        if self.settings.import_prefixes.iter().any(|listed| is_below(url, listed)) {
            return Ok(());
        }
        let message = "This bucket prefix is not open to imports. Ask the operator to add it to TUNERY_IMPORT_PREFIXES.";
        Err(Error::invalid("address_not_allowed", message).about("url"))
    }
}

/// By whole segments: `s3://b/data` does not open `s3://b/data-private`.
fn is_below(url: &Url, prefix: &Url) -> bool {
    let path = |url: &Url| object_store::path::Path::from_url_path(url.path()).ok();
    (url.scheme(), url.authority()) == (prefix.scheme(), prefix.authority())
        && path(url).zip(path(prefix)).is_some_and(|(path, prefix)| path.prefix_matches(&prefix))
}

pub(crate) fn unreadable(error: impl std::fmt::Display) -> Error {
    tracing::warn!(%error, "cannot read a bucket for an import");
    Error::invalid("download_failed", "The bucket could not be read. Check the prefix, or ask the operator.")
}

struct Archive<'a> {
    service: &'a Service,
    tar: tar::Builder<std::fs::File>,
}

impl<'a> Archive<'a> {
    fn new(service: &'a Service) -> Result<Self> {
        Ok(Self { service, tar: tar::Builder::new(service.scratch()?.0) })
    }

    async fn add(mut self, name: String, file: Scratch) -> Result<Self> {
        let bytes = file.0.metadata()?.len();
        self.service.check_file_size(self.tar.get_ref().metadata()?.len() + bytes)?;
        let mut tar = self.tar;
        self.tar = tokio::task::spawn_blocking(move || {
            // No times or owners, so that the same files always give the same hash.
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes);
            header.set_mode(0o644);
            tar.append_data(&mut header, name, std::fs::File::open(file.path())?).map(|()| tar)
        })
        .await??;
        Ok(self)
    }

    fn into_stream(self) -> Result<ByteStream> {
        Scratch(self.tar.into_inner()?).into_stream()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listed_prefix_opens_only_what_lies_below_it() {
        let below = |url: &str| is_below(&url.parse().unwrap(), &"s3://lab/data/".parse().unwrap());
        assert!(below("s3://lab/data") && below("s3://lab/data/a/b.jsonl"));
        for url in
            ["s3://lab", "s3://lab/data-private", "s3://lab2/data", "gs://lab/data", "s3://lab/data/../x"]
        {
            assert!(!below(url), "{url}");
        }
        assert!(!below("s3://lab/data/%2e%2e%2fx") && !below("s3://other@lab/data"));
    }
}
