//! What this process has seen happen.

use std::time::Duration;

use prometheus_client::{
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};
use tunery_protocol::run_folder::Outcome;

use super::{Labels, labels, word};
use crate::{attempts::AttemptKind, webhooks::deliveries::DeliveryStatus};

const REQUEST_SECONDS: [f64; 13] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 300.0];
const WAIT_SECONDS: [f64; 11] =
    [1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 10_800.0, 28_800.0, 86_400.0, 259_200.0];
pub(super) const KINDS: [AttemptKind; 3] = [AttemptKind::Prepare, AttemptKind::Run, AttemptKind::Serve];
const OUTCOMES: [Outcome; 9] = [
    Outcome::Completed,
    Outcome::Suspended,
    Outcome::Preempted,
    Outcome::TimeLimit,
    Outcome::NodeFailure,
    Outcome::OutOfMemory,
    Outcome::Lost,
    Outcome::Error,
    Outcome::Cancelled,
];

type Label<T> = [(&'static str, T); 1];
/// Method and route.
type Operation = (Label<&'static str>, Label<String>);

pub struct Counters {
    requests: Family<(Operation, Label<u16>), Counter>,
    request_seconds: Family<Operation, Histogram>,
    waits: Family<Labels, Histogram>,
    endings: Family<Labels, Counter>,
    webhooks: Family<Labels, Counter>,
    /// Answers, input tokens, output tokens and images.
    inference: [Counter; 4],
    pub(crate) cold_requests: Counter,
}

impl Default for Counters {
    fn default() -> Self {
        let counters = Self {
            requests: Family::default(),
            request_seconds: Family::new_with_constructor(|| Histogram::new(REQUEST_SECONDS)),
            waits: Family::new_with_constructor(|| Histogram::new(WAIT_SECONDS)),
            endings: Family::default(),
            webhooks: Family::default(),
            inference: Default::default(),
            cold_requests: Counter::default(),
        };
        for status in [DeliveryStatus::Succeeded, DeliveryStatus::Pending, DeliveryStatus::Failed] {
            counters.webhooks.get_or_create_owned(&of_delivery(status));
        }
        counters
    }
}

pub(super) fn of_kind(cluster: &str, kind: AttemptKind) -> Labels {
    labels([("cluster", cluster), ("kind", &word(kind))])
}

fn of_outcome(cluster: &str, kind: AttemptKind, outcome: Outcome) -> Labels {
    labels([("cluster", cluster), ("kind", &word(kind)), ("outcome", &word(outcome))])
}

fn of_delivery(status: DeliveryStatus) -> Labels {
    let result = match status {
        DeliveryStatus::Succeeded => "delivered",
        DeliveryStatus::Pending => "will_retry",
        DeliveryStatus::Failed => "given_up",
    };
    labels([("result", result)])
}

impl Counters {
    /// `route` is a template, since each value makes series that last as long as the process.
    pub fn note_request(&self, method: &'static str, route: String, status: u16, took: Duration) {
        let operation = ([("method", method)], [("route", route)]);
        self.request_seconds.get_or_create(&operation).observe(took.as_secs_f64());
        self.requests.get_or_create(&(operation, [("status", status)])).inc();
    }

    pub(crate) fn note_start(&self, cluster: &str, kind: AttemptKind, waited_seconds: f64) {
        self.waits.get_or_create(&of_kind(cluster, kind)).observe(waited_seconds.max(0.0));
    }

    pub(crate) fn note_ending(&self, cluster: &str, kind: AttemptKind, outcome: Outcome) {
        self.endings.get_or_create(&of_outcome(cluster, kind, outcome)).inc();
    }

    pub(crate) fn note_webhook(&self, status: DeliveryStatus) {
        self.webhooks.get_or_create(&of_delivery(status)).inc();
    }

    pub(crate) fn note_inference(&self, totals: [i64; 4]) {
        for (counter, more) in self.inference.iter().zip(totals) {
            counter.inc_by(more.unsigned_abs());
        }
    }

    /// Prometheus sees an increase only in a series that it has seen before, so rare events start from zero.
    pub(super) fn expect_cluster(&self, cluster: &str) {
        for kind in KINDS {
            self.waits.get_or_create_owned(&of_kind(cluster, kind));
            for outcome in OUTCOMES {
                self.endings.get_or_create_owned(&of_outcome(cluster, kind, outcome));
            }
        }
    }

    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register("http_requests", "Requests answered", self.requests.clone());
        registry.register(
            "http_request_seconds",
            "Time until the answer's headers",
            self.request_seconds.clone(),
        );
        registry.register(
            "queue_wait_seconds",
            "How long attempts waited for their nodes",
            self.waits.clone(),
        );
        registry.register("attempts_ended", "Endings that workers reported", self.endings.clone());
        registry.register("webhook_tries", "Tries to deliver an event", self.webhooks.clone());
        registry.register(
            "inference_cold_requests",
            "Calls that found no replica",
            self.cold_requests.clone(),
        );
        let inference = [
            ("inference_answers", "Calls that a model answered"),
            ("inference_input_tokens", "Tokens that models read"),
            ("inference_output_tokens", "Tokens that models wrote"),
            ("inference_images", "Pictures that models drew"),
        ];
        for ((name, help), counter) in inference.into_iter().zip(&self.inference) {
            registry.register(name, help, counter.clone());
        }
    }
}
