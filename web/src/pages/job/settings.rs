//! What a job was asked to do, and with what.

use askama::Template;
use serde::Serialize;
use serde_json::{Value, json};
use tunery_service::{
    Error,
    jobs::view::{CommandJob, Job, JobCommon},
};

use super::{Subject, html};
use crate::{failure::Result, filters, reader::Reader};

struct Dataset<'a> {
    role: &'static str,
    id: &'a str,
    /// None once the file is deleted.
    name: Option<String>,
}

#[derive(Template)]
#[template(path = "job/settings.html")]
struct Settings<'a> {
    subject: &'a Subject,
    job: &'a JobCommon,
    author: Option<String>,
    datasets: Vec<Dataset<'a>>,
}

pub async fn tab(reader: &Reader, subject: &Subject) -> Result<String> {
    let (Reader { service, caller, .. }, job) = (reader, subject.common());
    let mut datasets = Vec::new();
    if let Some(tune) = subject.fine_tune() {
        for (role, id) in
            [("Training", Some(&tune.training_file)), ("Validation", tune.validation_file.as_ref())]
        {
            let Some(id) = id else { continue };
            let name = unless_gone(service.get_file(caller, id).await)?.map(|file| file.filename);
            datasets.push(Dataset { role, id, name });
        }
    }
    let author = match &job.user_id {
        Some(id) => unless_gone(service.database.find_user(id).await)?.map(|user| user.email),
        None => None,
    };
    html(Settings { subject, job, author, datasets })
}

fn unless_gone<T>(found: Result<T, Error>) -> Result<Option<T>, Error> {
    match found {
        Err(Error::Refused(_)) => Ok(None),
        found => found.map(Some),
    }
}

/// The fields that are set, under the API's names: `lora.rank`.
fn fields(settings: &impl Serialize) -> Vec<(String, Value)> {
    fn flatten(prefix: &str, value: Value) -> Vec<(String, Value)> {
        match value {
            Value::Null => Vec::new(),
            Value::Object(fields) => fields
                .into_iter()
                .flat_map(|(name, inner)| flatten(&format!("{prefix}{name}."), inner))
                .collect(),
            value => vec![(prefix.trim_end_matches('.').to_owned(), value)],
        }
    }
    flatten("", json!(settings))
}

/// The fields of a request for the same job again, each as JSON.
pub fn request_for(CommandJob { common: job, settings, .. }: &CommandJob) -> Vec<(String, String)> {
    let integrations: Vec<_> =
        job.integrations.iter().map(|to| json!({"type": to.r#type, "mlflow": to.mlflow})).collect();
    let common = json!({
        "name": job.name, "experiment": job.experiment, "metadata": job.metadata, "compute": job.compute,
        "integrations": integrations,
    });
    let parts = [json!(settings), common];
    let fields = parts.iter().filter_map(Value::as_object).flatten().filter(|(_, value)| !value.is_null());
    fields.map(|(name, value)| (name.clone(), value.to_string())).collect()
}
