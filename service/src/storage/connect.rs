//! From a URL and the cloud's usual environment variables to a client.

use std::{env, sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use object_store::{
    ClientOptions, ObjectStore, RetryConfig, aws::AmazonS3Builder, azure::MicrosoftAzureBuilder,
    gcp::GoogleCloudStorageBuilder, local::LocalFileSystem, path::Path,
};
use url::{Host, Url};

use super::Storage;

pub fn connect(url: &Url, instance_credentials: bool) -> anyhow::Result<Storage> {
    // Checked first, since errors quote the address.
    ensure!(
        url.password().is_none() && url.query().is_none(),
        "a storage address takes no password or query; give the keys in the cloud's usual variables"
    );
    // Without keys, each of these clients would quietly ask the instance metadata service.
    let require_keys = |alternatives: &[&str]| {
        ensure!(
            instance_credentials || alternatives.iter().any(|name| env::var_os(name).is_some()),
            "no keys for {url}: set {}, or TUNERY_STORAGE_INSTANCE_CREDENTIALS=true to use this machine's role",
            alternatives.join(" or "),
        );
        Ok(())
    };
    // The default limit on a whole request would cut off large transfers.
    let client = ClientOptions::new().with_timeout_disabled().with_read_timeout(Duration::from_secs(60));
    let retry =
        RetryConfig { max_retries: 5, retry_timeout: Duration::from_secs(30), ..RetryConfig::default() };
    let mut s3 = None;
    let store: Arc<dyn ObjectStore> = match url.scheme() {
        "file" => {
            let folder = url.to_file_path().ok().with_context(|| format!("{url} is not an absolute path"))?;
            std::fs::create_dir_all(&folder)
                .with_context(|| format!("cannot create {}", folder.display()))?;
            let store = LocalFileSystem::new_with_prefix(&folder)?.with_fsync(true);
            return Ok(Storage { store: Arc::new(store), s3, folder: Some(folder), prefix: Path::default() });
        }
        "s3" => {
            require_keys(&["AWS_ACCESS_KEY_ID"])?;
            let plain: Vec<Url> = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]
                .iter()
                .filter_map(|name| Url::parse(&env::var(name).ok()?).ok())
                .filter(|endpoint| endpoint.scheme() == "http")
                .collect();
            let mut builder =
                AmazonS3Builder::from_env().with_client_options(client.with_allow_http(!plain.is_empty()));
            // Signing a body has both ends hash it once more. That is worth it only where it could change on the way.
            if env::var_os("AWS_UNSIGNED_PAYLOAD").is_none() {
                builder = builder.with_unsigned_payload(plain.iter().all(is_on_this_machine));
            }
            Arc::new(s3.insert(builder.with_url(url.as_str()).with_retry(retry).build()?).clone())
        }
        "az" => {
            require_keys(&["AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN", "AZURE_CLIENT_SECRET"])?;
            let builder = MicrosoftAzureBuilder::from_env().with_client_options(client);
            Arc::new(builder.with_url(url.as_str()).with_retry(retry).build()?)
        }
        "gs" => {
            require_keys(&["GOOGLE_SERVICE_ACCOUNT", "GOOGLE_APPLICATION_CREDENTIALS"])?;
            let builder = GoogleCloudStorageBuilder::from_env().with_client_options(client);
            Arc::new(builder.with_url(url.as_str()).with_retry(retry).build()?)
        }
        other => bail!("unknown kind of storage {other}://; use file://, s3://, az:// or gs://"),
    };
    Ok(Storage { store, s3, folder: None, prefix: Path::from_url_path(url.path())? })
}

fn is_on_this_machine(endpoint: &Url) -> bool {
    match endpoint.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_counts_as_this_machine() {
        let is_local = |host: &str| is_on_this_machine(&format!("http://{host}:9000").parse().unwrap());
        assert_eq!(["127.0.0.1", "[::1]", "localhost"].map(is_local), [true; 3]);
        assert_eq!(["storage", "192.0.2.1", "localhost.example"].map(is_local), [false; 3]);
    }
}
