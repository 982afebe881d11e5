//! `tuneryd up --demo`: a first fine-tune, made through the public API like any client's.

use std::{
    io::{IsTerminal, Write},
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use reqwest::{RequestBuilder, multipart};
use serde_json::{Value, json};
use tunery_protocol::secret::Secret;
use tunery_service::{Service, access::keys::NewApiKey};
use tunery_web::SAMPLE_DATASET;
use url::Url;

use crate::console::say;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const QUESTIONS: usize = 10;
const COLUMN: usize = 48;

pub async fn run(service: &Service, url: &Url) -> anyhow::Result<()> {
    let database = &service.database;
    let key =
        database.create_key_as_operator(&NewApiKey { name: "demo".into(), ..NewApiKey::default() }).await?;
    let secret = key.value.context("a new key has a value")?;
    let caller = database.authenticate(&secret).await?;
    let api =
        Api { http: reqwest::Client::builder().no_proxy().build()?, base: url.join("v1/")?, key: secret };
    let result = api.demonstrate().await;
    database.revoke_key(&caller, &key.id).await?;
    result
}

struct Api {
    http: reqwest::Client,
    base: Url,
    key: Secret,
}

impl Api {
    async fn demonstrate(&self) -> anyhow::Result<()> {
        let started = Instant::now();
        say!("\nTeaching {MODEL} the ten invented facts in examples/facts.jsonl.");
        let dataset = multipart::Part::text(SAMPLE_DATASET).file_name("facts.jsonl");
        let form = multipart::Form::new().text("purpose", "fine-tune").part("file", dataset);
        let file = self.send(self.http.post(self.base.join("files")?).multipart(form)).await?;
        let request = json!({"model": MODEL, "training_file": file["id"], "suffix": "demo", "seed": 1});
        let job = self.send(self.http.post(self.base.join("fine_tuning/jobs")?).json(&request)).await?;
        let tuned = self.follow(text(&job["id"])).await?;

        say!("\nStarting the model, and asking it.\n\n  {:COLUMN$}  TUNED", "BASE");
        for record in SAMPLE_DATASET.lines().take(QUESTIONS) {
            let mut messages = serde_json::from_str::<Value>(record)?["messages"].take();
            messages.as_array_mut().and_then(Vec::pop).context("a record ends with its answer")?;
            let question = messages.as_array().and_then(|all| all.last()).map(|last| text(&last["content"]));
            let (before, after) = (self.ask(MODEL, &messages).await?, self.ask(&tuned, &messages).await?);
            say!("{}", question.unwrap_or_default());
            let (left, right) = (wrap(&before), wrap(&after));
            for row in 0..left.len().max(right.len()) {
                let [left, right] = [&left, &right].map(|lines| lines.get(row).map_or("", String::as_str));
                say!("  {left:COLUMN$}  {right}");
            }
        }
        say!("\nThat took {} seconds. The tuned model is\n\n    {tuned}\n", started.elapsed().as_secs());
        Ok(())
    }

    /// Shows the job's progress until it ends, and gives its model's name.
    async fn follow(&self, job_id: &str) -> anyhow::Result<String> {
        let mut shown = String::new();
        let terminal = std::io::stdout().is_terminal();
        loop {
            let job = self.send(self.http.get(self.base.join(&format!("jobs/{job_id}"))?)).await?;
            match text(&job["status"]) {
                "succeeded" => return Ok(text(&job["fine_tuned_model"]).to_owned()),
                "failed" => bail!("{}", text(&job["error"]["message"])),
                "cancelled" => bail!("the job was cancelled"),
                _ => {}
            }
            let detail = text(&job["status_detail"]);
            if detail != shown {
                // On a terminal the line rewrites itself.
                if terminal {
                    write!(std::io::stdout(), "\r\x1b[2K  {detail:.76}")?
                } else {
                    say!("  {detail}")
                }
                std::io::stdout().flush()?;
                shown = detail.to_owned();
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    async fn ask(&self, model: &str, messages: &Value) -> anyhow::Result<String> {
        let request = json!({"model": model, "messages": messages, "temperature": 0, "max_tokens": 32});
        let answer = self.send(self.http.post(self.base.join("chat/completions")?).json(&request)).await?;
        let choice = &answer["choices"][0];
        let cut = if choice["finish_reason"] == "length" { "…" } else { "" };
        Ok(format!("{}{cut}", text(&choice["message"]["content"])))
    }

    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Value> {
        let response = request.bearer_auth(self.key.expose()).send().await?;
        let (status, body) = (response.status(), response.json::<Value>().await?);
        if status.is_success() { Ok(body) } else { bail!("{}", text(&body["error"]["message"])) }
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn wrap(answer: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in answer.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < COLUMN => {
                *line += &format!(" {word}")
            }
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}
