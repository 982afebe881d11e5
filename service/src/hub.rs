//! The Hugging Face Hub.

use reqwest::{Response, StatusCode};
use serde::Deserialize;
use tunery_protocol::{
    content::{RelativePath, Sha256},
    secret::Secret,
};
use url::Url;

use crate::{Error, Result, Service};

#[derive(Deserialize)]
pub struct Repository {
    pub sha: RelativePath,
    pub siblings: Vec<Sibling>,
    #[serde(default)]
    gated: serde_json::Value,
    /// Extracts of a model's settings files.
    #[serde(default)]
    config: serde_json::Value,
}

#[derive(Deserialize)]
pub struct Sibling {
    pub rfilename: RelativePath,
    pub lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
pub struct LargeFile {
    pub sha256: Sha256,
}

impl Repository {
    /// False unless the hub shows the tokenizer's settings, and there is none in them or beside them.
    pub fn lacks_chat_template(&self) -> bool {
        let (tokenizer, files) = (&self.config["tokenizer_config"], &self.siblings);
        tokenizer.is_object()
            && tokenizer["chat_template"].is_null()
            && !files.iter().any(|file| file.rfilename.as_str().starts_with("chat_template."))
    }

    pub fn is_gated(&self) -> bool {
        self.gated.is_string() || self.gated == true
    }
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

pub(crate) fn unreachable(error: reqwest::Error) -> Error {
    let cause = anyhow::Error::from(error.without_url());
    Error::unavailable(
        "hub_unavailable",
        format!("The Hugging Face Hub did not answer ({cause:#}). Try again shortly."),
    )
}
