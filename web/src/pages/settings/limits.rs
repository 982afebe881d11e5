//! What a project uses against its limits. An instance admin also changes those here, or deletes it.

use askama::Template;
use axum::response::Response;
use tunery_service::{
    access::{DEFAULT_PROJECT, Project},
    quotas::Held,
};

use super::{Side, Subject};
use crate::{
    failure::Result,
    filters,
    frame::{Frame, render},
    pages::jobs::PRIORITIES,
    reader::Reader,
};

const NEARLY_FULL: f64 = 0.8;

#[derive(Template)]
#[template(path = "settings/limits.html")]
struct Limits {
    frame: Frame,
    side: Side,
    project: Project,
    held: Held,
    /// The service's, which hold where the project has none.
    requests_per_minute: u32,
    model_requests_per_minute: u32,
}

struct Gauge {
    name: &'static str,
    used: f64,
    most: Option<f64>,
    is_bytes: bool,
    when_full: &'static str,
}

impl Gauge {
    /// From 0 to 1.
    fn share(&self) -> f64 {
        self.most.map_or(0.0, |most| if self.used >= most { 1.0 } else { self.used / most })
    }

    fn level(&self) -> &'static str {
        match self.share() {
            1.0.. => "full",
            NEARLY_FULL.. => "high",
            _ => "low",
        }
    }
}

impl Limits {
    fn gauges(&self) -> [Gauge; 3] {
        let quota = &self.project.quota;
        [
            Gauge {
                name: "GPU-hours this month",
                used: self.project.gpu_hours_this_month,
                most: quota.gpu_hours_per_month,
                is_bytes: false,
                when_full: "jobs with GPUs save and pause until the month turns",
            },
            Gauge {
                name: "GPUs held now",
                used: self.held.gpus as f64,
                most: quota.max_gpus.map(f64::from),
                is_bytes: false,
                when_full: "further jobs with GPUs wait",
            },
            Gauge {
                name: "Stored",
                used: self.held.stored_bytes as f64,
                most: quota.max_stored_bytes.map(|bytes| bytes as f64),
                is_bytes: true,
                when_full: "uploads and new jobs are refused",
            },
        ]
    }

    fn most_gigabytes(&self) -> Option<f64> {
        self.project.quota.max_stored_bytes.map(|bytes| bytes as f64 / 1e9)
    }

    fn can_delete(&self) -> bool {
        self.frame.is_admin && self.project.name != DEFAULT_PROJECT
    }
}

pub async fn show(reader: Reader) -> Result<Response> {
    let (frame, side) = Subject::Limits.open(&reader)?;
    let Reader { service, caller, .. } = &reader;
    render(Limits {
        frame,
        side,
        project: service.database.find_project(&caller.project_id).await?,
        held: service.database.held(caller).await?,
        requests_per_minute: service.settings.bounds.requests_per_minute,
        model_requests_per_minute: service.settings.bounds.model_requests_per_minute,
    })
}
