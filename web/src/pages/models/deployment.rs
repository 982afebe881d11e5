//! One deployment: its replicas, their output, and its settings.

use askama::Template;
use axum::{extract::Path, response::Response};
use tunery_service::{
    serving::deployments::{Deployment, ReplicaLog},
    wire::PageQuery,
};

use crate::{
    failure::Result,
    filters,
    frame::{Frame, Section, render},
    reader::Reader,
};

const LOGS_SHOWN: u32 = 3;

/// What a request would meet.
pub fn state_of(deployment: &Deployment) -> &'static str {
    match &deployment.replicas {
        replicas if replicas.iter().any(|replica| replica.ready) => "ready",
        replicas if replicas.iter().any(|replica| !replica.is_stopping) => "starting",
        _ if deployment.last_error.is_some() => "failed",
        _ => "idle",
    }
}

#[derive(Template)]
#[template(path = "models/deployment.html")]
struct DeploymentPage {
    frame: Frame,
    deployment: Deployment,
    logs: Vec<ReplicaLog>,
}

impl DeploymentPage {
    fn gpus_each(&self) -> Option<u32> {
        self.deployment.compute.as_ref()?.gpus_per_node
    }
}

pub async fn show(reader: Reader, Path(id): Path<String>) -> Result<Response> {
    let Reader { service, caller, .. } = &reader;
    let deployment = service.get_deployment(caller, &id).await?;
    let newest = PageQuery { after: None, limit: Some(LOGS_SHOWN) };
    render(DeploymentPage {
        frame: reader.frame(Section::Models, format!("Deployment of {}", deployment.model)),
        logs: service.list_replica_logs(caller, &id, &newest).await?.data,
        deployment,
    })
}
