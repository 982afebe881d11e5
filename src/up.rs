//! `tuneryd up`: database, API and workers in one process, stopped in the reverse order.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
};

use anyhow::Context;
use tokio::{net::TcpListener, sync::oneshot, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tunery_protocol::secret::Secret;
use tunery_service::{Database, Service, audit::Actor, clusters::ClusterChanges};
use tunery_worker::{BackendKind, Profile, ServiceAccess, SiteConfig, Worker, cache::Cache};
use url::Url;

use crate::{cli::UpOptions, console::say, demo, folders, listening::Door, postgres::Postgres, serve};

pub async fn run(mut options: UpOptions) -> anyhow::Result<()> {
    let stop = serve::stop_signal(&options.serve)?;
    let data_dir = &options.serve.database.data_dir;
    let data_dir = folders::create_private(data_dir).with_context(|| {
        format!("cannot create {}; choose another --data-dir or TUNERY_DATA_DIR", data_dir.display())
    })?;
    let _lock = folders::lock_data_dir(&data_dir)?.with_context(|| {
        format!("another `tuneryd up` is using {}, or a backup or restore is", data_dir.display())
    })?;
    let door = serve::listen(&options.serve).await?;

    let serve = &mut options.serve;
    serve.storage_url.get_or_insert(folders::objects_url(&data_dir));
    serve.scratch_dir.get_or_insert(data_dir.join("scratch"));
    if serve.secret_key.is_none() {
        serve.secret_key = Some(folders::lasting_secret(&folders::secret_key_file(&data_dir))?);
    }
    if let Some(url) = &options.serve.database.database_url {
        return run_on(url, &options, &data_dir, door, &stop).await;
    }

    let cache = Cache::new(options.cache.cache_dir.clone(), Default::default())?;
    let mut postgres = Postgres::start(&data_dir, options.postgres, &cache, &stop).await?;
    let url = postgres.url.clone();
    let running = run_on(&url, &options, &data_dir, door, &stop);
    let mut running = std::pin::pin!(running);
    tokio::select! {
        result = &mut running => postgres.stop().await.and(result),
        error = postgres.failure() => {
            stop.cancel();
            _ = running.await;
            Err(error)
        }
    }
}

async fn run_on(
    database_url: &Secret,
    options: &UpOptions,
    data_dir: &Path,
    door: Door,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    let service = serve::start(Database::open(database_url).await?, &options.serve).await?;
    let address = door.url()?;
    // The certificate need not name this machine, so the workers and the demo come in by loopback, without it.
    let back_door = match door.tls {
        Some(_) => Some(Door { listener: TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?, tls: None }),
        None => None,
    };
    let url = own_url(back_door.as_ref().unwrap_or(&door).listener.local_addr()?)?;

    let read = |path: &Option<PathBuf>| {
        path.as_deref().map(Profile::read).transpose().map(Option::unwrap_or_default)
    };
    let mut clusters =
        vec![("local", Profile { backend: BackendKind::Local, ..read(&options.local_profile)? })];
    if options.slurm {
        clusters.push(("slurm", read(&options.profile)?));
    }
    let mut workers = Vec::new();
    for (name, profile) in clusters {
        let access = ServiceAccess { url: url.clone(), token: service.database.embed_cluster(name).await? };
        let config = SiteConfig {
            hub_url: options.serve.hub.hub_url.clone(),
            work_dir: profile.work_dir.clone().unwrap_or(folders::work_dir(data_dir, name)),
            cache_dir: profile.cache_dir.clone().unwrap_or(options.cache.cache_dir.clone()),
            profile,
        };
        // A worker that fails cancels this token, and so stops the rest.
        workers.push(Worker::new(config, access, stop.clone())?);
    }
    let as_default = ClusterChanges { is_default: Some(true), ..ClusterChanges::default() };
    service
        .database
        .change_cluster(Actor::Operator, if options.slurm { "slurm" } else { "local" }, as_default)
        .await?;

    let api = tokio::spawn(serve::serve(service.clone(), door, back_door, options.serve.peer_url.clone()));
    let (mut running, mut connections) = (JoinSet::new(), Vec::new());
    for worker in workers {
        let (connected, connection) = oneshot::channel();
        running.spawn(worker.run(connected));
        connections.push(connection);
    }
    stop.run_until_cancelled(greet(&service, options, &address, &url, connections)).await;
    stop.cancelled().await;

    // The workers go first: they need the API to report what they saved.
    say!("Stopping. Jobs on the local cluster save their state and go on at the next start.");
    let results = running.join_all().await;
    service.shutdown.cancel();
    api.await??;
    results.into_iter().collect()
}

async fn greet(
    service: &Service,
    options: &UpOptions,
    address: &str,
    url: &Url,
    workers: Vec<oneshot::Receiver<()>>,
) {
    for connection in workers {
        _ = connection.await;
    }
    match service.database.create_first_link().await {
        Ok(Some(link)) => {
            say!(
                "This link signs you in to the portal, once, within 15 minutes:\n\n    {}\n",
                link.url.expose()
            );
        }
        Ok(None) => {}
        Err(error) => tracing::error!(%error, "cannot make a sign-in link"),
    }
    say!("Tunery is ready at {address}");
    if options.demo {
        match demo::run(service, url).await {
            Ok(()) => {
                say!("The service stays up at {address}, with the portal. Ctrl-C stops it.")
            }
            Err(error) => say!("\nThe demo failed: {error:#}\nThe service stays up. Ctrl-C stops it."),
        }
    }
}

fn own_url(mut address: SocketAddr) -> anyhow::Result<Url> {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    Ok(format!("http://{address}").parse()?)
}
