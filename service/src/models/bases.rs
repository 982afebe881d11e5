//! Base models: from a name to a pinned list of files, and the bytes of those that only the service may read.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use sqlx::types::Json;
use tunery_protocol::{
    content::Sha256,
    model::{BaseModel, ModelFile, ModelSource, UNPINNED},
    secret::Secret,
    worker::codes,
};
use url::Url;

use super::selection::choose_files;
use crate::{
    ByteStream, Error, RefusalKind, Result, Service,
    clusters::{self, Cluster},
    files::imports,
    hub,
};

/// How long a revision is used before the hub is asked for a newer one.
const FRESH: Duration = Duration::from_secs(600);
/// The project secret that opens gated and private models.
const TOKEN: &str = "HF_TOKEN";
const MOST_OBJECTS: usize = 10_000;

impl Service {
    /// `name` is a hub id with an optional `@revision`, a bucket prefix, or a folder on `cluster`.
    pub(crate) async fn pin_base_model(
        &self,
        project_id: &str,
        name: &str,
        cluster: Option<&Cluster>,
    ) -> Result<BaseModel> {
        let pinning = async {
            self.require_allowed(name)?;
            if name.starts_with('/') {
                in_folder(name, cluster)
            } else {
                self.remembered(project_id, name).await
            }
        };
        pinning.await.map_err(|error| error.about("model"))
    }

    pub(crate) fn require_allowed(&self, name: &str) -> Result<()> {
        let allowed = &self.settings.allowed_models;
        let unpinned = name.split_once('@').filter(|_| !name.starts_with('/')).map_or(name, |(name, _)| name);
        let matches = |pattern: &String| match pattern.strip_suffix('*') {
            Some(start) => name.starts_with(start) && !name.contains(['%', '\\']) && !name.contains(".."),
            None => pattern == name || pattern == unpinned,
        };
        if allowed.is_empty() || allowed.iter().any(matches) {
            return Ok(());
        }
        let message = format!(
            "{name} is not among this service's base models. Use one of {}, or ask the operator.",
            allowed.join(", ")
        );
        Err(Error::refused(RefusalKind::Forbidden, "model_not_allowed", message))
    }

    async fn remembered(&self, project_id: &str, name: &str) -> Result<BaseModel> {
        // Looked at each time: its objects may be replaced, and the old ones are then gone.
        if let Some(url) = bucket_url(name) {
            return self.in_bucket(name, &url).await;
        }
        let known: Option<(Json<BaseModel>, bool)> = sqlx::query_as(
            "SELECT pinned, checked_at > now() - $3 FROM base_models WHERE name = $1 AND coalesce(project_id, $2) = $2
             ORDER BY checked_at DESC LIMIT 1",
        )
        .bind(name)
        .bind(project_id)
        .bind(FRESH)
        .fetch_optional(self.db())
        .await?;
        let (model, lacks_chat_template) = match known {
            Some((Json(model), true)) => return Ok(model),
            Some((Json(older), false)) => match self.on_hub(project_id, name).await {
                Err(Error::Refused(why)) if why.kind == RefusalKind::Unavailable => (older, None),
                Err(Error::Refused(why)) => {
                    let forget = sqlx::query(
                        "DELETE FROM base_models WHERE name = $1 AND coalesce(project_id, $2) = $2",
                    );
                    forget.bind(name).bind(project_id).execute(self.db()).await?;
                    return Err(Error::Refused(why));
                }
                found => found.map(|(model, lacks)| (model, Some(lacks)))?,
            },
            None => self.on_hub(project_id, name).await.map(|(model, lacks)| (model, Some(lacks)))?,
        };
        sqlx::query(
            "INSERT INTO base_models (name, project_id, pinned, lacks_chat_template) VALUES ($1, $2, $3, $4 IS TRUE)
             ON CONFLICT (name, project_id) DO UPDATE SET pinned = $3, checked_at = now(),
                 lacks_chat_template = coalesce($4, base_models.lacks_chat_template)",
        )
        .bind(name)
        .bind((model.source != ModelSource::Hub).then_some(project_id))
        .bind(Json(&model))
        .bind(lacks_chat_template)
        .execute(self.db())
        .await?;
        Ok(model)
    }

    /// The model, and whether it is known to have no chat template.
    async fn on_hub(&self, project_id: &str, asked: &str) -> Result<(BaseModel, bool)> {
        let (name, revision) = asked.split_once('@').unwrap_or((asked, "main"));
        let mut repository = self.hub_repository("models", name, revision, None).await?;
        let is_open = repository.as_ref().is_some_and(|repository| !repository.is_gated());
        let token = if is_open { None } else { self.hub_token(project_id).await? };
        if token.is_some() {
            repository = self.hub_repository("models", name, revision, token.as_ref()).await?;
        }
        let repository = repository.ok_or_else(|| unknown_model(asked))?;
        let lacks_chat_template = repository.lacks_chat_template();
        let file = |file: hub::Sibling| ModelFile {
            path: file.rfilename,
            sha256: file.lfs.map(|lfs| lfs.sha256),
            e_tag: None,
        };
        let model = BaseModel {
            name: name.to_owned(),
            revision: repository.sha.to_string(),
            source: if is_open { ModelSource::Hub } else { ModelSource::PrivateHub },
            files: choose_files(name, repository.siblings.into_iter().map(file).collect())?,
        };
        // Anyone may list a gated model's files. A cluster may have them already, so access is proved here.
        if !is_open {
            let settings = model.files.iter().find(|file| file.path.as_str().ends_with(".json"));
            drop(self.read_from_hub(&model, settings.unwrap_or(&model.files[0]), token).await?);
        }
        Ok((model, lacks_chat_template))
    }

    async fn hub_token(&self, project_id: &str) -> Result<Option<Secret>> {
        match self.token_for_hub(project_id, Some(TOKEN)).await {
            Err(Error::Refused(why)) if why.kind == RefusalKind::NotFound => Ok(None),
            token => token,
        }
    }

    async fn read_from_hub(
        &self,
        model: &BaseModel,
        file: &ModelFile,
        token: Option<Secret>,
    ) -> Result<ByteStream> {
        let gated = |remedy: &str| {
            Error::invalid("model_gated", format!("{} is gated or private. {remedy}", model.name))
        };
        let token = token.ok_or_else(|| gated(&format!("Store a Hugging Face token that may read it as the project's secret {TOKEN}, with POST /v1/secrets.")))?;
        let route = [&model.name, "resolve", &model.revision, file.path.as_str()];
        let response =
            self.hub_get(&self.hub_url(route.iter().flat_map(|part| part.split('/'))), Some(&token)).await?;
        if matches!(response.status().as_u16(), 401 | 403 | 404) {
            return Err(gated(&format!(
                "The project's {TOKEN} does not open it; accept its terms on the Hub with that account."
            )));
        }
        Ok(response
            .error_for_status()
            .map_err(hub::unreachable)?
            .bytes_stream()
            .map_err(hub::unreachable)
            .boxed())
    }

    async fn in_bucket(&self, name: &str, url: &Url) -> Result<BaseModel> {
        let mut objects = self.listed_bucket(url)?.list(MOST_OBJECTS).await.map_err(imports::unreadable)?;
        if objects.len() == MOST_OBJECTS {
            return Err(Error::invalid(
                "model_not_usable",
                format!("{name} holds too many objects; give the prefix of one model."),
            ));
        }
        objects.sort_by(|a, b| a.0.cmp(&b.0));
        let file = |(path, object): (String, object_store::ObjectMeta)| {
            Some(ModelFile { path: path.try_into().ok()?, sha256: None, e_tag: object.e_tag })
        };
        let files = choose_files(name, objects.into_iter().filter_map(file).collect())?;
        Ok(BaseModel {
            name: name.trim_end_matches('/').to_owned(),
            revision: Sha256::of_json(&files).short().to_owned(),
            source: ModelSource::Bucket,
            files,
        })
    }

    /// For a worker, which checks what it gets against the file's hash.
    pub(crate) async fn open_base_file(
        &self,
        project_id: &str,
        model: &BaseModel,
        path: &str,
    ) -> Result<ByteStream> {
        let not_relayed =
            || Error::not_found("blob_not_found", format!("{path} is not an input of this attempt."));
        let file = model.files.iter().find(|file| file.path.as_str() == path).ok_or_else(not_relayed)?;
        match (model.source, &file.sha256, bucket_url(&model.name)) {
            (ModelSource::PrivateHub, ..) => {
                match self.read_from_hub(model, file, self.hub_token(project_id).await?).await {
                    Err(Error::Refused(why)) if why.kind == RefusalKind::Unavailable => {
                        Err(source_failed(why.message))
                    }
                    read => read,
                }
            }
            (ModelSource::Stored, Some(sha256), _) => {
                self.storage.read(&self.find_blob(project_id, sha256).await?.object_key, None).await
            }
            (ModelSource::Bucket, _, Some(url)) => {
                match self.listed_bucket(&url)?.read_version(path, file.e_tag.clone()).await {
                    Err(Error::Refused(_)) => {
                        let message = format!(
                            "{path} has changed in {} since revision {}. Put it back, or start a new job.",
                            model.name, model.revision
                        );
                        Err(Error::conflict("base_model_changed", message))
                    }
                    Err(fault) => {
                        tracing::warn!(%fault, "cannot read a base model's bucket");
                        Err(source_failed(format!(
                            "{} could not be read; the service's log has the cause.",
                            model.name
                        )))
                    }
                    read => read,
                }
            }
            _ => Err(not_relayed()),
        }
    }
}

fn source_failed(message: String) -> Error {
    Error::refused(RefusalKind::Upstream, codes::SOURCE_FAILED, message)
}

fn bucket_url(name: &str) -> Option<Url> {
    Url::parse(name).ok().filter(|url| matches!(url.scheme(), "s3" | "gs" | "az"))
}

/// Only the worker can see the folder, so it checks again, and gives the revision.
fn in_folder(name: &str, cluster: Option<&Cluster>) -> Result<BaseModel> {
    let name = name.trim_end_matches('/');
    cluster
        .ok_or_else(|| clusters::not_listed(name, "model_not_found"))?
        .require_listed(name, "model_not_found")?;
    Ok(BaseModel {
        name: name.to_owned(),
        revision: UNPINNED.into(),
        source: ModelSource::Folder,
        files: Vec::new(),
    })
}

fn unknown_model(name: &str) -> Error {
    let message = format!(
        "The model {name} does not exist, or is private and the project's secret {TOKEN} does not open it. Give a \
         Hugging Face model id, such as HuggingFaceTB/SmolLM2-135M-Instruct."
    );
    Error::not_found("model_not_found", message)
}
