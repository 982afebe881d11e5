//! The service's end of workers' tunnels, and the route by which other API processes use them.

use std::{collections::HashMap, sync::Mutex};

use axum::{
    Extension, Router,
    body::Body,
    extract::Request,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::any,
};
use hyper::{body::Incoming, client::conn::http2, upgrade::OnUpgrade};
use hyper_util::rt::TokioTimer;
use tokio_util::sync::CancellationToken;
use tunery_protocol::worker::tunnel;
use tunery_service::{Error, Service, clusters::Worker};

use super::Gateway;
use crate::{error::Result, extract::Path};

pub const FORWARDING: &str = "/internal/v1/replicas";

type Tunnel = http2::SendRequest<Body>;

/// A connection's own tasks. Merely dropping the connection would let its open requests go on.
#[derive(Clone)]
struct Tasks(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

/// By cluster.
#[derive(Default)]
pub struct Tunnels(Mutex<HashMap<String, Tunnel>>);

impl Tunnels {
    pub fn of(&self, cluster_id: &str) -> Option<Tunnel> {
        self.0.lock().unwrap().get(cluster_id).filter(|tunnel| !tunnel.is_closed()).cloned()
    }
}

pub async fn send(
    mut tunnel: Tunnel,
    replica_id: &str,
    mut request: Request,
) -> anyhow::Result<hyper::Response<Incoming>> {
    *request.uri_mut() = format!("http://replica{}", request.uri().path()).parse()?;
    request.headers_mut().insert(tunnel::REPLICA_HEADER, replica_id.parse()?);
    tunnel.ready().await?;
    Ok(tunnel.send_request(request).await?)
}

impl Gateway {
    pub async fn accept_tunnel(&self, worker: Worker, mut request: Request) -> Result<Response> {
        if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != tunnel::PROTOCOL) {
            let message =
                "The Upgrade header did not arrive. Have the proxy pass it on, as it would for a WebSocket.";
            return Err(Error::invalid("upgrade_required", message).into());
        }
        self.service.claim_tunnel(&worker, &self.links.own_url).await?;
        let (gateway, upgrade) = (self.clone(), hyper::upgrade::on(&mut request));
        tokio::spawn(async move {
            let tasks = Tasks(CancellationToken::new());
            tokio::select! {
                held = gateway.hold_tunnel(worker.cluster_id.clone(), upgrade, tasks.clone()) => if let Err(error) = held {
                    tracing::info!(cluster = worker.cluster, error = format!("{error:#}"), "a tunnel closed");
                },
                () = gateway.service.database.token_lapse(&worker) => {
                    tasks.0.cancel();
                    tracing::info!(cluster = worker.cluster, "closed a tunnel whose token has ended");
                }
            }
        });
        Ok((
            StatusCode::SWITCHING_PROTOCOLS,
            [(header::CONNECTION, "upgrade"), (header::UPGRADE, tunnel::PROTOCOL)],
        )
            .into_response())
    }

    async fn hold_tunnel(&self, cluster_id: String, upgrade: OnUpgrade, tasks: Tasks) -> anyhow::Result<()> {
        let mut client = http2::Builder::new(tasks);
        client
            .timer(TokioTimer::new())
            .keep_alive_interval(tunnel::PING)
            .keep_alive_while_idle(true)
            .initial_stream_window_size(tunnel::STREAM_WINDOW)
            .initial_connection_window_size(tunnel::CONNECTION_WINDOW);
        let (tunnel, connection) = client.handshake(upgrade.await?).await?;
        self.links.tunnels.0.lock().unwrap().insert(cluster_id, tunnel);
        Ok(connection.await?)
    }
}

pub fn routes() -> Router<Service> {
    Router::new().route(&format!("{FORWARDING}/{{id}}/{{*path}}"), any(forward))
}

/// Only into a tunnel that this process holds, so that no request can go round in circles.
async fn forward(
    Extension(gateway): Extension<Gateway>,
    Path((id, _)): Path<(String, String)>,
    mut request: Request,
) -> Result<Response> {
    let replica = gateway
        .service
        .find_replica(&id, &tunery_service::access::request::bearer(request.headers())?)
        .await?;
    let forwarding = async {
        let tunnel = gateway
            .links
            .tunnels
            .of(&replica.cluster_id)
            .ok_or_else(|| anyhow::anyhow!("this process holds no tunnel"))?;
        let path = request.uri().path().strip_prefix(&format!("{FORWARDING}/{id}")).unwrap_or_default();
        *request.uri_mut() = path.parse()?;
        request.headers_mut().remove(header::HOST);
        send(tunnel, &id, request).await
    };
    match forwarding.await {
        Ok(response) => Ok(response.map(Body::new)),
        Err(cause) => Err(Error::unavailable(
            "replica_unreachable",
            format!("The replica does not answer ({cause:#})."),
        )
        .into()),
    }
}
