//! What goes over the wire: an event's body in each format, and its Standard Webhooks signature.

use anyhow::Context;
use aws_lc_rs::hmac;
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;
use tunery_protocol::secret::Secret;

use super::{endpoints::WebhookFormat, events::WebhookEvent};
use crate::Result;

const SECRET_PREFIX: &str = "whsec_";

pub fn new_secret() -> Secret {
    format!("{SECRET_PREFIX}{}", STANDARD.encode(rand::random::<[u8; 32]>())).into()
}

pub fn hint(secret: &Secret) -> String {
    let key = secret.expose().trim_end_matches('=');
    format!("{SECRET_PREFIX}...{}", &key[key.len() - 4..])
}

pub fn signature(secret: &Secret, id: &str, timestamp: i64, body: &str) -> Result<String> {
    let key = secret.expose().strip_prefix(SECRET_PREFIX).and_then(|key| STANDARD.decode(key).ok());
    let key = hmac::Key::new(hmac::HMAC_SHA256, &key.context("a signing secret is malformed")?);
    Ok(format!("v1,{}", STANDARD.encode(hmac::sign(&key, format!("{id}.{timestamp}.{body}").as_bytes()))))
}

pub fn body(event: &WebhookEvent, format: WebhookFormat) -> Result<String> {
    Ok(match format {
        WebhookFormat::Standard => serde_json::to_string(event)?,
        WebhookFormat::Slack => {
            let text = inert(event.data["message"].as_str().unwrap_or_default());
            json!({"text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false}).to_string()
        }
    })
}

/// Slack's links and mentions need `<`. Its imitators also act on `@channel` and on Markdown's links, which a space
/// of no width breaks.
fn inert(text: &str) -> String {
    let escapes = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("@", "@\u{200b}"), ("](", "]\u{200b}(")];
    escapes.iter().fold(text.to_owned(), |text, (active, inert)| text.replace(active, inert))
}
