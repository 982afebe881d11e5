//! Webhook endpoints, and what was delivered to each.

use askama::Template;
use axum::{
    extract::{Path, Query},
    response::Response,
};
use serde_json::json;
use tunery_service::{
    webhooks::{
        deliveries::{DeliveryFilter, WebhookDelivery},
        endpoints::{WebhookEndpoint, WebhookFormat},
        events::{self, WebhookEventType},
    },
    wire::{Page, PageQuery},
};

use super::{Side, Subject, address};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    reader::Reader,
};

const TOPICS: [(&str, &str); 2] = [("Fine-tunes", "fine_tuning.job."), ("Your own code", "command.job.")];

#[derive(Template)]
#[template(path = "settings/webhooks.html")]
struct Endpoints {
    frame: Frame,
    side: Side,
    endpoints: Page<WebhookEndpoint>,
    is_first: bool,
    can_seal: bool,
    fields: Fields,
}

#[derive(Template)]
#[template(path = "settings/webhook.html")]
struct Endpoint {
    frame: Frame,
    side: Side,
    endpoint: WebhookEndpoint,
    deliveries: Page<WebhookDelivery>,
    is_first: bool,
    /// Of the deliveries shown. Empty for all.
    status: String,
    can_seal: bool,
    fields: Fields,
}

/// What the form for an endpoint begins with.
struct Fields {
    name: String,
    url: String,
    is_slack: bool,
    topics: Vec<(&'static str, Vec<Choice>)>,
}

struct Choice {
    event_type: String,
    label: String,
    is_chosen: bool,
}

impl Fields {
    fn new(endpoint: Option<&WebhookEndpoint>) -> Self {
        let usual = [WebhookEventType::FineTuneSucceeded, WebhookEventType::FineTuneFailed];
        let chosen = endpoint.map_or(&usual[..], |endpoint| &endpoint.event_types);
        let mut topics: Vec<(&str, Vec<Choice>)> = Vec::new();
        for known in events::types().data {
            let event_type = json!(known).as_str().unwrap_or_default().to_owned();
            let (topic, prefix) = TOPICS
                .into_iter()
                .find(|(_, prefix)| event_type.starts_with(prefix))
                .unwrap_or(("Others", ""));
            let label = event_type[prefix.len()..].replace('.', " ");
            let choice = Choice { event_type, label, is_chosen: chosen.contains(&known) };
            match topics.iter_mut().find(|(name, _)| *name == topic) {
                Some((_, choices)) => choices.push(choice),
                None => topics.push((topic, vec![choice])),
            }
        }
        Self {
            name: endpoint.map(|endpoint| endpoint.name.clone()).unwrap_or_default(),
            url: endpoint.map(|endpoint| endpoint.url.clone()).unwrap_or_default(),
            is_slack: endpoint.is_some_and(|endpoint| matches!(endpoint.format, WebhookFormat::Slack)),
            topics,
        }
    }
}

impl Endpoints {
    /// The rest of an address can be a credential.
    fn host(endpoint: &WebhookEndpoint) -> String {
        let url = url::Url::parse(&endpoint.url).ok();
        url.and_then(|url| url.host_str().map(str::to_owned)).unwrap_or_default()
    }
}

impl Endpoint {
    fn address(&self, status: &str) -> String {
        address(&format!("/settings/webhooks/{}", self.endpoint.id), &[("status", status)])
    }

    fn tabs(&self) -> [(&'static str, String, bool); 4] {
        [("All", ""), ("Pending", "pending"), ("Succeeded", "succeeded"), ("Failed", "failed")]
            .map(|(name, status)| (name, self.address(status), self.status == status))
    }

    fn event_text(delivery: &WebhookDelivery) -> String {
        format!("{:#}", json!(delivery.event))
    }

    fn message(delivery: &WebhookDelivery) -> &str {
        delivery.event.data["message"].as_str().unwrap_or_default()
    }
}

pub async fn list(reader: Reader, Query(page): Query<PageQuery>) -> Result<Response> {
    let (frame, side) = Subject::Webhooks.open(&reader)?;
    let Reader { service, caller, .. } = &reader;
    render(Endpoints {
        frame,
        side,
        endpoints: service.list_webhook_endpoints(caller, &page).await?,
        is_first: page.after.is_none(),
        can_seal: service.settings.secret_key.is_some(),
        fields: Fields::new(None),
    })
}

pub async fn show(
    reader: Reader,
    Path(id): Path<String>,
    Query(filter): Query<DeliveryFilter>,
    Query(page): Query<PageQuery>,
) -> Result<Response> {
    let (frame, side) = Subject::Webhooks.open(&reader)?;
    let Reader { service, caller, .. } = &reader;
    let endpoint = service.get_webhook_endpoint(caller, &id).await?;
    let deliveries = service.list_webhook_deliveries(caller, &id, &filter, &page).await?;
    render(Endpoint {
        frame: Frame { title: endpoint.name.clone(), ..frame },
        side,
        fields: Fields::new(Some(&endpoint)),
        endpoint,
        deliveries,
        is_first: page.after.is_none(),
        status: json!(filter.status).as_str().unwrap_or_default().to_owned(),
        can_seal: service.settings.secret_key.is_some(),
    })
}
