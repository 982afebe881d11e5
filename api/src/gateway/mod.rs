//! The inference gateway: finds a replica, brings it the weights, and relays its answer.

mod frames;
mod links;
mod tunnels;
mod weights;

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    body::Body,
    http::{HeaderName, Method, StatusCode, header},
    response::Response,
};
use bytes::Bytes;
use futures::StreamExt;
use hyper::body::Incoming;
use tokio::time::{Instant, error::Elapsed};
use tunery_protocol::model::Modality;
use tunery_service::{Error, RefusalKind, Service, access::Caller, serving::routing::Route};

use self::links::{Call, Links};
pub use self::tunnels::{FORWARDING, routes as internal_routes};
use crate::error::Result;

const WEIGHTS_HEADER: HeaderName = HeaderName::from_static("tunery-weights");
const USAGE_HEADER: HeaderName = HeaderName::from_static("tunery-usage");
const WEIGHTS_NOT_LOADED: StatusCode = StatusCode::FAILED_DEPENDENCY;
/// Between rounds of replicas that do not answer, while their worker notices that they are gone.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// How often a request that was under way is repeated after its replica is lost, with a new wait for the next.
const RENEWALS: u32 = 3;
const WAS_UNDER_WAY: Duration = Duration::from_secs(10);
/// A replica sends nothing until a whole answer is ready, which on CPU can be long.
const PATIENCE: Duration = Duration::from_secs(1800);
/// Above the largest that an engine makes: ten pictures of the greatest size.
const REPLY_BYTES: usize = 1 << 30;

#[derive(Clone)]
pub struct Gateway {
    service: Service,
    links: Arc<Links>,
}

/// A request for a model, and the replica's route that takes it.
pub struct Question<'a> {
    pub model: &'a str,
    pub modality: Modality,
    pub path: &'static str,
    pub body: Bytes,
}

enum Failure {
    /// Another replica may do better, or this one in a moment.
    Passing(anyhow::Error),
    Final(Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        // Another replica would only take as long.
        if error.is::<Elapsed>() {
            let message = format!(
                "The model did not answer within {} minutes. Ask for less, or stream.",
                PATIENCE.as_secs() / 60
            );
            return Self::Final(Error::refused(RefusalKind::Upstream, "model_timed_out", message));
        }
        Self::Passing(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Gateway {
    /// `own_url` is where other API processes reach this one.
    pub fn new(service: Service, own_url: String) -> Self {
        Self { service, links: Arc::new(Links::new(own_url)) }
    }

    pub async fn relay(&self, caller: &Caller, question: Question<'_>) -> Result<Response> {
        let Question { model, modality, .. } = question;
        let (service, mut remembered) =
            (&self.service, self.service.remembered_route(caller, model, modality));
        let mut deadline = Instant::now() + service.settings.cold_start_wait;
        let mut renewals = RENEWALS;
        loop {
            let route = match remembered.take() {
                Some(route) => route,
                None => Box::pin(service.await_route(caller, model, modality, deadline)).await?,
            };
            let (asked_at, first) = (Instant::now(), renewals == RENEWALS);
            let cause = match self.ask_any(caller, &route, &question).await {
                Ok(answer) => return Ok(answer),
                Err(Failure::Final(error)) => return Err(error.into()),
                Err(Failure::Passing(cause)) => cause,
            };
            if first || renewals > 0 && asked_at.elapsed() > WAS_UNDER_WAY {
                renewals -= 1;
                // What was remembered may be out of date, and the wait for a successor starts only now.
                deadline = Instant::now() + service.settings.cold_start_wait;
                continue;
            }
            if Instant::now() >= deadline || service.shutdown.is_cancelled() {
                let message = format!(
                    "The model's replica does not answer ({cause:#}). Try again; if it persists, tell the operator."
                );
                return Err(Error::unavailable("replica_unreachable", message).into());
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Tries each replica once. Only if none has room does the caller get a 429.
    async fn ask_any(
        &self,
        caller: &Caller,
        route: &Route,
        question: &Question<'_>,
    ) -> Result<Response, Failure> {
        let (mut refusal, mut failure) = (None, None);
        for (replica, link) in self.links.in_order_of_choice(route) {
            let call = Call::new(&self.links, replica, link);
            match self.ask(call, caller, route, question).await {
                Ok(full) if full.status() == StatusCode::TOO_MANY_REQUESTS => refusal = Some(full),
                Err(passing @ Failure::Passing(_)) => failure = Some(passing),
                settled => return settled,
            }
        }
        refusal.ok_or_else(|| failure.expect("a route has a replica"))
    }

    async fn ask(
        &self,
        call: Call<'_>,
        caller: &Caller,
        route: &Route,
        question: &Question<'_>,
    ) -> Result<Response, Failure> {
        let (mut ticket, adapter) = (route.ticket(caller), route.model.adapter.as_ref());
        let send = || {
            let mut request = call.request(Method::POST).header(header::CONTENT_TYPE, "application/json");
            if let Some(adapter) = adapter {
                request = request.header(WEIGHTS_HEADER, adapter.key.as_str());
            }
            call.send(request, question.path, question.body.clone().into())
        };
        let mut answer = send().await?;
        if let (WEIGHTS_NOT_LOADED, Some(adapter)) = (answer.status(), adapter) {
            Box::pin(weights::bring(&self.service, &call, &route.model, adapter)).await?;
            answer = send().await?;
        }
        if answer.status() == WEIGHTS_NOT_LOADED {
            return Err(anyhow::anyhow!("it has no room for the adapter").into());
        }

        let (mut head, body) = answer.into_parts();
        let mut response = Response::new(Body::empty());
        *response.status_mut() = head.status;
        let is_stream = head
            .headers
            .get(header::CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"));
        for name in [header::CONTENT_TYPE, header::CACHE_CONTROL, header::RETRY_AFTER] {
            response.headers_mut().extend(head.headers.remove(&name).map(|value| (name, value)));
        }
        if is_stream {
            // nginx would otherwise hold the tokens back.
            response.headers_mut().insert("x-accel-buffering", header::HeaderValue::from_static("no"));
            let held = call.into_load();
            let frames = frames::relay(Body::new(body).into_data_stream(), move |usage| {
                let (_load, ticket) = (&held, &mut ticket);
                ticket.usage = Some(usage);
            });
            *response.body_mut() = Body::from_stream(frames.map(Ok::<_, Infallible>));
        } else {
            *response.body_mut() = whole(body).await?.into();
            ticket.usage =
                head.headers.get(USAGE_HEADER).and_then(|usage| frames::parse_usage(usage.as_bytes()));
        }
        Ok(response)
    }
}

async fn whole(body: Incoming) -> anyhow::Result<Bytes> {
    Ok(axum::body::to_bytes(Body::new(body), REPLY_BYTES).await?)
}
