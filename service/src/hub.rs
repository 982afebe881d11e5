//! The Hugging Face Hub, and base models: from a name there to a pinned list of files.

use std::time::Duration;

use reqwest::{Response, StatusCode};
use serde::Deserialize;
use sqlx::types::Json;
use tunery_protocol::{
    content::{RelativePath, Sha256},
    fine_tune::{BaseModel, HubFile},
    secret::Secret,
};
use url::Url;

use crate::{Error, Result, Service};

/// How long a revision is used before the hub is asked for a newer one.
const FRESH: Duration = Duration::from_secs(600);

#[derive(Deserialize)]
pub struct Repository {
    pub sha: RelativePath,
    pub siblings: Vec<Sibling>,
    #[serde(default)]
    gated: serde_json::Value,
}

#[derive(Deserialize)]
pub struct Sibling {
    pub rfilename: RelativePath,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    sha256: Sha256,
}

fn is_repository_name(name: &str) -> bool {
    let part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    name.len() <= 200 && name.split('/').count() <= 2 && name.split('/').all(part)
}

impl Service {
    pub(crate) fn hub_url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let mut url = self.settings.hub_url.clone();
        url.path_segments_mut().expect("the hub has an HTTP address").pop_if_empty().extend(segments);
        url
    }

    pub(crate) async fn pin_base_model(&self, name: &str) -> Result<BaseModel> {
        let known: Option<(Json<BaseModel>, bool)> =
            sqlx::query_as("SELECT pinned, checked_at > now() - $2 FROM base_models WHERE name = $1")
                .bind(name)
                .bind(FRESH)
                .fetch_optional(self.db())
                .await?;
        let model = match known {
            Some((Json(model), true)) => return Ok(model),
            Some((Json(older), false)) => self.ask_hub(name).await.unwrap_or(older),
            None => self.ask_hub(name).await?,
        };
        sqlx::query(
            "INSERT INTO base_models (name, pinned) VALUES ($1, $2)
             ON CONFLICT (name) DO UPDATE SET pinned = $2, checked_at = now()",
        )
        .bind(name)
        .bind(Json(&model))
        .execute(self.db())
        .await?;
        Ok(model)
    }

    async fn ask_hub(&self, name: &str) -> Result<BaseModel> {
        let repository =
            self.hub_repository("models", name, "main", None).await.map_err(|e| e.about("model"))?;
        choose_files(name, repository.ok_or_else(|| unknown_model(name))?)
    }

    /// `None` for a repository that is missing or private: the hub does not tell strangers which.
    pub(crate) async fn hub_repository(
        &self,
        kind: &str,
        name: &str,
        revision: &str,
        token: Option<&Secret>,
    ) -> Result<Option<Repository>> {
        if !is_repository_name(name) {
            return Ok(None);
        }
        let mut url =
            self.hub_url(["api", kind].into_iter().chain(name.split('/')).chain(["revision", revision]));
        url.set_query(Some("blobs=true"));
        let response = self.hub_get(&url, token).await?;
        if matches!(
            response.status(),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND
        ) {
            return Ok(None);
        }
        response.error_for_status().map_err(unreachable)?.json().await.map_err(unreachable)
    }

    /// The operator chose the hub's address, so it may be a mirror on a private network.
    pub(crate) async fn hub_get(&self, url: &Url, token: Option<&Secret>) -> Result<Response> {
        let mut request = self.http.get(url.clone());
        if let Some(token) = token {
            request = request.bearer_auth(token.expose());
        }
        request.send().await.map_err(unreachable)
    }
}

fn unreachable(error: reqwest::Error) -> Error {
    let cause = anyhow::Error::from(error.without_url());
    Error::unavailable(
        "hub_unavailable",
        format!("The Hugging Face Hub did not answer ({cause:#}). Try again shortly."),
    )
}

/// Weights as safetensors, configuration and tokenizer. Never pickles, and never code.
fn choose_files(name: &str, repository: Repository) -> Result<BaseModel> {
    let unusable = |why: &str| Error::invalid("model_not_usable", format!("{name} {why}.")).about("model");
    if repository.gated.is_string() || repository.gated == true {
        return Err(unusable(
            "is gated, and only openly downloadable models can be used; choose an open one",
        ));
    }
    let wanted = |path: &str| {
        let settings =
            [".json", ".txt", ".model", ".jinja", ".tiktoken"].iter().any(|end| path.ends_with(end));
        let weights = path.starts_with("model") && path.ends_with(".safetensors");
        !path.contains('/') && (settings || weights)
    };
    let files: Vec<_> = (repository.siblings.into_iter())
        .filter(|file| wanted(file.rfilename.as_str()))
        .map(|file| HubFile { path: file.rfilename, sha256: file.lfs.map(|lfs| lfs.sha256) })
        .collect();
    let has = |end| files.iter().any(|file| file.path.as_str().ends_with(end));
    if !has(".safetensors") || !has("config.json") {
        return Err(unusable(
            "has no config.json with safetensors weights; choose a transformers model that does",
        ));
    }
    let name = name.to_owned().try_into().map_err(|_| unknown_model(name))?;
    Ok(BaseModel { name, revision: repository.sha, files })
}

fn unknown_model(name: &str) -> Error {
    let message = format!(
        "The model {name} does not exist or is not public. Give a Hugging Face model id, such as \
         HuggingFaceTB/SmolLM2-135M-Instruct."
    );
    Error::not_found("model_not_found", message).about("model")
}
