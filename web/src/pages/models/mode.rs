//! The ways in which a model can be asked, and an example of each.

use serde::{Deserialize, Serialize};
use serde_json::json;
use tunery_protocol::{fine_tune::MethodType, model::Modality};
use tunery_service::models::profile::ModelProfile;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    Chat,
    Completion,
    Picture,
    LabelText,
    LabelPicture,
}

impl Mode {
    /// At least one, and the likeliest first.
    pub fn all_for(profile: &ModelProfile) -> Vec<Self> {
        let Some(tuning) = &profile.tuning else {
            // Whether a base has a head that classifies shows only once it is loaded.
            return match profile.modality {
                Modality::Images => vec![Self::Picture],
                _ if profile.lacks_chat_template => {
                    vec![Self::Completion, Self::Chat, Self::LabelText, Self::LabelPicture]
                }
                _ => vec![Self::Chat, Self::Completion, Self::LabelText, Self::LabelPicture],
            };
        };
        match tuning.method.unwrap_or_default() {
            MethodType::Supervised | MethodType::Dpo => vec![Self::Chat, Self::Completion],
            MethodType::Pretraining => vec![Self::Completion, Self::Chat],
            MethodType::TextClassification => vec![Self::LabelText],
            MethodType::ImageClassification => vec![Self::LabelPicture],
            MethodType::TextToImage => vec![Self::Picture],
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Chat => "Chat",
            Self::Completion => "Completion",
            Self::Picture => "Picture",
            Self::LabelText => "Label a text",
            Self::LabelPicture => "Label a picture",
        }
    }

    /// The route below `/v1`, the stock client's method if it has one, and the field that holds the question.
    fn call(self) -> (&'static str, Option<&'static str>, &'static str, serde_json::Value) {
        match self {
            Self::Chat => (
                "chat/completions",
                Some("chat.completions.create"),
                "messages",
                json!([{"role": "user", "content": "Hello"}]),
            ),
            Self::Completion => {
                ("completions", Some("completions.create"), "prompt", json!("Once upon a time"))
            }
            Self::Picture => ("images/generations", Some("images.generate"), "prompt", json!("A lighthouse")),
            Self::LabelText => ("classifications", None, "input", json!("Where is my parcel?")),
            Self::LabelPicture => ("classifications", None, "input", json!("data:image/png;base64,…")),
        }
    }

    pub fn curl(self, url: &str, model: &str) -> String {
        let ((route, _, field, question), model) = (self.call(), json!(model));
        let body = format!(r#"{{"model": {model}, "{field}": {question}}}"#).replace('\'', r"'\''");
        format!("curl {url}/v1/{route} \\\n  -H \"Authorization: Bearer $TUNERY_API_KEY\" \\\n  -d '{body}'")
    }

    pub fn python(self, url: &str, model: &str) -> String {
        let ((route, method, field, question), model) = (self.call(), json!(model));
        let call = match method {
            Some(method) => format!("client.{method}(\n    model={model},\n    {field}={question},\n)"),
            None => format!(
                "client.post(\n    \"/{route}\",\n    body={{\"model\": {model}, \"{field}\": {question}}},\n    cast_to=object,\n)"
            ),
        };
        format!(
            "import os\nfrom openai import OpenAI\n\n\
             client = OpenAI(base_url=\"{url}/v1\", api_key=os.environ[\"TUNERY_API_KEY\"])\nreply = {call}"
        )
    }
}
