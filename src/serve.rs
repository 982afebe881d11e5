//! `tuneryd serve`: the API and its background work.

use std::time::Duration;

use anyhow::Context;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tunery_service::{Database, Service};

use crate::{cli::ServeOptions, console::say, signals};

/// How long requests in flight get to finish at shutdown.
const DRAIN: Duration = Duration::from_secs(10);

pub async fn run(options: ServeOptions) -> anyhow::Result<()> {
    let stop = signals::on_termination()?;
    let listener = listen(&options).await?;
    let url = options.database.database_url.as_ref().context("set DATABASE_URL, or use `tuneryd up`")?;
    let service = start(Database::open(url).await?, &options).await?;
    say!("Tunery is ready at http://{}", listener.local_addr()?);
    let shutdown = service.shutdown.clone();
    tokio::spawn(async move {
        stop.cancelled().await;
        shutdown.cancel();
    });
    serve(service, listener, options.peer_url).await
}

pub async fn listen(options: &ServeOptions) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(options.listen).await;
    listener
        .with_context(|| format!("cannot listen on {}; choose another address with --listen", options.listen))
}

/// Opens storage and, on the very first start, shows the admin's key.
pub async fn start(database: Database, options: &ServeOptions) -> anyhow::Result<Service> {
    let service = Service::new(database, options.settings()?).await?;
    let chosen = options.admin_key.clone().filter(|key| !key.expose().is_empty());
    match (service.database.bootstrap(chosen.clone()).await?, chosen) {
        (Some(key), None) => say!("The admin's API key, shown only this once:\n\n    {}\n", key.expose()),
        (None, Some(key)) if service.database.authenticate(&key).await.is_err() => {
            tracing::warn!(
                "TUNERY_ADMIN_KEY counts only on the first start; `tuneryd admin create-key` makes a new key"
            );
        }
        _ => {}
    }
    Ok(service)
}

/// Answers until the service's `shutdown`.
pub async fn serve(service: Service, listener: TcpListener, peer_url: Option<String>) -> anyhow::Result<()> {
    let shutdown = service.shutdown.clone();
    let own_url = match (peer_url, listener.local_addr()?) {
        (Some(url), _) => url,
        (None, address) if address.ip().is_unspecified() => {
            format!("http://{}:{}", nix::unistd::gethostname()?.display(), address.port())
        }
        (None, address) => format!("http://{address}"),
    };
    let router = tunery_api::router(service.clone(), tunery_web::router(), own_url);
    let background = tokio::spawn(service.clone().run_background());
    // Streamed tokens are tiny writes, which Nagle's algorithm would hold back.
    let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
    let router = router.layer(axum::middleware::map_request(
        async |axum::extract::ConnectInfo(from): axum::extract::ConnectInfo<std::net::SocketAddr>,
               mut request: axum::extract::Request| {
            request.extensions_mut().insert(tunery_api::Peer { address: from.ip(), tls: false });
            request
        },
    ));
    let router = router.into_make_service_with_connect_info::<std::net::SocketAddr>();
    let answering = async {
        axum::serve(listener, router).with_graceful_shutdown(shutdown.clone().cancelled_owned()).await?;
        Ok(background.await?)
    };
    let out_of_time = async {
        shutdown.cancelled().await;
        tokio::time::sleep(DRAIN).await;
    };
    let result = tokio::select! {
        result = answering => result,
        () = out_of_time => Ok(()),
    };
    _ = tokio::time::timeout(DRAIN, service.record_traffic()).await;
    result
}
