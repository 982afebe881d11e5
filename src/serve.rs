//! `tuneryd serve`: the API and its background work.

use std::time::Duration;

use anyhow::Context;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tunery_service::{Database, Service};

use crate::{
    cli::ServeOptions,
    console::say,
    listening::{Door, Host, Tls},
    signals,
};

/// How long requests in flight get to finish at shutdown.
const DRAIN: Duration = Duration::from_secs(10);

pub async fn run(options: ServeOptions) -> anyhow::Result<()> {
    let stop = stop_signal(&options)?;
    let door = listen(&options).await?;
    let url = options.database.database_url.as_ref().context("set DATABASE_URL, or use `tuneryd up`")?;
    let service = start(Database::open(url).await?, &options).await?;
    say!("Tunery is ready at {}", door.url()?);
    let shutdown = service.shutdown.clone();
    tokio::spawn(async move {
        stop.cancelled().await;
        shutdown.cancel();
    });
    serve(service, door, None, options.peer_url).await
}

/// With TLS, SIGHUP reloads the certificate.
pub fn stop_signal(options: &ServeOptions) -> std::io::Result<CancellationToken> {
    if options.tls.tls_cert.is_some() {
        signals::on_termination_but_hangup()
    } else {
        signals::on_termination()
    }
}

pub async fn listen(options: &ServeOptions) -> anyhow::Result<Door> {
    let tls = Tls::load(&options.tls).await.context("check TUNERY_TLS_CERT and TUNERY_TLS_KEY")?;
    let listener = TcpListener::bind(options.listen).await.with_context(|| {
        format!("cannot listen on {}; choose another address with --listen or TUNERY_LISTEN", options.listen)
    })?;
    Ok(Door { listener, tls })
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
pub async fn serve(
    service: Service,
    door: Door,
    back_door: Option<Door>,
    peer_url: Option<String>,
) -> anyhow::Result<()> {
    let shutdown = service.shutdown.clone();
    let own_url = match (peer_url, door.listener.local_addr()?) {
        (Some(url), _) => url,
        (None, address) if address.ip().is_unspecified() => {
            format!("http://{}:{}", nix::unistd::gethostname()?.display(), address.port())
        }
        (None, address) => format!("http://{address}"),
    };
    let site = tunery_api::router(service.clone(), tunery_web::router(service.clone()), own_url);
    let router = tunery_web::with_error_pages(site);
    let background = tokio::spawn(service.clone().run_background());
    let bounds = &service.settings.bounds;
    let host = Host {
        router,
        connections: bounds.connections,
        timeout: bounds.client_timeout,
        shutdown: shutdown.clone(),
    };
    let answering = async {
        let doors: JoinSet<()> =
            std::iter::once(door).chain(back_door).map(|door| host.clone().answer(door)).collect();
        doors.join_all().await;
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
