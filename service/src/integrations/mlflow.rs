//! The part of MLflow's REST API that we use. Every call here can be repeated without harm.

use std::time::Duration;

use reqwest::{Method, RequestBuilder, StatusCode};
use serde_json::{Value, json};
use tunery_protocol::secret::Secret;

use super::{
    MlflowSettings,
    translation::{Metric, Pairs},
};
use crate::{Error, Result, outbound, text};

pub const METRICS_PER_BATCH: usize = 1000;
/// MLflow takes 100, but also only a megabyte.
const PAIRS_PER_BATCH: usize = 40;
const TIMEOUT: Duration = Duration::from_secs(30);
const ANSWER_BYTES: usize = 4 << 20;
const JOB_TAG: &str = "tunery.job_id";

pub struct Mlflow<'a> {
    pub client: &'a outbound::Client,
    pub settings: &'a MlflowSettings,
    pub secret: Option<Secret>,
}

pub struct Run {
    pub experiment_id: String,
    pub id: String,
}

impl Mlflow<'_> {
    /// Looks before it creates, since an earlier try may have made the run and lost the answer.
    pub async fn find_or_create_run(&self, job_id: &str, name: &str, start_time: i64) -> Result<Run> {
        let experiment_id = self.find_or_create_experiment().await?;
        let filter = format!("tags.`{JOB_TAG}` = '{job_id}'");
        let search = json!({"experiment_ids": [experiment_id], "filter": filter, "run_view_type": "ALL", "max_results": 1});
        let mut run = self.post("runs/search", search).await?.pointer("/runs/0").cloned();
        if run.is_none() {
            let tags = [json!({"key": JOB_TAG, "value": job_id})];
            let new = json!({"experiment_id": experiment_id, "run_name": name, "start_time": start_time, "tags": tags});
            run = self.post("runs/create", new).await?.get("run").cloned();
        }
        Ok(Run { id: self.id_at(&run.unwrap_or_default(), "/info/run_id")?, experiment_id })
    }

    async fn find_or_create_experiment(&self) -> Result<String> {
        let name = &self.settings.experiment;
        let find = || {
            self.request(Method::GET, "experiments/get-by-name")
                .map(|get| get.query(&[("experiment_name", name)]))
        };
        let mut found = self.exchange(find()?).await?;
        if found.0 == StatusCode::NOT_FOUND {
            let created = self.post("experiments/create", json!({"name": name})).await;
            // Another job may have made it in between.
            found = self.exchange(find()?).await?;
            if found.0 == StatusCode::NOT_FOUND {
                created?;
            }
        }
        self.id_at(&self.accept(found)?, "/experiment/experiment_id")
    }

    /// `kind` is `params` or `tags`.
    pub async fn log_pairs(&self, run_id: &str, kind: &str, pairs: &Pairs) -> Result<()> {
        let pairs: Vec<_> = pairs.iter().map(|(key, value)| json!({"key": key, "value": value})).collect();
        for batch in pairs.chunks(PAIRS_PER_BATCH) {
            self.post("runs/log-batch", json!({"run_id": run_id, kind: batch})).await?;
        }
        Ok(())
    }

    /// MLflow keeps a point once, however often it comes with the same step, time and value.
    pub async fn log_metrics(&self, run_id: &str, metrics: &[Metric]) -> Result<()> {
        for batch in metrics.chunks(METRICS_PER_BATCH) {
            self.post("runs/log-batch", json!({"run_id": run_id, "metrics": batch})).await?;
        }
        Ok(())
    }

    pub async fn end_run(&self, run_id: &str, status: &str, end_time: i64) -> Result<()> {
        self.post("runs/update", json!({"run_id": run_id, "status": status, "end_time": end_time}))
            .await
            .map(drop)
    }

    async fn post(&self, route: &str, body: Value) -> Result<Value> {
        let request = self.request(Method::POST, route)?.json(&body);
        self.accept(self.exchange(request).await?)
    }

    fn request(&self, method: Method, route: &str) -> Result<RequestBuilder> {
        let mut url = self.settings.url.clone();
        url.set_path(&format!("{}/api/2.0/mlflow/{route}", url.path().trim_end_matches('/')));
        let request = self.client.request(method, &url)?.timeout(TIMEOUT);
        Ok(match (&self.settings.username, &self.secret) {
            (Some(username), Some(password)) => request.basic_auth(username, Some(password.expose())),
            (None, Some(token)) => request.bearer_auth(token.expose()),
            (_, None) => request,
        })
    }

    async fn exchange(&self, request: RequestBuilder) -> Result<(StatusCode, Option<Value>)> {
        let response =
            request.send().await.map_err(|error| outbound::unanswered(&self.settings.url, error))?;
        let status = response.status();
        Ok((status, serde_json::from_str(&outbound::beginning(response, ANSWER_BYTES).await).ok()))
    }

    fn accept(&self, (status, body): (StatusCode, Option<Value>)) -> Result<Value> {
        if status.is_success() {
            return body.ok_or_else(|| self.not_mlflow());
        }
        let said = body.as_ref().and_then(|body| body["message"].as_str()).unwrap_or_default();
        let said = match status.as_u16() {
            // What a server says about credentials may repeat them.
            401 | 403 => "Check the integration's `secret` and `username`.".to_owned(),
            300..=399 => "Redirects are not followed; give the final address.".to_owned(),
            _ => self
                .secret
                .as_ref()
                .map_or(said.to_owned(), |secret| said.replace(secret.expose(), "[secret]")),
        };
        let message = format!(
            "{} answered {status}. {}",
            outbound::host(&self.settings.url),
            text::shortened(&said, 500)
        );
        Err(Error::conflict("mlflow_refused", message.trim_end()))
    }

    /// An id goes into the run's link, so it may hold nothing but what MLflow's own do.
    fn id_at(&self, answer: &Value, pointer: &str) -> Result<String> {
        let plain = |id: &&str| {
            (1..=256).contains(&id.len()) && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        answer
            .pointer(pointer)
            .and_then(Value::as_str)
            .filter(plain)
            .map(String::from)
            .ok_or_else(|| self.not_mlflow())
    }

    fn not_mlflow(&self) -> Error {
        let host = outbound::host(&self.settings.url);
        Error::conflict(
            "mlflow_refused",
            format!("{host} does not answer as MLflow does. Check the address."),
        )
    }
}
