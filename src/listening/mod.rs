//! Taking connections: so many at once, with TLS or without, and not from a client that dawdles.

mod socket;
mod tls;

use std::{net::IpAddr, sync::Arc, time::Duration};

use axum::Router;
use hyper::{
    Request,
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tunery_api::Peer;

use self::socket::Socket;
pub use self::tls::{Tls, TlsOptions};

/// The first byte of a TLS connection, which no HTTP method begins with.
const HANDSHAKE: u8 = 0x16;
/// For the database, storage and the log.
const SPARE_FILES: u64 = 256;

pub struct Door {
    pub listener: TcpListener,
    pub tls: Option<Tls>,
}

impl Door {
    pub fn url(&self) -> std::io::Result<String> {
        Ok(format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.listener.local_addr()?))
    }
}

#[derive(Clone)]
pub struct Host {
    pub router: Router,
    pub connections: u32,
    pub timeout: Duration,
    pub shutdown: CancellationToken,
}

/// Raises the limit on open files, and gives how many connections fit it. Each may hold a second file.
pub fn make_room(connections: u32) -> u32 {
    let wanted = 2 * u64::from(connections) + SPARE_FILES;
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return connections };
    let raised = wanted.clamp(soft, hard);
    let files = setrlimit(Resource::RLIMIT_NOFILE, raised, hard).map_or(soft, |()| raised);
    let fitting = (files.min(wanted).saturating_sub(SPARE_FILES) / 2).max(2) as u32;
    if fitting < connections {
        tracing::info!(
            files,
            connections = fitting,
            "the limit on open files allows fewer than TUNERY_MAX_CONNECTIONS"
        );
    }
    fitting
}

impl Host {
    /// Returns after `shutdown`, once the requests in flight are answered.
    pub async fn answer(self, door: Door) {
        let (places, open) = (Arc::new(Semaphore::new(self.connections as usize)), TaskTracker::new());
        let accepting = async {
            loop {
                let place = places.clone().acquire_owned().await.expect("it is never closed");
                match door.listener.accept().await {
                    Ok((stream, from)) => {
                        open.spawn(self.clone().greet(stream, from.ip(), place, door.tls.clone()));
                    }
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept a connection");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        };
        self.shutdown.run_until_cancelled(accepting).await;
        drop(door);
        open.close();
        open.wait().await;
    }

    async fn greet(
        mut self,
        stream: TcpStream,
        address: IpAddr,
        place: OwnedSemaphorePermit,
        tls: Option<Tls>,
    ) {
        // Streamed tokens are tiny writes, which Nagle's algorithm would hold back.
        _ = stream.set_nodelay(true);
        let (socket, peer) = (Socket::new(stream, self.timeout, place), Peer { address });
        let Some(tls) = tls else { return self.converse(socket, peer).await };
        match self.in_time(socket.first_byte()).await {
            Some(HANDSHAKE) => {
                if let Some(secured) = self.in_time(tls.acceptor().accept(socket)).await {
                    self.converse(secured, peer).await;
                }
            }
            Some(_) => {
                self.router = tunery_api::for_peers_only(self.router);
                self.converse(socket, peer).await;
            }
            None => {}
        }
    }

    async fn in_time<T>(&self, step: impl Future<Output = std::io::Result<T>>) -> Option<T> {
        let result =
            self.shutdown.run_until_cancelled(tokio::time::timeout(self.timeout, step)).await?.ok()?;
        result.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed")).ok()
    }

    async fn converse(self, socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, peer: Peer) {
        let router = TowerToHyperService::new(self.router);
        let service = service_fn(move |mut request: Request<Incoming>| {
            request.extensions_mut().insert(peer);
            router.call(request)
        });
        let mut http = http1::Builder::new();
        // This also ends a connection that lies idle between requests.
        http.timer(TokioTimer::new()).header_read_timeout(self.timeout);
        let mut connection =
            std::pin::pin!(http.serve_connection(TokioIo::new(socket), service).with_upgrades());
        // A token of its own, or every poll of every connection would take the same lock.
        let ended = match self.shutdown.child_token().run_until_cancelled(connection.as_mut()).await {
            Some(ended) => ended,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = ended {
            tracing::debug!(%error, client = %peer.address, "a connection broke off");
        }
    }
}
