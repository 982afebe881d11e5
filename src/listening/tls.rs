//! The certificate, read again when its files change.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use clap::Args;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

const LOOK_AGAIN: Duration = Duration::from_secs(2);

#[derive(Args)]
#[command(next_help_heading = "TLS")]
pub struct TlsOptions {
    /// Serve HTTPS, with this PEM file: the certificate, then its chain.
    #[arg(long, env = "TUNERY_TLS_CERT", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, as PEM, with no passphrase.
    #[arg(long, env = "TUNERY_TLS_KEY", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Tls(watch::Receiver<TlsAcceptor>);

impl Tls {
    pub async fn load(options: &TlsOptions) -> anyhow::Result<Option<Self>> {
        let (Some(chain), Some(key)) = (options.tls_cert.clone(), options.tls_key.clone()) else {
            return Ok(None);
        };
        let files = Files { chain, key };
        let pem = files.read().await?;
        let (sender, receiver) = watch::channel(files.acceptor(&pem)?);
        tokio::spawn(files.follow(pem, sender, signal(SignalKind::hangup())?));
        Ok(Some(Self(receiver)))
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.0.borrow().clone()
    }
}

struct Files {
    chain: PathBuf,
    key: PathBuf,
}

#[derive(PartialEq)]
struct Pem {
    chain: Vec<u8>,
    key: Vec<u8>,
}

async fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    tokio::fs::read(path).await.with_context(|| format!("cannot read {}", path.display()))
}

impl Files {
    async fn read(&self) -> anyhow::Result<Pem> {
        Ok(Pem { chain: read(&self.chain).await?, key: read(&self.key).await? })
    }

    fn acceptor(&self, pem: &Pem) -> anyhow::Result<TlsAcceptor> {
        // The parser's own errors are left out, since they quote the file.
        let chain = CertificateDer::pem_slice_iter(&pem.chain).collect::<Result<Vec<_>, _>>().ok();
        let chain = chain
            .filter(|chain| !chain.is_empty())
            .with_context(|| format!("{} holds no PEM certificate", self.chain.display()))?;
        let key = PrivateKeyDer::from_pem_slice(&pem.key)
            .map_err(|_| anyhow!("{} holds no PEM private key without a passphrase", self.key.display()))?;
        let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key);
        let mut config = config
            .with_context(|| format!("{} is not the key of {}", self.key.display(), self.chain.display()))?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }

    /// A pair that is half replaced, or broken, leaves the last good one in use.
    async fn follow(self, first: Pem, current: watch::Sender<TlsAcceptor>, mut hangup: Signal) {
        let mut seen = Some(first);
        loop {
            let asked = tokio::time::timeout(LOOK_AGAIN, hangup.recv()).await.is_ok();
            let pem = self.read().await;
            if !asked && pem.as_ref().ok() == seen.as_ref() {
                continue;
            }
            seen = None;
            match pem.and_then(|pem| self.acceptor(seen.insert(pem))) {
                Ok(acceptor) => {
                    current.send_replace(acceptor);
                    tracing::info!("reloaded the TLS certificate");
                }
                Err(error) => tracing::warn!(error = format!("{error:#}"), "keeping the old TLS certificate"),
            }
        }
    }
}
