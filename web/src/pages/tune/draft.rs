//! What the form holds when it opens.

use serde_json::{Value, json};
use tunery_service::jobs::request::NewFineTune;

use super::fields::Field;
use crate::failure::Result;

/// A request, with its `hyperparameters` at the top whatever the method.
pub struct Draft(Value);

impl Draft {
    pub fn blank() -> Self {
        Self(json!({"hold_out": true}))
    }

    pub fn of(request: &NewFineTune) -> Result<Self> {
        let mut draft = serde_json::to_value(request)?;
        let method = request.method.as_ref().map(|method| method.r#type).unwrap_or_default();
        draft["hyperparameters"] = draft["method"][method.to_string()]["hyperparameters"].take();
        Ok(Self(draft))
    }

    pub fn set(&mut self, name: &str, text: Option<String>) {
        if let Some(text) = text {
            self.0[name] = text.into();
        }
    }

    pub fn get(&self, name: &str) -> &Value {
        name.split('.').fold(&self.0, |outer, key| &outer[key])
    }

    pub fn text(&self, name: &str) -> String {
        match self.get(name) {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            Value::Array(items) if items.is_empty() => String::new(),
            other => other.to_string(),
        }
    }

    /// Whether the field has the value that this JSON spells.
    pub fn holds(&self, name: &str, json: &str) -> bool {
        serde_json::from_str::<Value>(json).is_ok_and(|value| value == *self.get(name))
    }

    pub fn fills_any(&self, fields: &[Field]) -> bool {
        fields.iter().any(|field| !self.text(field.name).is_empty())
    }

    pub fn sample_prompts(&self) -> impl Iterator<Item = &str> {
        self.get("sample_prompts").as_array().into_iter().flatten().filter_map(Value::as_str)
    }
}
